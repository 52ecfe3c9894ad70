"""A private name that upstream has renamed is a gap, and never an error or the model's failure."""

import importlib
import sys
import types

import pytest
import torch
from support import Apply, explore, statuses
from torch import nn

from explorer.pipeline import checkup

X = (torch.ones(2, 3),)


@pytest.fixture
def rename(monkeypatch):
    """Hides a name from importers. Upstream's own code keeps it, as it would its new name."""

    def hide(module, name):
        copy = types.ModuleType(module)
        vars(copy).update(vars(importlib.import_module(module)))
        delattr(copy, name)
        monkeypatch.setitem(sys.modules, module, copy)

    return hide


@pytest.mark.both_pairs
def test_every_private_import_exists():
    found = checkup.imports()
    assert found.works, found.detail


@pytest.mark.expects_gaps
def test_one_that_a_hook_needs_costs_only_what_that_hook_records(rename):
    rename("executorch.exir.passes.replace_view_copy_with_view_pass", "_ViewSpec")
    run = explore(nn.Linear(3, 3), X, "verify")
    assert run.failure is None
    assert statuses(run)["verify"] == "ok"
    assert run.gaps.detail.str.contains("_ViewSpec").any()
    assert "replace_view_copy_with_view_pass._ViewSpec" in checkup.imports().detail


@pytest.mark.expects_gaps
def test_one_that_a_fix_needs_is_not_blamed_on_the_model(rename):
    rename("executorch.exir.passes.constant_prop_pass", "_DEFAULT_SKIP_TARGETS")
    run = explore(nn.Linear(3, 3), X, fixes=["fold_constants"])
    assert run.failure is None
    assert statuses(run)["decompose"] == "unavailable"
    assert "doctor" in run.gaps.detail[0]


@pytest.mark.expects_gaps
def test_one_that_reads_a_file_leaves_a_run_that_says_so(rename, tmp_path):
    explore(nn.ReLU(), X, pte=tmp_path / "m.pte")
    rename("executorch.exir._serialize._flatbuffer_program", "_flatbuffer_to_program")
    run = explore(tmp_path / "m.pte")
    assert statuses(run)["emit"] == "unavailable"
    assert "_flatbuffer_to_program" in repr(run)


def test_an_import_that_the_model_makes_is_still_its_own_failure():
    def importing(x):
        from torch import no_such_name  # noqa: F401

    assert "no_such_name" in explore(Apply(importing), X).failure.message
