"""A run claims only what was checked, in its tables and in its words."""

import json

import pytest
from records import Lowered

import explorer
from explorer.cli import main
from explorer.record.graph import Suggestion
from explorer.record.measurements import Check, Reference
from explorer.record.run import Record

QUANTISED = ("quantized_decomposed.quantize_per_tensor.default", "linear")


def claims(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


def summary(lowered):
    return lowered.run()._outline().summary


def test_a_healthy_run_has_four_yeses_and_nothing_needs_attention():
    run = Lowered().run()
    assert list(run.claims.columns) == ["claim", "status", "detail"]
    assert claims(run) == dict.fromkeys(["lowers", "runs", "matches", "speed"], "yes")
    assert list(run.gaps.columns) == ["stage", "what", "detail"]
    assert run.gaps.empty
    assert summary(Lowered()).tone == "good"
    assert "matches eager. Nothing needs attention." in repr(run)


@pytest.mark.parametrize(
    ("lowered", "expected"),
    [
        (Lowered("tag"), "unchecked unchecked unchecked unchecked"),
        (Lowered("emit"), "yes unchecked unchecked unchecked"),
        (Lowered("emit").cannot_run_here(), "yes unchecked unchecked unchecked"),
        (Lowered("verify"), "yes yes yes unchecked"),
        (Lowered("verify").then("verify", "interrupted"), "yes unchecked unchecked unchecked"),
        (Lowered("tag").failed("preprocess"), "no unchecked unchecked unchecked"),
        (Lowered("emit").failed("verify", kind="missing_kernel"), "yes no unchecked unchecked"),
        (Lowered("verify").failed("benchmark"), "yes no unchecked unchecked"),
        (Lowered().wrong(), "yes yes no yes"),
        (Lowered().change("checks", 0, ok=None), "yes yes unchecked yes"),
        (Lowered().change("ops", 1, method="other"), "yes unchecked unchecked yes"),
        (Lowered(ms=3), "yes yes yes no"),
        (Lowered().change("timings", 1, contender="portable"), "yes yes yes unchecked"),
    ],
)
def test_whatever_is_not_a_yes_is_never_green(lowered, expected):
    assert " ".join(lowered.run().claims.status) == expected
    assert summary(lowered).tone != "good"
    assert "Nothing needs attention" not in repr(lowered.run())


def test_an_empty_record_claims_nothing():
    assert set(explorer.Run(Record()).claims.status) == {"unchecked"}


def test_a_quantised_model_compared_with_itself_has_its_accuracy_unchecked():
    lowered = Lowered(ops=QUANTISED)
    assert claims(lowered.run())["accuracy"] == "unchecked"
    assert "accuracy against the float model was not checked" in summary(lowered).verdict
    assert summary(lowered).tone == "plain"


def test_an_op_that_is_only_named_like_quantisation_is_not():
    assert "accuracy" not in claims(Lowered(ops=["mine.quantize_colours.default"]).run())


def test_a_model_with_state_that_was_called_once_has_it_unchecked():
    lowered = Lowered().with_state()
    assert claims(lowered.run())["state"] == "unchecked"
    assert "state across calls was not checked" in summary(lowered).verdict


@pytest.mark.parametrize(("kind", "status"), [("program", "yes"), ("stand_in", "unchecked")])
def test_an_exported_graph_in_the_models_place_is_said(kind, status):
    lowered = Lowered().set(reference=Reference(kind, "it cannot be copied"))
    assert claims(lowered.run())["matches"] == status
    assert "matches the exported graph" in summary(lowered).verdict
    assert "matches eager" not in summary(lowered).verdict


def test_one_output_left_out_leaves_the_match_unchecked():
    lowered = Lowered()
    lowered.record.checks += (Check("forward", 0, "xnnpack", 1, None, detail="it is random"),)
    matches = lowered.run().claims.set_index("claim").loc["matches"]
    assert (matches.status, matches.detail) == (
        "unchecked",
        "1 of 2 outputs not compared: it is random",
    )


def test_a_run_slower_than_eager_says_so_only_beyond_noise():
    assert "It is 3x slower than eager." in summary(Lowered(ms=6)).verdict
    assert summary(Lowered(ms=6)).tone == "warning"
    assert claims(Lowered(ms=2.04).run())["speed"] == "yes"


def test_timings_on_a_busy_machine_are_marked():
    lowered = Lowered(ms=6).busy()
    assert list(lowered.run().benchmarks.busy) == [True, True]
    assert not Lowered().run().benchmarks.busy.any()
    assert "slower than eager on a busy machine" in summary(lowered).verdict
    assert summary(lowered).stats[-1].note.startswith("busy machine")


@pytest.mark.expects_gaps
@pytest.mark.parametrize("noted", [True, False])
def test_tagging_that_was_not_captured_is_no_clean_bill(noted):
    lowered = Lowered().set(partitions=())
    run = (lowered.gap("tag") if noted else lowered).run()
    assert list(run.gaps.stage) == ["tag"]
    assert "Part of tag could not be observed" in repr(run)
    assert "gap in tag" in repr(run)
    assert "Nothing needs attention" not in repr(run)


@pytest.mark.expects_gaps
def test_the_json_holds_the_verdict_the_claims_and_the_gaps(tmp_path, capsys):
    path = Lowered().gap("emit").saved(tmp_path / "r.etrun")
    assert main(["report", path, "--json", "-o", str(tmp_path / "r.html")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["gaps"] == [{"stage": "emit", "what": "Something", "detail": "KeyError: 1"}]
    assert [each["status"] for each in printed["claims"]] == ["yes"] * 4
    assert "could not be observed" in printed["verdict"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quantised", {"matches": "yes", "accuracy": "unchecked"}),
        ("refused_input", {"runs": "no", "matches": "unchecked"}),
        ("vulkan", {"lowers": "yes", "runs": "unchecked"}),
        ("crash", {"lowers": "no"}),
        ("xnnpack", {"speed": "no"}),
    ],
)
def test_a_run_of_format_1_has_claims_too(saved, name, expected):
    assert claims(explorer.load(saved[name])).items() >= expected.items()


@pytest.mark.expects_gaps
def test_the_gaps_and_the_reference_of_format_1_are_read_from_its_sentences(saved):
    gaps = explorer.load(saved["gaps"]).gaps
    assert list(gaps.stage) == ["decompose", "tag", "benchmark"]
    assert gaps.what[2] == "Time per op"
    assert "matches the exported graph." in repr(explorer.load(saved["watched"]))


def test_the_printed_run_gives_a_failures_line_and_advice():
    advice = Suggestion("Use a mask.")
    run = Lowered("tag").failed("preprocess", file="/a/net.py", line=9, suggestion=advice).run()
    assert "It broke. At net.py:9. Use a mask." in str(run)


def test_findings_that_cost_under_one_percent_are_folded_into_one_line():
    lowered = Lowered("emit", ops=("linear", *["sin", "cos"] * 6), on_cpu=range(1, 13))
    run = lowered.change("ops", 0, flops=10**9).run()
    assert {"sin", "cos"} <= {message.split()[0] for message in run.findings.message}
    for text in (str(run), run.to_markdown()):
        assert "sin" not in text
        assert "The report has 2 findings, with a cost under 1%." in text
