"""Observing changes nothing, and a failure is a result."""

import copy
import inspect
import logging
import sys

import pytest
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from support import (
    Apply,
    case,
    explore,
    explore_case,
    plain_edge,
    plain_placement,
    quantized,
    statuses,
)
from torch import nn

import explorer
from explorer import samples
from explorer.analysis.tables import TABLES

pytestmark = pytest.mark.usefixtures("shared_children")

PACKAGE = explorer.__path__[0]
COLUMNS = {
    "stages": "stage status seconds detail",
    "ops": (
        "id method op origin_op module file line out_shape out_dtype backend partition reason "
        "reason_kind time_ms"
    ),
    "refusals": "op_id partitioner reason reason_kind",
    "partitions": "partition method backend ops input_bytes output_bytes time_ms",
    "decompositions": "origin_op decision decided_by into file line",
    "passes": "partition name status seconds added removed changed",
    "kernels": "name kind language op_ids file line code supported time_ms",
    "memory": "op_id method arena offset bytes first last",
    "numerics": "method input contender output max_abs_error ok",
    "benchmarks": "method contender median_ms p10_ms p90_ms samples threads",
    "findings": "kind severity message op_ids file line cost_ms fix",
}


def patched_surface():
    """Every function and method of the pipeline's modules, and each entry point's closure."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("executorch.", "torch._inductor", "torch.fx", "torch.export", "logging")
        ):
            for key, value in list(vars(module).items()):
                members = (
                    vars(value).items()
                    if type(value) in (type, type(ExportPass))
                    else [("", value)]
                )
                for member, item in members:
                    if inspect.isfunction(item) or isinstance(item, classmethod | staticmethod):
                        found[name, key, member] = item
    found["entry"] = inspect.getclosurevars(to_edge_transform_and_lower).nonlocals["func"]
    found["streams"] = (sys.stdout, sys.stderr, logging.root.level, list(logging.root.handlers))
    return found


class Raises(ExportPass):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def call(self, graph_module):
        raise self.error


@pytest.mark.parametrize("backends", [("xnnpack",), ("vulkan",), (), ("vulkan", "xnnpack")])
@pytest.mark.parametrize("sample", [samples.cnn, samples.transformer_block])
def test_the_pte_is_byte_identical_to_the_plain_pipelines(tmp_path, sample, backends):
    model, args = sample(8)
    run = explore(model, args, backend=list(backends) or "portable", pte=tmp_path / "m.pte")
    assert run.failure is None
    assert (tmp_path / "m.pte").read_bytes() == plain_edge(
        model, args, *backends
    ).to_executorch().buffer


@pytest.mark.wholly_plain
@pytest.mark.both_pairs
@pytest.mark.slow
def test_the_pte_is_byte_identical_where_vulkan_traces_its_own_patterns(tmp_path):
    from executorch.backends.vulkan.patterns import RotaryEmbeddingPattern

    # The pattern is matched twice, in two partitions, so the second meets a graph that was used.
    def twice(rope, q, k, cos, sin):
        q, k = rope(q, k, cos, sin)
        return rope(q.cumsum(1), k.cumsum(1), cos, sin)

    model = Apply(twice, RotaryEmbeddingPattern())
    args = (torch.randn(1, 3, 4, 32), torch.randn(1, 3, 2, 32), *torch.randn(2, 3, 16).unbind())
    args = tuple(each.clone() for each in args)
    explore(model, args, backend="vulkan", pte=tmp_path / "m.pte")
    plain = plain_edge(model, args, "vulkan")
    assert len(plain_placement(plain)[0]) == 2
    buffer = plain.to_executorch().buffer
    assert b"apply_rotary_emb" in buffer
    assert (tmp_path / "m.pte").read_bytes() == buffer


@pytest.mark.both_pairs
def test_a_quantised_and_a_dynamic_model_are_byte_identical_too(tmp_path):
    cnn = samples.cnn(8)
    for model, args, shapes in [
        (quantized(*cnn), cnn[1], None),
        case("dynamic_bound_arena").build(),
    ]:
        explore(model, args, dynamic_shapes=shapes, pte=tmp_path / "m.pte")
        assert (tmp_path / "m.pte").read_bytes() == plain_edge(
            model, args, "xnnpack", shapes=shapes
        ).to_executorch().buffer


@pytest.mark.parametrize("error", [None, RuntimeError("broken"), KeyboardInterrupt()])
@pytest.mark.slow
def test_no_hook_stays_installed(error):
    explore(*samples.cnn(8), backend=["vulkan", "xnnpack"])
    before = patched_surface()
    passes = {"backend_config": ExecutorchBackendConfig(passes=[Raises(error)])} if error else {}
    run = explore(*samples.cnn(8), backend=["vulkan", "xnnpack"], **passes)
    after = patched_surface()
    assert [key for key in before if before[key] != after.get(key)] == []
    assert (
        statuses(run)["emit"]
        == {type(None): "ok", RuntimeError: "failed", KeyboardInterrupt: "interrupted"}[type(error)]
    )
    assert statuses(run)["preprocess"] == "ok"
    assert len(run.partitions)


def test_no_function_of_ours_is_left_in_upstream_by_any_backend():
    """It takes no snapshot, so it also sees a patch that only a first use would make."""
    explore(*samples.cnn(8), backend=["vulkan", "xnnpack"])
    explore(nn.ReLU(), torch.ones(2), "codegen", backend="aoti")
    functions = {key: getattr(item, "__func__", item) for key, item in patched_surface().items()}
    codes = {key: each.__code__ for key, each in functions.items() if inspect.isfunction(each)}
    ours = [key for key, code in codes.items() if code.co_filename.startswith(PACKAGE)]
    assert ours == []


def test_a_run_round_trips_through_a_file(tmp_path):
    run = explore(*samples.transformer_block(4))
    opened = explorer.load(run.save(tmp_path / "r.etrun"))
    assert opened._index.record == run._index.record
    assert all(getattr(opened, name).equals(getattr(run, name)) for name in TABLES)


@pytest.mark.both_pairs
def test_a_broken_transform_pass_is_named_with_its_own_error():
    run = explore(*samples.cnn(8), transform_passes=[Raises(ValueError("no good"))])
    assert (run.failure.stage, run.failure.step) == ("decompose", "Raises")
    assert run.failure.message.startswith("ValueError: no good")


@pytest.mark.parametrize("until", ["export", "decompose", "tag", "preprocess", "codegen"])
def test_until_stops_after_that_stage(until):
    found = statuses(explore(*samples.cnn(8), until))
    done = list(found)[: list(found).index(until) + 1]
    assert [stage for stage, status in found.items() if status == "ok"] == [
        s for s in done if s != "codegen"
    ]
    assert set(found.values()) == {"ok", "skipped"}


def test_every_table_has_its_columns_even_when_export_fails(tmp_path):
    run = explore_case("lstm_dynamic_length")
    for name, columns in COLUMNS.items():
        assert set(columns.split()) <= set(getattr(run, name).columns)
    assert run.ops.empty
    assert "specialised" in run.to_html(tmp_path / "r.html").read_text()


def test_the_model_and_its_inputs_are_never_modified():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.calls = nn.Linear(4, 4), nn.BatchNorm1d(4), 0
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.calls += 1
            self.total.add_(1)
            x.mul_(2)
            return self.linear(x) + self.total

    model, x = Stateful(), torch.ones(2, 4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    run = explore(model, x, "benchmark")
    assert run.failure is None
    assert run.numerics.ok.all()
    assert len(run.benchmarks) == 2
    assert model.calls == 0
    assert model.training
    assert torch.equal(x, torch.ones(2, 4))
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())


def test_an_exported_program_is_left_as_it_was_and_a_pt2_opens(tmp_path):
    program = torch.export.export(*samples.cnn(8))
    torch.export.save(program, tmp_path / "net.pt2")
    before = (
        str(program),
        list(program.state_dict),
        [dict(node.meta) for node in program.graph.nodes],
    )
    first, second = explore(program), explore(tmp_path / "net.pt2", until="verify")
    assert (str(program), list(program.state_dict)) == before[:2]
    assert [set(node.meta) for node in program.graph.nodes] == [set(meta) for meta in before[2]]
    assert list(first.ops.line) == list(second.ops.line)
    assert second.numerics.ok.all()


def test_keyword_inputs_and_nested_outputs_are_verified():
    class Keywords(nn.Module):
        def forward(self, x, *, scale, shift):
            return {"sum": x * scale + shift, "rest": (x.relu(), x.argmax())}

    run = explore(
        Keywords(),
        [torch.randn(3)],
        "verify",
        kwargs={"shift": torch.ones(3), "scale": torch.rand(3)},
    )
    assert list(run.numerics.ok) == [True] * 3


def test_upstreams_noise_is_in_the_log_and_progress_on_standard_error(capfd, caplog):
    caplog.set_level(logging.INFO)
    run = explore(*samples.cnn(8), backend="vulkan", progress=True)
    out, err = capfd.readouterr()
    assert "Vulkan subgraphs" in run.log
    assert out == ""
    shown = list(dict.fromkeys(line.split()[1] for line in err.splitlines()))
    assert shown == ["export:", "decompose:", "tag:", "preprocess:", "emit:"]


@pytest.mark.both_pairs
def test_progress_says_how_far_a_stage_has_got(capfd, monkeypatch):
    monkeypatch.setattr("explorer.api.progress._FASTEST_IN_A_LOG", 0)
    model, args = Apply(lambda x: x.relu().cumsum(0).relu()), (torch.ones(3),)
    assert len(plain_placement(plain_edge(model, args, "xnnpack"))[0]) == 2
    run = explore(model, args, "verify", progress=True, check_inputs=[args])
    lines = capfd.readouterr().err.splitlines()
    assert [line for line in lines if " of 2" in line] == [
        "[4/8] preprocess: cutting out partition 1 of 2",
        "[4/8] preprocess: cutting out partition 2 of 2",
        "[4/8] preprocess: partition 1 of 2",
        "[4/8] preprocess: partition 2 of 2",
        "[7/8] verify: running forward, input 1 of 2",
        "[7/8] verify: running forward, input 2 of 2",
    ]
    passes = run.passes[(run.passes.stage == "emit") & (run.passes.status == "ok")]
    assert f"[6/8] emit: pass 2, {passes.name.iloc[1]}" in lines


@pytest.mark.expects_gaps
def test_a_hook_whose_target_is_gone_leaves_a_gap_and_the_lowering_goes_on(monkeypatch):
    from executorch.exir.backend import utils

    monkeypatch.delattr(utils.WhyNoPartitionReporter, "report_reject")
    run = explore(*samples.cnn(8))
    assert run.failure is None
    assert statuses(run)["emit"] == "ok"
    assert run.gaps.what.str.contains("report_reject").all()
    assert len(run.gaps)


def test_a_data_dependent_branch_fails_export_at_its_line():
    def branch(x):
        return x if x.sum() > 0 else -x

    failure = explore(Apply(branch), torch.ones(2)).failure
    assert (failure.stage, failure.file, failure.line) == (
        "export",
        __file__,
        branch.__code__.co_firstlineno + 1,
    )


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"backend": "xnpack"}, ValueError, "Did you mean 'xnnpack'.*vulkan"),
        ({"backend": 3}, TypeError, "backend must be a Partitioner"),
        ({"backend": []}, ValueError, "portable"),
        ({"options": {"nope": 1}}, ValueError, "per_op_mode"),
        ({"options": {"per_op_mode": "yes"}}, ValueError, "True or False"),
        ({"backend": "vulkan", "options": {"texture_limits": 5}}, ValueError, "three positive"),
        (
            {"backend": "vulkan", "options": {"operator_blocklist": ["relu"]}},
            ValueError,
            "aten.relu.default",
        ),
        (
            {"backend": ["vulkan", "xnnpack"], "options": {"force_fp16": True}},
            ValueError,
            "vulkan, xnnpack",
        ),
        (
            {"backend": "aoti", "options": {"inductor_options": {"cpp.nope": 1}}},
            ValueError,
            "cpp.threads",
        ),
        ({"until": "lower"}, ValueError, "decompose"),
        ({"fixes": ["magic"]}, ValueError, "fold_constants"),
        ({"fixes": ["keep_on_cpu"]}, ValueError, "needs an argument"),
        ({"args": None}, TypeError, "example inputs"),
        ({"args": "x"}, TypeError, "args must be"),
        ({"args": (torch.ones(1), torch.ones(1))}, TypeError, "does not fit"),
        ({"model": "missing.pt2"}, FileNotFoundError, "missing.pt2"),
        ({"model": len}, TypeError, "nn.Module"),
        ({"pte": "no/such/folder/m.pte"}, FileNotFoundError, "does not exist"),
        ({"pte": "m.pte", "until": "tag"}, ValueError, "emit"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"contenders": ["onnx"]}, ValueError, "torch.compile"),
        ({"backend_config": EdgeCompileConfig()}, TypeError, "ExecutorchBackendConfig"),
    ],
)
def test_a_wrong_call_raises_with_the_valid_choices(arguments, error, words):
    with pytest.raises(error, match=words):
        explorer.explore(**{"model": nn.ReLU(), "args": (torch.ones(1),), **arguments})
