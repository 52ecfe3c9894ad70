"""What the claim, the comparison and the gate make of a quantised model's SQNR."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import Lowered

import explorer
from explorer.cli import main
from explorer.fx.fingerprints import of_samples
from explorer.quantize.accuracy import Noise, why_unfit
from explorer.record.quantization import Layer


def accuracy(lowered):
    return lowered.run().claims.set_index("claim").loc["accuracy"]


@pytest.mark.parametrize(
    ("lowered", "status", "words"),
    [
        (Lowered().quantised(30, 30), "yes", "against the float model is 30 dB"),
        (Lowered().quantised(5, 5), "no", "the loss is from quantising"),
        (Lowered().quantised(5, 30), "no", "the drop comes from the backend"),
        (Lowered("emit").quantised(in_eager=5), "no", "simulated"),
        (Lowered("emit").quantised(in_eager=30), "unchecked", "own accuracy is not known"),
        (Lowered("emit").quantised(in_eager=15, one_dynamic_scale=True), "unchecked", "15 dB"),
        (Lowered().quantised(), "unchecked", "pass the float model as reference"),
    ],
)
def test_the_claim_says_whose_loss_it_is(lowered, status, words):
    assert accuracy(lowered).status == status
    assert words in accuracy(lowered).detail
    assert ("Nothing needs attention" in repr(lowered.run())) == (status == "yes")


@pytest.mark.parametrize(
    ("a", "b", "outcome"),
    [
        (Lowered(), Lowered(ms=0.5).quantised(30, 30), "better"),
        (Lowered(), Lowered(ms=0.5).quantised(5, 5), "worse"),
        (Lowered(), Lowered(ms=0.5).quantised(), "unknown"),
        (Lowered().quantised(5, 5), Lowered(ms=2).quantised(25, 25), "better"),
        (Lowered().quantised(30, 30), Lowered().quantised(24, 24), "worse"),
        (Lowered().quantised(24, 24), Lowered(ms=2).quantised(30, 30), "mixed"),
    ],
)
def test_a_comparison_weighs_accuracy(a, b, outcome):
    assert explorer.compare(a.run(), b.run()).outcome == outcome


@pytest.mark.parametrize(
    ("lowered", "flags", "status"),
    [
        (Lowered().quantised(30, 30), [], 0),
        (Lowered().quantised(15, 15), [], 1),
        (Lowered().quantised(15, 15), ["--min-sqnr", "12dB"], 0),
        (Lowered().quantised(30, 30), ["--min-sqnr", "35"], 1),
        (Lowered().quantised(), ["--min-sqnr", "5"], 1),
        (Lowered().quantised(has_default_scales=True), [], 1),
        (Lowered().quantised(38, 38), ["--baseline", "base.etrun"], 0),
        (Lowered().quantised(30, 30), ["--baseline", "base.etrun"], 1),
        (Lowered().quantised(), ["--baseline", "base.etrun"], 1),
    ],
)
def test_the_gate_holds_accuracy(tmp_path, monkeypatch, lowered, flags, status):
    monkeypatch.chdir(tmp_path)
    Lowered().quantised(40, 40).saved("base.etrun")
    assert main(["check", lowered.saved("new.etrun"), *flags]) == status


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (Layer((1,), True), "loses the most accuracy of the 1 layer measured."),
        (Layer((1,), True, alone_sqnr_db=30), "loses the most accuracy."),
        (Layer((1,), False), "loses the most accuracy."),
    ],
)
def test_a_ranking_that_was_cut_short_says_so(other, words):
    lowered = Lowered().quantised(5, 5, alone_sqnr_db=6)
    found = lowered.record.quantization
    lowered.set(quantization=dataclasses.replace(found, layers=(*found.layers, other)))
    (message,) = lowered.run().findings.query("kind == 'lossy_layers'").message
    assert words in message


@pytest.mark.parametrize(("db", "kinds"), [(32.6, 0), (5, 1)])
def test_the_verdict_the_claim_and_a_finding_each_explain_sqnr(db, kinds):
    lowered = Lowered().quantised(db, db, alone_sqnr_db=db)
    messages = list(lowered.run().findings.message)
    assert len(messages) == kinds
    for text in (repr(lowered.run()).splitlines()[0], accuracy(lowered).detail, *messages):
        assert "signal-to-quantisation-noise ratio (SQNR)" in text
        assert f"{db} dB" in text
        assert "higher is better, and 20 dB is required" in text


def test_only_a_quantised_run_has_the_stage_and_it_is_saved_in_its_place(tmp_path):
    assert len(Lowered().run().stages) == 8
    opened = explorer.load(Lowered().quantised(30, 31).saved(tmp_path / "r.etrun"))
    assert list(opened.stages.stage[:3]) == ["export", "quantize", "decompose"]
    assert opened.accuracy[["sqnr_db", "eager_sqnr_db"]].values.tolist() == [[30, 31]]


@given(st.integers(0, 99), st.integers(1, 4), st.integers(0, 5))
def test_sqnr_over_batches_is_that_of_them_joined_and_finds_the_lost_channel(seed, batches, lost):
    generator = torch.Generator().manual_seed(seed)
    wanted = torch.randn(16 * batches, 6, generator=generator)
    got = wanted + 0.01 * torch.randn(wanted.shape, generator=generator)
    got[:, lost] = 0
    noise = Noise()
    for pair in zip(wanted.chunk(batches), got.chunk(batches), strict=True):
        noise.add(*pair, {1})
    expected = 20 * math.log10(wanted.norm() / (got - wanted).norm())
    assert noise.sqnr_db == pytest.approx(expected, abs=1e-3)
    assert noise.worst_channel() == (0, (1, lost))


def judged(lowered, metric=None, **fields):
    """The run, with these fields of its quantisation, and this score on its outputs."""
    found = lowered.record.quantization
    scored = tuple(dataclasses.replace(each, metric=metric) for each in found.measured)
    return lowered.set(quantization=dataclasses.replace(found, measured=scored, **fields))


@pytest.mark.parametrize("db", [5, 50])
@pytest.mark.parametrize("flags", [[], ["--min-sqnr", "1"], ["--min-metric", "0"]])
def test_with_no_held_out_input_accuracy_is_unchecked_and_fails_the_gate(db, flags, tmp_path):
    lowered = judged(
        Lowered().quantised(db, db), 1.0, held_out={"forward": ()}, unfit=("placeholder",)
    )
    assert accuracy(lowered).status == "unchecked"
    assert "is a placeholder" in accuracy(lowered).detail
    assert "Nothing needs attention" not in repr(lowered.run())
    assert main(["check", lowered.saved(tmp_path / "r.etrun"), *flags]) == 1
    assert explorer.compare(Lowered().run(), lowered.run()).outcome == "unknown"


@pytest.mark.parametrize(
    ("db", "metric", "min_sqnr_db", "status"),
    [
        (50, 0.989, None, "no"),
        (5, 0.99, None, "yes"),
        (5, 0.99, 20.0, "no"),
        (50, None, None, "unchecked"),
    ],
)
def test_min_metric_decides_the_claim_and_the_gate(db, metric, min_sqnr_db, status, tmp_path):
    goal = {"min_metric": 0.99, "min_sqnr_db": min_sqnr_db, "metric_name": "top1"}
    lowered = judged(Lowered().quantised(db, db), metric, **goal)
    assert accuracy(lowered).status == status
    assert ("98.9%, where 99% is needed" in repr(lowered.run())) == (metric == 0.989)
    assert ("Top-1 agreement: " in repr(lowered.run())) == (metric is not None)
    assert main(["check", lowered.saved(tmp_path / "r.etrun")]) == int(status != "yes")


def test_an_offset_common_to_a_row_of_scores_is_not_signal():
    generator = torch.Generator().manual_seed(0)
    scores, error = (torch.randn(8, 100, generator=generator) * each for each in (1, 0.1))
    noise = Noise()
    noise.add(scores - 100, scores - 100 + error)
    assert noise.sqnr_db == pytest.approx(60, abs=0.5)
    noise.add_centred(scores - 100, scores - 100 + error)
    assert noise.sqnr_db == pytest.approx(20, abs=0.5)


DATA = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
TOKENS, MASK = torch.tensor([[101, 7, 2054, 102]]), torch.tensor([[1, 1, 1, 0]])


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ((torch.zeros(1, 3),), "placeholder"),
        ((torch.full((1, 3), torch.nan),), "placeholder"),
        ((torch.ones(1, 4).long(), MASK, torch.arange(4)), "placeholder"),
        ((DATA[2:3].clone(),), "calibration"),
        ((MASK, TOKENS), "calibration"),
        ((MASK, TOKENS + 1), None),
        ((DATA[:1] + 1, torch.zeros(1, 3)), None),
        ((torch.tensor([[440]]), torch.tensor([0])), None),
    ],
)
def test_an_input_shows_accuracy_only_if_it_is_real_and_did_not_calibrate(given, why):
    seen = {*of_samples(DATA), *of_samples({"input_ids": TOKENS, "attention_mask": MASK})}
    assert why_unfit([given], seen, example_is_made_up=False) == [why]
