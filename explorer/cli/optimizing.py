"""`optimize`."""

import argparse
import json
import sys

from explorer.analysis.search import TrialRow, trial_rows
from explorer.analysis.tables.columns import as_records
from explorer.api import optimizing
from explorer.cli import commands
from explorer.cli.targets import called_on, files_of
from explorer.errors import WrongValue
from explorer.record.files import check_writable, write_atomically


def optimize(flags: argparse.Namespace) -> int:
    if flags.target.endswith(".etrun"):
        raise WrongValue("optimize lowers the model, which a saved run does not hold")
    taken = files_of(flags.target)
    page, saved = commands.destinations(flags, "optimized.html", taken)
    taken += filter(None, (page, saved))
    pte = flags.pte and check_writable(flags.pte, "--pte", taken).absolute()
    script = (
        flags.script
        and check_writable(flags.script, "--script", [*taken, *filter(None, [pte])]).absolute()
    )
    result = called_on(
        optimizing.optimize, flags.target, flags, budget_seconds=flags.budget, pte=pte
    )
    commands.write_one(result.to_html, page, flags)
    if result.best:
        commands.write_one(result.best.save, saved, flags)
        if script:
            print(f"Wrote {write_atomically(script, result.script().encode())}", file=sys.stderr)
    if flags.json:
        trials = as_records(TrialRow, trial_rows(result._search))
        fixes = result.best and result.best.info["fixes"]
        print(json.dumps({"verdict": result.verdict, "fixes": fixes, "trials": trials}, indent=2))
    else:
        print(commands.summary_of(result, flags))
    return commands.INTERRUPTED if result._search.ending == "interrupted" else int(not result.best)
