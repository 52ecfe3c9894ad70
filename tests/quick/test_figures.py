"""Figures that must agree with each other, and words that must be true of them."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from records import Lowered, event, in_modules, in_two_steps

import explorer
from explorer.analysis import outline
from explorer.analysis.optimization import TrialRow
from explorer.panels.recipe_controls import SkipsForm
from explorer.plots.figures.many_runs import trials_figure
from explorer.record.calls import CalledStep, Calls, Token
from explorer.record.etrun import encode_json
from explorer.record.graph import Constant
from explorer.record.optimization import InTurn
from explorer.record.program import PTE, FilePart, Program
from explorer.record.quantization import Layer
from explorer.views.run import stage_page


def page_text(result):
    return encode_json(result._page()).decode()


def test_a_cost_is_never_more_than_its_whole_nor_a_measured_zero():
    def cost(ms):
        lowered = Lowered(on_cpu=(1,)).profiled(10.0, event("op", ms, 1))
        return (
            lowered.change("refusals", 0, obstacle="limit").run()._page().summary.findings[0].cost
        )

    assert cost(10.4) == "10 ms, 100% of a profiled call of 10 ms"
    assert cost(0.0) == "too little for the profiler to measure"
    assert not re.search(r"\b0 µs", page_text(Lowered().profiled(1.0, event("op", 0.0, 1)).run()))


def test_no_page_adds_the_times_of_two_kinds_of_step():
    run = in_two_steps().run()
    for result in (run, explorer.compare(run, in_two_steps().run())):
        text = page_text(result)
        assert ("28.9" in text, "1.49" in text) == (True, True)
        assert not re.search(r"30\.(39|4)", text)


@pytest.mark.parametrize("until", ["export", "decompose"])
def test_ops_of_a_run_that_stopped_early_are_not_called_changed(until):
    for runs in ((Lowered(), Lowered(until)), (Lowered(until), Lowered())):
        comparison = explorer.compare(*(each.run() for each in runs))
        assert set(comparison.ops.change) == {"not reached"}
        assert comparison.partitions.empty
        assert "Changed ops" not in page_text(comparison)


def test_going_further_is_not_given_as_the_reason_for_worse():
    verdict = explorer.compare(Lowered("tag").run(), Lowered("emit", on_cpu=(1,)).run()).verdict
    assert verdict.startswith("Worse: ops not delegated +1.")


def test_from_float_to_int8_gives_the_sqnr_and_no_change_in_error():
    quantised = (
        Lowered().quantised(measured=32.6, in_eager=32.6).change("checks", 0, max_abs_error=0)
    )
    comparison = explorer.compare(Lowered().run(), quantised.run())
    tiles = {each.label: each.value for each in comparison._brief_page().summary.stats}
    assert tiles == {"SQNR against float": "float → 32.6 dB"}
    assert "32.6 dB" in comparison.verdict
    assert "max_abs_error" not in set(comparison.summary.figure)


def test_a_ratio_is_that_of_the_two_times_beside_it():
    own = Lowered().record.timings[0]
    # The rounds mostly favour a, and the medians favour b.
    a, b = (
        dataclasses.replace(own, samples_ms=each, round_sizes=(1,) * 5)
        for each in ((0.2, 0.25, 0.309, 0.4, 0.5), (0.21, 0.26, 0.305, 0.41, 0.51))
    )
    verdict = explorer.Comparison(Lowered().run(), Lowered().run(), [InTurn(a, b)]).verdict
    assert "0.309 ms → 0.305 ms (1.01x faster, timed in turn, within noise)" in verdict


def test_steps_names_both_of_its_references():
    step = CalledStep("forward", "decode", "int64[1, 1]", Token(1, "a"), Token(2, "b"))
    lowered = (
        Lowered().quantised(measured=30, in_eager=30).set(calls=Calls((step,), (), given=True))
    )
    [steps] = (
        t for t in stage_page(lowered.run()._index, "verify").steps[0].tabs if t.name == "Steps"
    )
    names = {each.name for each in steps.blocks[-1].columns}
    assert {"against quantised eager", "same as float model's"} <= names


def test_a_lossy_layers_finding_leads_to_that_layer():
    lowered = Lowered(ops=("linear",) * 3).quantised(measured=9, in_eager=9)
    layers = tuple(Layer((at,), True, alone_sqnr_db=db) for at, db in enumerate((15, 10, 12)))
    lowered.set(quantization=dataclasses.replace(lowered.record.quantization, layers=layers))
    [card] = (each for each in lowered.run()._page().summary.findings if "loses" in each.message)
    assert (card.item, card.where) == ("layer:1", "net.py:2")


def test_most_of_the_file_comes_before_a_little_of_the_time():
    size = 17_000_000
    lowered = Lowered(on_cpu=(1,)).profiled(100.0, event("op", 2.0, 1))
    lowered.change("refusals", 0, obstacle="limit").change("ops", 0, constant=True)
    parts = (
        FilePart(PTE, "constants", ("table",), size),
        FilePart(PTE, "program", ("x",), 3_000_000),
    )
    table = Constant("forward", "table", "buffer", size, (0,))
    found = lowered.set(program=Program(parts, (), (), ()), constants=(table,)).run().findings
    warnings = found[found.severity == "warning"]
    assert list(warnings.kind) == ["corner_of_a_constant", "limit_blocks_delegation"]


def test_a_blocklist_entry_that_matches_no_op_is_a_warning():
    listed = json.dumps(["aten.relu.default", "aten.gelu.default"])
    found = Lowered(on_cpu=(1,)).set(options={"xnnpack.operator_blocklist": listed}).run().findings
    assert list(found[found.kind == "idle_option"].message) == [
        "aten.gelu.default in xnnpack.operator_blocklist had no effect: the model has no such op."
    ]


def test_ticked_passes_keep_their_place():
    form = SkipsForm(lambda: None)
    form.fill(["First", "Second", "Third"], ["third", "Unknown"])
    assert [box.description for box in form.boxes] == ["First", "Second", "Third", "Unknown"]
    assert form.chosen == ["Third", "Unknown"]


def test_a_box_of_loose_ops_is_named_after_its_heaviest():
    lowered = in_modules(["a", "a", "", "", ""], ops=["linear", "relu", "softmax", "mul", "add"])
    lowered.change("ops", 2, flops=10**6)
    groups = outline.by_module(lowered.run()._index).descendants()
    assert "softmax, mul, …" in [each.label for each in groups]


def test_trials_are_labelled_and_sizes_start_at_zero():
    blank = dict.fromkeys(TrialRow.__annotations__) | {"is_best": False, "fixes": [], "added": []}
    rows = [
        TrialRow(**blank | own)
        for own in (
            {"outcome": "baseline", "median_ms": 80, "file_bytes": 17_306_000},
            {"added": ["drop_no_ops"], "median_ms": 50, "file_bytes": 17_304_000},
            {"added": ["other"], "median_ms": 51, "file_bytes": 17_304_000},
            {
                "fixes": ["fold_constants"],
                "is_best": True,
                "median_ms": 20,
                "file_bytes": 17_300_000,
            },
        )
    ]
    figure = trials_figure(rows, "file_bytes")
    labels = {each["text"] for each in figure["layout"]["annotations"]}
    assert labels == {"baseline", "fold_constants", "+ drop_no_ops (and 1 trial nearby)"}
    assert figure["layout"]["xaxis"]["rangemode"] == "tozero"
    assert not any(each["cliponaxis"] for each in figure["data"])


@pytest.mark.parametrize(("number", "name"), [("01", "xnnpack"), ("03", "vulkan")])
def test_a_notebook_names_tabs_as_the_page_does(saved, number, name):
    [path] = (Path(__file__).parents[2] / "notebooks").glob(f"{number}_*.ipynb")
    named = set(re.findall(r"\*\*(.+?)\*\*", path.read_text())) - {"Options"}
    page = explorer.load(saved[name])._page()
    assert named <= {tab.name for stage in page.steps for tab in stage.tabs}
    assert len(named) > 1
