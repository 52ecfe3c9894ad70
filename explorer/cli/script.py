"""`watch`: runs a script as Python would, inside `explorer.watch()`."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from pathlib import Path

from explorer.api import watching
from explorer.cli import commands, outputs, user_code
from explorer.cli.flags import given_by
from explorer.cli.targets import with_functions_loaded
from explorer.errors import MissingFile, WrongValue
from explorer.util.files import real_path


def watch(flags: argparse.Namespace) -> int:
    """Run the script, and report on each lowering. The script's own failing status is kept."""
    command = flags.module + flags.script if flags.module is not None else flags.script
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise WrongValue("watch needs a script, or -m and a module")
    as_module = flags.module is not None
    command[0] = os.path.expanduser(command[0])
    if not as_module and not Path(command[0]).is_file():
        raise MissingFile(f"there is no script at {command[0]}")
    # Any argument of the script may name a file that it reads or writes.
    inputs = [real_path(each.rpartition("=")[2] or each) for each in command]
    inputs += user_code.module_files(command[0]) if as_module else []
    page, saved = outputs.destinations(flags, "report.html", inputs)
    arguments, _ = with_functions_loaded(given_by(flags), None)
    sys.argv, sys.path[0] = (
        command,
        os.getcwd() if as_module else str(Path(command[0]).resolve().parent),
    )
    if as_module and importlib.util.find_spec(command[0].partition(".")[0]) is None:
        raise WrongValue(f"there is no module {command[0]}")
    watched, status = watching.watch(**arguments), 0
    try:
        with watched:
            if as_module:
                runpy.run_module(command[0], run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(command[0], run_name="__main__")
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if status and not isinstance(exit.code, int):
            print(exit.code, file=sys.stderr)
    except KeyboardInterrupt:
        status = commands.INTERRUPTED
    except Exception:
        traceback.print_exc()
        status = 1
    if not watched.runs:
        print(
            "et-explorer: the script did not call to_edge or to_edge_transform_and_lower.",
            file=sys.stderr,
        )
        return status or 1
    for number, run in enumerate(watched.runs, 1):
        print(commands.summary_of(run, flags), file=sys.stdout if flags.markdown else sys.stderr)
        commands.write(run, page and page.numbered(number), saved and saved.numbered(number), flags)
    return status or max(map(commands.status_of, watched.runs))
