"""Checks a program that no runtime here can run, by simulating its delegates."""

import bisect
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.backends.runtime import Simulator
from explorer.fx import marks
from explorer.fx.interpreting import outputs_of
from explorer.fx.programs import detached
from explorer.measure.call_check import CallCheck, first_wrong
from explorer.measure.generated_inputs import try_generated_inputs
from explorer.measure.harness import Harness
from explorer.measure.replay import MethodReplay, can_replay
from explorer.record.experiments import Overflow, Replay
from explorer.record.graph import Partition, Suggestion
from explorer.record.measurements import Check

_LARGEST = torch.finfo(torch.float16).max
# A reference model takes seconds for each input, so it starts on none after this long.
_REFERENCE_MODEL_SECONDS = 60.0
_UNEXPLAINED = "the outputs differ from eager's, and no pass could be shown to be the cause"


def simulate(harness: Harness) -> None:
    """Check each method in eager, with its delegates' graphs as they are after their passes.

    Wrong numbers fail the run only where a pass or the edge graph is shown to be wrong.
    """
    for method, all_inputs in harness.inputs.items():
        if not can_replay(harness.observation, method):
            continue
        replay = MethodReplay(harness.observation, harness.recipe, harness.settings, method)
        harness.record.reference = harness.eager.reference
        if name := replay.reference_model:
            known = harness.record.replay or Replay()
            harness.record.replay = dataclasses.replace(known, reference_model=name)
        check = functools.partial(_check, replay)
        with contextlib.closing(replay):
            deadline = time.monotonic() + (_REFERENCE_MODEL_SECONDS if name else math.inf)
            for number, given in enumerate(all_inputs):
                call = CallCheck(harness, method, number, given)
                if time.monotonic() < deadline:
                    check(call)
                else:
                    skipped = call.unchecked(f"{name} is slow, and had used its time")
                    harness.record.add_replayed(checks=_labelled(harness, [skipped]))
            if time.monotonic() < deadline:
                try_generated_inputs(harness, method, check)
        harness.record.add_replayed(passes=replay.passes)


def _check(replay: MethodReplay, call: CallCheck) -> None:
    call.record.add_replayed(checks=_labelled(call.harness, _simulated(call, replay)))


def _simulated(call: CallCheck, replay: MethodReplay) -> Iterable[Check]:
    if call.mismatches:
        return [call.unchecked(call.mismatches[0].message)]
    if why := call.why_eager_fails():
        return [call.unchecked(why)]
    try:
        outputs = replay.outputs(call.values)
    except Exception as error:
        if call.number == 0:
            raise
        return [call.unchecked(f"its simulation raised {type(error).__name__}")]
    checks = call.compared(outputs)
    if wrong := first_wrong(checks):
        return checks if _blamed(call, replay, wrong) else _unchecked(checks, _UNEXPLAINED)
    if replay.doubt:
        return _unchecked(checks, replay.doubt)
    # Only the user's own inputs can show whether float16 has enough range.
    is_half = any(each.precision == "float16" for each in call.record.partitions)
    return _in_half(call, replay) if is_half and not call.generated else checks


def _blamed(call: CallCheck, replay: MethodReplay, wrong: Check) -> bool:
    """Whether a size guard, the edge graph or a pass is to blame. If so, record the failure."""
    failure = call.failure_of(wrong, "simulate in eager")
    if call.broken_guard:
        call.fail(failure)
    elif first_wrong(call.compared(outputs_of(call.edge, call.values))):
        call.fail_with_wrong_output(failure, is_simulated=True)
    elif blamed := replay.blaming(failure):
        call.fail(blamed)
    else:
        return False
    return True


def _in_half(call: CallCheck, replay: MethodReplay) -> Iterable[Check]:
    def checked(rounding: _Float16Rounding) -> tuple[Check, ...]:
        return call.compared(replay.outputs(call.values, rounding))

    record, rounding = call.record, _Float16Rounding()
    checks = checked(rounding)
    found = dataclasses.replace(
        record.replay or Replay(), precision="float16", in_float32=rounding.in_float32
    )
    if first_wrong(checks) and not found.overflow:
        overflow = _harmful_overflow(rounding.overflows, lambda e: bool(first_wrong(checked(e))))
        found = dataclasses.replace(found, overflow=overflow)
    record.replay = found
    return checks


def _unchecked(checks: Iterable[Check], why: str) -> list[Check]:
    return [dataclasses.replace(each, ok=None, detail=why) for each in checks]


def _labelled(harness: Harness, checks: Iterable[Check]) -> tuple[Check, ...]:
    name = f"{harness.record.contender} simulated"
    return tuple(dataclasses.replace(each, contender=name) for each in checks)


class _Float16Rounding:
    """Runs float16 partitions with each op's inputs and outputs rounded to float16.

    The op itself is computed in float32, as fused kernels accumulate.

    Args:
        overflowing: The only ops that are allowed to overflow; by default, all are.

    Attributes:
        overflows: The largest value of each op that exceeds float16's range, in running order.
        in_float32: How the backend that was simulated can be made to compute in float32.
    """

    def __init__(self, overflowing: Collection[int] | None = None) -> None:
        self._overflowing = overflowing
        self.overflows: dict[int, float] = {}
        self.in_float32: Suggestion | None = None

    def __call__(
        self, partition: Partition, built: ExportedProgram, inputs: list[Any], simulator: Simulator
    ) -> list[Any]:
        def rounding(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            op_id = next(iter(marks.served_op_ids(node)), partition.op_ids[0])
            if op_id in partition.in_float32:
                return simulator.call(node, args, kwargs)
            rounded = functools.partial(self._rounded, op_id)
            given = _on_floats(rounded, (args, kwargs))
            if not simulator.clamps_constants:
                given = pytree.tree_map_only(float, functools.partial(_in_range, rounded), given)
            return _on_floats(rounded, simulator.call(node, *given))

        if partition.precision != "float16":
            return outputs_of(built, inputs, simulator.call)
        self.in_float32 = simulator.in_float32
        stored = detached(built)
        if simulator.clamps_constants:
            stored._state_dict, stored._constants = _on_floats(
                lambda each: each.detach().clamp(-_LARGEST, _LARGEST),
                (stored.state_dict, stored.constants),
            )
        return outputs_of(stored, inputs, rounding)

    def _rounded(self, op_id: int, values: torch.Tensor) -> torch.Tensor:
        rounded = values.half().float()
        beyond = rounded.isinf() & values.isfinite()
        if not beyond.any():
            return rounded
        self.overflows.setdefault(op_id, float(values[beyond].abs().max()))
        if self._overflowing is None or op_id in self._overflowing:
            return rounded
        return torch.where(beyond, values, rounded)


def _in_range(rounded: Callable[[torch.Tensor], torch.Tensor], number: float) -> float:
    """A scalar argument, which is rounded only if it overflows: an epsilon is not let vanish."""
    is_beyond = _LARGEST < abs(number) < math.inf
    return float(rounded(torch.tensor(number, dtype=torch.float64))) if is_beyond else number


def _harmful_overflow(
    seen: dict[int, float], is_wrong: Callable[[_Float16Rounding], bool]
) -> Overflow | None:
    """The first overflow that makes the outputs wrong. Others, as in a mask, do no harm."""
    ops = list(seen)
    needed = bisect.bisect_left(
        range(len(ops)), True, key=lambda n: is_wrong(_Float16Rounding(ops[:n]))
    )
    return Overflow(ops[needed - 1], seen[ops[needed - 1]]) if needed else None


def _on_floats(function: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda each: function(each) if each.dtype == torch.float32 else each, values
    )
