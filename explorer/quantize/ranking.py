"""Ranks layers by their effect on the outputs, and finds the fewest to leave in float."""

import bisect
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explorer.arguments import Settings
from explorer.capture.hooks import observing
from explorer.capture.observation import Observation
from explorer.capture.source import site_of
from explorer.fx.stored_weights import dequantized_once
from explorer.quantize.accuracy import BEST_DB, Comparison, Metric, Noise
from explorer.quantize.fake_quant import FakeQuantGraph
from explorer.record.quantization import Layer, Quantization, Recovery, worst_logits, worst_sqnr

# Each layer costs a run of the model, so a large model that is accurate enough is ranked in part.
_RANKING_SECONDS, _PRUNING_SECONDS = 4.0, 20.0
# A backend rounds a little differently from eager mode.
_MARGIN_DB, _KL_MARGIN = 0.5, 0.9
# The gain in SQNR that a further fix aims for, and how far above the minimum one is still offered.
_STEP_DB, _WORTH_A_STEP_DB = 5.0, 15.0
# Flat inputs, and the float model's outputs for them.
Sample = tuple[list[Any], list[Any]]


def is_within(module: str, holder: str) -> bool:
    """Whether `module` is the module `holder` or one inside it, by their dotted names."""
    return module == holder or module.startswith(f"{holder}.")


def worst_output_db(pairs: Iterable[tuple[list[Any], list[Any]]]) -> float:
    """The lowest SQNR of any output, over pairs of expected and actual flat outputs."""
    noises: dict[int, Noise] = {}
    for wanted, got in pairs:
        for at, pair in enumerate(zip(wanted, got, strict=True)):
            if isinstance(pair[0], torch.Tensor) and pair[0].is_floating_point():
                noises.setdefault(at, Noise()).add(*pair)
    known = (each.sqnr_db for each in noises.values())
    return min((each for each in known if each is not None), default=BEST_DB)


@dataclass(frozen=True)
class Goal:
    """The accuracy to reach by leaving layers in float. A field that is None is not required."""

    sqnr_db: float | None
    metric: float | None
    kl: float | None = None


class Ranking:
    """Measures one method's accuracy with chosen layers quantised, to find the costly ones.

    Args:
        samples: The inputs on which the SQNR is measured.
        every: Gives all of the samples, since a share of predictions or a KL divergence needs many.
        metric: The metric, if it has a limit.

    Attributes:
        alone_db: By layer, the outputs' SQNR with only that layer quantised.
    """

    def __init__(
        self,
        fake_quant: FakeQuantGraph,
        samples: Sequence[Sample],
        every: Callable[[], Iterable[Sample]],
        metric: Metric | None,
    ) -> None:
        self._graph, self._samples = fake_quant, samples
        self._every, self._scorer = every, metric
        self._metric, self._kl = functools.cache(self._score), functools.cache(self._divergence)
        self._modules = {
            at: site_of(layer.lead).module
            for at, layer in enumerate(fake_quant.layers)
            if layer.quantized
        }
        self._sqnr_db = functools.cache(self._measure)
        self.alone_db: dict[int, float] = {}

    def _measure(self, on: frozenset[int]) -> float:
        comparison = Comparison("", self._graph.program)
        for inputs, wanted in self._samples:
            comparison.add(wanted, self._graph.run(inputs, on), by_channel=False)
        sqnr = worst_sqnr(comparison.rows())
        return BEST_DB if sqnr is None else sqnr

    def _score(self, on: frozenset[int]) -> float | None:
        if self._scorer is None:
            return None
        comparison = Comparison("", self._graph.program)
        for inputs, wanted in self._every():
            comparison.score(self._scorer, wanted, self._graph.run(inputs, on))
        return comparison.metric

    def _divergence(self, on: frozenset[int]) -> float | None:
        comparison = Comparison("", self._graph.program)
        is_text = self._graph.skipped is not None
        for inputs, wanted in self._every() if is_text or comparison.has_logits else ():
            outputs = self._graph.run(inputs, on)
            comparison.add(wanted, outputs, by_channel=False, text=inputs[0] if is_text else None)
        worst = worst_logits(comparison.rows())
        return worst.kl if worst else None

    def measure_each(
        self, layers: Sequence[Layer], progress: Callable[[str], None], *, in_full: bool
    ) -> None:
        """Fill in `alone_db`, starting with the layers that have the most error of their own.

        Unless `in_full`, it stops at a time limit, and may then miss the costliest layer.
        """
        self._graph.dequantize_weights()
        deadline = time.monotonic() + _RANKING_SECONDS
        in_order = sorted(self._modules, key=lambda at: layers[at].local_sqnr_db or 0.0)
        for done, at in enumerate(in_order, 1):
            if not in_full and time.monotonic() > deadline:
                break
            progress(f"ranking layer {done} of {len(in_order)}")
            self.alone_db[at] = self._sqnr_db(frozenset([at]))

    def _inside(self, holders: Iterable[str]) -> set[int]:
        names = list(holders)
        return {at for at, own in self._modules.items() if any(is_within(own, n) for n in names)}

    def _without(self, holders: Iterable[str]) -> frozenset[int]:
        return frozenset(self._graph.everything - self._inside(holders))

    def leaving(self, modules: tuple[str, ...]) -> Recovery:
        """The accuracy with these modules left in float."""
        on = self._without(modules)
        return Recovery(
            modules, len(self._inside(modules)), self._sqnr_db(on), self._metric(on), self._kl(on)
        )

    def fewest(self, goal: Goal) -> tuple[str, ...] | None:
        """The fewest modules to leave in float to reach the goal, found greedily.

        Returns None if that takes every layer, or layers that are in no module of their own.
        """

        def reaches(holders: list[str]) -> bool:
            on = self._without(holders)
            if goal.sqnr_db is not None and self._sqnr_db(on) < goal.sqnr_db + _MARGIN_DB:
                return False
            if goal.kl is not None and (self._kl(on) or 0) > _KL_MARGIN * goal.kl:
                return False
            metric = None if goal.metric is None else self._metric(on)
            return metric is None or goal.metric is None or metric >= goal.metric

        if reaches([]):
            return ()
        ranked = self._ranked_modules()
        count = bisect.bisect_left(range(len(ranked) + 1), True, key=lambda n: reaches(ranked[:n]))
        chosen = ranked[:count]
        if not reaches(chosen):
            return None
        deadline = time.monotonic() + _PRUNING_SECONDS
        for name in reversed(chosen[:-1]):
            rest = [each for each in chosen if each != name]
            if time.monotonic() < deadline and reaches(rest):
                chosen = rest
        if len(self._inside(chosen)) == len(self._modules):
            return None
        return self._shortest_names(chosen)

    def _ranked_modules(self) -> list[str]:
        """The modules, by the mean noise that their layers add, with the noisiest first.

        A layer with no module of its own, such as an `add`, can stay in float only with its block.
        """

        def noise_a_layer(holder: str) -> float:
            inside = self._inside([holder])
            powers = (10 ** (-self.alone_db.get(at, BEST_DB) / 10) for at in inside)
            return sum(powers) / len(inside)

        names = dict.fromkeys(filter(None, self._modules.values()))
        return sorted(names, key=noise_a_layer, reverse=True)

    def _shortest_names(self, chosen: list[str]) -> tuple[str, ...]:
        """The same layers in fewer names: a module replaces its parts if all of them are chosen."""
        inside = self._inside(chosen)

        def widest(name: str) -> str:
            parts, best = name.split("."), name
            for length in range(len(parts) - 1, 0, -1):
                held = self._inside([holder := ".".join(parts[:length])])
                if held <= inside and held > self._inside([best]):
                    best = holder
            return best

        names = {widest(name): min(self._inside([name])) for name in chosen}
        outermost = (n for n in names if not any(n != o and is_within(n, o) for o in names))
        return tuple(sorted(outermost, key=names.__getitem__))


def _recovery(rankings: Sequence[Ranking], goal: Goal) -> Recovery | None:
    """The modules to leave in float for every method to reach the goal, and the accuracy then."""
    needed = [each.fewest(goal) for each in rankings]
    modules = tuple(dict.fromkeys(name for names in needed for name in names or ()))
    if None in needed or not modules:
        return None
    gains = [each.leaving(modules) for each in rankings]
    metric = min((each.metric for each in gains if each.metric is not None), default=None)
    layers, sqnr_db = sum(each.layers for each in gains), min(each.sqnr_db for each in gains)
    kl = max((each.kl for each in gains if each.kl is not None), default=None)
    return Recovery(modules, layers, sqnr_db, metric, kl)


def _goals(found: Quantization) -> Iterator[Goal]:
    """The accuracies to aim for: the required one if it is missed, and one step up from now."""
    now, least = worst_sqnr(found.judged_by_sqnr(found.simulated)), found.min_sqnr_db
    if found.misses(found.simulated):
        yield Goal(least, found.min_metric, found.max_kl)
    if now is None or least is None:
        return
    if least - _STEP_DB <= now <= least + _WORTH_A_STEP_DB:
        yield Goal(now + _STEP_DB, found.min_metric, found.max_kl)


class LaterRanking:
    """Ranks the layers at the end of a run, so that its verdicts do not wait for that.

    The work is done once, and also serves the later runs that reuse the quantised graph.

    Args:
        rankings: For each method that can be ranked, by the index of its first layer in `found`.
        methods: How many methods there are.
    """

    def __init__(
        self, rankings: dict[int, Ranking], methods: int, settings: Settings, found: Quantization
    ) -> None:
        is_short = found.misses(found.simulated)
        self._waiting = dict(rankings) if settings.in_depth or is_short else {}
        self._in_full = settings.thorough or is_short
        self._has_every_method = len(rankings) == methods
        self._found = found

    def add_to(self, observation: Observation) -> None:
        """Put each layer's `alone_sqnr_db`, and the layers to leave in float, in the record."""
        record, stages = observation.record, observation.stages
        if self._waiting:
            outcome = record.stage("quantize").detail
            with stages.working("quantize", "ranking the layers"), dequantized_once():
                with observing(record, "quantize", "The ranking of the layers"):
                    self._rank(functools.partial(stages.begin, "quantize"))
                self._waiting = {}
            stages.end("quantize", outcome)
        if record.quantization:
            record.quantization = dataclasses.replace(
                record.quantization, layers=self._found.layers, recoveries=self._found.recoveries
            )

    def _rank(self, progress: Callable[[str], None]) -> None:
        layers = list(self._found.layers)
        for first, ranking in self._waiting.items():
            ranking.measure_each(layers[first:], progress, in_full=self._in_full)
            for at, sqnr_db in ranking.alone_db.items():
                layers[first + at] = dataclasses.replace(layers[first + at], alone_sqnr_db=sqnr_db)
        self._found = dataclasses.replace(self._found, layers=tuple(layers))
        if self._has_every_method:
            progress("choosing the layers to leave in float")
            found = (_recovery([*self._waiting.values()], each) for each in _goals(self._found))
            recoveries = tuple(dict.fromkeys(filter(None, found)))
            self._found = dataclasses.replace(self._found, recoveries=recoveries)
