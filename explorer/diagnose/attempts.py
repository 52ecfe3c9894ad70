"""Lowers fragments and variants of a run, as to see whether its failure remains."""

import dataclasses
import difflib
import re
from collections.abc import Collection
from typing import Any

import torch

from explorer.arguments import Settings
from explorer.capture.log_capture import silenced
from explorer.diagnose.case import Case
from explorer.diagnose.fragment import Fragment, random_like
from explorer.fx.programs import all_detached
from explorer.fx.quantized import is_quantized
from explorer.lower import lowering
from explorer.quantize import flows
from explorer.recipe import fixes
from explorer.recipe.recipe import QUANTIZED_KERNELS, Recipe
from explorer.record.run import Failure, Record
from explorer.sources.workload import Workload

# Two messages of one error differ in sizes and in the names of nodes.
_LEAST_LIKENESS, _GIST = 0.75, 160
# An experiment that is timed is wanted for its profile alone.
_TIMING_SECONDS = 0.3


class Lowerings:
    """Lowers parts and variants of a run's programs, as the run lowered its own.

    Attributes:
        recipe: The run's recipe, for programs that are already rewritten and quantised.
        made: How many lowerings have been made.
    """

    def __init__(self, case: Case) -> None:
        self._case, self.made = case, 0
        recipe, programs = case.recipe, case.artefacts.programs.values()
        needs_kernels = recipe.may_need_kernels and any(
            is_quantized(p.graph_module) for p in programs
        )
        modules = (*recipe.modules, *(QUANTIZED_KERNELS if needs_kernels else ()))
        self.recipe = dataclasses.replace(recipe, quantizing=None, rewrites=(), modules=modules)

    def of_whole(self, recipe: Recipe, until: str) -> Record:
        """Lower the whole model with this recipe. The usual searches place a runtime failure."""
        case = self._case
        # The model judges a sequence of calls, since its methods share state and programs do not.
        is_judge = bool(case.workload.steps) and "quantize" not in case.record.stages
        others = {} if is_judge else {"module": None, "stand_in": None, "steps": ()}
        workload = case.workload.variant(programs=case.artefacts.programs, reference=None, **others)
        return self._lowered(workload, recipe, until, case.settings.search_seconds)

    def with_fixed_sizes(self) -> Record:
        """Lower the whole model as far as `emit`, with each axis fixed at the example's size."""
        case = self._case
        programs = {
            method: torch.export.export(program.module(), *case.workload.examples[method])
            for method, program in case.artefacts.programs.items()
        }
        return self._lowered(Workload(programs), self.recipe, "emit", 0)

    def quantized_anew(self, fix: str) -> Record:
        """Tag the whole model with a fix that comes before its quantiser.

        It is calibrated on the example alone, since the scales have no bearing on the tags.
        """
        case, recipe = self._case, fixes.applied(self._case.recipe, [fix])
        assert recipe.quantizing is not None
        examples = case.workload.examples
        try:
            with silenced():
                rewritten = all_detached(lowering.prepared(recipe, case.workload.programs, set()))
                for method, program in rewritten.items():
                    program.example_inputs = examples[method]
                made = flows.by_pt2e(rewritten, recipe.quantizing, lambda m: [examples[m][0]])
                programs = {method: program for method, program, _ in made}
        except Exception:
            return Record()
        return self._lowered(Workload(programs), self.recipe, "tag", 0)

    def of_fragment(
        self,
        method: str,
        fragment: Fragment,
        recipe: Recipe,
        until: str,
        own: Collection[str] | None = None,
    ) -> Record:
        """Lower a fragment.

        `own` names the tensors that keep their real values, and the rest are random. By default all
        keep them.
        """

        def written(name: str, tensor: torch.Tensor) -> str:
            is_real = own is None or name in own
            return f"tensors[{name!r}].clone()" if is_real else random_like(tensor)

        names: dict[str, Any] = {"tensors": fragment.tensors, "__name__": "fragment"}
        text = "\n".join((*fragment.imports, fragment.module(written), fragment.export(written)))
        try:
            with silenced():
                exec(text, names)
        except Exception:
            # The fragment does not export by itself, which says nothing of the failure.
            return Record()
        return self._lowered(workload_in(names, method), recipe, until, 0)

    def _lowered(self, workload: Workload, recipe: Recipe, until: str, seconds: float) -> Record:
        self.made += 1
        # A fragment is given the very input that the failure was seen on.
        generated = self._case.settings.generated_inputs if seconds else 0
        settings = for_an_experiment(self._case.settings, seconds, generated)
        return self._case.lower(workload, recipe, until, settings)


class Attempts(Lowerings):
    """Lowerings that are made to see whether they fail in the same way as the run."""

    def __init__(self, case: Case, failure: Failure) -> None:
        super().__init__(case)
        self._failure = failure

    def on_whole(self, recipe: Recipe) -> Record:
        """Lower the whole model with this recipe, and verify it if the run did."""
        is_verified = self._case.record.stage("verify").reached
        return self.of_whole(recipe, "verify" if is_verified else "emit")

    def on_fragment(
        self,
        method: str,
        fragment: Fragment,
        own: Collection[str] | None = None,
        recipe: Recipe | None = None,
    ) -> Record:
        """Lower a fragment as far as the stage in which the run failed."""
        # Upstream checks its tagging only after the backends have run.
        until = "codegen" if self._failure.stage == "tag" else self._failure.stage
        return self.of_fragment(method, fragment, recipe or self.recipe, until, own)

    def fails_alike(self, record: Record) -> bool:
        """Whether this record's failure is the same error as the run's, at the same kind of op."""
        own, other = self._failure, record.failure
        if other is None or not is_same_error(own, other):
            return False
        return own.kind == "wrong_numbers" or None in (own.op, other.op) or own.op == other.op

    def says_nothing(self, record: Record) -> bool:
        """Whether an attempt neither failed nor got past the failure, as when a device is lost."""
        is_past = record.stage(self._failure.stage).status == "ok" or record.simulated_checks
        return not (record.failure or is_past)


def workload_in(names: dict[str, Any], method: str) -> Workload:
    """The workload that a fragment's code defined when it ran with these globals."""
    others = [names["inputs"]] if "example" in names else []
    return Workload({method: names["program"]}, check_inputs=others)


def for_an_experiment(settings: Settings, search_seconds: float, generated_inputs: int) -> Settings:
    """The run's settings with these limits, and without its metric, which needs the whole model."""
    return dataclasses.replace(
        settings,
        search_seconds=search_seconds,
        generated_inputs=generated_inputs,
        metric=None,
        min_metric=None,
        contenders=(),
        benchmark_seconds=min(settings.benchmark_seconds, _TIMING_SECONDS),
    )


def is_same_error(one: Failure, other: Failure) -> bool:
    """Whether two failures have the same stage and kind, and nearly the same error message."""
    if (one.stage, one.kind) != (other.stage, other.kind):
        return False
    # Other kinds are worded by the explorer, and their step is known only after a search.
    if one.kind != "error":
        return True
    likeness = difflib.SequenceMatcher(None, _gist(one), _gist(other), autojunk=False).ratio()
    return one.step == other.step and likeness >= _LEAST_LIKENESS


def _gist(failure: Failure) -> str:
    return without_numbers(failure.message.partition("\n")[0])[:_GIST]


def without_numbers(text: str) -> str:
    """The text without numbers, addresses or extra spaces, so that two errors can be compared."""
    return " ".join(re.sub(r"0x[0-9a-f]+|_?\d+", "", text).split())
