"""Writes the smallest failing fragment as a script, and runs the script to confirm it."""

import dataclasses
import functools
import linecache
import platform
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from explorer.arguments import Settings
from explorer.capture.log_capture import silenced
from explorer.devices.device import RunFailed, RunTimedOut
from explorer.devices.host.worker import Worker
from explorer.diagnose import reduction
from explorer.diagnose.attempts import Attempts, for_an_experiment, without_numbers, workload_in
from explorer.diagnose.case import Case, Lower
from explorer.diagnose.fragment import Fragment, Written, exactly, random_like
from explorer.measure.call_check import first_wrong
from explorer.recipe.recipe import Recipe
from explorer.recipe.script import lower_function
from explorer.recipe.writer import Writer
from explorer.record.run import Failure, Record
from explorer.util import units
from explorer.util.tempfiles import temporary_folder

# For importing torch and lowering, beyond the time that a call may take.
_LOWERING_SECONDS = 300
_EXPECTED_LENGTH = 50
_ERRORS_NAME = re.compile(r"^\w+(?: \(0x\w+\))?: ")
_RAISING_LINE = re.compile(r"^ +((?:assert|raise) .*)$", re.MULTILINE)
# What the script prints for each kind of failure that the explorer words itself.
_EXPECTED_OUTPUT = {
    "wrong_numbers": "assert_close",
    "missing_kernel": "Missing operator",
    "missing_out_variant": "Missing out variants",
    "missing_fallback": "fallback kernels",
}
_FILE = "<reproducer>"
_WIDTH = 96


@dataclass(frozen=True)
class Reproducer:
    """A script that fails as a run did.

    Attributes:
        record: The run of the script's small model.
        own_tensors: The names of the script's tensors that are the user's, or computed from theirs.
        doubt: Why running the script did not confirm the failure, or None if it did.
    """

    script: str
    record: Record
    own_tensors: tuple[str, ...]
    doubt: str | None


@dataclass(frozen=True)
class _Lowering:
    """The parts of a script that lower `program` and check it."""

    imports: list[str]
    definitions: list[str]
    check: list[str]


def reproduce(case: Case, explore: Lower) -> Reproducer | None:
    """Write a script that fails as the run did, or return None if no fragment of the graph does.

    `explore` makes the small model's whole run, with its diagnosis and fixes.
    """
    failure = case.record.failure
    assert failure is not None
    attempts = Attempts(case, failure)
    with case.stages.working(failure.stage, "cutting the graph down"):
        smallest = reduction.reduce(case, attempts)
        return _ScriptWriter(case, explore, attempts, failure, smallest).run() if smallest else None


class _ScriptWriter:
    """Simplifies a failing fragment and its recipe, and writes and confirms the script."""

    def __init__(
        self,
        case: Case,
        explore: Lower,
        attempts: Attempts,
        failure: Failure,
        smallest: reduction.Smallest,
    ) -> None:
        self._case, self._attempts, self._failure = case, attempts, failure
        self._method, self._fragment = smallest.method, smallest.fragment
        self._recipe, self._explore = attempts.recipe, explore
        self._own: Collection[str] = list(self._fragment.tensors)

    def run(self) -> Reproducer:
        stages, stage = self._case.stages, self._failure.stage
        stages.begin(stage, "leaving out what the failure does not need")
        self._simplify()
        stages.begin(stage, "running the small model")
        record = self._explored(self._script(self._lowering(None)))
        stages.begin(stage, "running the script")
        tried = []
        for text in map(self._script, self._lowerings(record)):
            doubt = why_unconfirmed(text, record, self._case.settings)
            tried.append(Reproducer(text, record, tuple(self._own), doubt))
            if doubt is None:
                return tried[-1]
        return tried[0]

    def _fails(self, fragment: Fragment, recipe: Recipe, own: Collection[str]) -> bool:
        record = self._attempts.on_fragment(self._method, fragment, own, recipe)
        return self._attempts.fails_alike(record)

    def _simplify(self) -> None:
        for simpler in _simplifications():
            recipe = simpler(self._recipe)
            if recipe != self._recipe and self._fails(self._fragment, recipe, self._own):
                self._recipe = recipe
        if any(self._fragment.axes.values()):
            fixed = dataclasses.replace(self._fragment, axes={n: {} for n in self._fragment.axes})
            if self._fails(fixed, self._recipe, self._own):
                self._fragment = fixed
        deadline = time.monotonic() + self._case.settings.search_seconds

        def suffice(own: Collection[str]) -> bool:
            return time.monotonic() < deadline and self._fails(self._fragment, self._recipe, own)

        # Weights come first, so that they are the first to be replaced by random values.
        names = sorted(self._own, key=lambda name: name not in self._fragment.stored)
        self._own = [] if suffice([]) else reduction.fewest(names, suffice)

    def _lowerings(self, small: Record) -> Iterator[_Lowering]:
        """The ways for the script to lower its model, starting with any that needs no explorer."""
        for choice in self._recipe.choices:
            if call := choice.backend.run_without_explorer(choice.options):
                writer = Writer()
                running = f"actual = {writer.source(call)}(program, inputs)"
                yield _Lowering(
                    list(writer.imports), list(writer.definitions), [running, *_comparison(small)]
                )
        yield self._lowering(small)

    def _lowering(self, small: Record | None) -> _Lowering:
        """The code that lowers the program and checks it.

        The check depends on how the `small` model's run failed. With None, nothing is lowered or
        checked.
        """
        writer = Writer(makes_objects=True)
        lower = lower_function(self._recipe, [self._method], writer)
        definitions, lines = (
            [*writer.definitions, lower],
            [*writer.imports, *writer.kernel_imports()],
        )
        given = "program" if self._method == "forward" else f"{{{self._method!r}: program}}"
        check = [f"emitted = lower({given})"]
        if self._failure.stage == "verify":
            lines.append("from executorch.runtime import Runtime")
            # By name alone, since the script is for sharing.
            if names := [path.name for path in self._case.settings.library_paths]:
                lines += ["import ctypes", "import os"]
                check += ["# Put each library, or a link to it, in the working folder."]
                check += [f"ctypes.CDLL(os.path.realpath({name!r}))" for name in names]
            check += [
                "loaded = Runtime.get().load_program(emitted.buffer)",
                f"method = loaded.load_method({self._method!r})",
                "actual = method.execute([each.clone() for each in inputs])",
            ]
        return _Lowering(lines, definitions, [*check, *_comparison(small)] if small else [])

    def _script(self, lowering: _Lowering) -> str:
        fragment, written = self._fragment, _keeping(self._own)
        main = "\n".join((fragment.export(written), *lowering.check))
        code = "\n\n\n".join(
            (fragment.module(written), *map(str.strip, lowering.definitions), main)
        )
        needed = [*fragment.imports, *lowering.imports, *["import base64"] * ("base64." in code)]
        # Kernels are registered by libraries that must be loaded in their order, and last.
        imports = sorted(
            dict.fromkeys(needed), key=lambda line: ("#" in line, line.startswith("from"))
        )
        return "\n".join((f"{self._header(imports)}\n", *imports, "\n", code, ""))

    def _header(self, imports: list[str]) -> str:
        record, failure = self._case.record, self._failure
        versions = (f"{name} {record.versions.get(name)}" for name in ("executorch", "torch"))
        system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        what = f"{failure.stage} fails in {failure.step}: {failure.message.splitlines()[0]}"
        if failure.kind == "wrong_numbers":
            after = f", from {failure.step} on" if failure.cause == "faulty_pass" else ""
            what = f"The lowered program's results differ from eager's{after}."
        data = "This script holds no weights or inputs of the original model."
        if self._own:
            data = (
                "The failure needs real values, so this script holds these tensors from the "
                f"original model and its inputs: {', '.join(self._own)}."
            )
        paragraphs = [what, data, f"Seen with {', '.join(versions)}, {system}."]
        if (device := record.device) and failure.stage == "verify":
            paragraphs.append(f"It ran on {device.system} ({device.cpu}), in {device.runner}.")
        if any(line.startswith("from explorer") for line in imports):
            paragraphs.append("This script needs executorch-explorer.")
        return "\n#\n".join(
            textwrap.fill(each, _WIDTH, initial_indent="# ", subsequent_indent="# ")
            for each in paragraphs
        )

    def _explored(self, text: str) -> Record:
        """Explore the script's own model, so that the record's source lines are the script's."""
        names: dict[str, Any] = {"__name__": "reproducer"}
        linecache.cache[_FILE] = (len(text), None, text.splitlines(keepends=True), _FILE)
        with silenced():
            exec(compile(text, _FILE, "exec"), names)
        workload = workload_in(names, self._method)
        workload.title = f"{self._case.record.title}, reduced"
        # This run's searches get the default time, and not the longer time of `reduce`.
        settings = for_an_experiment(self._case.settings, Settings.search_seconds, 0)
        record = self._explore(workload, self._recipe, "verify", settings)
        if record.interrupted:
            raise KeyboardInterrupt
        return record


def _with_own_partitioners(recipe: Recipe) -> Recipe:
    choices = (dataclasses.replace(each, given=None) for each in recipe.choices)
    return dataclasses.replace(recipe, choices=tuple(choices))


def _without(**fields: Any) -> Callable[[Recipe], Recipe]:
    return lambda recipe: dataclasses.replace(recipe, **fields)


def _simplifications() -> Iterator[Callable[[Recipe], Recipe]]:
    """Ways to drop a part of a recipe, each of which is kept if the failure remains."""
    yield lambda recipe: recipe.without_delegates() if recipe.names else recipe
    yield _with_own_partitioners
    yield _without(transform_passes=None)
    yield _without(compile_config=None)
    yield _without(backend_config=None)
    yield _without(entry_extras=())
    yield _without(skipped_passes=())


def _keeping(own: Collection[str]) -> Written:
    def written(name: str, tensor: torch.Tensor) -> str:
        return exactly(tensor) if name in own else random_like(tensor)

    return written


def _comparison(small: Record) -> list[str]:
    """The script's lines that compare the outputs with eager's, if the failure is wrong numbers."""
    if not (small.failure and small.failure.kind == "wrong_numbers"):
        return []
    wrong = first_wrong((*small.checks, *small.simulated_checks))
    error = wrong.max_abs_error if wrong else None
    lines = ["expected = model(*inputs)"]
    if error:
        lines.append(f"# The error was {units.number(error)}. The tolerance is a quarter of that.")
    tolerance = f", rtol=0, atol={error / 4:.2g}" if error else ""
    compared = "actual[-len(expected) :], expected"
    return [*lines, f"torch.testing.assert_close({compared}{tolerance}, equal_nan=True)"]


def why_unconfirmed(script: str, small: Record, settings: Settings) -> str | None:
    """Run the script, and say why it did not fail as the `small` run did; or None if it did."""
    if (failure := small.failure) is None:
        return "the small model did not fail when it was run again"
    if small.is_wrong_in_simulation:
        return "no runtime here has its backend, so the failure was seen only in simulation"
    # A worker starts it, since whatever a worker starts is ended with this process.
    with temporary_folder() as folder, Worker(settings.timeout + _LOWERING_SECONDS) as worker:
        (folder / "repro.py").write_text(script, encoding="utf-8")
        for path in settings.library_paths:
            (folder / path.name).symlink_to(path)
        run = functools.partial(
            subprocess.run, cwd=folder, capture_output=True, text=True, errors="replace"
        )
        try:
            done = worker.call(run, [sys.executable, "repro.py"])
        except RunTimedOut:
            return None if failure.cause == "hung" else "it did not finish in time"
        except RunFailed as error:
            return f"it could not be run: {error}"
    if not done.returncode:
        only_there = ", in this machine's Python runtime: it may fail only on the device"
        return f"it ran without failing{only_there if small.device else ''}"
    was_killed = done.returncode < 0 and failure.signal
    if was_killed or _expected_output(failure) in without_numbers(done.stdout + done.stderr):
        return None
    last_words = done.stderr.strip().rpartition("\n")[2]
    return f"it failed in another way: {last_words}"


def _expected_output(failure: Failure) -> str:
    """Text that the script must print for its failure to count as this one."""
    headline = failure.message.partition("\n")[0]
    # An error with no message is described by its line of code, which any traceback prints too.
    code = (line for line in _RAISING_LINE.findall(failure.traceback) if line in headline)
    said = next(code, None) or _ERRORS_NAME.sub("", headline)
    return _EXPECTED_OUTPUT.get(failure.kind) or without_numbers(said)[:_EXPECTED_LENGTH]
