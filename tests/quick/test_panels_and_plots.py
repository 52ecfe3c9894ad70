"""Each public panel and plot, on saved runs."""

import gzip
import json

import pytest

import explorer
from explorer import panels, plots
from explorer.record.run import STAGES

IN_STAGE_ORDER = [
    "Export", "Decomposition", "Tagging", "Preprocess", "Codegen", "Emit", "Verify", "Benchmark",
]  # fmt: skip
LOWERING = {"decompositions", "passes", "file_size", "memory"}
TIMING = {"latency", "timings", "timeline"}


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
