"""Measures a quantised program in eager mode, layer by layer, and ends the `quantize` stage."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from explorer.arguments import Settings
from explorer.capture.exported import aten_ids
from explorer.capture.hooks import observing
from explorer.capture.observation import Observation
from explorer.fx import buffers, nodes
from explorer.fx.programs import Programs
from explorer.quantize import schemes, weights
from explorer.quantize.accuracy import Comparison, metric_of, why_unfit
from explorer.quantize.fake_quant import FakeQuantGraph
from explorer.quantize.layers import LayerErrors
from explorer.quantize.logits import last_position_cut
from explorer.quantize.ranking import LaterRanking, Ranking, Sample, is_within, worst_output_db
from explorer.recipe.quantizing import Quantizing
from explorer.record.quantization import (
    DEFAULT_MAX_KL,
    TOP1,
    Accuracy,
    Layer,
    Quantization,
    Unfit,
    worst_logits,
    worst_sqnr,
)
from explorer.sources.eager import EagerModel
from explorer.sources.float_model import FloatModel
from explorer.sources.generation import PROMPT_TOKENS
from explorer.sources.workload import Workload
from explorer.util import units

# The inputs on which each layer is measured, and the fewest on which the whole graph is.
_MOST_INPUTS_FOR_LAYERS, _FEW_INPUTS = 4, 8
# With its rounding off, the graph must be this close to the float model to stand for it.
_FAITHFUL_DB = 45.0


class Evaluation:
    """Measures one lowering's quantised programs in eager: their accuracy, and each layer's.

    It leaves the ranking of the layers in the artefacts, for after the program has been judged.

    Args:
        in_float: The float model, or None if it is not known.
        float_graphs: The graphs that were quantised, if a fix rewrote the float model's own.
        in_part: Whether the first few inputs will do, unless they miss a limit that takes many.

    Attributes:
        left_inputs_out: Whether they did.
    """

    def __init__(
        self,
        observation: Observation,
        workload: Workload,
        settings: Settings,
        in_float: FloatModel | None,
        float_graphs: Programs | None = None,
        *,
        in_part: bool = False,
    ) -> None:
        self._in_part, self.left_inputs_out = in_part, False
        self._observation = observation
        self._record, self._stages = observation.record, observation.stages
        self._programs, self._inputs = observation.artefacts.programs, workload.inputs
        self._settings, self._in_float, self._float_graphs = settings, in_float, float_graphs
        self._layers: list[Layer] = []
        self._simulated: list[Accuracy] = []
        self._rankings: dict[int, Ranking] = {}
        self._caveats: list[str] = []
        self._names: dict[str, str] = {}
        self._metric, self._is_made_up = metric_of(settings.metric), workload.example_is_made_up
        self._goal = Quantization(
            min_sqnr_db=settings.least_sqnr_db,
            min_metric=settings.min_metric,
            max_kl=settings.max_kl,
        )
        self._generation = workload.generation
        self._held_out: dict[str, tuple[int, ...]] = {}
        self._unfit: list[Unfit] = []

    def run(
        self,
        known: Quantization,
        scheme: Quantizing | None = None,
        calibration: Collection[bytes] | None = None,
        *,
        runs_it: bool = True,
    ) -> None:
        """Measure the programs, store the result in the record, and end the `quantize` stage.

        Args:
            known: What is already known of how they were quantised.
            calibration: The digests of the calibration samples, or None if those were not seen.
            runs_it: False only reads the graphs, and runs nothing.
        """
        self._calibration = calibration
        try:
            for method in self._programs:
                with observing(self._record, "quantize", f"The layers of {method}"):
                    self._method(method, scheme, runs_it)
        finally:
            self._record.quantization = found = dataclasses.replace(
                known,
                min_sqnr_db=self._goal.min_sqnr_db,
                min_metric=self._goal.min_metric,
                max_kl=self._goal.max_kl,
                kl_replaces_sqnr=self._goal.kl_replaces_sqnr,
                metric_name=TOP1 if isinstance(self._settings.metric, str) else "",
                held_out=self._held_out,
                unfit=tuple(dict.fromkeys(self._unfit)),
                has_float=self._in_float is not None,
                layers=tuple(self._layers),
                simulated=tuple(self._simulated),
                caveat=next(iter(self._caveats), ""),
                weight_names=self._names,
            )
        later = LaterRanking(self._rankings, len(self._programs), self._settings, found)
        self._observation.keep(rank_layers=later.add_to)
        self._stages.end("quantize", _outcome(found))

    def _progress(self, step: str) -> None:
        self._stages.begin("quantize", step)

    def _method(self, method: str, scheme: Quantizing | None, runs_it: bool) -> None:
        self._progress("reading the layers")
        program = self._programs[method]
        fake_quant = FakeQuantGraph(program, buffers.state_of(self._programs))
        known = self._float_weights(method)
        fake_quant.float_weights = {node: each.value for node, each in known.items()}
        layers = schemes.described(fake_quant, aten_ids(self._programs), known)
        if scheme:
            layers = [
                self._with_our_reason(each, fake_quant, at, scheme)
                for at, each in enumerate(layers)
            ]
        self._names |= weights.better_names(program, known) | weights.edge_names(program)
        # Only fixed scales are fitted to the calibration data.
        calibration = self._calibration if any(each.is_static for each in layers) else ()
        unfit = why_unfit(self._inputs[method], calibration, example_is_made_up=self._is_made_up)
        has_text = bool(self._generation and self._generation.passage)
        unfit = [None] if has_text else unfit
        self._held_out[method] = tuple(at for at, why in enumerate(unfit) if not why)
        self._unfit += filter(None, unfit)
        try:
            if runs_it and has_text:
                start, whole = self._on_the_text(method, fake_quant)
                layers = self._measured(fake_quant, layers, [start], lambda: [whole])
            elif runs_it and (numbers := self._accuracy(method, fake_quant)):
                sample = functools.partial(self._sample, method)
                first = list(map(sample, numbers[:_MOST_INPUTS_FOR_LAYERS]))
                layers = self._measured(fake_quant, layers, first, lambda: map(sample, numbers))
        finally:
            self._layers += layers
            fake_quant.release_weights()

    def _float_weights(self, method: str) -> dict[Any, weights.FloatWeight]:
        if self._in_float is None:
            return {}
        try:
            graphs = self._float_graphs or self._in_float.programs
        except Exception as error:
            self._caveats.append(f"the float model could not be exported ({type(error).__name__})")
            return {}
        return weights.float_weights(self._programs[method], graphs[method])

    def _with_our_reason(
        self, layer: Layer, fake_quant: FakeQuantGraph, at: int, scheme: Quantizing
    ) -> Layer:
        call = self._record.aten[layer.aten_ids[0]]
        if layer.quantized:
            return layer
        if any(is_within(call.site.module, name) for name in scheme.kept_float):
            return dataclasses.replace(
                layer, reason="keep_float leaves it in float", kept_float=True
            )
        shape = nodes.first_output(fake_quant.layers[at].weight_path[0])[0] or (0,)
        if call.op == "aten.linear.default" and int(shape[-1]) % scheme.multiple_of:
            reason = (
                f"its {shape[-1]} input features do not divide into groups of {scheme.multiple_of}"
            )
            return dataclasses.replace(layer, reason=reason)
        return layer

    def _sample(self, method: str, number: int) -> Sample:
        flat = EagerModel(None, self._programs).flat(method, self._inputs[method][number])
        return flat, (self._in_float and self._in_float.outputs(method, number)) or []

    def _accuracy(self, method: str, fake_quant: FakeQuantGraph) -> list[int]:
        """Run the held-out inputs, or else all. Returns the numbers of those that ran."""
        comparison, ran = Comparison(method, fake_quant.program), list[int]()
        for number in self._held_out[method] or range(len(self._inputs[method])):
            if self._in_part and len(ran) == _FEW_INPUTS and not self._takes_many(comparison):
                self.left_inputs_out = True
                break
            self._progress(f"running input {number + 1} of {len(self._inputs[method])}")
            flat, wanted = self._sample(method, number)
            try:
                outputs = fake_quant.run(flat, fake_quant.everything)
            except Exception as error:
                if number == 0:
                    self._caveats.append(
                        f"the quantised graph raises {type(error).__name__} in eager mode"
                    )
                continue
            if wanted:
                comparison.add(wanted, outputs)
                if self._metric:
                    with observing(self._record, "quantize", "Your metric"):
                        comparison.score(self._metric, wanted, outputs)
            if wanted or not self._in_float:
                ran.append(number)
        self._add(comparison)
        return ran

    def _takes_many(self, comparison: Comparison) -> bool:
        """Whether the inputs so far miss a limit whose recovery is sought on every input."""
        goal = dataclasses.replace(self._goal, max_kl=self._goal.max_kl or DEFAULT_MAX_KL)
        rows = comparison.rows()
        return goal.misses_metric(rows) or goal.misses_kl(rows)

    def _on_the_text(self, method: str, fake_quant: FakeQuantGraph) -> tuple[Sample, Sample]:
        """Run a language model's text in one call. Returns its start, and all of it, as samples."""
        self._progress("scoring the text")
        generation, model = self._generation, EagerModel(None, self._programs)
        assert generation is not None
        assert generation.passage is not None
        passage, comparison = generation.passage(), Comparison(method, fake_quant.program)
        fake_quant.skipped = last_position_cut(fake_quant.program)
        start, whole = (
            (
                model.flat(method, generation.step(passage.ids[:, :end], 0).inputs),
                [passage.logits[:, :end]],
            )
            for end in (PROMPT_TOKENS, None)
        )
        outputs = fake_quant.run(whole[0], fake_quant.everything)
        comparison.add(whole[1], outputs, text=passage.ids)
        if self._metric:
            with observing(self._record, "quantize", "Your metric"):
                comparison.score(self._metric, whole[1], outputs)
        self._add(comparison)
        return start, whole

    def _add(self, comparison: Comparison) -> None:
        """Keep a method's figures. With no limit from the user, logits get the default KL's."""
        self._simulated += comparison.rows()
        if not self._settings.has_accuracy_goal and worst_logits(tuple(self._simulated)):
            goal = dataclasses.replace(self._goal, max_kl=DEFAULT_MAX_KL, kl_replaces_sqnr=True)
            has_others = goal.judged_by_sqnr(tuple(self._simulated))
            least = self._settings.least_sqnr_db if has_others else None
            self._goal = dataclasses.replace(goal, min_sqnr_db=least)

    def _measured(
        self,
        fake_quant: FakeQuantGraph,
        layers: list[Layer],
        samples: list[Sample],
        every: Callable[[], Iterable[Sample]],
    ) -> list[Layer]:
        self._progress("measuring each layer")
        errors = LayerErrors(fake_quant)
        unrounded = [(wanted, errors.add(inputs)) for inputs, wanted in samples]
        if self._in_float is None:
            return errors.filled_in(layers, against_float=False)
        if worst_output_db(unrounded) < _FAITHFUL_DB:
            self._caveats.append(
                "with its rounding off, the graph does not match the float model, as happens after "
                "further training or a rewrite"
            )
            return errors.filled_in(layers, against_float=False)
        layers = errors.filled_in(layers, against_float=True)
        is_scored = self._goal.min_metric is not None and self._simulated[-1].metric is not None
        metric = self._metric if is_scored else None
        self._rankings[len(self._layers)] = Ranking(fake_quant, samples, every, metric)
        return layers


def _outcome(found: Quantization) -> str:
    taken = sum(layer.quantized for layer in found.layers)
    parts = [f"{taken:,} of {units.count(len(found.layers), 'layer')} quantised"]
    if found.scheme:
        parts[0] += f" by {found.scheme}"
    if found.is_static and found.on_example:
        parts.append("calibrated on the example alone")
    elif found.is_static and found.batches is not None:
        parts.append(f"calibrated on {units.count(found.batches, 'batch', 'batches')}")
    if (logits := worst_logits(found.simulated)) and logits.tokens > 1:
        figure = f"{units.number(logits.kl or 0)} nats a token"
        parts.append(f"KL divergence from the float model is {figure} in eager (lower is better)")
    if (sqnr := worst_sqnr(found.judged_by_sqnr(found.simulated))) is not None:
        least = found.min_sqnr_db
        required = "" if least is None else f", and {units.decibels(least)} is required"
        parts.append(
            "signal-to-quantisation-noise ratio (SQNR) against the float model is "
            f"{units.decibels(sqnr)} in eager (higher is better{required})"
        )
    return "; ".join(parts)
