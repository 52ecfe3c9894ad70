"""A local variable that is read from upstream's stack is checked: a rename is never silent."""

import inspect

import pytest
import torch
from support import Apply, explore, plain_edge, quantized
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, quantize_

import explorer
from explorer.capture import targets
from explorer.cli import main
from explorer.pipeline import checkup

pytestmark = pytest.mark.both_pairs
READ = {each.name: each for each in checkup.hook_targets() if each.locals}
ARGS = (torch.ones(2, 8),)


@pytest.fixture
def rename(monkeypatch):
    """Renames a variable in upstream's own function, which goes on working."""

    def renamed(target, name):
        function = inspect.unwrap(target.function())
        code = function.__code__
        changes = {
            kind: tuple("renamed" if each == name else each for each in getattr(code, kind))
            for kind in ("co_varnames", "co_cellvars")
        }
        monkeypatch.setattr(function, "__code__", code.replace(**changes))

    return renamed


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 8).eval()


@pytest.mark.parametrize(
    ("function", "name"), [(each.name, name) for each in READ.values() for name in each.locals]
)
def test_a_target_names_the_local_that_is_gone(rename, function, name):
    assert READ[function].problem() is None
    rename(READ[function], name)
    assert READ[function].problem() == f"{function} has no local variable `{name}`"


def test_doctor_names_a_renamed_local(rename, capsys):
    rename(targets.INTERPRET, "node")
    assert main(["doctor"]) == 1
    assert "Interpreter.run has no local variable `node`" in capsys.readouterr().out


@pytest.mark.expects_gaps
def test_a_failure_that_loses_its_line_has_a_gap(rename):
    from executorch.exir.pass_base import ExportPass

    class Crashing(ExportPass):
        def call_operator(self, *_):
            raise RuntimeError("no op is named here")

    def failed():
        model = Apply(lambda x: x.sin())
        return explore(model, ARGS, backend="portable", transform_passes=[Crashing()])

    run = failed()
    assert (run.failure.op, run.failure.file, len(run.gaps)) == ("aten.sin.default", __file__, 0)
    rename(targets.INTERPRET, "node")
    rename(targets.INTERPRET_NODE, "n")
    run = failed()
    assert "no op is named here" in run.failure.message
    assert list(run.gaps.detail) == [
        "Interpreter.run has no local variable `node`.",
        "Interpreter.run_node has no local variable `n`.",
    ]


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("backend", "function", "name"),
    [
        ("xnnpack", "NodeVisitor.get_serialized_buffer_index", "tensor"),
        ("vulkan", "VkGraphBuilder.maybe_add_constant_tensor", "node"),
    ],
)
def test_a_backend_that_renames_its_weights_node_has_a_gap(rename, backend, function, name):
    rename(READ[function], name)
    run = explore(linear(), ARGS, backend=backend)
    assert run.failure is None
    assert list(run.gaps.stage) == ["preprocess"]
    assert list(run.gaps.detail) == [f"{function} has no local variable `{name}`."]


def with_torchao():
    quantize_(model := linear(), IntxWeightOnlyConfig(torch.int8, PerAxis(0)))
    return model


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("target", "name", "build"),
    [
        (targets.PREPARE_PT2E, "quantizer", lambda: quantized(linear(), ARGS)),
        (targets.QUANTIZE, "config", with_torchao),
    ],
)
def test_a_watched_script_whose_float_model_cannot_be_kept_has_a_gap(rename, target, name, build):
    rename(target, name)
    warned = pytest.warns(RuntimeWarning, match=f"no local variable `{name}`")
    with warned, explorer.watch("tag", progress=False) as watched:
        plain_edge(build(), ARGS, "xnnpack")
    (run,) = watched.runs
    assert run.failure is None
    assert list(run.gaps.what) == ["The model from before quantisation"]
