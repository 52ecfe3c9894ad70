"""The command line's grammar."""

import argparse
import math
import string
from typing import Any

import bitmath

from explorer.arguments import EXTRA_CONTENDERS
from explorer.backends import registry
from explorer.backends.options import typed_value
from explorer.record.quantization import SCHEMES
from explorer.record.run import ALL_STAGES, STAGES

SAMPLES = ("slow_vocoder", "cnn", "transformer_block")
_TARGET = "model.py:build, pkg.mod:build, m.pt2 or m.pte, which run code; or hf:NAME, or r.etrun"
_FUNCTION = "a function of TARGET's file by its name, or other.py:name"
_FUNCTIONS = {
    "--calibration": "it returns or yields the batches for --quantize",
    "--inputs": "it returns the arguments to run a .pte on",
    "--check-inputs": "it returns a list of further inputs to verify",
    "--calls": "it returns the steps to run in order on one loaded program",
    "--reference": "it builds the float form of a quantised TARGET, or the model of a .pte",
}
_SIZES = "2500000, 100B, 2.5MB or 2.5M (powers of 1000), or 25 MiB (powers of 1024)"


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, typed_value(value)


def _time_scale(text: str) -> str | float:
    return text if text.isalpha() else float(text)


def limit(text: str) -> float:
    """A count or an error. These suffixes were released for every limit; a bare `m` is unclear."""
    return size(text) if text.lower().endswith(("kb", "mb", "gb")) else _number(text)


def decibels(text: str) -> float:
    return _number(text.lower().removesuffix("db"))


def score(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _number(text: str) -> float:
    value = float(text)
    if not 0 <= value < float("inf"):
        raise ValueError(text)
    return value


def size(text: str) -> float:
    """In bytes. A `b` is a byte in either case, since no file is measured in bits."""
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).replace("b", "B") or "B"
    try:
        scale = bitmath.parse_string(f"1 {unit}", system=bitmath.SI, strict=False)
        return _number(number) * float(scale.bytes)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write {_SIZES}") from None


def _lowering_flags(command: argparse.ArgumentParser, *, stops_early: bool = True) -> None:
    command.add_argument(
        "--backend",
        metavar="B",
        help=f"{', '.join(registry.installed())}, or several joined by +; default xnnpack",
    )
    if stops_early:
        command.add_argument(
            "--until",
            type=str.lower,
            choices=ALL_STAGES,
            metavar="S",
            help=f"the last stage to run: {', '.join(ALL_STAGES)}",
        )
    command.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a backend's option; with several backends, BACKEND.NAME=VALUE",
    )
    command.add_argument("--fix", action="append", default=[], help="a fix named by a finding")
    command.add_argument(
        "--skip-pass",
        action="append",
        default=[],
        metavar="NAME",
        help="a pass of the backend's preprocess to leave out",
    )
    command.add_argument(
        "--quantize", type=str.lower, choices=SCHEMES, metavar="Q", help=", ".join(SCHEMES)
    )
    for flag, purpose in _FUNCTIONS.items():
        command.add_argument(flag, metavar="F", help=f"{purpose}; {_FUNCTION}")
    _judging_flags(command)
    command.add_argument(
        "--strict", action=argparse.BooleanOptionalAction, help="the mode of torch.export"
    )
    command.add_argument(
        "--constant-method",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a method of the program that returns this value",
    )
    command.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="w.ptd",
        help="weights of a .pte; by default, those beside it",
    )
    command.add_argument("--title", help="the run's name")
    command.add_argument(
        "--length", type=int, metavar="N", help="for hf:NAME, the input's tokens or seconds"
    )
    command.add_argument("--layers", type=int, metavar="N", help="for hf:NAME, the layers to keep")


def _judging_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--search-seconds",
        type=limit,
        metavar="SECONDS",
        help="for cutting the graph down to place a failure; default 60, and 600 for reduce",
    )
    command.add_argument(
        "--metric",
        metavar="F",
        help=f"top1, or what scores the float outputs and the quantised ones: {_FUNCTION}",
    )
    command.add_argument(
        "--min-metric", type=score, metavar="X", help="the score that the accuracy claim needs"
    )
    command.add_argument(
        "--min-sqnr",
        type=decibels,
        metavar="DB",
        help="the SQNR against float that is needed, by default 20; it lets optimize quantise",
    )


def _running_flags(command: argparse.ArgumentParser, *, times: bool = True) -> None:
    command.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for one call of the program; default 120"
    )
    command.add_argument(
        "--threads", type=int, metavar="N", help="for the program and eager; default torch's count"
    )
    command.add_argument(
        "--tolerance",
        type=float,
        nargs=2,
        metavar=("RTOL", "ATOL"),
        help="in place of those chosen from the dtype and scale",
    )
    command.add_argument(
        "--generated-inputs",
        type=int,
        metavar="N",
        help="further inputs that verify makes up; default 3, and 0 makes none",
    )
    if not times:
        return
    command.add_argument(
        "--benchmark-seconds",
        type=float,
        metavar="SECONDS",
        help="for the timed rounds of each method; default 2",
    )
    command.add_argument(
        "--contenders",
        action="append",
        choices=EXTRA_CONTENDERS,
        help="also time this; it can be repeated",
    )
    command.add_argument(
        "--profile", action=argparse.BooleanOptionalAction, help="time each op; on by default"
    )


def _output_flags(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("-o", "--output", metavar="r.html", help=f"the report; default {default}")
    command.add_argument("--save", metavar="r.etrun", help="also save the run")
    command.add_argument(
        "--no-source", action="store_true", help="leave source text and folders out of all output"
    )


def _printing_flags(command: argparse.ArgumentParser, as_json: str = "") -> None:
    forms = command.add_mutually_exclusive_group()
    if as_json:
        forms.add_argument("--json", action="store_true", help=f"print {as_json} as JSON")
    forms.add_argument("--markdown", action="store_true", help="print the summary as Markdown")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="et-explorer", description="Step through a model's compilation for ExecuTorch."
    )
    commands = top.add_subparsers(dest="command", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    demo = add("demo", "Lower a sample model, and open its report.")
    demo.add_argument("sample", nargs="?", choices=SAMPLES, default=SAMPLES[0])
    demo.add_argument("--no-open", action="store_true", help="do not open a browser")
    _printing_flags(demo)
    _lowering_flags(demo)
    _running_flags(demo)
    _output_flags(demo, "demo.html")

    report = add("report", "Lower a model, and write its report.")
    report.add_argument("target", metavar="TARGET", help=_TARGET)
    _printing_flags(report, "the verdict, claims and findings")
    report.add_argument("--etdump", metavar="FILE", help="take op times from a device's ETDump")
    report.add_argument(
        "--time-scale",
        type=_time_scale,
        default="ns",
        metavar="T",
        help="the dump's tick: ns, us, ms, s, or the clock's rate in hertz; default ns",
    )
    report.add_argument("--pte", metavar="m.pte", help="write the program")
    _lowering_flags(report)
    _running_flags(report)
    _output_flags(report, "report.html")

    watch = add("watch", "Run an export script unmodified, and report on each lowering in it.")
    watch.add_argument(
        "--until", type=str.lower, choices=STAGES[-3:], help="leave out the stages after this one"
    )
    _printing_flags(watch)
    _judging_flags(watch)
    _running_flags(watch)
    _output_flags(watch, "report.html; further lowerings go to report-2.html and so on")
    watch.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        metavar="module",
        help="run a module, as python -m does",
    )
    watch.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    compare = add("compare", "Report on what changed from one run to another.")
    compare.add_argument("a", metavar="A", help=_TARGET)
    compare.add_argument("b", metavar="B")
    compare.add_argument(
        "-o", "--output", metavar="r.html", help="the report; default comparison.html"
    )
    compare.add_argument(
        "--no-source", action="store_true", help="leave source text and folders out"
    )
    _printing_flags(compare)
    _lowering_flags(compare)
    _running_flags(compare)

    check = add("check", "Fail on a threshold, or on a regression against a saved run.")
    check.add_argument("target", metavar="TARGET", help=_TARGET)
    check.add_argument(
        "--baseline", metavar="r.etrun", help="or a .pte; it also gives the default backend"
    )
    check.add_argument("--max-cpu-ops", type=limit, metavar="N")
    check.add_argument("--max-partitions", type=limit, metavar="N")
    check.add_argument(
        "--max-size",
        type=size,
        metavar="BYTES",
        help="of the .pte and any .ptd; 25MB and 25MiB work",
    )
    check.add_argument("--max-arena", type=size, metavar="BYTES")
    check.add_argument(
        "--max-error", type=limit, metavar="E", help="the largest absolute error against eager"
    )
    check.add_argument(
        "--latency", action="store_true", help="also fail if slower than the baseline, beyond noise"
    )
    _printing_flags(check, "the verdict")
    _lowering_flags(check)
    _running_flags(check)
    _output_flags(check, "none")

    optimize = add("optimize", "Try the fixes that apply, and keep those that prove a gain.")
    optimize.add_argument(
        "target", metavar="TARGET", help="model.py:build, pkg.mod:build, m.pt2 or hf:NAME"
    )
    optimize.add_argument(
        "--budget", type=limit, default=600, metavar="SECONDS", help="default 600"
    )
    optimize.add_argument("--pte", metavar="m.pte", help="write the best program")
    optimize.add_argument("--script", metavar="lower.py", help="write the code that makes it")
    _printing_flags(optimize, "the trials")
    _lowering_flags(optimize, stops_early=False)
    _running_flags(optimize)
    _output_flags(optimize, "optimized.html")

    reduce = add("reduce", "Cut a failing model down to a short script for a bug report.")
    reduce.add_argument(
        "target", metavar="TARGET", help="model.py:build, pkg.mod:build, m.pt2 or hf:NAME"
    )
    reduce.add_argument(
        "-o",
        "--output",
        metavar="repro.py",
        help="the script; default repro.py",
    )
    _printing_flags(reduce, "the result")
    _lowering_flags(reduce)
    _running_flags(reduce, times=False)

    operators = add("operators", "Print the kernels that a program needs, for a selective build.")
    operators.add_argument("target", metavar="TARGET", help=_TARGET)
    operators.add_argument(
        "--cmake", action="store_true", help="print all of CMake's flags, and not only the list"
    )
    _lowering_flags(operators, stops_early=False)

    add("doctor", "Say what works on this machine, and how to get the rest.")
    return top
