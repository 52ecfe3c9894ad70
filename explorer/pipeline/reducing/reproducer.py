"""Writes the smallest failing fragment as a script, with as little of the user's as it needs."""

import dataclasses
import linecache
import platform
import textwrap
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from explorer.capture.noise import silenced
from explorer.pipeline.experiment import Experiment
from explorer.pipeline.harness import Harness
from explorer.pipeline.reducing import confirming, search, tensors
from explorer.pipeline.reducing.attempts import Attempts
from explorer.pipeline.reducing.fragment import Fragment, Written
from explorer.pipeline.settings import Settings
from explorer.pipeline.trial import first_wrong
from explorer.pipeline.workload import Workload
from explorer.recipe.recipe import Recipe
from explorer.recipe.script import Writer, script
from explorer.record import units
from explorer.record.run import Failure, Record

_FILE = "<reproducer>"
_WIDTH = 96


@dataclass(frozen=True)
class Reproducer:
    """A script that fails as a run did.

    Attributes:
        record: The run of the script's model.
        own_tensors: The names of the tensors in it that are the user's, or computed from theirs.
        doubt: Why running it did not confirm the failure; None where it did.
    """

    script: str
    record: Record
    own_tensors: tuple[str, ...]
    doubt: str | None


def reproduce(harness: Harness) -> Reproducer | None:
    """None where the failure is in no fragment. The record's `reduction` says what was tried."""
    failure = harness.record.failure
    assert failure is not None
    attempts = Attempts(harness, failure)
    with harness.stages.working(failure.stage, "cutting the graph down"):
        smallest = search.reduce(harness, attempts)
        return _Writing(harness, attempts, failure, smallest).run() if smallest else None


class _Writing:
    def __init__(
        self, harness: Harness, attempts: Attempts, failure: Failure, smallest: search.Smallest
    ) -> None:
        self._harness, self._attempts, self._failure = harness, attempts, failure
        self._method, self._fragment = smallest.method, smallest.fragment
        self._recipe = attempts.recipe
        self._own: Collection[str] = list(self._fragment.tensors)

    def run(self) -> Reproducer:
        stages, stage = self._harness.stages, self._failure.stage
        stages.begin(stage, "leaving out what the failure does not need")
        self._simplify()
        stages.begin(stage, "running the small model")
        record = self._explored(self._script(self._lowering(None)))
        stages.begin(stage, "running the script")
        tried = []
        for text in map(self._script, self._lowerings(record)):
            doubt = confirming.doubt(text, record, self._harness.settings.timeout)
            tried.append(Reproducer(text, record, tuple(self._own), doubt))
            if doubt is None:
                return tried[-1]
        return tried[0]

    def _fails(self, fragment: Fragment, recipe: Recipe, own: Collection[str]) -> bool:
        record = self._attempts.on_fragment(self._method, fragment, own, recipe)
        return self._attempts.fails_alike(record)

    def _simplify(self) -> None:
        for simpler in _SIMPLER:
            recipe = simpler(self._recipe)
            if recipe != self._recipe and self._fails(self._fragment, recipe, self._own):
                self._recipe = recipe
        if any(self._fragment.axes.values()):
            fixed = dataclasses.replace(self._fragment, axes={n: {} for n in self._fragment.axes})
            if self._fails(fixed, self._recipe, self._own):
                self._fragment = fixed
        deadline = time.monotonic() + self._harness.settings.search_seconds

        def suffice(own: Collection[str]) -> bool:
            return time.monotonic() < deadline and self._fails(self._fragment, self._recipe, own)

        # Weights come first, so that they are the first to go.
        names = sorted(self._own, key=lambda name: name not in self._fragment.stored)
        self._own = [] if suffice([]) else search.fewest(names, suffice)

    def _lowerings(self, small: Record) -> Iterator["_Lowering"]:
        """The forms to try, with any that needs no explorer first."""
        for choice in self._recipe.choices:
            if call := choice.backend.run_without_explorer(choice.options):
                writer = Writer()
                running = f"actual = {writer.source(call)}(program, inputs)"
                yield _Lowering(
                    list(writer.imports), list(writer.definitions), [running, *_comparison(small)]
                )
        yield self._lowering(small)

    def _lowering(self, small: Record | None) -> "_Lowering":
        """Without the small model's record, it ends at the export."""
        imports, *definitions = script(self._recipe, [self._method], whole=True).split("\n\n\n")
        lines = imports.splitlines()
        given = "program" if self._method == "forward" else f"{{{self._method!r}: program}}"
        check = [f"emitted = lower({given})"]
        if self._failure.stage == "verify":
            lines.append("from executorch.runtime import Runtime")
            check += [
                "loaded = Runtime.get().load_program(emitted.buffer)",
                f"method = loaded.load_method({self._method!r})",
                "actual = method.execute([each.clone() for each in inputs])",
            ]
        return _Lowering(lines, definitions, [*check, *_comparison(small)] if small else [])

    def _script(self, lowering: "_Lowering") -> str:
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
        record, failure = self._harness.record, self._failure
        versions = (f"{name} {record.versions.get(name)}" for name in ("executorch", "torch"))
        system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        what = f"{failure.stage} fails in {failure.step}: {failure.as_raised.splitlines()[0]}"
        if failure.kind == "wrong_numbers":
            after = f", from {failure.step} on" if failure.cause == "faulty_pass" else ""
            what = f"The lowered program's results differ from eager's{after}."
        data = "It holds no weights or inputs of the original model."
        if self._own:
            data = (
                "The failure needs real values, so it holds these tensors from the original model "
                f"and its inputs: {', '.join(self._own)}."
            )
        paragraphs = [what, data, f"Seen with {', '.join(versions)}, {system}."]
        if any(line.startswith("from explorer") for line in imports):
            paragraphs.append("Its lowering needs executorch-explorer.")
        return "\n#\n".join(
            textwrap.fill(each, _WIDTH, initial_indent="# ", subsequent_indent="# ")
            for each in paragraphs
        )

    def _explored(self, text: str) -> Record:
        """The run of the script's own model, whose lines are then the script's."""
        names: dict[str, Any] = {"__name__": "reproducer"}
        linecache.cache[_FILE] = (len(text), None, text.splitlines(keepends=True), _FILE)
        with silenced():
            exec(compile(text, _FILE, "exec"), names)
        others = [names["inputs"]] if "example" in names else []
        workload = Workload({self._method: names["program"]}, check_inputs=others)
        workload.title = f"{self._harness.record.title}, reduced"
        # Its own search gets no more time than any run's.
        seconds = Settings.search_seconds
        settings = dataclasses.replace(
            self._harness.settings,
            metric=None,
            min_metric=None,
            generated_inputs=0,
            search_seconds=seconds,
        )
        experiment = Experiment(workload, settings)
        experiment.children = self._harness.children
        record = experiment.run(self._recipe, "verify")
        if record.interrupted:
            raise KeyboardInterrupt
        return record


@dataclass(frozen=True)
class _Lowering:
    """The parts of a script that lower `program` and check it."""

    imports: list[str]
    definitions: list[str]
    check: list[str]


def _with_own_partitioners(recipe: Recipe) -> Recipe:
    choices = (dataclasses.replace(each, given=None) for each in recipe.choices)
    return dataclasses.replace(recipe, choices=tuple(choices))


def _without(**fields: Any) -> Any:
    return lambda recipe: dataclasses.replace(recipe, **fields)


_SIMPLER = (
    lambda recipe: recipe.without_delegates() if recipe.names else recipe,
    _with_own_partitioners,
    _without(transform_passes=None),
    _without(compile_config=None),
    _without(backend_config=None),
    _without(entry_extras=()),
    _without(skipped_passes=()),
)


def _keeping(own: Collection[str]) -> Written:
    def written(name: str, tensor: torch.Tensor) -> str:
        return tensors.exactly(tensor) if name in own else tensors.random_like(tensor)

    return written


def _comparison(small: Record) -> list[str]:
    if not (small.failure and small.failure.kind == "wrong_numbers"):
        return []
    wrong = first_wrong((*small.checks, *small.simulated_checks))
    error = wrong.max_abs_error if wrong else None
    lines = ["expected = model(*inputs)"]
    if error:
        lines.append(f"# It is off by {units.number(error)}, so a quarter of that is ample.")
    tolerance = f", rtol=0, atol={error / 4:.2g}" if error else ""
    compared = "actual[-len(expected) :], expected"
    return [*lines, f"torch.testing.assert_close({compared}{tolerance}, equal_nan=True)"]
