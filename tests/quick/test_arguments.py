"""Every function shows the arguments that it takes, and refuses the others."""

import inspect

import pytest
from processes import python

import explorer

FUNCTIONS = ["explore", "optimize", "reduce", "Explorer", "sweep", "watch"]
POSITIONAL = [
    "model", "args", "kwargs", "backend", "options", "dynamic_shapes", "until", "check_inputs",
    "fixes", "pte",
]  # fmt: skip


def parameters(name):
    return inspect.signature(getattr(explorer, name)).parameters


@pytest.mark.parametrize(
    ("name", "positional"),
    [
        ("explore", POSITIONAL),
        ("reduce", POSITIONAL),
        ("Explorer", POSITIONAL),
        ("optimize", POSITIONAL[:6]),
        ("sweep", ["models", "backends", "options", "sizes"]),
        ("watch", ["until"]),
    ],
)
def test_a_signature_has_its_positional_parameters_and_no_catch_all(name, positional):
    found = parameters(name).values()
    assert [each.name for each in found if each.kind != each.KEYWORD_ONLY] == positional


def test_the_functions_differ_from_explore_only_as_the_manual_says():
    shared = set(parameters("explore"))
    assert set(parameters("optimize")) ^ shared == {"until", "data", "budget_seconds", "executor"}
    assert set(parameters("reduce")) ^ shared == set(parameters("Explorer")) ^ shared == {"data"}
    assert shared - set(parameters("sweep")) == {"model", "args", "backend", "pte", "data"}
    assert {"timeout", "progress"} <= set(parameters("watch")) <= shared - {"backend"}
    assert [parameters(name)["search_seconds"].default for name in FUNCTIONS[:3]] == [60, 60, 600]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_describes_each_parameter(name):
    function = explorer.Explorer.__init__ if name == "Explorer" else getattr(explorer, name)
    assert function.__doc__.count("Args:") == 1
    assert [each for each in parameters(name) if f"\n    {each}: " not in function.__doc__] == []
    assert "](" not in function.__doc__


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"threds": 1}, TypeError, "unknown argument of {}: 'threds'. Did you mean 'threads'"),
        ({"in_depth": False}, ValueError, "unknown argument of {}: 'in_depth'"),
        ({"timeout": 0}, ValueError, "timeout must be a positive number"),
        ({"min_metric": 0.5}, ValueError, "min_metric needs a metric"),
    ],
)
def test_every_function_makes_the_same_checks(name, keywords, error, words):
    model = () if name == "watch" else ({"net": None},)
    with pytest.raises(error, match=words.format(name)):
        getattr(explorer, name)(*model, **keywords)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: explorer.explore(), TypeError, "explore: missing .* 'model'"),
        (lambda: explorer.optimize(None, until="tag"), ValueError, "until does not apply to opt"),
        (lambda: explorer.reduce(None, search_seconds=0), ValueError, "must be a positive"),
        (lambda: explorer.sweep({}, backend="vulkan"), ValueError, "Did you mean 'backends'"),
        (lambda: explorer.sweep({}, calibration=[1]), ValueError, "calibration is for quantize"),
        (lambda: explorer.explore("m.pte", strict=False), ValueError, "strict needs the model"),
    ],
)
def test_an_argument_that_does_not_apply_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_saved_run_and_its_selection_need_no_widget_library(saved):
    code = """
import json, sys, explorer
run = explorer.load(sys.argv[1])
run.selection = [1]
explorer.explore, explorer.optimize, explorer.reduce, explorer.watch
print(json.dumps([name for name in ("torch", "ipywidgets") if name in sys.modules]))
"""
    assert python(code, saved["xnnpack"]) == []


def test_the_widget_that_a_run_shows_as_shares_its_selection(saved):
    run = explorer.load(saved["xnnpack"])
    shown, panel = run._widget(), explorer.panels.Stepper(run)
    shown.selection = [2]
    assert run.selection == panel.selection == [2]
    assert shown.summary_html == panel.summary_html
