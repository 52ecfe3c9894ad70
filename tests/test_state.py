"""Sequences of calls. Expected values come from the model in eager and from the plain pipeline."""

import sys

import pytest
import torch
from cases import kv_cache_copied, state_python_counter, state_two_methods
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from support import Apply, explore, line_of, partitioner, pasted, plain_edge
from torch import nn

import explorer
from explorer import Step

pytestmark = pytest.mark.usefixtures("shared_children")
HERE = sys.modules[__name__]


def claimed(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


@pytest.mark.both_pairs
def test_a_python_counter_is_named_with_its_line_at_the_first_wrong_step(tmp_path):
    model, args, _ = state_python_counter.build()
    run = explore(model, args, "verify", calls=[args] * 3)
    assert model.filled == 0
    assert not model.frames.any()
    method = Runtime.get().load_program(plain_edge(model, args, "xnnpack").to_executorch().buffer)
    method, (model, *_) = method.load_method("forward"), state_python_counter.build()
    errors = [float((method.execute(args)[0] - model(*args)).abs().max()) for _ in range(2)]
    run = explorer.load(run.save(tmp_path / "r.etrun"))
    assert list(run.steps.ok) == [True, False, None]
    assert list(run.numerics.dropna(subset="step").max_abs_error) == pytest.approx(errors, abs=1e-5)
    assert (claimed(run)["matches"], claimed(run)["state"]) == ("yes", "no")
    assert run.failure.line == line_of(state_python_counter, "self.filled += 1")
    assert list(run.state[run.state.at_fault].name) == ["filled"]
    top = run.findings.iloc[0]
    assert (top.kind, "register_buffer" in top.advice) == ("frozen_attribute", True)
    fixed = explore(*state_python_counter.build_fixed()[:2], "benchmark")
    assert explorer.compare(run, fixed).outcome == "better"
    # Its cache takes six calls, and the benchmark makes many more.
    assert fixed.failure is None
    assert claimed(fixed)["state"] == "yes"
    assert fixed.benchmarks.samples.min() > 6


class Position:
    at = 0


class Lagging(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last, self.position = 0, None, Position()

    def forward(self, x):
        self.calls += 1
        before = x if self.last is None else self.last
        self.last = x
        return x - before + 1


class Nested(Lagging):
    def advance(self):
        self.position.at += 1

    def forward(self, x):
        self.advance()
        return x * self.position.at


class Harmless(Lagging):
    def forward(self, x):
        self.calls += 2
        return x.relu()


@pytest.mark.parametrize(
    ("kind", "name", "code"),
    [(Lagging, "last", "self.last = x"), (Nested, "position.at", "self.position.at += 1")],
)
def test_the_default_sequence_blames_only_the_attribute_that_matters(kind, name, code):
    run = explore(kind(), (torch.ones(4),), "verify")
    assert list(run.state[run.state.at_fault].name) == [name]
    assert (run.failure.cause, run.failure.line) == ("frozen_attribute", line_of(HERE, code))


def test_an_attribute_that_changes_nothing_is_no_failure_and_a_model_without_state_has_no_steps():
    run = explore(Harmless(), (torch.ones(4),), "verify")
    assert (claimed(run)["state"], list(run.state.name)) == ("yes", ["calls"])
    plain = explore(nn.Linear(4, 4), (torch.ones(1, 4),), "verify")
    assert "state" not in claimed(plain)
    assert plain.steps.empty
    assert plain.numerics.step.isna().all()


@pytest.mark.parametrize("build", ["build", "build_wider"])
def test_a_buffer_that_two_methods_share_is_two_in_the_program_until_the_fix(build, tmp_path):
    programs, args = getattr(state_two_methods, build)()[0], (torch.ones(4),)
    calls = [
        Step(args),
        Step(args),
        Step(args, method="reset", label="reset"),
        Step(args, label="add"),
    ]
    run = explore(programs, until="verify", calls=calls)
    assert list(run.steps.ok) == [True, True, True, False]
    assert run.steps.max_abs_error[3] == 2
    assert run.state[["name", "bytes", "written_by", "shared"]].values.tolist() == [
        ["total", 16, ["forward", "reset"], False]
    ]
    assert run.findings[["kind", "fix"]].values.tolist() == [["unshared_state", "share_state"]]
    assert run.failure.file == state_two_methods.__file__
    fixed = explore(
        programs, None, "benchmark", calls=calls, fixes=["share_state"], pte=tmp_path / "m"
    )
    assert (claimed(fixed)["state"], fixed.state.shared[0]) == ("yes", True)
    assert set(zip(fixed.events.method, fixed.events.label, strict=True)) == {
        ("reset", "reset"),
        ("forward", "add"),
    }
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    plain = to_edge_transform_and_lower(programs, partitioner=[partitioner("xnnpack")])
    assert (tmp_path / "m").read_bytes() == plain.to_executorch(config).buffer
    assert (tmp_path / "m").read_bytes() == pasted(run.script("share_state"), programs)


def test_methods_of_two_models_share_nothing_though_their_buffers_have_one_name():
    args = (torch.ones(4),)
    programs = {name: torch.export.export(state_two_methods.Meter(), args) for name in "ab"}
    run = explore(programs, until="verify")
    assert (claimed(run)["state"], len(run.state), len(run.findings)) == ("yes", 2, 0)


def test_the_default_sequence_finds_unshared_state_under_watch_where_one_method_only_reads():
    class Reading(state_two_methods.Meter):
        def read(self, x):
            return x * self.total

    model, args = Reading(), (torch.ones(4),)
    with explorer.watch(until="verify", progress=False) as watched:
        programs = {"forward": torch.export.export(model, args)}
        model.forward = model.read
        programs["read"] = torch.export.export(model, args)
        to_edge_transform_and_lower(programs, partitioner=[partitioner("xnnpack")]).to_executorch()
    top = watched.run.findings.iloc[0]
    assert (top.kind, watched.run.failure.step) == ("unshared_state", "step 1 (read)")
    assert explore(programs, until="verify", fixes=[top.fix]).failure is None


def test_a_cache_that_is_copied_has_its_bytes_and_its_write_back_on_the_mutating_line():
    model, args, _ = kv_cache_copied.build()
    run = explore(model, args, "benchmark")
    lines = [line_of(kv_cache_copied, f"self.{name}[position] =") for name in ("keys", "values")]
    assert run.state[["name", "bytes", "copied_bytes", "line"]].values.tolist() == [
        ["keys", model.keys.nbytes, 2 * model.keys.nbytes, lines[0]],
        ["values", model.values.nbytes, 2 * model.values.nbytes, lines[1]],
    ]
    copies = run.events.dropna(subset="writes_back")
    assert [run.ops.line[ids[0]] for ids in copies.op_ids] == lines
    top = run.findings.iloc[0]
    assert (top.kind, top.fix, top.line) == ("cache_copied", "write_in_place", lines[0])
    fixed = explore(model, args, "benchmark", fixes=[top.fix])
    assert (claimed(fixed)["state"], list(fixed.state.copied_bytes)) == ("yes", [0, 0])
    assert list(fixed.events[fixed.events.name == "aten::index_put_"].line) == lines


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("hidden", torch.zeros(2, 4))

    def forward(self, x):
        before = (self.hidden * 3).softmax(0)
        after = self.mix(x).tanh()
        self.hidden.copy_(after)
        return before


def test_a_copy_back_is_on_the_line_that_writes_and_not_on_that_of_the_value():
    run = explore(Recurrent(), (torch.randn(2, 4),), "benchmark")
    [copy] = run.events.dropna(subset="writes_back").itertuples()
    assert (copy.op_ids, copy.line) == ([], line_of(HERE, "self.hidden.copy_"))
    assert list(run.state.line) == [copy.line]


class Swap(ExportPass):
    """Stands for a faulty lowering: it makes one op into another."""

    def __init__(self, name, change):
        super().__init__()
        self.name, self.change = name, change

    def call_operator(self, op, args, kwargs, meta):
        if self.name in op.__name__:
            op, args = self.change(op, args)
        return super().call_operator(op, args, kwargs, meta)


def test_a_wrong_write_is_traced_to_its_buffer_though_the_first_call_is_right():
    fault = Swap("tanh", lambda _, args: (ops.edge.aten.sigmoid.default, args))
    run = explore(Recurrent(), (torch.randn(2, 4),), "verify", transform_passes=[fault])
    assert (run.failure.cause, run.failure.step) == ("wrong_state", "step 1 (call 2)")
    assert run.failure.line == line_of(HERE, "self.hidden.copy_")
    assert list(run.state.at_fault) == [True]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1, 4, 4, 4))
        self.conv = nn.Conv2d(4, 4, 1, bias=False).requires_grad_(False)

    def forward(self, x):
        weights = self.conv(self.seen).softmax(-1)
        self.seen.add_(x)
        return weights


def test_an_op_that_is_wrong_only_on_a_filled_state_is_found():
    """XNNPACK takes this softmax over another axis, which zeros cannot show."""
    run = explore(Attending(), (torch.randn(1, 4, 4, 4),), "verify")
    assert (claimed(run)["matches"], run.failure.op) == ("yes", "aten._softmax.default")
    assert run.findings.fix[0] == "keep_on_cpu:aten._softmax.default"


def test_a_mutated_input_is_carried_from_step_to_step_and_compared():
    model = Apply(lambda x, total: (total.add_(x), x.relu())[1])
    args = (torch.ones(3), torch.zeros(3))
    run = explore(model, args, "verify", calls=[args] * 3)
    assert list(run.numerics.dropna(subset="mutated_input").ok) == [True] * 3
    assert not args[1].any()
    fault = Swap("add", lambda _, given: (ops.edge.aten.maximum.default, given[:2]))
    wrong = explore(model, args, "verify", transform_passes=[fault])
    row = wrong.numerics[wrong.numerics.ok.eq(False)].iloc[0]
    assert (row.step, row.output, row.mutated_input) == (1, 1, "inputs_1")


def test_a_step_that_fails_from_a_fresh_load_too_is_blamed_on_its_input():
    model, args, _ = state_python_counter.build_fixed()
    run = explore(Apply(lambda x: x + 1), args, "verify", calls=[args, (torch.ones(9),)])
    assert (run.failure.kind, list(run.steps.ok)) == ("input", [True, False])
    assert "step 1" in run.failure.message
    too_many = explore(model, args, "verify", calls=[args] * 7)
    assert (too_many.failure, claimed(too_many)["state"]) == (None, "unchecked")


class Scaled(nn.Module):
    def forward(self, x, scale, shift=None):
        return x * scale + shift


def test_check_inputs_and_steps_may_name_their_inputs_and_each_label_is_timed():
    def inputs(length):
        return {"shift": torch.ones(1), "scale": torch.rand(length), "x": torch.rand(length)}

    size = torch.export.Dim("size", max=64)
    run = explore(
        Scaled(),
        (torch.rand(8), torch.rand(8)),
        "benchmark",
        kwargs={"shift": torch.zeros(1)},
        dynamic_shapes={"x": {0: size}, "scale": {0: size}, "shift": None},
        check_inputs=[inputs(5)],
        calls=[Step(kwargs=inputs(64), label="long"), *[Step((), inputs(2), label="short")] * 2],
        constant_methods={"longest": 64},
        title="mine",
    )
    assert run.numerics.ok.tolist() == [True] * 5
    own = run.benchmarks[run.benchmarks.contender == "xnnpack"].set_index("label")
    assert own.samples["short"] == 2 * own.samples["long"]
    assert set(run.events.label) == {"long", "short"}
    assert (run.info["title"], "constant_methods=constant_methods" in run.script()) == (
        "mine",
        True,
    )
    assert list(explorer.compare(run, run).timings.label) == ["long", "short"]


@pytest.mark.slow
def test_state_that_inductor_folds_is_found_and_cured_and_its_steps_are_profiled():
    model, args, _ = state_python_counter.build_fixed()
    calls = [Step(args, label="first"), Step(args, label="later"), Step(args, label="later")]
    # Inductor folds `filled + 1` into 1, since `filled` starts at zero.
    top = explore(model, args, "verify", backend="aoti").findings.iloc[0]
    assert top.line == line_of(state_python_counter, "self.filled += 1")
    run = explore(model, args, "benchmark", backend="aoti", calls=calls, fixes=[top.fix])
    assert claimed(run)["state"] == "yes"
    assert set(run.events.label) == set(run.benchmarks.label) == {"first", "later"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"calls": Step((1,))}, "must be a list"),
        ({"calls": [Step((1,), method="reset")]}, "export each"),
        ({"calls": [Step((1, 2), label=3)]}, "label"),
        ({"calls": [(1, 2, 3, 4)]}, r"calls\[0\] does not fit"),
        ({"check_inputs": [{"x": 1}]}, "lacks 'scale'"),
        ({"check_inputs": [{"x": 1, "scale": 1, "mask": 1}]}, "has 'mask'"),
        ({"strict": "yes"}, "strict"),
        ({"constant_methods": {"forward": 1}}, "a method of the model"),
        ({"layers": 2}, "hf:NAME"),
    ],
)
def test_a_wrong_call_raises_with_its_cause(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        explore(Scaled(), (torch.ones(2), torch.ones(2)), **arguments)


def test_a_write_that_requires_grad_gets_its_line_and_a_fix():
    model, args, _ = kv_cache_copied.build_with_grad()
    top = (run := explore(model, args)).findings.iloc[0]
    assert (top.fix, top.line) == ("no_grad", line_of(kv_cache_copied, "self.keys[position] ="))
    edge = plain_edge(model, args, "xnnpack")
    with torch.no_grad():
        plain = edge.to_executorch().buffer
    assert pasted(run.script("no_grad"), torch.export.export(model, args)) == plain


def test_calibration_leaves_the_state_as_it_was():
    model = Recurrent()
    run = explore(model, (torch.randn(2, 4),), "verify", quantize="int8_dynamic")
    assert not model.hidden.any()
    assert claimed(run)["state"] == "yes"


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.zeros(2, 6, 3))

    def forward(self, x, at):
        self.write(self.cache, x, at)
        return self.cache * 2


def from_a_number(cache, x, at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start <= 4)
    cache.narrow(1, start, 2).copy_(x)


WRITES = {
    "index": lambda cache, x, at: cache.__setitem__((slice(None), at), x),
    "broadcast": lambda cache, x, at: cache.__setitem__((slice(None), at), x[0, 0]),
    "index_copy": lambda cache, x, at: cache.index_copy_(1, at, x),
    "slice": lambda cache, x, at: cache[:, -4::2].copy_(x),
    "twice": lambda cache, x, at: cache.index_copy_(1, at, x).index_copy_(1, 5 - at, -x),
    "number": from_a_number,
    "integer": lambda cache, x, at: cache[:, -2].add_(x[:, 0]),
    "integers_and_a_slice": lambda cache, x, at: (
        cache[:, 1].add_(x[:, 0]),
        cache[0].mul_(0.5),
        cache[:, 3:5].add_(x),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_in_place_takes_each_way_of_writing_and_keeps_the_numbers(name):
    calls = [(torch.randn(2, 2, 3), torch.tensor([at, at + 1])) for at in (0, 3, 1)]
    run = explore(Writing(WRITES[name]), calls[0], "verify", calls=calls, fixes=["write_in_place"])
    assert (claimed(run)["state"], list(run.state.copied_bytes)) == ("yes", [0])


def test_write_in_place_is_offered_for_a_write_at_an_integer_and_leaves_no_mask():
    model, args = Writing(WRITES["integer"]), (torch.randn(2, 2, 3), torch.tensor([0, 1]))
    plain = pasted(explore(model, args).script("write_in_place"), torch.export.export(model, args))
    assert b"aten::index_put_" in plain
    assert b"aten::where" not in plain
    fixed = explore(model, args, "decompose", fixes=["write_in_place"])
    assert not fixed.ops.op.str.contains("where|expand_copy").any()


def test_write_in_place_is_not_offered_where_the_kernel_would_refuse():
    def adding(cache, x, at):
        cache.index_put_((at,), x[:, :1], accumulate=True)

    run = explore(Writing(adding), (torch.randn(2, 2, 3), torch.tensor([0, 1])))
    assert run.state.copied_bytes[0] == 2 * 2 * 6 * 3 * 4
    with pytest.raises(ValueError, match="no code"):
        run.script("write_in_place")
