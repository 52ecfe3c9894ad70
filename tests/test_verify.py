"""Does it run, and is it right."""

import threading

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.runtime import Runtime
from processes import workers
from support import (
    Apply,
    case,
    explore,
    explore_case,
    line_of,
    partitioner,
    plain_edge,
    prepare,
    quantized,
    statuses,
)
from torch import nn

from explorer import plots, samples
from explorer.fx.programs import user_outputs
from explorer.measure.judge import Judge
from explorer.measure.tolerance import ARITHMETIC, Tolerance

pytestmark = pytest.mark.usefixtures("shared_children")

EDGE = edge_ops.edge.aten


def plain_error(model, args, inputs):
    program = Runtime.get().load_program(plain_edge(model, args, "xnnpack").to_executorch().buffer)
    return float(
        (program.load_method("forward").execute(inputs)[0] - model(*inputs).detach()).abs().max()
    )


@pytest.mark.both_pairs
def test_the_wrong_softmax_is_found_inside_its_partition():
    run = explore_case("conv_softmax_wrong_axis", "benchmark")
    model, args, _ = case("conv_softmax_wrong_axis").build()
    assert (run.failure.stage, run.failure.op) == ("verify", "aten._softmax.default")
    assert "only when delegated" in run.failure.message
    errors = run.numerics.set_index("contender")
    assert errors.max_abs_error["xnnpack"] == pytest.approx(plain_error(model, args, args))
    assert errors.ok["portable"]
    assert "wrong" in run.stages.set_index("stage").detail["benchmark"]
    assert len(run.benchmarks) == 2
    assert [len(trace.x) for trace in plots.errors(run).data] == [1, 1]


def wrongly_fuse_sine_and_negation(graph_module):
    """As a real fusion does, it needs the value between the two ops to have no other reader."""
    for node in graph_module.graph.nodes:
        readers = [user.target for user in node.users]
        if node.target == EDGE.sin.default and readers == [EDGE.neg.default]:
            node.target = EDGE.cos.default
    return PassResult(graph_module, True)


def fail_on_a_graph_that_ends_in_a_sum(graph_module):
    if [node.target for node in graph_module.graph.output_node().all_input_nodes] == [
        EDGE.add.Tensor
    ]:
        raise RuntimeError("this cut does not lower")
    return PassResult(graph_module, False)


@pytest.mark.parametrize("more", [[], [fail_on_a_graph_that_ends_in_a_sum]])
def test_when_probing_hides_the_fault_the_graph_is_bisected_past_cuts_that_do_not_lower(more):
    config = ExecutorchBackendConfig(passes=[wrongly_fuse_sine_and_negation, *more])
    model = Apply(lambda x: (x.sin().neg().abs() + x).sigmoid().tanh().exp())
    failure = explore(
        model, torch.rand(5), "verify", backend="portable", backend_config=config
    ).failure
    assert failure.op == "aten.neg.default"
    assert "the fault vanished, so the graph was bisected" in failure.message


def test_export_is_blamed_only_where_the_exported_graph_is_wrong():
    class Frozen(nn.Module):
        def forward(self, x):
            return x.sin() if torch.compiler.is_exporting() else x.cos()

    class SwapOutputs(ExportPass):
        def call(self, graph_module):
            output = graph_module.graph.output_node()
            output.args = (output.args[0][::-1],)
            graph_module.recompile()
            return PassResult(graph_module, True)

    frozen = explore(Frozen(), torch.rand(3), "verify", backend="portable").failure
    assert "The exported graph itself differs from the model" in frozen.message
    model = Apply(lambda x: (x.sin(), x.cos()))
    swapped = explore(
        model, torch.rand(3), "verify", backend="portable", transform_passes=[SwapOutputs()]
    ).failure
    assert "The exported graph is right and the edge graph is not" in swapped.message


def test_a_crash_on_a_later_input_lends_nothing_to_wrong_numbers():
    model, args, _ = case("conv_softmax_wrong_axis").build()
    run = explore(model, args, "verify", check_inputs=[torch.ones(1, 2, 9, 9)])
    assert (run.failure.kind, run.failure.traceback) == ("wrong_numbers", "")
    assert list(run.claims.status[:3]) == ["yes", "no", "no"]


def test_a_transform_pass_that_changes_the_numbers_is_blamed():
    class Sabotage(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            swapped = edge_ops.edge.aten.cos.default if op == edge_ops.edge.aten.sin.default else op
            return super().call_operator(swapped, args, kwargs, meta)

    failure = explore(
        Apply(lambda x: (x + 1).sin() * 2), torch.rand(5), "verify", transform_passes=[Sabotage()]
    ).failure
    assert failure.op == "aten.cos.default"
    assert "transform pass" in failure.message


@pytest.mark.both_pairs
def test_a_missing_kernel_is_named_with_its_line():
    run = explore_case("sort_kernel_missing", "benchmark")
    failure = run.failure
    assert (failure.op, failure.line) == (
        "aten.sort.default",
        line_of(case("sort_kernel_missing"), ".sort("),
    )
    assert "no kernel for aten::sort.values" in failure.message
    assert "OperatorMissing (0x14)" in failure.message
    assert run.findings.fix[0] == "decompose:sort"
    assert statuses(run)["benchmark"] == "skipped"


def test_an_axis_capped_at_the_example_is_named():
    run = explore_case("dim_auto_capped_at_example", "verify")
    assert "axis 1" in run.failure.message
    assert "the example's length, 4" in run.failure.message
    assert "(0x10)" in run.failure.message
    assert list(run.findings.kind) == ["input_bound"]
    assert explore_case("dim_auto_capped_at_example", "verify", build="build_fixed").failure is None


def test_a_channels_last_input_is_blamed_where_the_runtime_gets_it_wrong():
    module = case("channels_last_input_wrong")
    run, (model, args, _) = explore_case("channels_last_input_wrong", "verify"), module.build()
    try:
        fine = plain_error(model, args, module.runtime_inputs()) < 1e-4
    except RuntimeError:
        fine = False
    assert list(run.numerics.ok) == [True, fine]
    assert list(run.findings.query("severity == 'error'").kind) == (
        [] if fine else ["input_memory_order"]
    )


def test_export_names_the_specialised_axis_and_its_line():
    failure = explore_case("lstm_dynamic_length").failure
    assert failure.stage == "export"
    assert "`steps` was specialised to 5" in failure.explanation
    assert failure.line == line_of(case("lstm_dynamic_length"), "self.rnn(frames)")


@pytest.mark.both_pairs
def test_a_kernels_error_is_placed_at_its_instruction():
    model = Apply(lambda table, ids: table(ids + 1).cumsum(0), nn.Embedding(4, 2))
    run = explore(model, torch.tensor([0]), "verify", check_inputs=[torch.tensor([50])])
    assert run.failure.op == "aten.embedding.default"
    assert "InvalidArgument (0x12)" in run.failure.message
    assert "51" in run.failure.message
    assert list(run.numerics.ok) == [True, False]


def test_a_child_that_hangs_is_stopped_and_leaves_no_process():
    slow = nn.Conv2d(256, 256, 9).eval()
    before = workers()
    run = explore(slow, torch.ones(1, 256, 128, 128), "verify", backend="portable", timeout=1)
    assert run.failure.stage == "verify"
    assert "within 1 s" in run.failure.message
    assert workers() <= before


@pytest.mark.slow
def test_a_child_that_segfaults_is_a_failure():
    unchecked = {"inductor_options": {"assert_indirect_indexing": False}}
    run = explore(
        nn.Embedding(4, 2),
        torch.tensor([1]),
        "verify",
        backend="aoti",
        options=unchecked,
        check_inputs=[torch.tensor([2**40])],
    )
    assert run.failure.stage == "verify"
    assert "SIGSEGV" in run.failure.message
    assert list(run.numerics.ok) == [True, False]


def test_a_model_that_cannot_be_pickled_is_timed_as_its_graph():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    run = explore(model, torch.ones(1, 2), "benchmark")
    assert run.numerics.ok.all()
    assert "exported graph" in run.benchmarks.set_index("contender").note["eager"]


def test_a_model_that_cannot_be_copied_is_not_said_to_match_eager():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    run = explore(model, torch.ones(1, 2), "verify")
    matches = run.claims.set_index("claim").loc["matches"]
    assert matches.status == "unchecked"
    assert "cannot be copied (TypeError: cannot pickle '_thread.lock'" in matches.detail
    assert "matches eager" not in repr(run)
    assert "exported graph, which stood in for the model" in repr(run)


def test_only_what_comes_after_a_quantise_op_gets_the_wide_tolerance():
    class Mixed(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x), x.sigmoid()

    class TwoPercentOff(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            result = super().call_operator(op, args, kwargs, meta)
            if op != EDGE.sigmoid.default:
                return result
            return super().call_operator(EDGE.mul.Scalar, (result, 1.02), {}, meta)

    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    model = Mixed(quantized(nn.Linear(8, 8), (x,)))
    run = explore(model, x, "verify", transform_passes=[TwoPercentOff()])
    own = run.numerics[run.numerics.contender == "xnnpack"]
    assert list(own.ok) == [True, False]
    assert list(own.tolerance.str.contains("quantisation steps")) == [True, False]
    assert run.claims.set_index("claim").status["accuracy"] == "unchecked"


@pytest.mark.parametrize("fp16", [True, False])
def test_force_fp16_on_a_partitioner_of_the_users_own_widens_its_outputs_tolerance(fp16):
    experiment, recipe = prepare(
        Apply(lambda x: (x.sin(), x.cumsum(0))),
        torch.ones(4),
        backend=partitioner("vulkan", {"force_fp16": fp16}),
    )
    record = experiment.run(recipe, "tag")
    edge = experiment._at_edge.observation.artefacts.edge.programs["forward"]
    judge = Judge(record, edge, [torch.ones(4)], None)
    found = [judge.tolerance(node).arithmetic for node in user_outputs(edge)]
    assert found == [ARITHMETIC["float16" if fp16 else "float32"], ARITHMETIC["float32"]]


def test_half_precision_raises_no_false_alarm_and_a_tolerance_can_be_set():
    model, (x,) = samples.transformer_block(8)
    assert explore(model.half(), x.half(), "verify").numerics.ok.all()
    assert not explore(model, x.half(), "verify", tolerance=(0, 1e-9)).numerics.ok[0]


def test_training_mode_is_a_finding_and_random_outputs_are_not_compared():
    run = explore(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)), torch.ones(1, 4), "verify")
    assert "training_mode" in set(run.findings.kind)
    assert run.failure is None
    assert run.numerics.ok.isna().all()


def test_a_buffer_that_loses_its_start_is_found_and_cured():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.full((3,), 5.0))

        def forward(self, x):
            return self.count.add_(1) * x

    run = explore(Counter(), torch.ones(3), "verify")
    assert run.failure.kind == "wrong_numbers"
    assert run.findings.fix[0] == "init_buffers"
    cured = explore(Counter(), torch.ones(3), "verify", fixes=["init_buffers"])
    assert cured.failure is None
    assert cured.findings.empty
    assert cured.claims.set_index("claim").status["state"] == "yes"


def test_vulkan_is_run_only_where_the_runtime_has_it():
    run = explore(*samples.cnn(8), None, backend="vulkan")
    expected = (
        "ok"
        if "VulkanBackend" in Runtime.get().backend_registry.registered_backend_names
        else "unavailable"
    )
    assert statuses(run)["verify"] == statuses(run)["benchmark"] == expected
    assert run.failure is None


@pytest.mark.parametrize(
    ("actual", "expected", "ok", "nans"),
    [
        ([1.0, float("nan")], [1.0, float("nan")], True, 0),
        ([1.0, float("nan")], [1.0, 2.0], False, 1),
        ([1.0, -float("inf")], [1.0, float("inf")], False, 1),
        ([2e-4, 1e-4], [1e-4, 2e-4], False, 0),
        ([1e6 + 1, 0.5], [1e6, 0.0], True, 0),
        ([5.0, -3.4e38], [1.0, -3.4e38], False, 0),
        ([[1.0]], [1.0], False, 0),
        ([1, 2], [1, 3], False, 0),
    ],
)
def test_tolerances_follow_scale_and_count_nans(actual, expected, ok, nans):
    verdict = Tolerance(ARITHMETIC["float32"]).judge(torch.tensor(actual), torch.tensor(expected))
    assert (verdict.ok, verdict.nan_mismatches) == (ok, nans)
