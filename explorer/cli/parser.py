"""The commands, with their operands and their own flags. `flags.py` adds the shared arguments."""

import argparse
import math
import string

import bitmath

from explorer.arguments.schema import Command
from explorer.cli.flags import add_flags

_SAMPLES = ("slow_vocoder", "cnn", "transformer_block")
_A_MODEL = (
    "model.py:build or pkg.mod:build (a function that returns the model and its inputs), m.pt2 "
    "(an exported program)"
)
_MODEL_TARGET = (
    f"One of {_A_MODEL}, or hf:NAME (a model on Hugging Face). A .py, a module or a .pt2 runs "
    "code, so use only those that you trust."
)
_ANY_TARGET = (
    f"One of {_A_MODEL}, m.pte (a lowered program), hf:NAME (a model on Hugging Face), or r.etrun "
    "(a saved run). A .py, a module, a .pt2 or a .pte runs code, so use only those that you trust."
)
_FUNCTIONS = "F names a function, as other.py:name or pkg.mod:name."
_OR_BESIDE = " The name alone will do for one in the same file as the model's build function."
_SIZES = "2500000, 100B, 2.5MB or 2.5M (powers of 1000), or 25 MiB (powers of 1024)"
# What a command's own help says after its purpose. The docs site links each page that is named.
_DETAILS: dict[Command, str] = {
    "demo": "Where there is no browser, the report is only written.",
    "report": "It prints a summary too, with the claims and the gaps. --pte writes the program, "
    "and --script the code that makes it. See docs/script.md.",
    "watch": "Put this command's flags before the script. See docs/watch.md.",
    "compare": "Each side gets the flags that apply to it. See docs/comparing.md.",
    "check": "It is a gate for your CI, and runs as far as verify unless --latency is given.",
    "optimize": "With --min-sqnr-db, --min-metric or --max-kl it tries quantisation too. --pte, "
    "--script and --save get the best program, its code and its run. See docs/optimize.md.",
    "reduce": "See docs/failures.md.",
    "operators": "See docs/bare-pte.md.",
    "doctor": "It checks the explorer's hooks, private imports and shortcuts against the installed "
    "ExecuTorch and torch. A backend's hooks are checked only if its packages are installed. With "
    "--device, it runs a small model there.",
}


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. Building it imports neither torch nor ExecuTorch."""
    top = argparse.ArgumentParser(
        prog="et-explorer", description="Step through a model's compilation for ExecuTorch."
    )
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: Command, operands: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            usage=f"%(prog)s [flags] {operands}",
            help=purpose,
            description=f"{purpose} {_DETAILS[name]}",
            epilog=_FUNCTIONS + ("" if name in ("demo", "watch") else _OR_BESIDE),
            allow_abbrev=False,
        )
        add_flags(command, name)
        return command

    _demo(add("demo", "[SAMPLE]", "Lower a sample model, and open its report."))
    _report(add("report", "TARGET", "Lower a model, and write its report."))
    purpose = "Run an export script unmodified, and report on each lowering in it."
    _watch(add("watch", "(script.py | -m module) [args]", purpose))
    _compare(add("compare", "A B", "Report on what changed from one run to another."))
    _check(add("check", "TARGET", "Fail on a threshold, or on a regression against a saved run."))
    _optimize(add("optimize", "TARGET", "Try the fixes that apply, and keep those that help."))
    _reduce(add("reduce", "TARGET", "Cut a failing model down to a script for a bug report."))
    purpose = "Print the kernels that a program needs, for a selective build."
    _operators(add("operators", "TARGET", purpose))
    purpose = "Say what works on this machine, and how to get the rest."
    doctor = commands.add_parser(
        "doctor",
        usage="%(prog)s [flags]",
        help=purpose,
        description=f"{purpose} {_DETAILS['doctor']}",
        allow_abbrev=False,
    )
    add_flags(doctor, "doctor")
    return top


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "sample",
        nargs="?",
        choices=_SAMPLES,
        default=_SAMPLES[0],
        metavar="SAMPLE",
        help=f"One of {', '.join(_SAMPLES)}. Default: {_SAMPLES[0]}.",
    )
    command.add_argument("--no-open", action="store_true", help="Do not open a browser.")
    _printing_flags(command)
    _output_flags(command, "Default: demo.html.")


def _report(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="TARGET", help=_ANY_TARGET)
    command.add_argument(
        "--etdump", metavar="FILE", help="Take the ops' times from a device's ETDump."
    )
    command.add_argument(
        "--time-scale",
        type=_time_scale,
        default="ns",
        metavar="T",
        help="The ETDump's tick: ns, us, ms, s, or the clock's rate in hertz. Default: ns.",
    )
    _script_flag(command, "the program")
    _printing_flags(command, "the verdict, claims and findings")
    _output_flags(command, "Default: report.html.")


def _script_flag(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument(
        "--script",
        metavar="export.py",
        help=f"Where to write a script that makes {what}, run as: python export.py OUT.pte",
    )


def _watch(command: argparse.ArgumentParser) -> None:
    _printing_flags(command)
    _output_flags(command, "Default: report.html; later lowerings go to report-2.html and so on.")
    command.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        metavar="module",
        help="Run a module, as python -m does.",
    )
    command.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        help="The script and its arguments. It always runs in full, whatever --until is.",
    )


def _compare(command: argparse.ArgumentParser) -> None:
    command.add_argument("a", metavar="A", help=f"The run before the change. {_ANY_TARGET}")
    command.add_argument(
        "b", metavar="B", help="The run after the change, in any of the same forms."
    )
    _printing_flags(command)
    _output_flags(command, "Default: comparison.html.", saves=False)


def _check(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="TARGET", help=_ANY_TARGET)
    command.add_argument(
        "--baseline",
        metavar="r.etrun",
        help="Fail on a regression from this saved run or .pte. It gives the default backend too.",
    )
    for flag, kind, metavar, what in (
        ("--max-cpu-ops", limit, "N", "more ops than this are not delegated"),
        ("--max-partitions", limit, "N", "there are more partitions than this"),
        ("--max-size", size, "BYTES", "the .pte and any .ptd are larger than this, such as 25MB"),
        ("--max-arena", size, "BYTES", "the planned memory is larger than this"),
        ("--max-cycles", limit, "N", "the NPU's estimated cycles are more than this"),
        ("--max-sram", size, "BYTES", "the NPU's estimated peak of SRAM is larger than this"),
        ("--max-error", limit, "E", "an output's absolute error against eager is larger than this"),
    ):
        command.add_argument(flag, type=kind, metavar=metavar, help=f"Fail if {what}.")
    command.add_argument(
        "--latency",
        action="store_true",
        help="Time the program too, and fail if it is slower than the baseline beyond noise.",
    )
    _printing_flags(command, "the verdict")
    _output_flags(command, "By default none is written.")


def _optimize(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="TARGET", help=_MODEL_TARGET)
    _script_flag(command, "the best program")
    _printing_flags(command, "the trials")
    _output_flags(command, "Default: optimized.html.")


def _reduce(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="TARGET", help=_MODEL_TARGET)
    command.add_argument(
        "-o", "--output", metavar="repro.py", help="Where to write the script. Default: repro.py."
    )
    _printing_flags(command, "the result")


def _operators(command: argparse.ArgumentParser) -> None:
    command.add_argument("target", metavar="TARGET", help=_ANY_TARGET)
    command.add_argument(
        "--cmake", action="store_true", help="Print CMake's flags for a selective build."
    )


def _output_flags(command: argparse.ArgumentParser, default: str, *, saves: bool = True) -> None:
    command.add_argument(
        "-o", "--output", metavar="r.html", help=f"Where to write the report. {default}"
    )
    if saves:
        command.add_argument("--save", metavar="r.etrun", help="Where to save the run.")
    command.add_argument(
        "--no-source", action="store_true", help="Leave source text and folders out of all output."
    )


def _printing_flags(command: argparse.ArgumentParser, as_json: str = "") -> None:
    forms = command.add_mutually_exclusive_group()
    if as_json:
        forms.add_argument("--json", action="store_true", help=f"Print {as_json} as JSON.")
    forms.add_argument("--markdown", action="store_true", help="Print the summary as Markdown.")


def _time_scale(text: str) -> str | float:
    return text if text.isalpha() else float(text)


def limit(text: str) -> float:
    """Read a finite number from 0 up. argparse shows this function's name for any other."""
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def size(text: str) -> float:
    """Read a size as bytes. A `b` is a byte in either case, since no file is measured in bits."""
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).replace("b", "B") or "B"
    try:
        scale = bitmath.parse_string(f"1 {unit}", system=bitmath.SI, strict=False)
        return limit(number) * float(scale.bytes)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write {_SIZES}") from None
