"""Watches a script quantise its models, and keeps a float copy of each to compare with.

A script has already imported `prepare_pt2e`, `convert_pt2e` and `quantize_` by name, so the hooks
are on functions that those three call.
"""

import copy
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from explorer.capture import callers, targets
from explorer.capture.exporting import sharing_weights
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx.fingerprints import WeightFingerprint, of_integer_weights, of_samples
from explorer.fx.programs import Programs


@dataclass(eq=False)
class SeenQuantization:
    """One model that a script quantised.

    Attributes:
        in_float: A copy of the model from before. None if none was wanted or could be made.
        batches: How often the prepared model was called. None for `quantize_`, which has none.
        samples: The digests of the data in those calls.
        fingerprints: Those of its integer weights, which identify an export of it or of a copy.
        error: What the prepared model's latest call raised, if it did. `call` has its arguments.
    """

    scheme: str
    in_float: torch.nn.Module | None
    batches: int | None = None
    samples: set[bytes] = field(default_factory=set)
    fingerprints: set[WeightFingerprint] = field(default_factory=set)
    quantizer: Any = None
    error: Exception | None = None
    call: Any = None


class QuantizeWatcher:
    """Records a script's PT2E and `quantize_` calls. Without `keeps_float`, it copies no model."""

    def __init__(self, *, keeps_float: bool) -> None:
        self._keeps_float = keeps_float
        self._seen: list[SeenQuantization] = []
        self._by_model: weakref.WeakKeyDictionary[Any, SeenQuantization] = (
            weakref.WeakKeyDictionary()
        )
        self._counting = Hooks()

    def install(self, hooks: Hooks) -> None:
        """Hook both quantisation flows until `hooks` closes. One that has changed is a gap."""
        what = "The model from before quantisation"
        if hooks.check(targets.PREPARE_PT2E, what) and hooks.check(targets.PREPARE_QAT_PT2E, what):
            hooks.wrap(targets.BEGIN_PREPARE, self._begin_prepare)
            hooks.wrap(targets.INSERT_OBSERVERS, self._insert_observers)
            hooks.wrap(targets.CONVERT, self._convert)
            hooks.wrap(targets.FOLD_QUANTIZED, self._fold)
        if hooks.check(targets.QUANTIZE, what):
            hooks.wrap(targets.SWAP_WEIGHTS, self._swap_weights)
            hooks.wrap(targets.SWAP_NAMED_WEIGHTS, self._swap_weights)
        hooks.callback(self._counting.close)

    @property
    def failed(self) -> list[SeenQuantization]:
        """The models whose calibration ended in an error, and that were never converted."""
        return [each for each in self._seen if each.error and not each.fingerprints]

    def source_of(self, programs: Programs) -> SeenQuantization | None:
        """The latest quantisation that most of these programs' integer weights came from."""
        stored = (each for p in programs.values() for each in p.state_dict.values())
        return self._source_of(stored)

    def _source_of(self, tensors: Iterable[Any]) -> SeenQuantization | None:
        own = set(of_integer_weights(tensors)) if self._seen else set()
        related = [each for each in reversed(self._seen) if each.fingerprints & own]
        return max(related, key=lambda each: len(each.fingerprints & own), default=None)

    def _begin(self, model: torch.nn.Module, scheme: str, *, may_train: bool) -> SeenQuantization:
        """Start on a model. One that is quantised in several steps keeps its first float copy."""
        if earlier := self._source_of(model.state_dict().values()):
            seen = SeenQuantization(f"{earlier.scheme}, {scheme}", earlier.in_float)
            seen.samples = set(earlier.samples)
        elif not self._keeps_float:
            seen = SeenQuantization(scheme, None)
        else:
            duplicate = copy.deepcopy(model) if may_train else sharing_weights(model)
            seen = SeenQuantization(scheme, None if duplicate is model else duplicate)
        self._seen.append(seen)
        return seen

    def _begin_prepare(self, call: UpstreamCall, model: Any) -> Any:
        given = callers.upstream_frames(1)[0].f_locals
        self._preparing = self._begin(model, type(given["quantizer"]).__name__, may_train=True)
        self._preparing.quantizer = given["quantizer"]
        return call()

    def _insert_observers(self, call: UpstreamCall) -> Any:
        prepared = call()
        self._by_model[prepared] = self._preparing
        self._preparing.batches = 0
        self._counting.close()
        self._counting.wrap(targets.CALL_GRAPH_MODULE, self._count)
        return prepared

    def _count(self, call: UpstreamCall, module: Any) -> Any:
        if not (seen := self._by_model.get(module)) or seen.batches is None:
            return call()
        seen.batches += 1
        seen.samples.update(of_samples((call.args[1:], call.kwargs)))
        seen.error = seen.call = None
        try:
            return call()
        except Exception as error:
            seen.error, seen.call = error, (call.args[2:], call.kwargs)
            raise

    def _convert(self, call: UpstreamCall, model: Any) -> Any:
        """Follow `convert_pt2e`. An unknown model is assumed to be a copy of the last prepared."""
        self._converting = self._by_model.pop(model, None) or next(reversed(self._seen), None)
        if not self._by_model:
            self._counting.close()
        converted = call()
        self._note_weights(self._converting, converted)
        return converted

    def _fold(self, call: UpstreamCall, model: Any) -> Any:
        result = call()
        self._note_weights(self._converting, model)
        return result

    def _note_weights(self, seen: SeenQuantization | None, model: torch.nn.Module) -> None:
        if seen:
            seen.fingerprints.update(of_integer_weights(model.state_dict().values()))

    def _swap_weights(self, call: UpstreamCall) -> Any:
        frame = callers.upstream_frames(1)[0]
        if frame.f_code.co_name != targets.QUANTIZE.name:
            return call()
        model, config = frame.f_locals["model"], frame.f_locals["config"]
        if model not in self._by_model:
            self._by_model[model] = self._begin(model, type(config).__name__, may_train=False)
        result = call()
        swapped = result if isinstance(result, torch.nn.Module) else model
        self._note_weights(self._by_model[model], swapped)
        return result
