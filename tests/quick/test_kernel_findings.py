"""Findings about AOTI's kernels, on records with known times."""

import pytest
from records import Lowered

from explorer.record.codegen import Buffer, Codegen, Kernel, Weight
from explorer.record.measurements import Event, Peaks

PARTITION, MB = "xnnpack-0", 10**6


def kernel(op_id, name="cpp_fused_0", kind="generated", **fields):
    usual = {"flops": 1000, "bytes_moved": 1000}
    if kind == "generated":
        usual |= {"vectorised": True, "threaded": True}
    return Kernel(name, kind, "c++", (op_id,), (), "", **usual | fields)


def timed(*launches, ops=("convolution", "relu"), threads=4, scripts=(), **codegen):
    """A call of 10 ms on a machine of 100 GFLOP/s and 10 GB/s. Each launch comes with its time."""
    events = [Event(PARTITION, "delegate", 10, 0, (0, 1), PARTITION)]
    for at, (each, ms) in enumerate(launches):
        events.append(Event(each.name, "kernel", ms, 0, each.op_ids, PARTITION, 0, at))
    lowered = Lowered(ops=ops).profiled(10, *events).change("timings", 0, threads=threads)
    lowered.record.scripts |= dict.fromkeys(scripts, "code")
    made = Codegen(PARTITION, "cpu", kernels=tuple(each for each, _ in launches), **codegen)
    return lowered.set(codegen=(made,), peaks=Peaks(100, 10)).run()


@pytest.mark.parametrize(
    ("work", "limit", "words"),
    [
        ({"flops": 400 * MB}, "arithmetic", "compute-bound, at about 80%"),
        ({"bytes_moved": 30 * MB}, "memory", "memory-bound, at about 60%"),
        ({"flops": 5 * MB}, "neither", "bound by neither"),
    ],
)
def test_a_costly_kernel_is_named_with_what_bounds_it(work, limit, words):
    run = timed((kernel(0, "aoti_torch_cpu_convolution", "fallback", **work), 5), (kernel(1), 0.5))
    (finding,) = run.findings.itertuples()
    assert (finding.kind, finding.severity, finding.line, finding.cost_ms) == (
        "costly_kernel",
        "info",
        1,
        5,
    )
    assert words in finding.message
    assert run.kernels.bound[0] == limit


@pytest.mark.parametrize(
    ("launch", "kind"),
    [
        (kernel(1, vectorised=False), "scalar_kernel"),
        (kernel(1, threaded=False), "single_thread_kernel"),
        (kernel(1, flops=0), "copy_kernel"),
        (kernel(1, "aoti_torch_cpu_sort_stable", "fallback"), "costly_fallback"),
        (kernel(1, "aoti_torch_cpu_cummax", "fallback"), "costly_fallback"),
    ],
)
def test_a_wasteful_kernel_is_a_warning_only_where_it_costs(launch, kind):
    assert timed((launch, 4)).findings[["kind", "severity", "line"]].to_numpy().tolist() == [
        [kind, "warning", 2]
    ]
    assert timed((launch, 0.1)).findings.empty


def test_one_thread_is_no_fault_where_one_was_asked_for():
    assert list(timed((kernel(1, threaded=False), 4), threads=1).findings.kind) == ["costly_kernel"]


def test_an_option_that_turned_simd_off_is_named():
    run = timed((kernel(1, vectorised=False), 4), options=(("cpp.simdlen", "1"),))
    assert "cpp.simdlen" in run.findings.advice[0]


def test_weights_copied_on_every_call_are_offered_freezing():
    buffers = (
        Buffer("conv.weight", "read", "float32", "[8, 8, 3, 3]", "[72, 9, 3, 1]", MB),
        Buffer("buf1", "write", "float32", "[8, 8, 3, 3]", "[72, 1, 24, 8]", MB),
    )
    run = timed(
        (kernel(1, buffers=buffers, bytes_moved=4 * MB), 0.9),
        (kernel(0, "aoti_torch_cpu_convolution", "fallback"), 0.5),
        weights=(Weight("conv_weight", "conv.weight", "float32[8, 8, 3, 3]", MB),),
        scripts=["inductor:freezing=true"],
    )
    assert run.findings[["kind", "fix", "line", "cost_ms"]].to_numpy().tolist() == [
        ["relaid_weights", "inductor:freezing=true", 1, 0.45]
    ]
