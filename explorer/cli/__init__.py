"""The `et-explorer` command. It exits 0; 1 when a stage or a check failed; 2 for a wrong call."""

import sys
from collections.abc import Sequence

from explorer.cli.parser import parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    from explorer.cli import commands, doctor, script

    handlers = {
        "demo": commands.demo,
        "report": commands.report,
        "compare": commands.compare,
        "check": commands.check,
        "watch": script.watch,
        "doctor": doctor.doctor,
    }
    try:
        return handlers[arguments.command](arguments)
    except (ValueError, TypeError, OSError) as error:
        print(f"et-explorer: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return commands.INTERRUPTED
