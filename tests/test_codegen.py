"""AOTInductor on the CPU, the CUDA preview, and Metal."""

import importlib.util
import re
from importlib.metadata import version

import pytest
import torch
from processes import python
from support import Apply, explore, line_of, statuses
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import explorer
from explorer import plots, samples
from explorer.backends.inductor import kernels
from explorer.backends.inductor.build import record_blobs
from explorer.capture.observation import Driver, Observation
from explorer.capture.stages import StageReporter
from explorer.devices.host.contenders import module_on
from explorer.samples import models

needs_preview = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="the preview needs Triton and no GPU",
)


@pytest.fixture(scope="module")
def built():
    return explore(*samples.transformer_block(8), None, backend="aoti")


@pytest.mark.slow
def test_the_built_library_matches_eager_and_every_kernel_has_ops_a_line_and_a_time(built):
    table = built.kernels
    assert set(statuses(built).values()) == {"ok"}
    assert built.numerics.ok.all()
    assert table.op_ids.map(len).min() > 0
    assert set(table.file) == {models.__file__}
    assert table.time_ms.notna().all()
    assert [trace.name for trace in plots.roofline(built).data][1:] in (
        ["generated", "fallback"],
        ["fallback", "generated"],
    )


@pytest.mark.both_pairs
@pytest.mark.slow
def test_kernels_are_the_launches_in_the_wrapper(built):
    (codegen,) = built._index.record.codegen
    lines = codegen.wrapper.splitlines()
    assert all(kernel.name in lines[kernel.wrapper_line - 1] for kernel in codegen.kernels)
    assert (
        codegen.wrapper.count("aoti_torch_cpu_addmm_out(")
        == (built.kernels.name == "aoti_torch_cpu_addmm_out").sum()
        == 6
    )
    gelu = built.kernels[built.kernels.name.str.contains("gelu")].iloc[0]
    assert gelu.line == line_of(models, "functional.gelu")
    assert "erf" in gelu.code
    widen = built.kernels[built.kernels.kind == "fallback"].iloc[-2]
    assert (widen.flops, widen.bytes_moved) == (
        2 * 8 * 128 * 512,
        4 * (8 * 128 + 128 * 512 + 512 + 8 * 512),
    )


@pytest.mark.slow
def test_a_fused_kernel_lists_every_line_led_by_the_op_whose_result_it_writes(built):
    last, first_sum = line_of(models, "tokens + self.narrow"), line_of(models, "tokens + self.mix")
    kernel = built.kernels.iloc[-1]
    assert (kernel.line, kernel.lines) == (last, [f"models.py:{last}", f"models.py:{first_sum}"])
    assert "Original ATen: [aten.view, aten.add]" in kernel.metadata
    assert built.kernels.metadata.str.contains("Source Nodes").all()


def test_ops_that_are_kept_whole_have_the_flops_that_torch_counts():
    def forward(up, down, x):
        return down(up(x)) @ x.flatten(2)[..., :3, None]

    model, x = (
        Apply(forward, nn.ConvTranspose2d(4, 6, 3), nn.Conv2d(6, 4, 3, groups=2)),
        torch.ones(1, 4, 3, 3),
    )
    with FlopCounterMode(display=False) as counter:
        model(x)
    ops = explore(model, x, "tag", backend="aoti")._index.record.ops
    assert (
        sum(op.flops for op in ops if re.search("conv|matmul", op.op)) == counter.get_total_flops()
    )


def test_a_fallback_with_several_results_is_charged_for_them_all():
    run = explore(Apply(lambda x: tuple(x.sort())), torch.ones(64, 128), "codegen", backend="aoti")
    assert list(run.kernels.bytes_moved) == [64 * 128 * (4 + 4 + 8)]


def test_a_kernel_that_folds_constants_once_is_no_launch():
    model = Apply(lambda layer, x: x * layer.weight.exp(), nn.Linear(16, 16))
    options = {"inductor_options": {"aot_inductor.use_runtime_constant_folding": True}}
    run = explore(model, torch.ones(16, 16), "codegen", backend="aoti", options=options)
    (kernel,) = run._index.record.codegen[0].kernels
    assert ("mul" in kernel.name, "exp" in kernel.code) == (True, False)
    assert kernel.wrapper_line


def test_metals_launch_is_found_by_its_handle():
    call = kernels._call_of("mps_lib_1")
    assert call.search("aoti_torch_mps_run_command_block(get_mps_lib_1_handle(), callback, &f);")
    assert not call.search("AOTIMetalKernelFunctionHandle get_mps_lib_1_handle() {")
    assert not call.search("aoti_torch_mps_run_command_block(get_mps_lib_10_handle(), callback);")


def test_an_exported_graph_is_moved_to_a_device_with_the_devices_in_its_calls(tmp_path):
    model = Apply(lambda x: x + torch.arange(4, device=x.device))
    torch.export.save(torch.export.export(model, (torch.ones(4),)), tmp_path / "m.pt2")
    moved = module_on("meta", tmp_path / "m.pt2")
    assert moved(torch.ones(4, device="meta")).device.type == "meta"


def test_cudas_weights_are_listed_as_its_collector_stores_them(tmp_path):
    from executorch.backends.cuda.cuda_weight_collector import CudaWeightCollector
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir.backend.backend_details import PreprocessResult

    layer, store, collector = nn.Linear(4, 2), NamedDataStore(), CudaWeightCollector()
    record = explore(layer, torch.ones(1, 4), "preprocess", backend="aoti")._index.record
    store.add_named_data("a_so_blob", b"library", 1, None)
    store.add_named_data("a_weights_blob", b"", 1, "aoti_cuda_blob")
    result = PreprocessResult(b"a_so_blob\na_weights_blob", {}, store.get_named_data_store_output())
    weights = {name: (tensor.detach(), None) for name, tensor in layer.named_parameters()}
    artifact = collector.materialize(weights, str(tmp_path), lambda tensor: 1)
    collector.add_preprocess_result(result, artifact, "cuda")
    collector.finish()
    observation = Observation(StageReporter(record), Driver())
    record_blobs(observation, "aoti-0", result)
    assert [blob.bytes for blob in record.codegen[0].blobs] == [7, 32, 8]
    assert list(observation.artefacts.weight_origins.values())[1:] == [
        ("weight", (0,)),
        ("bias", (0,)),
    ]


@pytest.mark.both_pairs
@pytest.mark.slow
def test_steps_blobs_weights_and_further_hops_are_recorded(built):
    (codegen,) = built._index.record.codegen
    assert {"move to device", "scheduling and fusion", "codegen", "C++ build", "packaging"} <= {
        step.name for step in codegen.steps
    }
    stored = built.file_parts[built.file_parts.section == "named data"]
    assert sorted(blob.bytes for blob in codegen.blobs) == sorted(stored.bytes)
    assert sorted(stored.names.str[0]) == ["aoti-0 shared library", "aoti-0 weights"]
    assert {weight.source for weight in codegen.weights} == set(
        samples.transformer_block()[0].state_dict()
    )
    assert (
        "aten.erf.default"
        in built.decompositions.set_index("origin_op").inductor_into["aten.gelu.default"]
    )


@pytest.mark.slow
def test_until_codegen_builds_nothing_and_records_the_same_on_a_warm_cache(built, monkeypatch):
    from torch._inductor.codecache import AotCodeCompiler

    monkeypatch.setattr(AotCodeCompiler, "compile", lambda *_, **__: pytest.fail("it was built"))
    again = explore(*samples.transformer_block(8), "codegen", backend="aoti")
    assert statuses(again)["codegen"] == "ok"
    assert statuses(again)["emit"] == "skipped"
    columns = ["name", "op_ids", "line", "flops"]
    assert again.kernels[columns].equals(built.kernels[columns])
    assert explore(*samples.transformer_block(8), "preprocess", backend="aoti").kernels.empty


@pytest.mark.parametrize("until", ["codegen", "emit"])
def test_a_missing_fallback_is_placed_at_its_line_with_the_code_still_shown(until):
    def forward(linear, x):
        hidden = linear(x).sin()
        return hidden.sort().values

    options = {"supported_fallback_kernels": ["aoti_torch_cpu_addmm_out"]}
    run = explore(
        Apply(forward, nn.Linear(64, 64)), torch.ones(4, 64), until, backend="aoti", options=options
    )
    assert (run.failure.stage, run.failure.op, run.failure.line) == (
        "codegen",
        "aten.sort.default",
        forward.__code__.co_firstlineno + 2,
    )
    assert list(run.kernels.supported) == [True, True, False]
    assert "sin" in run.kernels.code[1]
    assert until == "codegen" or "missing fallback kernels (1 total)" in run.failure.traceback


def test_a_users_table_and_inductor_options_are_used():
    options = {
        "decomposition_table": {torch.ops.aten.tanh.default: lambda x: 2 * (2 * x).sigmoid() - 1},
        "inductor_options": {"cpp.simdlen": 1},
    }
    run = explore(nn.Tanh(), torch.ones(256), "codegen", backend="aoti", options=options)
    assert "aten.sigmoid.default" in run.decompositions.backend_into[0]
    assert list(run.kernels.vectorised) == [False]
    assert list(run.kernels.op_ids) == [[0]]


def test_a_gather_is_not_charged_for_its_whole_table():
    run = explore(
        Apply(lambda table, norm, ids: norm(table(ids)), nn.Embedding(5000, 16), nn.LayerNorm(16)),
        torch.arange(4),
        "codegen",
        backend="aoti",
    )
    assert run.kernels.bytes_moved.sum() < 2000


def test_with_no_compiler_codegen_says_how_to_get_one():
    code = (
        "import explorer, json; print(json.dumps(explorer.explore(*explorer.samples.cnn(8), "
        "backend='aoti').stages.to_dict('records')))"
    )
    stages = {row["stage"]: row for row in python(code, env={"CXX": "no-such-compiler"})}
    assert stages["codegen"]["status"] == "unavailable"
    assert "apt install g++" in stages["codegen"]["detail"]
    assert stages["tag"]["status"] == "ok"


@needs_preview
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"triton_kernel_mode": "OFF", "gpu": "A100"}),
        (torch.bfloat16, {"inductor_options": {"max_fusion_size": 48}}),
    ],
)
@pytest.mark.slow
def test_the_cuda_preview_writes_triton_and_leaves_this_process_alone(tmp_path, dtype, options):
    from torch.utils._triton import has_triton

    model, (x,) = samples.transformer_block()
    run = explore(model.to(dtype), x.to(dtype), None, backend="cuda", options=options)
    assert run.failure is None, run.failure.traceback
    assert set(run.kernels.language) == {"triton"}
    assert run.kernels.code.str.contains("@triton.jit").all()
    assert run.kernels.line.notna().all()
    assert run.kernels.time_ms.isna().all()
    assert f"preview for an {options.get('gpu', 'H100')}" in run.stages.detail[4]
    assert statuses(run)["emit"] == "unavailable"
    assert "triton.autotune_at_compile_time" in dict(run._index.record.codegen[0].preview_changes)
    (codegen,) = run._index.record.codegen
    defined = re.findall(r"async_compile\.triton\('(\w+)'", codegen.wrapper)
    assert len(set(run.kernels.name)) == len(defined)
    lines = codegen.wrapper.splitlines()
    assert all(kernel.name in lines[kernel.wrapper_line - 1] for kernel in codegen.kernels)
    if dtype is torch.bfloat16:
        attention = run.kernels[run.kernels.name.str.contains("sdpa")]
        assert list(attention.line) == [line_of(models, "scaled_dot_product_attention")]
        assert dict(codegen.options)["max_fusion_size"] == "48"
    assert set(explorer.load(run.save(tmp_path / "r.etrun")).kernels.partition) == {"cuda-0"}
    assert not has_triton()
    assert not torch.cuda.is_initialized()


@needs_preview
@pytest.mark.skipif(not version("executorch").startswith("1.5"), reason="it does not fail on 1.6")
def test_fp32_attention_fails_on_cuda_and_names_the_option():
    run = explore(*samples.transformer_block(), None, backend="cuda")
    assert "bfloat16" in run.failure.message
    assert "triton_kernel_mode" in run.failure.message
    assert run.failure.op == "aten.scaled_dot_product_attention.default"
    assert run.findings.fix[0] == "option:triton_kernel_mode=OFF"


def test_cuda_without_triton_is_unavailable(monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "triton" else real(name, *rest),
    )
    codegen = explore(*samples.cnn(8), None, backend="cuda").stages.iloc[4]
    assert codegen.status == "unavailable"
    assert "Triton" in codegen.detail


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has Metal")
def test_metal_tags_and_lists_its_fallbacks_without_a_mac():
    run = explore(*samples.cnn(8), None, backend="metal")
    assert set(run.ops.backend) == {"metal"}
    assert statuses(run)["codegen"] == "unavailable"
    assert run.failure is None
    assert "aoti_torch_mps_convolution" in run._index.record.codegen[0].supported_fallbacks


def test_a_model_that_mutates_its_input_and_a_buffer_runs_at_another_size():
    class Mutating(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(3))

        def forward(self, x, y):
            return y + x.add_(1) + self.count.add_(1)

    shapes, longer = (None, {0: torch.export.Dim("n", max=8)}), (torch.ones(3), torch.ones(5, 3))
    run = explore(
        Mutating(),
        (torch.ones(3), torch.ones(2, 3)),
        "verify",
        backend="aoti",
        dynamic_shapes=shapes,
        check_inputs=[longer],
    )
    assert run.failure is None
    assert list(run.numerics[run.numerics.step.isna()].input) == [0, 1]
    assert run.numerics.ok.all()


@needs_preview
@pytest.mark.slow
def test_the_preview_marks_ops_that_are_unsafe_for_cuda_graphs():
    run = explore(
        Apply(lambda x: x.sin().index_put((x > 0,), x)), torch.ones(8), None, backend="cuda"
    )
    marked = {
        op_id
        for node in run._index.record.codegen[0].post_grad
        if node.cudagraph_unsafe
        for op_id in node.op_ids
    }
    assert set(run.ops.op[list(marked)]) == {"aten.index_put.default"}
    assert run.kernels.cudagraph_unsafe[run.kernels.name.str.contains("index_put")].tolist() == [
        True
    ]
