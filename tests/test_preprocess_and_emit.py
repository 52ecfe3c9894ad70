"""Passes against those that upstream ran; bytes and the arena against the file itself."""

import pytest
import torch
from executorch.backends.vulkan import vulkan_preprocess
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
    extract_vk_flatbuffer,
    flatbuffer_to_vk_graph,
)
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.exir.passes import MemoryPlanningPass
from support import Apply, case, explore, explore_case, plain_edge, quantized, sheet
from torch import nn

import explorer
from explorer import plots, samples
from explorer.analysis import memory, passes
from explorer.analysis.index import Index
from explorer.record.program import Arena, PlannedTensor, Program
from explorer.record.run import Record

pytestmark = pytest.mark.usefixtures("shared_children")


def story(run, op):
    op_id = run.ops[run.ops.op.str.contains(op)].id.iloc[0]
    return " ".join(fate.words for fate in passes.fates(run._index)[op_id])


@pytest.mark.both_pairs
def test_xnnpacks_passes_are_those_of_its_manager():
    listed = explore(*samples.cnn(8), "preprocess").passes
    expected = [each.__name__ for each in XNNPACKPassManager(None).passes]
    assert list(listed[listed.partition == "xnnpack-0"].name) == expected


@pytest.mark.both_pairs
def test_vulkans_passes_are_those_that_it_applied(monkeypatch):
    applied, original = [], vulkan_preprocess.apply_passes

    def spy(program, given):
        applied.extend(getattr(each, "__name__", type(each).__name__) for each in given)
        return original(program, given)

    with monkeypatch.context() as patch:
        patch.setattr(vulkan_preprocess, "apply_passes", spy)
        plain_edge(*samples.cnn(8), "vulkan")
    listed = explore(*samples.cnn(8), backend="vulkan").passes
    assert list(listed[listed.stage == "preprocess"].name) == [
        "unsafe_remove_auto_functionalized_pass",
        *applied,
    ]
    assert {"SpecPropPass", "ToOutVarPass", "MemoryPlanningPass"} <= set(
        listed[listed.stage == "emit"].name
    )
    assert "OpReplacePass" in set(listed[listed.stage == "decompose"].name)


def test_renaming_is_no_change_and_metadata_alone_is_one():
    class Retrace(ExportPass):
        pass

    class Annotate(ExportPass):
        def call(self, graph_module):
            next(n for n in graph_module.graph.nodes if n.op == "call_function").meta["mine"] = 1
            return PassResult(graph_module, True)

    listed = explore(
        *samples.cnn(8), "decompose", transform_passes=[Retrace(), Annotate()]
    ).passes.set_index("name")
    counts = listed.loc[["Retrace", "Annotate"], ["added", "removed", "changed"]]
    assert counts.to_numpy().tolist() == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("backend", "activation"), [("xnnpack", "FuseActivationPass"), ("vulkan", "FuseClampPass")]
)
def test_an_op_is_followed_into_the_one_that_it_is_fused_with(backend, activation):
    run = explore(*samples.cnn(8), "preprocess", backend=backend)
    assert "fused into convolution" in story(run, "batch_norm")
    assert "FuseBatchNormPass" in story(run, "batch_norm")
    assert "fused into conv" in story(run, "relu")
    assert activation in story(run, "relu")


@pytest.mark.both_pairs
def test_replaying_the_changes_gives_the_graph_that_vulkan_serialised():
    model, args = samples.cnn(8)
    run = explore(model, args, "preprocess", backend="vulkan")
    blob = (
        plain_edge(model, args, "vulkan")
        .exported_program()
        .graph_module.lowered_module_0.processed_bytes
    )
    graph = flatbuffer_to_vk_graph(extract_vk_flatbuffer(blob))
    *_, (_, _, final) = passes.replay(next(h for h in run._index.record.histories if h.partition))
    calls = [call.name for call in graph.chain]
    assert [line.target for line in final.values() if line.is_op] == calls
    assert [row["call"] for row in sheet(run, "Calls and debug handles")] == calls
    assert sum(len(sheet(run, title)) for title in ("Tensors", "Constants", "Other values")) == len(
        graph.values
    )
    layouts = [each for each in run._index.record.conversions if each.kind == "layout"]
    assert len(layouts) == sum("clone" in name for name in calls)
    assert sheet(run, "Memory plan")
    assert any("relu" in row["stands for"] for row in sheet(run, "Fused patterns"))


def test_vulkans_effective_options_and_extents_follow_the_specs():
    run = explore(
        nn.ReLU(),
        torch.ones(1, 4, 8, 512),
        "preprocess",
        backend="vulkan",
        options={"small_texture_limits": True, "force_fp16": True},
    )
    options = {
        row["option"]: (row["value"], row["from"]) for row in sheet(run, "Effective options")
    }
    assert options["force_fp16"] == ("True", "compile spec")
    assert options["downcast_64_bit"] == (
        "True",
        "default",
    )
    assert options["texture_limits_x"][0] == "2048"
    tensor = sheet(run, "Tensors")[0]
    assert (tensor["tensor"], tensor["extents"], tensor["% of limit"]) == (
        "float16[1, 4, 8, 512]",
        "128 x 8 x 4",
        6.2,
    )


def test_xnnpacks_layout_conversions_are_listed_with_their_bytes():
    run = explore(nn.Conv2d(3, 5, 3), torch.ones(1, 3, 8, 8), "preprocess")
    assert [(c.description, c.bytes) for c in run._index.record.conversions] == [
        ("NCHW to NHWC", 4 * 3 * 64),
        ("NHWC to NCHW", 4 * 5 * 36),
    ]
    assert [row["node"] for row in sheet(run, "Serialised graph")] == [
        "XNNStaticTranspose",
        "XNNConv2d",
        "XNNStaticTranspose",
    ]


def test_quantise_ops_keep_their_identity_through_xnnpacks_passes():
    model, args = samples.cnn(8)
    run = explore(quantized(model, args), args)
    convolutions = [n for n in run._index.record.delegate_nodes if n.kind == "XNNConv2d"]
    assert [run.ops.op[node.op_ids[0]] for node in convolutions] == ["aten.convolution.default"] * 2


def test_like_partitions_are_grouped():
    layers = [each for _ in range(4) for each in (nn.Linear(4, 4), Apply(lambda x: x.cumsum(0)))]
    record = explore(
        nn.Sequential(*layers, nn.Sigmoid()), torch.ones(2, 4), "preprocess"
    )._index.record
    assert sorted(map(len, passes.alike(h for h in record.histories if h.partition))) == [1, 4]


@pytest.mark.both_pairs
def test_a_crashing_pass_is_named_with_the_inner_error_the_op_and_the_passes_before():
    run = explore_case("unbatched_maxpool_pass_crash")
    failure, ran = run.failure, run.passes[run.passes.stage == "preprocess"]
    assert (failure.stage, failure.step, failure.partition) == (
        "preprocess",
        "ChannelsLastTaggedReshapePass",
        "xnnpack-0",
    )
    assert failure.message.startswith("AssertionError: Attempting to convert non-NHWC")
    assert "max_pool2d" in failure.op
    assert len(ran) > 10
    assert list(ran.status) == ["ok"] * (len(ran) - 1) + ["failed"]
    assert (
        explore_case("unbatched_maxpool_pass_crash", fixes=(run.findings.fix[0],)).failure is None
    )


def test_a_missing_out_variant_is_placed_at_its_module():
    failure = explore_case("quantized_embedding_out_variant").failure
    assert (failure.stage, failure.op, failure.module) == (
        "emit",
        "torchao.dequantize_affine.default",
        "0",
    )
    assert "no out variant" in failure.message


CONFIGS = [{}, {"external_constants": True}, {"extract_delegate_segments": False}]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("backend", ["xnnpack", "portable"])
@pytest.mark.both_pairs
def test_the_parts_add_up_to_each_file(tmp_path, backend, config):
    model, args, _ = case("tied_head_matmul").build(as_linear=True)
    run = explore(
        model,
        args,
        backend=backend,
        pte=tmp_path / "model.pte",
        backend_config=ExecutorchBackendConfig(**config),
    )
    parts = run.file_parts
    assert parts.groupby("file").bytes.sum().to_dict() == {
        path.name: path.stat().st_size for path in tmp_path.iterdir()
    }
    assert (parts.bytes > 0).all()
    assert parts[parts.section == "padding"].bytes.sum() < 2048
    tables = parts[parts.names.map(lambda names: "table.weight" in names)]
    assert set(tables.bytes) == {512 * 32 * 4}
    assert len(tables) == (2 if backend == "xnnpack" else 1)
    assert tables.duplicate_of.notna().sum() == len(tables) - 1
    assert ("duplicated_weights" in set(run.findings.kind)) == (backend == "xnnpack")


@pytest.mark.both_pairs
def test_the_arena_is_the_ptes_own_plan(tmp_path):
    run = explore(*samples.transformer_block(4), pte=tmp_path / "m.pte")
    plan = deserialize_pte_binary((tmp_path / "m.pte").read_bytes()).program.execution_plan[0]
    planned = [value.val for value in plan.values if getattr(value.val, "allocation_info", None)]
    memory = run.memory
    assert sorted(zip(memory.offset, memory["shape"], strict=True)) == sorted(
        (t.allocation_info.memory_offset, tuple(t.sizes)) for t in planned
    )
    assert run._index.record.program.arena_bytes == plan.non_const_buffer_sizes[1]
    # The planner pads the end of the arena for XNNPACK, which may read past a tensor.
    assert plan.non_const_buffer_sizes[1] - (memory.offset + memory.bytes).max() == 64
    linked = memory.dropna(subset="op_id").merge(run.ops, left_on="op_id", right_on="id")
    single = linked[linked.op != "aten.native_layer_norm.default"]
    assert len(linked) == len(memory) - 1
    assert list(single["shape"]) == list(single.out_shape)
    assert sum(len(trace.x) for trace in plots.memory(run).data) == len(planned)


def test_a_dynamic_bound_is_named_with_the_tensors_that_it_inflates():
    run = explore_case("dynamic_bound_arena")
    finding = run.findings.set_index("kind").loc["dynamic_arena"]
    assert "67,108,960 B" in finding.message
    assert "bound 1024" in finding.message
    assert {"aten.convolution.default", "aten.native_group_norm.default"} == set(
        run.ops.op[finding.op_ids]
    )
    assert "dynamic_arena" not in set(
        explore_case("dynamic_bound_arena", build="build_fixed").findings.kind
    )


def test_a_view_takes_no_memory_of_its_own():
    run = explore(Apply(lambda x: x.exp().view(-1).sin()), torch.ones(256, 256), backend="portable")
    (peak,) = memory.peaks(run._index)
    assert peak.bytes == peak.arena.bytes == 2 * 256 * 256 * 4
    assert list(run.memory.op_id.dropna()) == [0, 2]


def test_bytes_that_two_tensors_share_are_live_once():
    def tensor(name, offset, size):
        return PlannedTensor("forward", name, None, 1, offset, size, 0, 3, (size,), "uint8")

    tensors = (
        tensor("base", 0, 64),
        tensor("view", 0, 64),
        tensor("part", 16, 16),
        tensor("next", 64, 8),
    )
    program = Program((), tensors, (Arena("forward", 1, 80),), ())
    (peak,) = memory.peaks(Index(Record(program=program)))
    assert (peak.bytes, [each.name for each in peak.live]) == (72, ["base", "part", "next"])


def test_an_arena_on_a_gpu_is_not_added_to_the_hosts():
    program = Program((), (), (Arena("forward", 1, 100), Arena("forward", 2, 7000, "cuda:0")), ())
    assert (program.arena_bytes, program.describe_arenas()) == (
        100,
        "100 B arena, 7.0 kB on cuda:0",
    )


def test_state_that_methods_share_counts_once_and_its_config_can_be_used_again():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(10_000))

        def forward(self, x):
            return self.cache.add_(x)[:1] + 1

    programs = {name: torch.export.export(Cache(), (torch.ones(1),)) for name in "ab"}
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    live = explorer.Explorer(programs, backend="portable", backend_config=config, progress=False)
    first, second = live.start("emit"), live.start("emit")
    assert first.failure is second.failure is None
    edge = to_edge_transform_and_lower(programs)
    plans = edge.to_executorch(config).executorch_program.execution_plan
    own = sum(plan.non_const_buffer_sizes[1] for plan in plans)
    assert second._index.record.program.arena_bytes == own + 40_000
