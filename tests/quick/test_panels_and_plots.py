"""Each public panel and plot, and the labels that they share, on saved runs."""

import gzip
import json
import re

import msgspec
import pytest
import traitlets
from records import Lowered, event

import explorer
from explorer import panels, plots
from explorer.record.run import STAGES

IN_STAGE_ORDER = [
    "Export", "Decomposition", "Tagging", "Preprocess", "Codegen", "Emit", "Verify", "Benchmark",
]  # fmt: skip
LOWERING = {"decompositions", "passes", "file_size", "memory"}
TIMING = {"breakdown", "latency", "timings", "timeline"}


def steps(widget):
    return json.loads(gzip.decompress(widget._page))["steps"]


@pytest.mark.parametrize("name", ["xnnpack", "aoti", "wrong", "crash"])
def test_each_panel_is_its_own_stage_of_the_stepper(saved, name):
    run = explorer.load(saved[name])
    whole = steps(panels.Stepper(run))
    assert [step["name"] for step in whole] == list(STAGES)
    assert [steps(getattr(panels, each)(run)) for each in IN_STAGE_ORDER] == [[s] for s in whole]
    assert [bool(step["tabs"]) for step in whole[:3]] == [True] * 3


@pytest.mark.parametrize(
    ("name", "drawn"),
    [
        ("xnnpack", LOWERING | TIMING),
        ("aoti", LOWERING | TIMING | {"roofline"}),
        ("wrong", LOWERING | TIMING | {"errors"}),
        ("crash", {"passes"}),
    ],
)
def test_a_plot_has_marks_where_the_run_has_its_data_and_otherwise_says_why(saved, name, drawn):
    run = explorer.load(saved[name])
    figures = {each: getattr(plots, each)(run) for each in plots.__all__}
    assert {each for each, figure in figures.items() if figure.data} == drawn
    assert all(figures[each].layout.annotations[0].text for each in set(figures) - drawn)


@pytest.mark.parametrize("name", ["xnnpack", "vulkan", "aoti"])
def test_the_breakdown_of_the_file_adds_up_to_the_file(saved, name):
    run = explorer.load(saved[name])
    [cells] = plots.breakdown(run, of="file").data
    assert sum(cells.values) == pytest.approx(run._index.record.program.file_bytes)
    largest = run.constants.sort_values("bytes").iloc[-1]
    assert any(module in str(cells.labels) for module in run.ops.module[largest.op_ids])


def test_the_breakdown_draws_a_fused_kernel_as_one_cell_in_its_heaviest_ops_module():
    lowered = Lowered(ops=("relu", "linear", "tanh")).change("ops", 0, flops=8)
    run = lowered.profiled(10, event("kernel", 6, 0, 1), event("kernel", 3, 2)).run()
    [cells] = plots.breakdown(run).data
    assert dict(zip(cells.labels[1:], cells.values[1:], strict=True)) == {
        "layer1<br>linear<br>+ relu": 6,
        "layer2<br>tanh": 3,
        "not tied to an op": 1,
    }


def test_a_mask_selects_the_ops_where_it_is_true():
    run = Lowered(ops=("relu", "linear", "relu")).run()
    run.selection = run.ops.op.str.contains("relu")
    assert run.selection == [0, 2]
    with pytest.raises(traitlets.TraitError, match="each of the 3 ops"):
        run.selection = [True, False]


def test_an_op_that_no_delegate_took_is_labelled_not_delegated_and_stays_orange(saved):
    run = explorer.load(saved["xnnpack"])
    page = run._page()
    assert [op.place == "not delegated" for op in page.ops] == list(run.ops.backend.isna())
    assert page.colours["not delegated"] == "#e69f00"
    bars = {trace.name: trace.marker.color for trace in plots.timings(run, "backend").data}
    assert bars["not delegated"] == "#e69f00"
    compared = explorer.compare(run, explorer.load(saved["aoti"]))._page()
    shown = msgspec.json.encode([page.steps, compared.steps]).decode()
    assert not re.findall(r'"(?:cpu|CPU)"|\bcpu [\d×]', shown)


def test_sqnr_is_spelled_out_with_its_direction_and_pass_mark_wherever_its_tile_is_shown():
    legend = "signal-to-quantisation-noise ratio: higher is better, and 20 dB is required"
    run = Lowered().quantised(30, 30).run()
    assert all(
        legend in each for each in (run._page().summary.legend, repr(run), run.to_markdown())
    )
    assert not Lowered().run()._page().summary.legend
