"""`reduce`."""

import argparse
import json

from explorer.analysis.tables import TABLES
from explorer.api import reducing
from explorer.cli import commands, outputs
from explorer.cli.targets import called_on, files_of
from explorer.errors import WrongValue
from explorer.util.files import is_unedited


def reduce(flags: argparse.Namespace) -> int:
    if flags.target.endswith(".etrun"):
        raise WrongValue("reduce lowers the model, which a saved run does not hold")
    script = outputs.output(
        "--output", flags.output, "repro.py", is_unedited, files_of(flags.target)
    )
    result = called_on(reducing.reduce, flags.target, flags, until=flags.until)
    if script and result.script:
        script.write(result.save)
    index = result.original._index
    if flags.json:
        names = ("verdict", "confirmed", "own_tensors", "script")
        found = {name: getattr(result, name) for name in names}
        print(json.dumps({**found, "ops": TABLES["reduction"].records(index)}, indent=2))
    else:
        print(result.to_markdown() if flags.markdown else result)
    return commands.INTERRUPTED if index.record.interrupted else int(not result.confirmed)
