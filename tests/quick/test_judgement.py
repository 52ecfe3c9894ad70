"""Which of two runs is better, and when that cannot be said."""

import base64
import gzip
import re

import pytest
from records import Lowered, event

import explorer
from explorer.cli import main
from explorer.record.measurements import Check
from explorer.record.run import Record


def compare(a, b):
    return explorer.compare(a.run(), b.run())


NOT_CHECKED = {
    "stopped at tag": lambda: Lowered("tag"),
    "stopped at emit": lambda: Lowered("emit"),
    "interrupted in export": lambda: Lowered("export").then("export", "interrupted"),
    "interrupted in benchmark": lambda: Lowered("verify").then("benchmark", "interrupted"),
    "cannot run here": lambda: Lowered("emit").cannot_run_here(),
    "not compared": lambda: Lowered().change("checks", 0, ok=None),
}


@pytest.mark.parametrize("how", NOT_CHECKED)
def test_a_run_that_was_not_checked_is_neither_better_nor_worse_than_a_wrong_one(how):
    wrong, unchecked = Lowered().wrong(), NOT_CHECKED[how]()
    assert compare(wrong, unchecked).outcome == "unknown"
    assert compare(unchecked, wrong).outcome == "unknown"
    assert compare(wrong, unchecked).verdict.startswith("Cannot be judged: wrong numbers → ")


@pytest.mark.parametrize("how", NOT_CHECKED)
def test_fewer_cpu_ops_do_not_make_up_for_a_lost_check(how):
    assert compare(Lowered(on_cpu=[1]), NOT_CHECKED[how]()).outcome == "unknown"


@pytest.mark.parametrize(
    ("a", "b", "outcome"),
    [
        (Lowered().wrong(), Lowered("verify"), "better"),
        (Lowered("tag").failed("preprocess"), Lowered("emit"), "better"),
        (Lowered("tag").failed("preprocess"), Lowered("tag"), "unknown"),
        # Upstream checks what was tagged again after preprocess, where `until="tag"` never gets.
        (Lowered("preprocess").failed("tag"), Lowered("tag"), "unknown"),
        (Lowered("export").failed("decompose"), Lowered("tag").failed("emit"), "better"),
        (Lowered("tag"), Lowered("export").failed("decompose"), "worse"),
        (Lowered().wrong(), Lowered("emit").failed("verify"), "worse"),
        (Lowered(), Lowered(ms=0.5).file(200_000), "mixed"),
        (Lowered("tag"), Lowered("tag", on_cpu=[1]), "worse"),
    ],
)
def test_the_outcome_follows_what_both_runs_checked(a, b, outcome):
    assert compare(a, b).outcome == outcome


def test_wrong_numbers_are_worse_however_fast_and_small():
    assert compare(Lowered(), Lowered(ms=0.01).file(10)).outcome == "better"
    assert compare(Lowered(), Lowered(ms=0.01).file(10).wrong()).outcome == "worse"


def test_leaving_out_the_input_that_failed_is_no_improvement():
    a = Lowered()
    a.record.checks += (Check("forward", 1, "xnnpack", 0, False, 1.0),)
    assert compare(a.failed("verify", kind="wrong_numbers"), Lowered()).outcome == "unknown"


def test_of_two_runs_that_were_not_run_the_better_is_not_green_and_says_why():
    compared = compare(Lowered("tag", on_cpu=[1]), Lowered("tag"))
    assert compared.outcome == "better"
    assert compared._page().summary.tone == "plain"
    assert "Run b was not executed" in compared.verdict


def test_a_comparison_names_an_op_that_no_backend_took_as_not_delegated():
    a = Lowered(on_cpu=[0], ms=9).profiled(9, event("op", 8, 0), event("delegate", 1, 1))
    compared = compare(a, Lowered().profiled(1, event("delegate", 1, 0, 1)))
    assert "ops not delegated -1" in compared.verdict
    assert "non-delegated linear, 8 ms in 1 op → none" in repr(compared)


@pytest.mark.expects_gaps
def test_runs_that_hold_nothing_to_compare_are_not_the_same():
    assert explorer.compare(explorer.Run(Record()), explorer.Run(Record())).outcome == "unknown"
    assert compare(Lowered(on_cpu=[1]), Lowered().set(partitions=())).outcome == "unknown"


@pytest.mark.parametrize(
    ("b", "outcome", "words"),
    [
        (Lowered(ms=3), "worse", "3x slower"),
        (Lowered(ms=0.2), "better", "5x faster"),
        (Lowered(ms=1.03), "same", "within noise"),
        (Lowered(ms=3).on(id="another name"), "worse", "3x slower"),
        (Lowered(ms=3).on(cpu="Another CPU"), "unknown", "different machines"),
        (Lowered().on(cores="64"), "unknown", "different machines"),
        (Lowered(ms=2).busy(), "unknown", "busy machine"),
        (Lowered(ms=50).busy(), "worse", "busy machine"),
        (Lowered(ms=0.5).busy(), "better", "busy machine"),
    ],
)
def test_a_timing_counts_only_beyond_noise_and_load_and_on_the_same_hardware(b, outcome, words):
    compared = compare(Lowered(), b)
    assert compared.outcome == outcome
    assert words in compared.verdict


def text_of(report):
    html = report.read_text()
    packed = (base64.b64decode(each) for each in re.findall(r"H4sI[\w+/=]+", html))
    return html + "".join(gzip.decompress(each).decode() for each in packed)


def test_a_comparison_can_be_written_without_source(tmp_path):
    compared = compare(Lowered(), Lowered(on_cpu=[1]))
    assert "secret_sauce" in text_of(compared.to_html(tmp_path / "with.html"))
    assert "secret_sauce" not in text_of(compared.to_html(tmp_path / "without.html", source=False))
    path = Lowered().saved(tmp_path / "r.etrun")
    assert main(["compare", path, path, "--no-source", "-o", str(tmp_path / "c.html")]) == 0
    assert "secret_sauce" not in text_of(tmp_path / "c.html")
