"""Backends from other distributions, and the upstream functions that all backends hook."""

import json
import os
import subprocess
import sys

import pytest
import torch
from executorch.exir.emit._emitter import _Emitter
from processes import python
from support import ROOT, explore, plain_edge, statuses

from explorer import samples
from explorer.backends import registry
from explorer.cli import main
from explorer.pipeline import checkup

PLUGIN = """
from explorer.backends import Backend, Call, Option

class Toy(Backend):
    title, colour = "Toy NPU", "#123456"
    backend_id, partitioner_class = "ToyBackend", "test_tagging.ToyPartitioner"

    def options(self):
        return [Option("loud", "bool", False, "Say more")]

    def partitioner(self, options, method):
        from test_tagging import ToyPartitioner
        return Call(ToyPartitioner)

    def watch_preprocess(self, hooks, work):
        hooks.callback(work.add_sheet, "Toy's own", "", ("word",), [(("hello",), ())])
"""
USE = """
import json, sys, torch, explorer
from explorer.cli.parser import parser
parser()
light = "executorch" not in sys.modules
from test_tagging import ToyPartitioner
model, x = torch.nn.ReLU(), torch.ones(2)
named = explorer.explore(model, x, backend="toy", options={"loud": True}, until="emit")
given = explorer.explore(model, x, backend=ToyPartitioner(), until="tag")
page = explorer.load(named.save(sys.argv[1]))._page()
tabs = [tab.name for step in page.steps for tab in step.tabs]
placed = list(named.ops.backend)
print(json.dumps([light, placed, given.info["backends"], page.colours["toy"], tabs]))
"""


@pytest.fixture
def with_plugin(tmp_path):
    (tmp_path / "toy_explorer.py").write_text(PLUGIN)
    info = tmp_path / "toy_explorer-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-explorer\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[executorch_explorer.backends]\ntoy = toy_explorer:Toy\nbroken = no_such_module:Broken\n"
    )
    return {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "tests")))}


def test_another_distribution_can_ship_a_backend(with_plugin, tmp_path):
    light, backends, names, colour, tabs = python(USE, tmp_path / "r.etrun", env=with_plugin)
    assert light
    assert (backends, names, colour) == (["toy"], ["toy"], "#123456")
    assert "Toy's own" in tabs


def test_our_own_backends_are_declared_and_are_found_in_a_clone_with_no_metadata(monkeypatch):
    declared = {entry.name: entry.value for entry in registry.entry_points(group=registry.GROUP)}
    monkeypatch.setattr(registry, "entry_points", lambda group: [])
    assert {entry.name: entry.value for entry in registry._entry_points()} == declared


def test_doctor_lists_it_and_says_why_another_does_not_load(with_plugin):
    command = [sys.executable, "-m", "explorer", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | with_plugin)
    rows = {line.split()[1]: line for line in done.stdout.splitlines()}
    assert {"xnnpack", "vulkan", "aoti", "cuda", "metal", "toy"} <= set(rows)
    assert "No module named 'no_such_module'" in rows["broken"]
    assert done.returncode == 0


@pytest.mark.both_pairs
def test_every_hook_target_is_as_its_hook_assumes():
    targets = checkup.hook_targets()
    assert [target.problem() for target in targets] == [None] * len(targets)
    modules = json.dumps([target.module for target in targets])
    assert all(name in modules for name in ("xnnpack", "vulkan", "_inductor", "emit"))


def test_doctor_names_a_target_that_has_changed(monkeypatch, capsys):
    monkeypatch.setattr(_Emitter, "_add_debug_handle", lambda self, handle: None)
    assert main(["doctor"]) == 1
    assert "_Emitter._add_debug_handle takes (handle)" in capsys.readouterr().out


def test_a_new_upstream_keyword_changes_nothing(monkeypatch):
    original = _Emitter._add_debug_handle

    def newer(self, emitter_id, target, lowered_module=None, *, reason):
        return original(self, emitter_id, target, lowered_module)

    def caller(self, *args):
        return _Emitter._add_debug_handle(self, *args, reason="new")

    monkeypatch.setattr(_Emitter, "_add_debug_handle", newer)
    monkeypatch.setattr("executorch.exir.emit._emitter._TopLevelEmitter._add_debug_handle", caller)
    run = explore(torch.nn.ReLU(), torch.ones(2), backend="portable")
    assert run.failure is None
    assert [row.op_ids for row in run._index.record.program.instructions] == [(0,)]


@pytest.mark.expects_gaps
def test_a_signature_that_no_longer_fits_is_a_gap_and_not_the_models_failure(monkeypatch, tmp_path):
    model, args = samples.cnn(8)
    expected = plain_edge(model, args, "xnnpack").to_executorch().buffer
    original = _Emitter._add_debug_handle

    def newer(self, packed):
        return original(self, *packed)

    def caller(self, *args):
        return _Emitter._add_debug_handle(self, args)

    monkeypatch.setattr(_Emitter, "_add_debug_handle", newer)
    monkeypatch.setattr("executorch.exir.emit._emitter._TopLevelEmitter._add_debug_handle", caller)
    run = explore(model, args, pte=tmp_path / "m.pte")
    assert (run.failure, statuses(run)["emit"]) == (None, "ok")
    assert list(run.gaps.what) == ["What _Emitter._add_debug_handle does"]
    assert (tmp_path / "m.pte").read_bytes() == expected


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("ours", "stage"),
    [
        ("explorer.capture.tagging.record_tags", "tag"),
        ("explorer.capture.delegating.close_without_partitioner", "emit"),
        ("explorer.measure.inputs.mismatches", "verify"),
    ],
)
def test_a_fault_of_ours_is_a_gap_and_no_clean_bill(monkeypatch, ours, stage):
    monkeypatch.setattr(ours, lambda *_: 1 / 0)
    run = explore(torch.nn.ReLU(), torch.ones(2), "verify" if stage == "verify" else "emit")
    assert run.failure is None
    assert list(run.gaps.stage) == [stage]
    assert "could not be observed" in repr(run)
    assert "no" not in set(run.claims.status)
