"""A validation set is scored at the models' own speed, and a wrong input in it is still found."""

import math

import pytest
import torch
from executorch.runtime import Runtime
from support import Apply, explore, prepare
from torch import nn

import explorer
from explorer.devices.host.device import _Program
from explorer.fx import stored_weights
from explorer.measure.sensitivity import Sensitivity
from explorer.quantize.fake_quant import FakeQuantGraph
from explorer.sources import spooled
from explorer.sources.eager import EagerModel

pytestmark = pytest.mark.usefixtures("shared_children")
ODD = 17


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 200)).eval()


def batches(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(8, 32, generator=generator),) for _ in range(count)]


EXAMPLE, *CHECKS = batches(25, 0)
INT8 = {"quantize": "int8", "calibration": batches(40, 1)}


def verified(checks=CHECKS, until="verify", **arguments):
    return explore(
        classifier(), EXAMPLE, until, check_inputs=checks, generated_inputs=0, **arguments
    )


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


def claim(run, name):
    return run.claims.set_index("claim").loc[name]


@pytest.mark.both_pairs
def test_the_score_is_that_of_a_plain_loop_over_every_input(tmp_path, monkeypatch):
    analysed = calls_of(monkeypatch, Sensitivity, "__init__")
    run = verified(pte=tmp_path / "m.pte", metric="top1", **INT8)
    program = Runtime.get().load_program(tmp_path / "m.pte")
    method, inputs = program.load_method("forward"), [EXAMPLE, *CHECKS]
    got = torch.cat([method.execute(each)[0].clone() for each in inputs]).double()
    wanted = torch.cat([classifier()(*each) for each in inputs]).detach().double()

    def decibels(signal, noisy):
        return 10 * math.log10(signal.square().sum() / (noisy - signal).square().sum())

    centred = (each - each.mean(-1, keepdim=True) for each in (wanted, got))
    row = run.accuracy.iloc[0]
    assert row.sqnr_db == pytest.approx(min(decibels(wanted, got), decibels(*centred)), abs=1e-3)
    assert row.metric == pytest.approx((wanted.argmax(-1) == got.argmax(-1)).double().mean())
    assert (row.inputs, row.eager_inputs) == (25, 8)
    compared = run.numerics.input.nunique()
    assert len(analysed) <= compared < 12
    assert claim(run, "runs").detail.startswith("on 25 inputs")
    assert f"{25 - compared} more check inputs compared with" in claim(run, "matches").detail
    assert "first 8 inputs" in repr(run._page())
    saved = explorer.load(run.save(tmp_path / "r.etrun"))
    assert saved.claims.equals(run.claims)


def test_thorough_judges_and_simulates_every_input():
    run = verified(thorough=True, **INT8)
    assert list(run.numerics.input) == list(range(25))
    assert run.accuracy.eager_inputs[0] == 25


def test_a_float_model_has_a_row_for_each_input_from_few_loads(monkeypatch):
    loads = calls_of(monkeypatch, _Program, "run")
    run = verified()
    assert list(run.numerics.input) == list(range(25))
    assert run.numerics.ok.all()
    assert len(loads) < 10


@pytest.mark.parametrize(
    ("is_int8", "error"), [(False, 1e-3), (False, math.nan), (True, 1.0), (True, math.nan)]
)
def test_one_wrong_element_on_one_late_input_is_found(monkeypatch, is_int8, error):
    run_calls = _Program.run

    def spoilt(program, calls, **options):
        results = run_calls(program, calls, **options)
        for (_, inputs), result in zip(calls, results, strict=True):
            if inputs[0].equal(CHECKS[ODD - 1][0]):
                result.outputs[0].view(-1)[result.outputs[0].abs().argmin()] += error
        return results

    monkeypatch.setattr(_Program, "run", spoilt)
    run = verified(search_seconds=0, **INT8 if is_int8 else {})
    assert list(run.numerics.query("ok == False").input) == [ODD]


def test_a_late_input_that_the_program_refuses_is_named():
    checks = [*CHECKS[: ODD - 1], (torch.ones(9, 32),), *CHECKS[ODD:]]
    run = verified(checks)
    assert list(run.numerics.query("ok == False").input) == [ODD]
    assert run.failure.kind == "input"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8, 32))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_each_input_of_a_model_with_state_starts_afresh():
    run = explore(Counting(), EXAMPLE, "verify", check_inputs=CHECKS[:8], generated_inputs=0)
    assert run.failure is None
    assert run.numerics.ok.all()


def test_every_input_is_simulated_where_the_program_is_not_run():
    run = verified(backend="vulkan", **INT8)
    assert (run.accuracy.source[0], run.accuracy.inputs[0]) == ("simulated", 25)


LATE_LOSS = [*CHECKS[:12], *((each * 9,) for (each,) in CHECKS[12:])]


def test_a_loss_that_only_late_inputs_show_is_not_blamed_on_the_backend():
    run = verified(LATE_LOSS, **INT8)
    assert claim(run, "accuracy").status == "no"
    assert "the loss is from quantising" in claim(run, "accuracy").detail
    assert run.accuracy.eager_inputs[0] == 25
    assert "backend_loss" not in set(run.findings.kind)


def test_a_ctrl_c_while_the_rest_are_simulated_keeps_the_programs_score():
    def interrupt(record, activity):
        if activity.startswith("running input 10") and record.quantization.measured:
            raise KeyboardInterrupt

    experiment, recipe = prepare(classifier(), EXAMPLE, check_inputs=LATE_LOSS, **INT8)
    run = explorer.Run(experiment.run(recipe, "verify", interrupt))
    assert "interrupted" in set(run.stages.status)
    assert (run.accuracy.source[0], run.accuracy.inputs[0]) == ("measured", 25)
    assert claim(run, "accuracy").status == "no"
    assert "backend_loss" not in set(run.findings.kind)


def test_tagging_again_simulates_every_input_only_once(monkeypatch):
    experiment, recipe = prepare(classifier(), EXAMPLE, check_inputs=CHECKS, **INT8)
    experiment.run(recipe, "verify")
    first = explorer.Run(experiment.run(recipe, "tag"))
    runs = calls_of(monkeypatch, FakeQuantGraph, "run")
    second = explorer.Run(experiment.run(recipe, "tag"))
    assert not runs
    assert second.accuracy.inputs[0] == 25
    assert second.accuracy.equals(first.accuracy)
    assert second.stages.detail.equals(first.stages.detail)


def test_the_quantised_graph_is_run_no_more_often_for_more_inputs(monkeypatch):
    runs = calls_of(monkeypatch, FakeQuantGraph, "run")
    verified(CHECKS[:10], **INT8)
    few = len(runs)
    verified(CHECKS * 3, **INT8)
    assert len(runs) == 2 * few


def test_a_generator_gives_what_a_list_does_and_is_not_held_in_memory(monkeypatch):
    listed = verified()
    monkeypatch.setattr(spooled, "_MOST_BYTES_IN_MEMORY", 3000)
    assert verified(iter(CHECKS)).numerics.equals(listed.numerics)
    image = torch.randn(1, 8, 16, 16).to(memory_format=torch.channels_last)
    inputs = spooled.SpooledInputs(((image + at, 3), {"on": True}) for at in range(4))
    assert sum(torch.is_tensor(args[0]) for args, _ in inputs._inputs) == 1
    (tensor, number), keywords = list(inputs)[3]
    assert tensor.equal(image + 3)
    assert (tensor.stride(), number, keywords) == (image.stride(), 3, {"on": True})


def test_a_generator_that_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="only once"):
        verified(iter(()))
    with pytest.raises(ValueError, match="generator"):
        explorer.sweep({"m": (classifier(), EXAMPLE)}, check_inputs=iter(CHECKS))


@pytest.mark.parametrize(
    ("function", "is_only_read"),
    [
        (lambda held, x: nn.functional.linear(x, held.weight.t()).relu_(), True),
        (lambda held, x: held.weight[0].add_(x[0]) + 1, False),
        (lambda held, x: nn.functional.dropout(held.weight, training=False).add_(x) + 1, False),
        (lambda held, x: held.weight.contiguous().t().mul_(x) + 1, False),
    ],
)
def test_a_weight_is_shared_between_eager_runs_only_if_nothing_can_write_to_it(
    function, is_only_read
):
    model = Apply(function, nn.Linear(3, 3, bias=False).requires_grad_(False))
    graph = torch.export.export(model, (torch.ones(3, 3),)).graph
    assert (next(iter(graph.nodes)) in stored_weights.only_read(graph)) is is_only_read


def test_an_exported_graph_starts_each_call_afresh_with_views_and_expanded_buffers():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("head", self.whole[:2])
            self.register_buffer("ones", torch.ones(1).expand(4))

        def forward(self, x):
            self.whole.add_(x)
            return self.head * 2, self.ones

    inputs = (torch.arange(1.0, 5),)
    model = EagerModel(None, {"forward": torch.export.export(Aliased(), inputs)})
    for _ in range(2):
        assert model.outputs("forward", (inputs, {}))[0].equal(Aliased()(*inputs)[0])
