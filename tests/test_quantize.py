"""`quantize=`, against the plain PT2E and torchao flows."""

import copy
import json
import weakref

import pytest
import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass
from support import QUICK, explore, find, pasted, plain_edge, prepare, quantized, statuses
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
from torchao.quantization.granularity import PerGroup
from torchao.quantization.utils import compute_error

import explorer
from explorer.cli import main

pytestmark = pytest.mark.usefixtures("shared_children")

WIDTH = 32


class Net(nn.Module):
    """`second` has one huge channel, which `third` ignores. Rounding it loses the rest."""

    def __init__(self, outlier=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4)
        self.first, self.second, self.third, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm.running_var.uniform_(0.01, 4)
        self.second.bias.data[0] *= outlier
        self.third.weight.data[:, 0] = 0
        self.eval()

    def forward(self, x):
        return self.head(self.third(self.second(self.helper(self.norm(self.conv(x))))))

    def helper(self, x):
        return self.first(x).relu()


def batches(count, seed=1, length=2):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(length, 4, WIDTH, generator=generator),) for _ in range(count)]


ARGS, DATA = batches(1, seed=0)[0], batches(6)


def with_torchao(model, group=32):
    quantize_(
        model := copy.deepcopy(model),
        Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(group)),
    )
    return model


def plainly(scheme, model):
    if scheme == "8da4w":
        return with_torchao(model)
    return quantized(model, ARGS, DATA, is_per_channel=True, is_dynamic=scheme != "int8")


@pytest.mark.parametrize(
    ("backend", "scheme"),
    [
        *(("xnnpack", each) for each in ("int8", "int8_dynamic", "8da4w")),
        *(("vulkan", each) for each in ("int8", "8da4w")),
    ],
)
def test_a_named_scheme_gives_the_plain_flows_pte_and_so_does_its_script(tmp_path, backend, scheme):
    model, pte = nn.Sequential(small(), nn.ReLU()), tmp_path / "m.pte"
    before = copy.deepcopy(model.state_dict())
    run = explore(model, ARGS, backend=backend, quantize=scheme, calibration=iter(DATA), pte=pte)
    plain = plain_edge(plainly(scheme, model), ARGS, backend).to_executorch()
    assert pte.read_bytes() == plain.buffer
    own = {"model": model} if scheme == "8da4w" else {"calibration": DATA}
    assert pasted(run.script(), torch.export.export(model, ARGS), **own) == plain.buffer
    torch.testing.assert_close(model.state_dict(), before)
    assert list(run.quantization.weight) == ["0.weight"]
    assert "0.weight" in set(run.constants.name)
    assert run.ops.backend.notna().all()


def agreement(in_float, outputs):
    return torch.cosine_similarity(in_float.flatten(), outputs.flatten(), 0)


@pytest.fixture(scope="module")
def run():
    arguments = {"calibration": DATA, "check_inputs": batches(2, seed=2), "metric": agreement}
    return explore(Net(), ARGS, "benchmark", quantize="int8", profile=False, **arguments)


def sqnr_of_scores(wanted, got):
    centred = (each - each.mean(-1, keepdim=True) for each in (wanted, got))
    return float(min(compute_error(wanted, got), compute_error(*centred)))


def test_accuracy_is_that_of_the_program_against_float_on_every_input(run):
    model, plain = Net(), plainly("int8", Net())
    inputs = [ARGS, *batches(2, seed=2)]
    with torch.no_grad():
        wanted, got = (torch.stack([each(*args) for args in inputs]) for each in (model, plain))
    [row] = run.accuracy.itertuples()
    assert row.eager_sqnr_db == pytest.approx(sqnr_of_scores(wanted, got), abs=0.01)
    assert (row.source, row.inputs, row.sqnr_db) == (
        "measured",
        3,
        pytest.approx(row.eager_sqnr_db, abs=1),
    )
    assert row.top1_agreement == pytest.approx(
        float((wanted.argmax(-1) == got.argmax(-1)).float().mean()), abs=0.1
    )
    assert row.metric == pytest.approx(float(agreement(wanted, got)), abs=1e-3)
    assert list(run.claims.status[:4]) == ["yes"] * 4
    assert list(run.benchmarks.note) == ["", "the float model"]


def test_a_folded_batch_norm_raises_no_false_alarm(run):
    layers = run.quantization.set_index("module")
    assert list(layers.index) == ["conv", "first", "second", "third", "head"]
    assert layers.loc["conv", ["weight_sqnr_db", "local_sqnr_db", "accumulated_sqnr_db"]].min() > 30
    assert layers.accumulated_sqnr_db["head"] == pytest.approx(
        run.accuracy.eager_sqnr_db[0], abs=0.5
    )
    assert "error" not in set(run.findings.severity)
    weight = Net().head.weight.detach()
    step = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=2**-12)
    expected = compute_error(weight, (weight / step).round() * step)
    assert layers.weight_sqnr_db["head"] == pytest.approx(float(expected), abs=0.1)


def test_ops_keep_their_float_lines_and_modules_and_say_what_they_compute_in(run):
    in_float = explore(Net(), ARGS, "decompose").ops
    linears = [ops[ops.origin_op == "aten.linear.default"] for ops in (run.ops, in_float)]
    assert (
        linears[0][["module", "line"]].values.tolist()
        == linears[1][["module", "line"]].values.tolist()
    )
    assert (set(linears[0].precision), set(in_float.precision)) == ({"int8"}, {"float32"})
    converting = run.ops[run.ops.op.str.contains("quantize")]
    assert set(converting.line) <= set(in_float.line)
    assert run._page().summary.stats[0].note.endswith(f"of {len(run.ops) - len(converting)} ops")
    assert not any("frozen" in name for names in run.file_parts.names for name in names)


def test_keep_float_names_the_fewest_layers_and_gives_what_it_promised(tmp_path):
    pte = tmp_path / "m.pte"
    live = explorer.Explorer(Net(1500), ARGS, quantize="int8", calibration=iter(DATA), pte=pte)
    before = live.start("quantize")
    assert statuses(before)["decompose"] == "skipped"
    top = before.findings[before.findings.kind == "lossy_layers"].iloc[0]
    assert (top.severity, top.fix) == ("error", "keep_float:second,third")
    live._fixes = (top.fix,)
    after = live.start("verify")
    assert list(after.quantization.quantized) == [True, True, False, False, True]
    assert after.claims.set_index("claim").status["accuracy"] == "yes"
    promised = before._index.record.quantization.recoveries[0].sqnr_db
    assert after.accuracy.sqnr_db[0] == pytest.approx(promised, abs=0.5)
    program = torch.export.export(Net(1500), ARGS)
    assert pasted(top.fix_code, program, calibration=DATA) == pte.read_bytes()
    find(live, "Quantise").value = "no"
    assert "quantize" not in statuses(live.start("export"))


def test_keep_float_is_offered_for_several_methods_however_long_the_ranking_takes(monkeypatch):
    monkeypatch.setattr("explorer.quantize.ranking._RANKING_SECONDS", -1)
    models = {"sound": Net(), "lossy": Net(1500)}
    programs = {name: torch.export.export(model, ARGS) for name, model in models.items()}
    how = {"quantize": "int8", "calibration": dict.fromkeys(models, DATA), "until": "quantize"}
    before = explorer.explore(programs, **how)
    top = before.findings[before.findings.kind == "lossy_layers"].iloc[0]
    assert (top.severity, top.fix) == ("error", "keep_float:second,third")
    after = explorer.explore(programs, fixes=[top.fix], **how)
    assert list(after.quantization.quantized) == [True, True, False, False, True] * 2
    promised = before._index.record.quantization.recoveries[0].sqnr_db
    assert after.accuracy.sqnr_db.min() == pytest.approx(promised, abs=0.5)


def test_the_verdicts_come_before_the_ranking_which_is_made_once():
    experiment, recipe = prepare(Net(1500), ARGS, quantize="int8", calibration=DATA, **QUICK)
    seen = []

    def interrupt_the_ranking(record, activity):
        if activity.startswith("ranking layer"):
            seen.append(activity)
            if len(seen) == 2:
                raise KeyboardInterrupt

    runs = [
        explorer.Run(experiment.run(recipe, until, interrupt_the_ranking))
        for until in ("benchmark", "emit", "emit")
    ]
    claims = runs[0].claims.set_index("claim").status
    assert (claims["matches"], claims["accuracy"]) == ("yes", "no")
    assert (statuses(runs[0])["quantize"], statuses(runs[0])["benchmark"]) == ("interrupted", "ok")
    assert len(seen) == 2 + len(runs[0].quantization)
    for run in runs[1:]:
        assert statuses(run)["quantize"] == "ok"
        assert "keep_float:second,third" in list(run.findings.fix)


@pytest.mark.both_pairs
def test_a_backends_fault_is_told_from_loss_by_quantising():
    class Negated(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            result = super().call_operator(op, args, kwargs, meta)
            if op != exir_ops.edge.aten.sin.default:
                return result
            return super().call_operator(exir_ops.edge.aten.neg.default, (result,), {}, meta)

    model = nn.Sequential(nn.Linear(WIDTH, 8))
    model.register_forward_hook(lambda module, args, result: result.sin())
    run = explore(
        model, ARGS, "verify", quantize="int8", calibration=DATA, transform_passes=[Negated()]
    )
    claims = run.claims.set_index("claim")
    assert list(claims.status[["matches", "accuracy"]]) == ["no", "no"]
    assert "the drop comes from the backend" in claims.detail["accuracy"]
    assert "lossy_layers" not in set(run.findings[run.findings.severity == "error"].kind)


@pytest.mark.parametrize(
    ("example", "more", "why"),
    [
        (ARGS, {}, "also calibrated the model"),
        (
            ARGS,
            {"calibration": [*DATA, ARGS], "check_inputs": DATA[:2]},
            "also calibrated the model",
        ),
        ((torch.zeros(2, 4, WIDTH),), {"calibration": DATA}, "is a placeholder"),
        ((torch.zeros(2, 4, WIDTH),), {"quantize": "int8_dynamic"}, "is a placeholder"),
    ],
)
def test_calibration_data_and_placeholders_show_no_accuracy(example, more, why):
    run = explore(small(), example, "quantize", **{"quantize": "int8"} | more)
    status, detail = run.claims.set_index("claim").loc["accuracy"]
    assert (status, why in detail, run.accuracy.held_out.any()) == ("unchecked", True, False)


def test_scales_from_an_example_of_zeros_are_judged_on_the_real_inputs_alone():
    zeros = (torch.zeros(2, 4, WIDTH),)
    run = explore(small(), zeros, "verify", quantize="int8", check_inputs=DATA)
    plain, x = quantized(small(), zeros, is_per_channel=True), torch.cat([x for (x,) in DATA])
    with torch.no_grad():
        expected = sqnr_of_scores(small()(x), torch.cat([plain(*each) for each in DATA]))
    assert run.claims.set_index("claim").status["accuracy"] == "no"
    assert run.accuracy.inputs[0] == len(DATA)
    assert run.accuracy.sqnr_db[0] == pytest.approx(expected, abs=0.5)


def test_min_metric_chooses_the_layers_to_keep_in_float():
    held_out, model = batches(12, seed=3), Net(3000)
    # The biases would choose the same answer for every input.
    for layer in (model.third, model.head):
        layer.bias.data.zero_()
    goal = {"calibration": DATA, "check_inputs": held_out, "metric": "top1", "min_metric": 0.9}
    run = explore(model, ARGS, "quantize", quantize="int8", **goal)
    assert "top-1 agreement is" in repr(run).splitlines()[0]
    fix = run.findings.set_index("kind").fix["lossy_layers"]
    cured = explore(model, ARGS, "verify", quantize="int8", fixes=[fix], **goal)
    assert run.accuracy.metric[0] < 0.9 <= cured.accuracy.metric[0]
    assert cured.accuracy.metric[0] == pytest.approx(cured.accuracy.top1_agreement[0])
    assert cured.claims.set_index("claim").status["accuracy"] == "yes"


def test_optimize_does_not_quantise_on_an_example_of_zeros():
    zeros = (torch.zeros(2, WIDTH),)
    result = explorer.optimize(small(), zeros, min_sqnr_db=20, profile=False, **QUICK)
    assert result.best is result.baseline
    assert set(result.trials.outcome) == {"baseline", "not judged"}
    assert "is a placeholder" in result.verdict


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,)], ids=["tensor", "tuple"])
def test_calibration_needs_no_dict_for_an_examples_only_keyword(tmp_path, form):
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(8, 8)), list(torch.randn(3, 2, 8) * 5)
    int8 = {"kwargs": {"input": torch.randn(2, 8)}, "quantize": "int8"}
    paths = [tmp_path / name for name in ("dicts.pte", "ours.pte")]
    explore(model, (), calibration=[{"input": each} for each in batches], pte=paths[0], **int8)
    run = explore(model, (), calibration=list(map(form, batches)), pte=paths[1], **int8)
    exec(run.script(), script := {})
    program = torch.export.export(model, (), int8["kwargs"])
    scripted = script["lower"](program, list(map(form, batches)))
    assert paths[0].read_bytes() == paths[1].read_bytes() == scripted.buffer
    with pytest.raises(ValueError, match="must be a dict, like the example, with no labels: input"):
        explore(model, (), calibration=[(batches[0], 3)], **int8)


def test_saturated_inputs_just_past_their_range_are_no_calibration_mismatch():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(8, 64).clamp(-1, 1)

    def kinds(scale):
        checked = {"calibration": [x], "check_inputs": [(x * scale,)]}
        return set(
            explore(model, (x * scale,), "quantize", quantize="int8", **checked).findings.kind
        )

    assert "calibration_mismatch" not in kinds(1.04)
    assert "calibration_mismatch" in kinds(1.5)


def test_calibration_takes_dicts_and_dynamic_sizes_and_holds_no_batch():
    alive, most = weakref.WeakSet(), []

    def stream():
        for length in range(2, 14):
            alive.add(x := batches(1, length, length)[0][0])
            most.append(len(alive))
            yield {"input": x}

    shapes = ({0: torch.export.Dim("batch", max=16)},)
    run = explore(
        small(), ARGS, "quantize", quantize="int8", calibration=stream(), dynamic_shapes=shapes
    )
    assert "calibrated on 12 batches" in run.stages.detail[1]
    assert list(run.inputs.bound) == [16]
    assert max(most) <= 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"quantize": "int8", "calibration": [*DATA, torch.ones(2, 4, 8)]},
            r"batch 6 has .*\[2, 4, 8\]",
        ),
        ({"quantize": "int8", "calibration": iter([(*ARGS, 3)])}, "leave out any labels"),
        ({"quantize": "int8", "calibration": iter([])}, "gave no batch"),
        ({"quantize": "int8", "calibration": ARGS[0]}, "put a single batch in a list"),
        ({"calibration": DATA}, "calibration is for quantize"),
        ({"quantize": "int4"}, "Choose from: int8, int8_dynamic, 8da4w"),
        ({"quantize": "int8", "backend": "aoti"}, "aoti has no scheme 'int8'"),
        ({"quantize": "int8", "fixes": ["keep_float:secnod"]}, "Did you mean 'second'"),
        ({"fixes": ["keep_float:second"]}, "needs quantize"),
        ({"reference": nn.Linear(WIDTH, 3)}, r"reference returns \(float32\[2, 4, 3\]\)"),
        ({"reference": nn.Linear(5, 3)}, "does not take the example"),
        ({"quantize": "int8", "metric": "cosine"}, "unknown metric 'cosine'"),
        ({"quantize": "int8", "min_metric": 0.9}, "min_metric needs a metric"),
        ({"quantize": "int8", "metric": "top1", "min_metric": 99}, "a share from 0 to 1"),
        ({"generated_inputs": -1}, "generated_inputs must be a count"),
    ],
)
def test_bad_input_is_refused_before_any_export(monkeypatch, arguments, words):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it exported"))
    with pytest.raises((ValueError, TypeError), match=words):
        explore(Net(), ARGS, **arguments)


def small():
    torch.manual_seed(0)
    return nn.Linear(WIDTH, 8)


@pytest.mark.both_pairs
@pytest.mark.slow
def test_watch_keeps_the_float_model_of_each_flow_and_changes_no_byte():
    def script():
        models = [quantized(small(), ARGS, DATA), with_torchao(Net(3))]
        return models, [
            plain_edge(copy.deepcopy(m), ARGS, "xnnpack").to_executorch().buffer for m in models
        ]

    with explorer.watch("verify", progress=False) as watched:
        models, buffers = script()
    assert buffers == script()[1]
    for run, model, in_float in zip(watched.runs, models, (small(), Net(3)), strict=True):
        with torch.no_grad():
            expected = sqnr_of_scores(in_float(*ARGS), model(*ARGS))
        assert run.accuracy.eager_sqnr_db[0] == pytest.approx(expected, abs=0.01)
        assert run.quantization.alone_sqnr_db.notna().any()
        assert run.accuracy.held_out.all()
    assert "by XNNPACKQuantizer; calibrated on 6 batches" in watched.runs[0].stages.detail[1]


def test_the_command_takes_its_data_from_functions_beside_the_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("""import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 8), (torch.randn(16, 8),)
def tiny():
    yield from torch.randn(3, 16, 8) / 50
""")
    flags = ["--quantize", "INT8", "--calibration", "tiny", "--until", "quantize", "--json"]
    assert main(["check", "m.py:build", *flags]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [each["check"] for each in checks if not each["ok"]] == ["accuracy", "calibration"]
