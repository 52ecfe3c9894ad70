"""Lowering arguments reach every recipe, and decide whether an edge graph is reused."""

import dataclasses

import pytest
import torch
from torch import nn

import explorer
from explorer.lower.reuse import _key
from explorer.recipe.from_arguments import make_recipe
from explorer.recipe.recipe import Recipe

MODEL, X = nn.ReLU(), torch.ones(2)


def test_a_new_field_of_a_recipe_counts_in_the_key_for_reuse():
    @dataclasses.dataclass(frozen=True)
    class Extended(Recipe):
        unheard_of: bool = False

    assert _key(Extended(())) == _key(Extended((), emits_without_grad=True))
    assert _key(Extended(())) != _key(Extended((), unheard_of=True))


def test_the_mode_of_export_and_the_constant_methods_count_in_the_key_for_reuse():
    def key(**arguments):
        return _key(make_recipe("xnnpack", **arguments))

    assert key() != key(strict=True)
    assert key(constant_methods={"mean": X}) == key(constant_methods={"mean": X})
    assert key(constant_methods={"mean": X}) != key(constant_methods={"mean": X + 1})


def test_the_explorer_keeps_the_arguments_that_it_has_no_control_for():
    live = explorer.Explorer(MODEL, X, strict=False, constant_methods={"mean": X}, progress=False)
    live.start("tag")
    again = live.start("emit")
    assert again.info["options"] == {"strict": "False"}
    assert "mean" in set(again.methods.method)
    assert "reused" in again.stages.detail[1]


@pytest.mark.parametrize("function", ["explore", "optimize", "reduce"])
def test_calibration_that_nothing_would_use_is_refused(function):
    with pytest.raises(ValueError, match="calibration is for quantize"):
        getattr(explorer, function)(MODEL, X, calibration=[(X,)])


def test_reduce_refuses_a_pte_that_it_would_not_reach(tmp_path):
    with pytest.raises(ValueError, match="until='tag' stops before it"):
        explorer.reduce(MODEL, X, until="tag", pte=tmp_path / "m.pte")


def test_calibration_is_kept_where_a_scheme_may_be_chosen_later(monkeypatch):
    def search(*_):
        raise RuntimeError("the search began")

    monkeypatch.setattr("explorer.optimizer.search.Searcher.run", search)
    with pytest.raises(RuntimeError, match="the search began"):
        explorer.optimize(MODEL, X, calibration=[(X,)], min_sqnr_db=20)
    assert explorer.Explorer(MODEL, X, calibration=[(X,)])._experiment.workload.calibration
