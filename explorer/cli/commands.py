"""`demo`, `report`, `compare`, `check` and `operators`."""

import argparse
import dataclasses
import json
import os
import sys
import webbrowser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from explorer.analysis import gate, summary
from explorer.analysis.claims import claims
from explorer.analysis.headline import headline
from explorer.analysis.selective_build import selective_build
from explorer.analysis.tables import TABLES
from explorer.api import comparing
from explorer.api.run import Run, load
from explorer.api.shown import Shown
from explorer.cli.outputs import Output, destinations, paths_of, program_path
from explorer.cli.targets import SETTINGS, files_of, run_of
from explorer.errors import MissingFile, WrongValue
from explorer.pipeline.preparing import is_pte
from explorer.util.files import real_path
from explorer.views import markdown
from explorer.views.static import printable

INTERRUPTED = 130
_LOWERING_FLAGS = (
    "backend", "until", "option", "fix", "skip_pass", "quantize", "calibration", "check_inputs",
    "reference", "metric", "calls", "constant_method", "title", "length", "layers",
    "inputs", "data", "pte",
)  # fmt: skip
# `check` holds a saved run to these.
_THRESHOLDS = ("min_sqnr", "min_metric")
_LIMITS = {
    "cpu_ops": "max_cpu_ops", "partitions": "max_partitions", "file_bytes": "max_size",
    "arena_bytes": "max_arena", "max_abs_error": "max_error", "sqnr_db": "min_sqnr",
    "metric": "min_metric",
}  # fmt: skip


def write(run: Run, page: Output | None, saved: Output | None, flags: argparse.Namespace) -> None:
    write_one(run.save, saved, flags)
    write_one(run.to_html, page, flags)


def write_one(
    method: Callable[..., Path], output: Output | None, flags: argparse.Namespace
) -> Path | None:
    return output.write(lambda path: method(path, source=not flags.no_source)) if output else None


def summary_of(result: Shown, flags: argparse.Namespace) -> str:
    shown = result._for_sharing(not flags.no_source)
    return shown.to_markdown() if flags.markdown else repr(shown)


def status_of(run: Run) -> int:
    record = run._index.record
    return INTERRUPTED if record.interrupted else int(bool(record.stages_that_are("failed")))


def demo(flags: argparse.Namespace) -> int:
    page, saved = destinations(flags, "demo.html")
    run = run_of(f"explorer.samples:{flags.sample}", flags)
    print(summary_of(run, flags))
    write_one(run.save, saved, flags)
    written = write_one(run.to_html, page, flags)
    # With no display, `webbrowser` would start a text browser and wait for it.
    has_browser = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if written and has_browser and not flags.no_open:
        webbrowser.open(written.as_uri())
    return status_of(run)


def _refuse_flags_for_saved_run(flags: argparse.Namespace) -> None:
    given = [name for name in _LOWERING_FLAGS if getattr(flags, name, None)]
    given += (
        name
        for name in ("strict", *SETTINGS)
        if getattr(flags, name, None) is not None
        and not (flags.command == "check" and name in _THRESHOLDS)
    )
    if flags.target.endswith(".etrun") and given:
        raise WrongValue(f"--{given[0].replace('_', '-')} cannot change a saved run")


def report(flags: argparse.Namespace) -> int:
    _refuse_flags_for_saved_run(flags)
    dumps = [real_path(flags.etdump)] if flags.etdump else []
    if dumps and not dumps[0].is_file():
        raise MissingFile(f"there is no file at {flags.etdump}")
    inputs = [*files_of(flags.target), *dumps, *map(real_path, flags.data)]
    page, saved = destinations(flags, "report.html", inputs)
    pte = program_path(flags, [*inputs, *paths_of(page, saved)])
    run = run_of(flags.target, flags, pte=pte)
    if dumps and not run.failure:
        run = run.with_etdump(dumps[0], time_scale=flags.time_scale)
    write(run, page, saved, flags)
    if flags.json:
        print(json.dumps(_as_json(run._for_sharing(not flags.no_source)), indent=2))
    else:
        print(summary_of(run, flags))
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
    build = selective_build(run._index)
    print(printable(build.flags if flags.cmake else build.operator_list))
    rest = f"The build also needs {' '.join(build.other_flags)}; --cmake prints every flag."
    for line in build.notes if flags.cmake else (rest, *build.notes):
        print(printable(line), file=sys.stderr)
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
