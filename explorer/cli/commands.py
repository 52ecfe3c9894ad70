"""The commands that take a target. Each is given its parsed flags, and returns the exit status."""

import argparse
import dataclasses
import json
import os
import sys
import webbrowser
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from explorer.analysis import gate, summary
from explorer.analysis.claims import claims
from explorer.analysis.headline import headline
from explorer.analysis.optimization import TrialRow, trial_rows
from explorer.analysis.pairing import Pairing
from explorer.analysis.selective_build import selective_build
from explorer.analysis.tables import TABLES
from explorer.analysis.tables.rows import as_records
from explorer.api import comparing, optimizing, reducing
from explorer.api.run import Run, load
from explorer.api.shown import Shown
from explorer.arguments.declared import flags_of
from explorer.cli.flags import Given, given_by
from explorer.cli.outputs import Output, destinations, output, paths_of, with_pte_checked
from explorer.cli.targets import called_on, files_of, is_saved_run, run_of, suited_to
from explorer.errors import MissingFile, WrongValue
from explorer.pipeline.preparing import is_pte
from explorer.util.files import is_unedited, real_path, write_atomically
from explorer.views import markdown
from explorer.views.static import printable

INTERRUPTED = 130
# Each figure that `check` can hold to a limit, with the flag's name in the parsed command line.
_LIMITS = {
    "cpu_ops": "max_cpu_ops", "partitions": "max_partitions", "file_bytes": "max_size",
    "arena_bytes": "max_arena", "max_abs_error": "max_error", "sqnr_db": "min_sqnr_db",
    "metric": "min_metric", "kl": "max_kl", "cycles": "max_cycles", "sram_bytes": "max_sram",
}  # fmt: skip


def write(run: Run, page: Output | None, saved: Output | None, flags: argparse.Namespace) -> None:
    """Write the saved run and the report, where each is wanted."""
    _write_one(run.save, saved, flags)
    _write_one(run.to_html, page, flags)


def _write_one(
    method: Callable[..., Path], to: Output | None, flags: argparse.Namespace
) -> Path | None:
    return to.write(lambda path: method(path, source=not flags.no_source)) if to else None


def summary_of(result: Shown, flags: argparse.Namespace) -> str:
    """The result as text or Markdown, as the flags ask."""
    shown = result._for_sharing(not flags.no_source)
    return shown.to_markdown() if flags.markdown else repr(shown)


def status_of(run: Run) -> int:
    """The exit status for a run: 0, 1 if a stage failed, or 130 after Ctrl-C."""
    record = run._index.record
    return INTERRUPTED if record.interrupted else int(bool(record.stages_that_are("failed")))


def _given_for_target(flags: argparse.Namespace, thresholds: Collection[str] = ()) -> Given:
    """The typed arguments. A saved run takes none but the `thresholds` that it is judged by."""
    given = given_by(flags)
    if is_saved_run(flags.target):
        for each in flags_of(flags.command):
            if each.name in given and each.name not in thresholds:
                raise WrongValue(f"{'/'.join(each.flag_names)} cannot change a saved run")
    return given


def _given_for_a_model(flags: argparse.Namespace) -> Given:
    """The typed arguments of a command that must lower its target again."""
    if is_saved_run(flags.target) or is_pte(flags.target):
        kind = "a .pte" if is_pte(flags.target) else "a saved run"
        raise WrongValue(f"{flags.command} lowers the model, which {kind} does not hold")
    return given_by(flags)


def _files_read(given: Given, *targets: str) -> list[Path]:
    """The files that no output may replace."""
    weights = map(real_path, given.get("data", ()))
    return [*(file for target in targets for file in files_of(target)), *weights]


def _script_output(flags: argparse.Namespace, given: Given, taken: list[Path]) -> Output | None:
    """The output of `--script`, which may not replace a file that the script itself will read."""
    functions = (e.name for e in flags_of(flags.command) if e.flag and e.flag.form == "function")
    named = (given[name] for name in functions if name in given and not given[name].isidentifier())
    read = [*taken, *_files_read(given, *named), *filter(None, map(given.get, ("pte", "text")))]
    return output("--script", flags.script, None, is_unedited, read)


def demo(flags: argparse.Namespace) -> int:
    """Lower a sample model, write its report, and open that in a browser."""
    page, saved = destinations(flags, "demo.html")
    given = with_pte_checked(given_by(flags), paths_of(page, saved))
    run = run_of(f"explorer.samples:{flags.sample}", given)
    print(summary_of(run, flags))
    _write_one(run.save, saved, flags)
    written = _write_one(run.to_html, page, flags)
    # With no display, `webbrowser` would start a text browser and wait for it.
    has_browser = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if written and has_browser and not flags.no_open:
        webbrowser.open(written.as_uri())
    return status_of(run)


def report(flags: argparse.Namespace) -> int:
    """Write a target's report, and print its summary."""
    given = _given_for_target(flags)
    dumps = [real_path(flags.etdump)] if flags.etdump else []
    if dumps and not dumps[0].is_file():
        raise MissingFile(f"there is no file at {flags.etdump}")
    inputs = [*_files_read(given, flags.target), *dumps]
    page, saved = destinations(flags, "report.html", inputs)
    taken = [*inputs, *paths_of(page, saved)]
    given = with_pte_checked(given, taken)
    if flags.script and is_pte(flags.target):
        raise WrongValue("--script writes how a model is lowered, which a .pte does not hold")
    script = _script_output(flags, given, taken)
    run = run_of(flags.target, given, script.path if script else None)
    if dumps and not run.failure:
        run = run.with_etdump(dumps[0], time_scale=flags.time_scale)
    write(run, page, saved, flags)
    if script:
        script.write(lambda path: write_atomically(path, run.script().encode()))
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
        **_tables(run, "requirements", "texts", "token_times"),
        "benchmarks": _without_samples(TABLES["benchmarks"].records(run._index)),
    }


def _without_samples(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in row.items() if key != "sample_times"} for row in rows]


def _tables(run: Run, *names: str) -> dict[str, list[dict[str, Any]]]:
    return {name: TABLES[name].records(run._index) for name in names}


def compare(flags: argparse.Namespace) -> int:
    """Write and print the comparison of two targets. Each gets the flags that apply to it."""
    given, targets = given_by(flags), (flags.a, flags.b)
    page, _ = destinations(flags, "comparison.html", _files_read(given, *targets))
    saved = {target: load(target) for target in targets if is_saved_run(target)}
    result = comparing.compare(
        *(saved.get(target) or run_of(target, suited_to(target, given)) for target in targets)
    )
    print(summary_of(result, flags))
    _write_one(result.to_html, page, flags)
    return max(
        (status_of(run) for run in (result.a, result.b) if run not in saved.values()), default=0
    )


def check(flags: argparse.Namespace) -> int:
    """Hold a target to the limits and to the baseline, and print each check."""
    given = _given_for_target(flags, thresholds=_LIMITS.values())
    if flags.latency and not flags.baseline:
        raise WrongValue("--latency needs --baseline")
    inputs = _files_read(given, flags.target)
    inputs += [real_path(flags.baseline)] if flags.baseline else []
    page, saved = destinations(flags, None, inputs)
    given = with_pte_checked(given, [*inputs, *paths_of(page, saved)])
    given.setdefault("until", "benchmark" if flags.latency else "verify")
    baseline = _baseline(flags.baseline, given)._index if flags.baseline else None
    if baseline and not is_pte(flags.target):
        given.setdefault("backend", baseline.record.contender)
    run = run_of(flags.target, given)
    write(run, page, saved, flags)
    limits = {
        figure: limit
        for figure, flag in _LIMITS.items()
        if (limit := getattr(flags, flag)) is not None
    }
    shown = run._for_sharing(not flags.no_source)
    timed = Pairing(baseline, run._index) if baseline and flags.latency else None
    if timed and flags.no_source:
        timed = timed.without_source()
    results = list(gate.results(shown._index, limits, baseline, timed=timed))
    passed = all(result.ok for result in results)
    if flags.json:
        checks = [dataclasses.asdict(each) for each in results]
        verdict = {"ok": passed, "checks": checks, **_tables(shown, "claims", "gaps")}
        print(json.dumps({**verdict, "device": shown.info["device"]}, indent=2))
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


def _baseline(path: str, given: Given) -> Run:
    """Open a saved run, or a `.pte` with the weights beside it: `--data` is the target's."""
    return run_of(path, suited_to(path, given) | {"data": ()}) if is_pte(path) else load(path)


def _check_lines(run: Run, results: list[gate.Result]) -> Iterator[str]:
    """A line for each check; then one for each claim that is not a yes and has no check."""
    for result in results:
        yield f"{'ok  ' if result.ok else 'FAIL'}  {result.check}: {result.detail}"
    checked = {result.check for result in results}
    for claim in claims(run._index).values():
        if claim.status != "yes" and claim.claim not in checked and not run.failure:
            lead = "not checked: " if claim.status == "unchecked" else ""
            yield f"--    {claim.claim}: {lead}{claim.detail}"


def optimize(flags: argparse.Namespace) -> int:
    """Search for the best fixes, and write the search's report and the best program's files."""
    given, taken = _given_for_a_model(flags), files_of(flags.target)
    page, saved = destinations(flags, "optimized.html", taken)
    taken += paths_of(page, saved)
    given = with_pte_checked(given, taken)
    script = _script_output(flags, given, taken)
    result = called_on(optimizing.optimize, flags.target, given, script.path if script else None)
    _write_one(result.to_html, page, flags)
    if result.best:
        _write_one(result.best.save, saved, flags)
        if script:
            script.write(lambda path: write_atomically(path, result.script().encode()))
    if flags.json:
        shown = result._for_sharing(not flags.no_source)
        trials = as_records(TrialRow, trial_rows(shown._search))
        fixes = shown.best and shown.best.info["fixes"]
        found = {"verdict": shown.verdict, "fixes": fixes, "trials": trials}
        needs = _tables(shown.best, "requirements") if shown.best else {"requirements": None}
        print(json.dumps({**found, **needs, "device": shown.baseline.info["device"]}, indent=2))
    else:
        print(summary_of(result, flags))
    return INTERRUPTED if result._search.ending == "interrupted" else int(not result.best)


def reduce(flags: argparse.Namespace) -> int:
    """Write a script that reproduces the target's failure. The status is 0 if that is confirmed."""
    given, taken = _given_for_a_model(flags), files_of(flags.target)
    script = output("--output", flags.output, "repro.py", is_unedited, taken)
    given = with_pte_checked(given, [*taken, *paths_of(script)])
    result = called_on(reducing.reduce, flags.target, given)
    if script and result.script:
        script.write(result.save)
    index = result.original._index
    if flags.json:
        names = ("verdict", "confirmed", "own_tensors", "script")
        found = {name: getattr(result, name) for name in names}
        print(json.dumps({**found, "ops": TABLES["reduction"].records(index)}, indent=2))
    else:
        print(result.to_markdown() if flags.markdown else result)
    return INTERRUPTED if index.record.interrupted else int(not result.confirmed)


def operators(flags: argparse.Namespace) -> int:
    """Print the kernels that a target's program needs, or the CMake flags that select them."""
    given = _given_for_target(flags)
    given = with_pte_checked(given, _files_read(given, flags.target))
    run = run_of(flags.target, given | {"until": "emit"})
    if run._index.record.program is None:
        print(run, file=sys.stderr)
        return status_of(run) or 1
    build = selective_build(run._index)
    print(printable(build.flags if flags.cmake else build.operator_list))
    rest = f"The build also needs {' '.join(build.other_flags)}; --cmake prints every flag."
    for line in build.notes if flags.cmake else (rest, *build.notes):
        print(printable(line), file=sys.stderr)
    return 0
