"""Backends that the explorer has no package for."""

import importlib.util
import re
from pathlib import Path

import pytest
import torch
from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult, ExportPass
from support import Apply, explore, statuses
from torch import nn

from explorer.backends import registry
from explorer.capture import source
from explorer.devices.device import RunFailed
from explorer.measure import runtime_errors


def test_a_support_check_that_gives_no_reason_has_its_condition_quoted():
    pytest.importorskip("coremltools")
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    def forward(x):
        return torch.add(x, x, alpha=2), x.argmax(), x.unfold(1, 2, 1), x.lgamma(), x.sin()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry.named("coreml"), "partitioner_class", "")
        run = explore(
            Apply(forward),
            torch.ones(2, 4),
            "tag",
            backend=CoreMLPartitioner(),
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    reasons = run.ops.set_index("origin_op").reason
    for op, condition in {
        "add.Tensor": "'alpha' in node.kwargs",
        "argmax.default": "arg_min_max",
    }.items():
        assert "should_override_support" in reasons[f"aten.{op}"]
        assert condition in reasons[f"aten.{op}"]
    for op in ("unfold", "lgamma"):
        assert "is_torch_fx_node_supported" in reasons[f"aten.{op}.default"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qnn", "backend=QnnPartitioner("),
        ("OpenVINO", "import OpenvinoPartitioner"),
        ("x", "object"),
    ],
)
def test_a_backend_with_no_name_here_is_shown_as_an_object(name, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        explore(nn.ReLU(), torch.ones(2), backend=name)


@pytest.mark.parametrize("path", registry._BY_OBJECT.values())
def test_each_partitioner_that_the_error_shows_is_upstreams(path):
    """Importing some of them would download an SDK."""
    *folders, name = path.split(".")
    (backends,) = importlib.util.find_spec("executorch.backends").submodule_search_locations
    module = Path(backends, *folders)
    assert (
        name
        in (module / "__init__.py" if module.is_dir() else module.with_suffix(".py")).read_text()
    )


class Retracing(ExportPass):
    pass


class Adapter(ExportedProgramPassBase):
    """As Arm wraps each of its passes."""

    def __init__(self, graph_pass):
        self.graph_pass = graph_pass

    def call(self, program):
        return ExportedProgramPassResult(program, self.graph_pass(program.graph_module).modified)


class AdaptingBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        Adapter(Retracing())(edge_program)
        return PreprocessResult(b"adapted")


def test_a_pass_inside_an_adapter_is_listed_and_skipped_by_its_own_name():
    everything = AllNodePartitioner("AdaptingBackend", [])
    run = explore(
        nn.ReLU(), torch.ones(2), "preprocess", backend=everything, skip_passes="Retracing"
    )
    assert run.passes[run.passes.stage == "preprocess"][["name", "status"]].to_numpy().tolist() == [
        ["Retracing", "skipped"]
    ]


def test_frames_that_a_backends_passes_add_to_a_trace_are_not_the_models():
    node = torch.fx.Graph().placeholder("x")
    node.meta["stack_trace"] = (
        '  File "/home/me/net.py", line 7, in forward\n    return self.norm(x)\n\n'
        '  File "/env/executorch/backends/arm/_passes/decompose_norm.py", line 90, in call\n'
        "    mean = create_node(\n"
    )
    assert source.site_of(node).describe() == "net.py:7"


def test_a_runtime_without_a_backends_kernels_is_unavailable():
    library = torch.library.Library("cortex_m", "FRAGMENT")
    library.define("halve(Tensor x) -> Tensor")
    library.define("halve.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    library.impl("halve", lambda x: x / 2, "CompositeExplicitAutograd")
    model = Apply(torch.ops.cortex_m.halve)
    config = EdgeCompileConfig(_check_ir_validity=False)
    run = explore(model, torch.ones(4), None, backend="portable", compile_config=config)
    assert run.failure is None
    assert statuses(run)["verify"] == "unavailable"
    assert "cortex_m::halve.out" in run.stages.set_index("stage").detail["verify"]


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed")
def test_openvino_runs_where_it_is_installed():
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    on_cpu = OpenvinoPartitioner([CompileSpec("device", b"CPU")])
    run = explore(nn.Linear(4, 4), torch.ones(1, 4), "verify", backend=on_cpu)
    assert list(run.numerics.ok) == [True]


def test_errors_from_loading_a_program_are_kept_and_its_chatter_is_not():
    output = (
        "[program.cpp:197] InternalConsistency verification requested but not available; falling\n"
        "[program.cpp:71] No method named 'decode' in program\n"
    )
    assert runtime_errors.runtime_messages(RunFailed("Failed to load", output)) == [
        "No method named 'decode' in program"
    ]
