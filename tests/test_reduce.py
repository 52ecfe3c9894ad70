"""Failures are placed by cutting the graph down, and written as scripts that fail alike."""

import ast
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from executorch.exir import EdgeCompileConfig
from executorch.exir.pass_base import ExportPass
from faults import floats
from hypothesis import given
from hypothesis import strategies as st
from support import Apply, case, explore, line_of, quantized
from torch import nn

import explorer
from explorer.cli import main
from explorer.diagnose.fragment import Cutter, exactly, random_like
from explorer.diagnose.reduction import fewest
from explorer.util.files import is_unedited

pytestmark = pytest.mark.usefixtures("shared_children")
HERE = sys.modules[__name__]


class Buried(nn.Module):
    """A model with fifty ops before it and fifty after."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.scales = inner, nn.Parameter(torch.rand(()) + 0.5)

    def around(self, x):
        for _ in range(10):
            x = x + (x * self.scales).tanh().sigmoid() * 0.1
        return x

    def forward(self, x):
        return self.around(self.inner(self.around(x)))


def imported(script):
    nodes = list(ast.walk(ast.parse(script)))
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("conv_softmax_wrong_axis", "aten.softmax.int"),
        ("unbatched_maxpool_pass_crash", "aten.max_pool2d.default"),
        ("sort_kernel_missing", "aten.sort.default"),
    ],
)
@pytest.mark.slow
def test_a_fault_among_a_hundred_ops_is_reduced_to_a_few(name, op):
    inner, args, _ = case(name).build()
    small = explorer.reduce(Buried(inner).eval(), args, progress=False)
    assert len(small.original.decompositions) > 100
    assert len(small.original.reduction) == len(small.run.decompositions) <= 5
    assert op in set(small.original.reduction.op)
    assert small.run.failure.kind == small.original.failure.kind
    assert small.confirmed
    assert small.own_tensors == []
    assert imported(small.script) == {"torch", "executorch"}
    assert f"torch {version('torch')}" in small.script
    assert len(small.script.splitlines()) < 50


class DislikesSineOfCosine(ExportPass):
    def call(self, graph_module):
        for each in graph_module.graph.nodes:
            if "aten.sin" in str(each.target) and "aten.cos" in str(each.args[0].target):
                raise RuntimeError("an error that nobody has seen")
        return super().call(graph_module)


def waves(x):
    for _ in range(4):
        x = x.sin().exp().cos() + 1
    y = x.cos()
    z = y.sin()
    return (z * 2).sin()


@pytest.mark.slow
def test_an_error_that_names_no_op_is_placed_by_experiment(show):
    run = explore(Apply(waves), (floats(3),), transform_passes=[DislikesSineOfCosine()])
    lines = [line_of(HERE, "y = x.cos()"), line_of(HERE, "z = y.sin()")]
    assert list(run.reduction.line) == lines
    assert (run.failure.op, run.failure.line) == ("aten.sin.default", lines[1])
    assert "2 of 20 ops" in run.findings.evidence[0]
    show(run).get_by_role("row").filter(has_text="y = x.cos()").wait_for()


@pytest.mark.parametrize("seconds", [0, 1e-9])
def test_with_no_time_nothing_is_claimed(seconds):
    passes = [DislikesSineOfCosine()]
    run = explore(Apply(waves), (floats(3),), transform_passes=passes, search_seconds=seconds)
    assert run.reduction.empty
    assert (run.failure.op, run.failure.line) == (None, None)
    assert ("ran out" in run.findings.evidence[0]) == bool(seconds)


@pytest.mark.slow
def test_a_script_has_the_objects_that_the_failure_needs_and_no_others():
    small = explorer.reduce(
        Apply(waves),
        (floats(3),),
        transform_passes=[DislikesSineOfCosine()],
        compile_config=EdgeCompileConfig(_skip_dim_order=True),
        progress=False,
    )
    assert small.confirmed
    assert "class DislikesSineOfCosine" in small.script
    assert "EdgeCompileConfig" not in small.script
    assert "Partitioner" not in small.script


class OnlyLargeValuesBreak(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if "relu" in str(op):
            from executorch.exir.dialects._ops import ops

            return super().call_operator(ops.edge.aten.hardtanh.default, (*args, 0, 100), {}, meta)
        return super().call_operator(op, args, kwargs, meta)


@pytest.mark.slow
def test_the_users_values_are_held_only_where_needed_and_it_says_so():
    model = Apply(lambda linear, x: linear(x).relu(), nn.Linear(8, 8))
    passes = [OnlyLargeValuesBreak()]
    small = explorer.reduce(model, (floats(8, 8) * 1000,), transform_passes=passes, progress=False)
    assert small.confirmed
    assert small.own_tensors == ["linear"]
    assert "needs your own values" in small.verdict
    assert "needs real values" in small.script


def test_there_is_no_reproducer_without_a_graph_or_a_failure(tmp_path):
    model, args, _ = case("branch_on_value").build()
    small = explorer.reduce(model, args, progress=False)
    assert (small.run, small.confirmed) == (None, False)
    with pytest.raises(ValueError, match="export failed"):
        small.save(tmp_path / "repro.py")
    fine = explorer.reduce(Apply(torch.relu), (floats(2),), until="tag", progress=False)
    assert "nothing failed" in fine.verdict


@pytest.mark.slow
def test_the_command_writes_a_script_that_fails_in_the_runtime(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repro.py").write_text("# a day of my work\n")
    script, target = tmp_path / "repro.1.py", case("negative_pad").__file__
    assert main(["reduce", target, "-o", target]) == 2
    capfd.readouterr()
    assert main(["reduce", target, "--json", "--search-seconds", "99"]) == 0
    assert (tmp_path / "repro.py").read_text() == "# a day of my work\n"
    assert is_unedited(script)
    result = json.loads(capfd.readouterr().out)
    assert [each["op"] for each in result["ops"]] == ["aten.pad.default"]
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "must be non-negative" in done.stderr


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(4, 4), nn.Buffer(torch.ones(4))

    def forward(self, x, scale):
        with torch.no_grad():
            self.seen.add_(1)
        values, places = self.linear(x).masked_fill(x > 1, float("-inf")).topk(2)
        chosen = torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y.sin(), (values.exp(),))
        steps = torch.arange(x.shape[0] * 2)[::2, None]
        return chosen * scale + steps + self.seen[:2], places.to(torch.int32)


def test_a_whole_graph_written_as_source_computes_what_the_model_does():
    model, example, other = Varied(), [floats(3, 4), 2], [floats(5, 4), 2]
    shapes = ({0: torch.export.Dim("rows", max=9)}, None)
    cutter = Cutter(
        torch.export.export(model, tuple(example), dynamic_shapes=shapes), example, other
    )
    fragment, names = cutter.fragment(set(cutter.calls)), {}

    def written(_, tensor):
        return exactly(tensor)

    parts = (*fragment.imports, fragment.module(written), fragment.export(written))
    exec("\n".join(parts), names)
    actual = names["program"].module()(*names["inputs"])
    expected = model(*other)
    assert all(any(each.equal(wanted) for each in actual) for wanted in expected)


def test_a_quantised_op_is_cut_out_with_its_quantise_ops():
    layers, args = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).eval(), (floats(2, 4),)
    program = torch.export.export(quantized(layers, args), args)
    cutter = Cutter(program, list(args), list(args))
    *lines, _ = cutter.fragment({cutter.calls[1]}).body
    called = sorted(line.partition("(")[0].split(".")[-2].partition("_")[0] for line in lines)
    assert called == ["dequantize"] * 3 + ["linear"] + ["quantize"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (2, 3, 4, 5)])
def test_a_tensor_is_written_exactly_or_with_its_form(dtype, shape):
    tensor = (floats(*shape) * 9).to(dtype)
    tensor = tensor.to(memory_format=torch.channels_last) if len(shape) == 4 else tensor
    names = {"torch": torch, "base64": __import__("base64")}
    exact, alike = (eval(how(tensor), names) for how in (exactly, random_like))
    assert exact.equal(tensor)
    for each in (exact, alike):
        assert (each.shape, each.dtype, each.stride()) == (shape, dtype, tensor.stride())


@given(
    st.integers(1, 60).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=4))
    )
)
def test_the_fewest_items_are_just_those_that_are_needed(drawn):
    count, needed = drawn
    assert list(fewest(list(range(count)), needed.issubset)) == sorted(needed)
