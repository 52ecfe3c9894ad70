"""Skipping passes, keeping ops off a delegate, and the options that steer a backend."""

import contextlib

import pytest
import torch
from executorch.backends.vulkan.vulkan_preprocess import FuseClampPass
from executorch.backends.xnnpack._passes import FuseActivationPass
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge_ops
from support import Apply, explore, find, partitioner, pasted, plain_edge, sheet, statuses
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult

import explorer
from explorer.analysis.headline import headline

torch.manual_seed(0)
BLOCK = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), (torch.randn(1, 3, 6, 6),)


def skipped(run):
    return list(run.passes.name[run.passes.status == "skipped"])


@pytest.mark.parametrize(
    ("backend", "the_pass"), [("xnnpack", FuseActivationPass), ("vulkan", FuseClampPass)]
)
@pytest.mark.both_pairs
def test_a_skipped_pass_gives_the_program_that_upstream_builds_without_it(
    backend, the_pass, tmp_path, monkeypatch
):
    name = the_pass.__name__
    run = explore(*BLOCK, backend=backend, skip_passes=[name], pte=tmp_path / "m.pte")
    built = (tmp_path / "m.pte").read_bytes()
    assert skipped(run) == run.info["skipped_passes"] == [name]
    assert f"With {name} skipped, it is not what ExecuTorch would build" in repr(run).replace(
        "\n", " "
    )
    assert headline(explorer.load(run.save(tmp_path / "r.etrun"))._index).tone == "warning"
    assert pasted(run.script(), torch.export.export(*BLOCK)) == built
    assert plain_edge(*BLOCK, backend).to_executorch().buffer != built
    monkeypatch.setattr(the_pass, "call", lambda self, graph: PassResult(graph, False))
    assert plain_edge(*BLOCK, backend).to_executorch().buffer == built


def test_passes_of_every_shape_can_be_skipped_and_only_in_preprocess():
    names = ["unsafe_remove_auto_functionalized_pass", "insert_prepack_nodes", "MemoryPlanningPass"]
    run = explore(*BLOCK, backend="vulkan", skip_passes=names)
    assert skipped(run) == names
    assert sheet(run, "Memory plan") == []
    assert run.memory.bytes.sum() > 0


def test_a_failure_after_a_skip_says_that_a_pass_was_skipped():
    run = explore(*BLOCK, backend="vulkan", skip_passes="specproppass")
    assert run.failure.stage == "preprocess"
    assert "With SpecPropPass skipped" in headline(run._index).text


def test_a_pass_that_does_not_exist_is_reported_with_the_nearest():
    run = explore(*BLOCK, "preprocess", skip_passes=["FuseActivations"])
    assert (run.findings.kind[0], run.findings.advice[0]) == (
        "pass_not_found",
        "Did you mean FuseActivationPass?",
    )
    assert run.info["skipped_passes"] == []
    with pytest.raises(TypeError, match="skip_passes must be names"):
        explore(*BLOCK, skip_passes=[3])


def test_ticking_a_pass_in_the_explorer_shows_the_calls_before_and_after():
    live = explorer.Explorer(*BLOCK, backend="vulkan", until="emit", progress=False)
    live.start()
    find(live, "FuseClampPass").value = True
    find(live, "Run").click()
    assert live.comparison.calls[["call", "a", "b"]].to_numpy().tolist() == [
        ["aten.convolution.default", 0, 1],
        ["aten.relu.default", 0, 1],
        ["et_vk.conv_with_clamp.default", 1, 0],
    ]
    assert skipped(live.start(skip_passes=[])) == []
    assert find(live, "buffer_limit (no effect)")


def test_vulkan_options_that_are_marked_idle_change_no_tensor_or_tag():
    options = {
        "storage_type_override": "BUFFER",
        "memory_layout_override": "TENSOR_CHANNELS_PACKED",
        "buffer_limit": 1,
        "warmup_execute_after_compile": True,
    }
    model, args = Apply(lambda x: x.sin().exp()), torch.ones(4, 4)
    usual, run = (explore(model, args, backend="vulkan", options=each) for each in ({}, options))
    assert sheet(run, "Tensors") == sheet(usual, "Tensors")
    assert list(run.findings.kind) == ["idle_option"] * 4
    marked = {r["option"] for r in sheet(run, "Effective options") if r["effect on the lowering"]}
    assert marked == {"storage_type_override", "memory_layout_override"}
    staged = [row["staged"] for row in sheet(run, "Tensors")]
    assert staged == ["input 0 as float32", None, "output 0 as float32"]
    blob = run.file_parts.bytes[run.file_parts.section == "delegate blobs"].sum()
    assert max(row["offset"] + row["bytes"] for row in sheet(run, "Blob")) == blob


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.parametrize(
    "how",
    [
        {"fixes": ["keep_on_cpu:aten.rsqrt.default"]},
        {"options": {"operator_blocklist": ["aten.rsqrt.default"]}},
    ],
)
def test_an_op_is_kept_off_vulkan_inside_a_fused_pattern(how, tmp_path):
    model, args = RmsNorm(), (torch.ones(1, 2, 8),)
    run = explore(model, args, backend="vulkan", pte=tmp_path / "m.pte", **how)
    assert list(run.ops.op[run.ops.backend.isna()]) == ["aten.rsqrt.default"]
    assert (
        pasted(run.script(), torch.export.export(model, args)) == (tmp_path / "m.pte").read_bytes()
    )


def test_upstreams_own_blocklist_does_not_reach_into_a_fused_pattern():
    """If this fails, `keep_off_vulkan` need no longer filter the patterns."""
    blocking = partitioner("vulkan", None, [edge_ops.edge.aten.rsqrt.default])
    program = torch.export.export(RmsNorm(), (torch.ones(1, 2, 8),))
    edge = to_edge_transform_and_lower(program, partitioner=[blocking])
    assert "rsqrt" not in str(edge.exported_program().graph)


@pytest.mark.slow
def test_aoti_runs_with_an_op_left_out_a_custom_pass_and_external_weights(tmp_path):
    entered = []

    def doubling_as_a_sum(module):
        for node in module.graph.find_nodes(
            op="call_function", target=edge_ops.edge.aten.mul.Tensor
        ):
            node.target, node.args = edge_ops.edge.aten.add.Tensor, (node.args[0], node.args[0])
        module.recompile()

    @contextlib.contextmanager
    def compiling():
        entered.append(True)
        yield

    def forward(first, norm, x):
        return norm((first(x) * 2).sin()).reshape(-1, 4)

    options = {
        "operator_blocklist": ["aten.layer_norm.default", "aten.view_copy.default"],
        "custom_passes": [doubling_as_a_sum],
        "compile_context": compiling,
        "external_weights": True,
    }
    run = explore(
        Apply(forward, nn.Linear(8, 8), nn.LayerNorm(8)),
        torch.randn(3, 8),
        None,
        backend="aoti",
        options=options,
        dynamic_shapes=(({0: torch.export.Dim("n", max=8)},),),
        check_inputs=[(torch.randn(5, 8),)],
        pte=tmp_path / "m.pte",
    )
    assert set(statuses(run).values()) == {"ok"}
    assert list(run.numerics.ok) == [True, True]
    left = run.ops[run.ops.backend.isna() & run.ops.out_shape.notna()]
    assert list(left.op) == ["aten.native_layer_norm.default", "aten.view_copy.default"]
    assert "operator_blocklist" in left.reason.iloc[0]
    assert left.time_ms.iloc[0] > 0
    assert "ATen's kernels" in run.benchmarks.note[0]
    assert run.passes.set_index("name").changed["doubling_as_a_sum"] == 1
    assert "add" in run.kernels.name.iloc[-1]
    assert entered
    assert [path.name for path in tmp_path.glob("*.ptd")] == ["aoti_cpu_blob.ptd"]


def test_a_custom_pass_of_an_aoti_backend_can_be_skipped():
    def never(module):
        pytest.fail("it ran")

    names = ["ReplaceViewCopyWithViewPass", "never"]
    options = {"custom_passes": [never]}
    run = explore(*BLOCK, "preprocess", backend="aoti", options=options, skip_passes=names)
    assert skipped(run) == names


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cuda", {"platform": "windows", "shim_library_path": "libs", "target_device": "cuda:1"}),
        ("metal", {"codesign_identity": "-"}),
    ],
)
def test_compile_specs_and_a_blocklist_reach_upstreams_partitioner(backend, options):
    if backend == "cuda":
        pytest.importorskip("triton")
    blocked = {"operator_blocklist": ["aten.relu.default"]}
    run = explore(*BLOCK, "tag", backend=backend, options=options | blocked)
    assert list(run.ops.backend.fillna("cpu")) == [backend, "cpu"]
    for name, value in options.items():
        assert f"CompileSpec('{name}', b'{value}')" in run.script()


def test_inductor_options_override_those_of_an_upstream_backend():
    from executorch.backends.aoti.aoti_backend import AotiBackend

    from explorer.backends.inductor.options import inductor_options_for

    class Tuned(AotiBackend):
        @classmethod
        def get_aoti_compile_options(cls, compile_specs):
            return {"max_autotune": True, "debug": False}

    with inductor_options_for(Tuned, {"max_autotune": False}):
        assert Tuned.get_aoti_compile_options([]) == {"max_autotune": False, "debug": False}
    assert Tuned.get_aoti_compile_options([])["max_autotune"]
    run = explore(*BLOCK, "tag", backend="metal", fixes=["inductor:max_autotune=false"])
    assert "with inductor_options_for(MetalBackend, {'max_autotune': False}):" in run.script()
