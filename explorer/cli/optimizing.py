"""`optimize`."""

import argparse
import json

from explorer.analysis.optimization import TrialRow, trial_rows
from explorer.analysis.tables.rows import as_records
from explorer.api import optimizing
from explorer.cli import commands, outputs
from explorer.cli.targets import called_on, files_of
from explorer.errors import WrongValue
from explorer.util.files import is_unedited, write_atomically


def optimize(flags: argparse.Namespace) -> int:
    if flags.target.endswith(".etrun"):
        raise WrongValue("optimize lowers the model, which a saved run does not hold")
    taken = files_of(flags.target)
    page, saved = outputs.destinations(flags, "optimized.html", taken)
    taken += outputs.paths_of(page, saved)
    pte = outputs.program_path(flags, taken)
    script = outputs.output(
        "--script", flags.script, None, is_unedited, [*taken, *filter(None, [pte])]
    )
    result = called_on(
        optimizing.optimize, flags.target, flags, budget_seconds=flags.budget, pte=pte
    )
    commands.write_one(result.to_html, page, flags)
    if result.best:
        commands.write_one(result.best.save, saved, flags)
        if script:
            script.write(lambda path: write_atomically(path, result.script().encode()))
    if flags.json:
        shown = result._for_sharing(not flags.no_source)
        trials = as_records(TrialRow, trial_rows(shown._search))
        fixes = shown.best and shown.best.info["fixes"]
        print(json.dumps({"verdict": shown.verdict, "fixes": fixes, "trials": trials}, indent=2))
    else:
        print(commands.summary_of(result, flags))
    return commands.INTERRUPTED if result._search.ending == "interrupted" else int(not result.best)
