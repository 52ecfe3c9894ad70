"""`demo`, `report`, `compare` and `check`."""

import argparse
import dataclasses
import json
import os
import sys
import webbrowser
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from explorer.analysis import gate, summary
from explorer.analysis.claims import claims
from explorer.analysis.headline import headline
from explorer.analysis.tables import TABLES
from explorer.analysis.tables.program import operator_list
from explorer.api import comparing
from explorer.api.run import Run, load
from explorer.api.shown import Shown
from explorer.cli.targets import files_of, run_of
from explorer.errors import MissingFile, WrongValue
from explorer.pipeline.preparing import is_pte
from explorer.record.files import check_writable, real_path
from explorer.views import markdown
from explorer.views.static import printable

INTERRUPTED = 130
_LOWERING_FLAGS = (
    "backend", "until", "option", "fix", "skip_pass", "quantize", "calibration", "check_inputs",
    "reference", "metric", "calls", "constant_method", "title", "length", "layers",
    "inputs", "data",
)  # fmt: skip
_LIMITS = {
    "cpu_ops": "max_cpu_ops", "partitions": "max_partitions", "file_bytes": "max_size",
    "arena_bytes": "max_arena", "max_abs_error": "max_error", "sqnr_db": "min_sqnr",
}  # fmt: skip


def destinations(
    flags: argparse.Namespace, default: str | None, inputs: Iterable[Path] = ()
) -> tuple[Path | None, Path | None]:
    """The report's and the saved run's paths, checked before any slow work."""
    taken = list(inputs)
    named = {"--output": flags.output or default, "--save": getattr(flags, "save", None)}
    found: list[Path | None] = []
    for flag, path in named.items():
        # Which files a model's code imports is not known until it has run.
        if path and real_path(path).suffix == ".py" and real_path(path).exists():
            taken.append(real_path(path))
        found.append(check_writable(path, flag, taken).absolute() if path else None)
        taken += filter(None, found[-1:])
    return found[0], found[1]


def write(run: Run, page: Path | None, saved: Path | None, flags: argparse.Namespace) -> None:
    write_one(run.save, saved, flags)
    write_one(run.to_html, page, flags)


def write_one(method: Callable[..., Path], path: Path | None, flags: argparse.Namespace) -> None:
    if path is None:
        return
    try:
        print(f"Wrote {method(path, source=not flags.no_source)}", file=sys.stderr)
    except OSError as error:
        raise WrongValue(f"{path} could not be written: {error.strerror or error}") from None


def summary_of(result: Shown, flags: argparse.Namespace) -> str:
    return result.to_markdown() if flags.markdown else repr(result)


def status_of(run: Run) -> int:
    record = run._index.record
    return INTERRUPTED if record.interrupted else int(bool(record.stages_that_are("failed")))


def demo(flags: argparse.Namespace) -> int:
    page, saved = destinations(flags, "demo.html")
    run = run_of(f"explorer.samples:{flags.sample}", flags)
    print(summary_of(run, flags))
    write(run, page, saved, flags)
    # With no display, `webbrowser` would start a text browser and wait for it.
    has_browser = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if page and has_browser and not flags.no_open:
        webbrowser.open(page.as_uri())
    return status_of(run)


def _refuse_flags_for_saved_run(flags: argparse.Namespace) -> None:
    given = [name for name in _LOWERING_FLAGS if getattr(flags, name)]
    if flags.command == "report" and flags.min_sqnr is not None:
        given.append("min_sqnr")
    given += (name for name in ("strict", "search_seconds") if getattr(flags, name) is not None)
    if flags.target.endswith(".etrun") and given:
        raise WrongValue(f"--{given[0].replace('_', '-')} cannot change a saved run")


def report(flags: argparse.Namespace) -> int:
    _refuse_flags_for_saved_run(flags)
    dumps = [real_path(flags.etdump)] if flags.etdump else []
    if dumps and not dumps[0].is_file():
        raise MissingFile(f"there is no file at {flags.etdump}")
    inputs = [*files_of(flags.target), *dumps, *map(real_path, flags.data)]
    page, saved = destinations(flags, "report.html", inputs)
    run = run_of(flags.target, flags)
    if dumps and not run.failure:
        run = run.with_etdump(dumps[0], time_scale=flags.time_scale)
    write(run, page, saved, flags)
    shown = run._for_sharing(not flags.no_source)
    print(json.dumps(_as_json(shown), indent=2) if flags.json else summary_of(shown, flags))
    return status_of(run)


def _as_json(run: Run) -> dict[str, Any]:
    return {
        **run.info,
        "verdict": headline(run._index).text,
        "summary": dataclasses.asdict(summary.figures(run._index)),
        "failure": run.failure and dataclasses.asdict(run.failure),
        **_tables(run, "stages", "claims", "gaps", "findings", "accuracy", "state", "steps"),
        "benchmarks": _without_samples(TABLES["benchmarks"].records(run._index)),
    }


def _without_samples(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in row.items() if key != "sample_times"} for row in rows]


def _tables(run: Run, *names: str) -> dict[str, list[dict[str, Any]]]:
    return {name: TABLES[name].records(run._index) for name in names}


def compare(flags: argparse.Namespace) -> int:
    page, _ = destinations(flags, "comparison.html", files_of(flags.a) + files_of(flags.b))
    saved = {target: load(target) for target in (flags.a, flags.b) if target.endswith(".etrun")}
    result = comparing.compare(
        *(saved.get(target) or run_of(target, flags) for target in (flags.a, flags.b))
    )
    print(summary_of(result, flags))
    write_one(result.to_html, page, flags)
    return max(
        (status_of(run) for run in (result.a, result.b) if run not in saved.values()), default=0
    )


def check(flags: argparse.Namespace) -> int:
    _refuse_flags_for_saved_run(flags)
    if flags.latency and not flags.baseline:
        raise WrongValue("--latency needs --baseline")
    inputs = [*files_of(flags.target), *map(real_path, flags.data)] + (
        [real_path(flags.baseline)] if flags.baseline else []
    )
    page, saved = destinations(flags, None, inputs)
    flags.until = flags.until or ("benchmark" if flags.latency else "verify")
    baseline = _baseline(flags)._index if flags.baseline else None
    if baseline and not is_pte(flags.target):
        flags.backend = flags.backend or baseline.record.contender
    run = run_of(flags.target, flags)
    write(run, page, saved, flags)
    limits = {
        figure: limit
        for figure, flag in _LIMITS.items()
        if (limit := getattr(flags, flag)) is not None
    }
    shown = run._for_sharing(not flags.no_source)
    results = list(gate.results(shown._index, limits, baseline, latency=flags.latency))
    passed = all(result.ok for result in results)
    if flags.json:
        checks = [dataclasses.asdict(each) for each in results]
        verdict = {"ok": passed, "checks": checks, **_tables(shown, "claims", "gaps")}
        print(json.dumps(verdict, indent=2))
    elif flags.markdown:
        rows = [("passed" if each.ok else "FAILED", each.check, each.detail) for each in results]
        print(f"## {'Passed' if passed else 'Failed'}\n")
        print(
            markdown.table([("result", "check", "detail"), *rows]), shown.to_markdown(), sep="\n\n"
        )
    else:
        print(*map(printable, _check_lines(shown, results)), sep="\n")
        print("Passed." if passed else "Failed.")
    return INTERRUPTED if run._index.record.interrupted else int(not passed)


def _baseline(flags: argparse.Namespace) -> Run:
    """A `.pte` is opened as it would be to compare it, with the weights that are beside it."""
    if not is_pte(flags.baseline):
        return load(flags.baseline)
    own = argparse.Namespace(**vars(flags) | {"command": "compare", "data": []})
    return run_of(flags.baseline, own)


def operators(flags: argparse.Namespace) -> int:
    flags.until = None
    _refuse_flags_for_saved_run(flags)
    flags.until = "emit"
    run = run_of(flags.target, flags)
    if run._index.record.program is None:
        print(run, file=sys.stderr)
        return status_of(run) or 1
    print(printable(operator_list(run._index)))
    return 0


def _check_lines(run: Run, results: list[gate.Result]) -> Iterator[str]:
    """Each check; then each claim that no check stands for, and that is not a yes."""
    for result in results:
        yield f"{'ok  ' if result.ok else 'FAIL'}  {result.check}: {result.detail}"
    checked = {result.check for result in results}
    for claim in claims(run._index).values():
        if claim.status != "yes" and claim.claim not in checked and not run.failure:
            lead = "not checked: " if claim.status == "unchecked" else ""
            yield f"--    {claim.claim}: {lead}{claim.detail}"
