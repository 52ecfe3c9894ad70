"""Findings follow the cost, and a search keeps only what is measured to be better."""

import dataclasses

import pytest
from records import Lowered, event

from explorer.optimizer import choices
from explorer.record.graph import Constant
from explorer.record.measurements import Timing
from explorer.record.optimization import InTurn
from explorer.record.program import PTE, Arena, FilePart, PlannedTensor, Program
from explorer.record.run import FixEffect

MB = 2**20
FOLDABLE = {"": "code", "fold_constants": "code"}


def found(lowered):
    return [(f.kind, f.severity, f.line) for f in lowered.run().findings.itertuples()]


def timed_kernels(*times):
    kernels = (event("kernel", ms, at, parent=0) for at, ms in enumerate(times))
    lowered = Lowered(ops=["linear"] * len(times))
    return lowered.profiled(sum(times), event("delegate", sum(times), *range(len(times))), *kernels)


def test_the_delegated_op_with_most_of_the_time_is_named():
    assert found(timed_kernels(1, 8, 1)) == [("costly_delegated_op", "info", 2)]
    assert found(timed_kernels(2, 2, 2, 2, 2)) == []


def test_constant_work_inside_a_delegate_is_offered_folding():
    lowered = timed_kernels(8, 2).change("ops", 0, constant=True).set(scripts=FOLDABLE)
    [finding] = lowered.run().findings.itertuples()
    assert (finding.kind, finding.fix) == ("constant_work", "fold_constants")


def holding(size, kind="parameter"):
    parts = (FilePart(PTE, "constants", ("table",), size), FilePart(PTE, "program", ("all",), MB))
    return Lowered("emit").set(
        constants=(Constant("forward", "table", kind, size, (0,)),),
        program=Program(parts, (), (), ()),
        scripts=FOLDABLE,
    )


def test_a_weight_that_is_most_of_the_file_is_named():
    assert found(holding(4 * MB)) == [("large_weight", "info", 1)]
    assert found(holding(MB // 2)) == []


def test_a_constant_of_which_a_corner_is_read_is_offered_folding():
    lowered = holding(4 * MB, "buffer").change("ops", 0, constant=True)
    [finding] = lowered.run().findings.itertuples()
    assert (finding.kind, finding.fix) == ("corner_of_a_constant", "fold_constants")


@pytest.mark.parametrize(("arena", "expected"), [(3, [("large_tensor", "info", 2)]), (30, [])])
def test_a_tensor_that_is_most_of_the_arena_is_named(arena, expected):
    tensor = PlannedTensor("forward", "t", 1, 1, 0, 2 * MB, 0, 1, (MB // 2,), "float32")
    lowered = Lowered("emit")
    program = dataclasses.replace(
        lowered.record.program, tensors=(tensor,), arenas=(Arena("forward", 1, arena * MB),)
    )
    assert found(lowered.set(program=program)) == expected


def not_delegated(ms):
    events = event("op", ms, 0), event("delegate", 100 - ms, 1)
    return Lowered(on_cpu=[0]).profiled(100, *events)


@pytest.mark.parametrize(("ms", "severity"), [(0.5, "info"), (5, "warning")])
def test_what_costs_under_a_hundredth_is_no_warning(ms, severity):
    lowered = not_delegated(ms).change("refusals", 0, obstacle="limit")
    assert list(lowered.run().findings.severity) == [severity]


@pytest.mark.parametrize(("dtype", "says_float32"), [("int64", False), ("float64", True)])
def test_only_floats_are_told_to_become_float32(dtype, says_float32):
    lowered = not_delegated(30).change("refusals", 0, obstacle="dtype")
    [advice] = lowered.change("ops", 0, out_dtype=dtype).run().findings.advice
    assert ("float32" in advice) == says_float32


@pytest.mark.parametrize(("ms", "expected"), [(0.1, []), (2, ["expand_powers"])])
def test_a_fix_is_tried_only_for_a_cost_that_could_be_measured(ms, expected):
    lowered = not_delegated(ms).set(
        cures={"expand_powers": FixEffect((0,), "Products.")}, scripts={"": "", "expand_powers": ""}
    )
    assert choices.worth_trying(lowered.record) == expected


def in_turn(before, after):
    def timing(ms):
        return Timing("forward", "", 1, tuple(ms), (1,) * len(ms))

    return InTurn(timing(before), timing(after))


# The machine's speed drifts by half, and both programs feel it.
DRIFT = [10, 15, 11, 14, 10, 15, 12, 13, 10, 15]


@pytest.mark.parametrize(
    ("factor", "file", "outcome"),
    [
        (0.95, 100_000, "kept"),
        (1.0, 100_000, "no gain"),
        (1.05, 100_000, "slower"),
        (1.0, 50_000, "kept"),
        (1.01, 50_000, "no gain"),
    ],
)
def test_a_candidate_is_kept_if_quicker_or_smaller_and_never_if_slower(factor, file, outcome):
    timed = in_turn(DRIFT, [ms * factor for ms in DRIFT])
    assert choices.by_time(Lowered().record, Lowered().file(file).record, timed, timed) == outcome
