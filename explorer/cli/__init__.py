"""The `et-explorer` command."""

import sys
import traceback
from collections.abc import Sequence

from explorer.cli.parser import parser
from explorer.errors import WrongCall

_WRONG_CALL = 2
# EX_SOFTWARE. Python's own 1 would read as a failed stage or check.
_OWN_FAULT = 70


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status.

    That is 0; 1 when a stage or a check failed; 2 for a wrong call; 70 for a fault in the explorer;
    or 130 after Ctrl-C.
    """
    arguments = parser().parse_args(argv)
    from explorer.cli import commands, doctor, script, user_code

    handlers = {
        "demo": commands.demo,
        "report": commands.report,
        "compare": commands.compare,
        "check": commands.check,
        "operators": commands.operators,
        "optimize": commands.optimize,
        "reduce": commands.reduce,
        "watch": script.watch,
        "doctor": doctor.doctor,
    }
    try:
        return handlers[arguments.command](arguments)
    except WrongCall as error:
        print(f"et-explorer: {error}", file=sys.stderr)
        return _WRONG_CALL
    except KeyboardInterrupt:
        return commands.INTERRUPTED
    except Exception:
        traceback.print_exc()
        return _OWN_FAULT
    finally:
        if argv is None and (
            getattr(arguments, "json", False) or getattr(arguments, "markdown", False)
        ):
            user_code.end_output()
