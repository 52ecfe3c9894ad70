"""Several methods of one module, against plain exports of each."""

import copy
import sys

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from support import explore, line_of, partitioner, pasted
from torch import nn
from torch.export import Dim

from explorer import Step

pytestmark = pytest.mark.usefixtures("shared_children")


def squashed(x):
    return x.tanh()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.outer, self.mix = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("memory", torch.zeros(1, 64))
        self.eval().requires_grad_(False)

    def encode(self, source):
        hidden = squashed(self.inner(source))
        self.memory.copy_(hidden.mean(0, keepdim=True))
        return hidden

    def decode(self, x, scale):
        return (self.outer(x) + self.mix(self.memory)).sigmoid() * scale


SOURCE, X = torch.linspace(-2, 2, 320).view(5, 64).sin(), torch.linspace(0, 9, 64).cos()[None]
METHODS = {"encode": (SOURCE,), "decode": {"x": X, "scale": X + 2}}
SHAPES = {"encode": ({0: Dim("rows", max=16)},)}
CALLS = [Step((SOURCE + 1,), method="encode"), Step((), {"x": -X}, "decode")]


def exported(model):
    programs = {}
    for name, args, kwargs in (("encode", (SOURCE,), {}), ("decode", (), METHODS["decode"])):
        model.forward = getattr(model, name)
        programs[name] = torch.export.export(model, args, kwargs, dynamic_shapes=SHAPES.get(name))
    return programs


def decoded(pte):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte)
    program.load_method("encode").execute((SOURCE + 1,))
    return program.load_method("decode").execute((-X, X + 2))[0]


def in_eager():
    model = Pair()
    model.encode(SOURCE + 1)
    return model.decode(-X, X + 2)


@pytest.mark.both_pairs
@pytest.mark.parametrize("strict", [False, True])
def test_each_op_has_its_own_line_and_the_pte_is_the_plain_one(tmp_path, strict):
    model, here, pte = Pair(), sys.modules[__name__], tmp_path / "m.pte"
    given = {"dynamic_shapes": SHAPES, "fixes": ["share_state"], "calls": CALLS, "strict": strict}
    run = explore(model, until="benchmark", methods=METHODS, pte=pte, **given)
    claims = run.claims.set_index("claim").status
    assert set(claims[["runs", "matches", "state"]]) == {"yes"}
    assert run.gaps.empty
    lines = set(zip(run.ops.method, run.ops.op, run.ops.line, strict=True))
    assert lines >= {
        ("encode", "aten.tanh.default", line_of(here, "return x.tanh()")),
        ("encode", "aten.linear.default", line_of(here, "hidden = squashed(")),
        ("encode", "aten.mean.dim", line_of(here, "self.memory.copy_(")),
        ("decode", "aten.sigmoid.default", line_of(here, "return (self.outer(x)")),
    }
    assert set(run.ops.module) == {"", "inner", "outer", "mix"}
    assert set(run.benchmarks[run.benchmarks.contender == "eager"].method) == set(METHODS)
    assert (list(run.state.shared), bool(model.memory.any())) == ([True], False)
    torch.testing.assert_close(decoded(pte), in_eager())
    sharing = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    edge = to_edge_transform_and_lower(exported(Pair()), partitioner=[partitioner("xnnpack")])
    assert strict or edge.to_executorch(sharing).buffer == pte.read_bytes()


def test_state_that_the_methods_do_not_share_is_found_at_its_line():
    run = explore(Pair(), until="verify", methods=METHODS, calls=CALLS)
    top = run.findings.iloc[0]
    assert (top.fix, top.line) == (
        "share_state",
        line_of(sys.modules[__name__], "self.memory.copy_("),
    )


@pytest.mark.parametrize("scheme", ["int8", "int8_dynamic", "8da4w"])
@pytest.mark.parametrize("is_exported", [False, True])
def test_every_scheme_keeps_the_shared_state_and_its_script_the_bytes(
    tmp_path, scheme, is_exported
):
    pte, own = tmp_path / "m.pte", {}
    if scheme == "int8":
        own["calibration"] = {"encode": [(SOURCE,), (SOURCE + 1,)]}
    given = {"model": Pair(), "methods": METHODS, "dynamic_shapes": SHAPES}
    if is_exported:
        given = {"model": exported(Pair())}
    run = explore(
        until="verify", quantize=scheme, fixes=["share_state"], calls=CALLS, pte=pte, **given, **own
    )
    assert (run.failure, run.gaps.empty) == (None, True)
    linears = run.quantization[run.quantization.op == "aten.linear.default"]
    assert list(linears.quantized) == [True] * 3
    without_memory = Pair().decode(-X, X + 2)
    error = (decoded(pte) - in_eager()).norm()
    assert error < 0.25 * (without_memory - in_eager()).norm()
    if scheme == "8da4w" and not is_exported:
        own["model"] = Pair()
    assert pasted(run.script(), exported(Pair()), **own) == pte.read_bytes()


class Calling(Pair):
    def forward(self, x):
        return self.inner(x).relu()

    def twice(self, x):
        return self(self(x))

    def branching(self, x):
        return x if x.sum() > 0 else -x


def test_a_method_may_call_forward_and_a_failed_one_is_named():
    run = explore(Calling(), until="verify", methods={"forward": X, "twice": [X]})
    assert (run.failure, set(run.numerics.method)) == (None, {"forward", "twice"})
    failure = explore(Calling(), methods={"twice": X, "branching": X}).failure
    line = line_of(sys.modules[__name__], "return x if x.sum()")
    assert (failure.step, failure.line) == ("torch.export of branching", line)


class Idle(Pair):
    def encode(self, source):
        self.outer(source).to(torch.float32)
        return self.inner(source)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2000, 64), nn.Linear(64, 2000)
        self.head.weight = self.table.weight
        self.eval()

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


def test_a_weight_that_is_stored_twice_gets_a_fix_that_stores_it_once():
    ids, shapes = torch.randint(2000, (2, 5)), ({1: Dim("length", max=9)},)
    for given, size in (
        ({"model": Tied(), "args": (ids,), "dynamic_shapes": shapes}, 2000 * 64 * 4),
        ({"model": Idle(), "methods": METHODS}, 64 * 64 * 4),
    ):
        before = explore(**given)
        assert before.findings.set_index("kind").fix["duplicated_weights"] == "store_once"
        after = explore(until="verify", fixes=["store_once"], **given)
        assert (after.failure, "duplicated_weights" in set(after.findings.kind)) == (None, False)
        assert before.file_parts.bytes.sum() - after.file_parts.bytes.sum() > 0.9 * size


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"methods": {"encod": SOURCE}}, "encode"),
        ({"methods": {"inner": SOURCE}}, "inner is a submodule"),
        ({"methods": {"encode": (SOURCE, X)}}, "does not fit Pair.encode"),
        ({"methods": METHODS, "args": (X,)}, "leave out args"),
        ({"methods": METHODS, "dynamic_shapes": SHAPES["encode"]}, "must be a dict by method"),
        ({"methods": ["encode"]}, "methods must be a dict"),
    ],
)
def test_a_wrong_use_of_methods_is_named(given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        explore(copy.copy(Pair()), **given)
