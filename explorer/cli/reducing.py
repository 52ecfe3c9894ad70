"""`reduce`."""

import argparse
import json
import sys

from explorer.analysis.tables import TABLES
from explorer.api import reducing
from explorer.cli import commands
from explorer.cli.targets import called_on, files_of
from explorer.errors import WrongValue
from explorer.record.files import check_writable


def reduce(flags: argparse.Namespace) -> int:
    if flags.target.endswith(".etrun"):
        raise WrongValue("reduce lowers the model, which a saved run does not hold")
    script = check_writable(flags.output, "--output", files_of(flags.target)).absolute()
    result = called_on(reducing.reduce, flags.target, flags, until=flags.until)
    if result.script:
        print(f"Wrote {result.save(script)}", file=sys.stderr)
    index = result.original._index
    if flags.json:
        names = ("verdict", "confirmed", "own_tensors", "script")
        found = {name: getattr(result, name) for name in names}
        print(json.dumps({**found, "ops": TABLES["reduction"].records(index)}, indent=2))
    else:
        print(result.to_markdown() if flags.markdown else result)
    return commands.INTERRUPTED if index.record.interrupted else int(not result.confirmed)
