"""Backends from other distributions, and the upstream functions that all backends hook."""

import inspect
import json
import os
import re
import subprocess
import sys
import typing

import pytest
import torch
from executorch.exir.emit._emitter import _Emitter
from processes import python
from support import ROOT, Apply, explore, plain_edge, statuses

from explorer import backends, samples
from explorer.backends import registry
from explorer.cli import main
from explorer.pipeline import checkup
from explorer.recipe.from_arguments import make_recipe
from explorer.recipe.script import script

PLUGIN = """
from explorer.backends import Backend, Call, Option

class Toy(Backend):
    title, colour = "Toy NPU", "#123456"
    backend_id, partitioner_class = "ToyBackend", "test_tagging.ToyPartitioner"
    schemes, withdrawn_schemes = ("toy8",), {"toy4": "The chip has no 4-bit unit."}

    def options(self):
        return [Option("loud", "bool", False, "Say more")]

    def partitioner(self, options, method):
        from test_tagging import ToyPartitioner
        return Call(ToyPartitioner)

    def quantizer(self, scheme):
        from explorer.backends.xnnpack.quantizer import xnnpack_quantizer
        return Call(xnnpack_quantizer, (False,), pasted=True)

    def watch_preprocess(self, hooks, work):
        hooks.callback(work.add_sheet, "Toy's own", "", ("word",), [(("hello",), ())])
"""
USE = """
import json, sys, explorer
from explorer.cli.parser import parser
parser()
light = not {"torch", "executorch"} & set(sys.modules)
import torch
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
    light, placed, names, colour, tabs = python(USE, tmp_path / "r.etrun", env=with_plugin)
    assert light
    assert (placed, names, colour) == (["toy"], ["toy"], "#123456")
    assert "Toy's own" in tabs


@pytest.fixture
def toy_installed(monkeypatch):
    exec(PLUGIN, namespace := {})
    installed = {**registry.installed(), "toy": namespace["Toy"]("toy")}
    monkeypatch.setattr(registry, "_load", lambda: (installed, {}))


def test_a_backends_own_scheme_quantises(toy_installed):
    model, x = torch.nn.Linear(4, 2), torch.randn(2, 4)
    run = explore(model, x, "quantize", backend="toy", quantize="TOY8")
    quantization = run._index.record.quantization
    assert (run.failure, quantization.scheme) == (None, "toy8")
    assert [layer.weight_dtype for layer in quantization.layers] == ["int8"]
    assert registry.schemes() == ("int8", "int8_dynamic", "8da4w", "int8_affine", "toy8")


@pytest.mark.parametrize(
    ("backend", "scheme", "words"),
    [
        ("xnnpack", "toy8", "xnnpack has no scheme 'toy8'. Choose from: int8,"),
        ("toy", "toy4", "The chip has no 4-bit unit. Choose from: toy8;"),
        ("toy", "toy9", "Did you mean 'toy8'"),
    ],
)
def test_a_scheme_that_the_backend_lacks_is_refused(toy_installed, backend, scheme, words):
    with pytest.raises(ValueError, match=words):
        make_recipe(backend, quantize=scheme)


def members(kind):
    """Each public member of a class and of its bases, by name."""
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


def classes_in(annotation):
    parts = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    own = {annotation} if inspect.isclass(annotation) and not parts else set()
    return own.union(*map(classes_in, parts))


def test_every_type_that_a_backend_is_written_with_is_public():
    public = {name: getattr(backends, name) for name in backends.__all__}
    annotated = [
        getattr(backends.Listener, name) for name in ("install", "explain_declined", "suggest")
    ]
    annotated += [backends.Blob, backends.Call, backends.Objection, backends.Option]
    for name in ("Backend", "InductorBackend", "OwnRuntime", "Runner", "Simulator", "StandIn"):
        annotated += filter(inspect.isfunction, members(public[name]).values())
    annotated += [backends.Backend, backends.Simulator, backends.Hooks.wrap]
    names = public | {"Node": torch.fx.Node}
    hints = (
        hint for each in annotated for hint in typing.get_type_hints(each, None, names).values()
    )
    ours = {
        kind
        for hint in hints
        for kind in classes_in(hint)
        if kind.__module__.startswith("explorer.")
    }
    assert {backends.Listener, backends.PassCall, backends.Target, backends.BlobNode} <= ours
    assert {kind for kind in ours if public.get(kind.__name__) is not kind} == set()


def test_the_guide_names_every_member_and_every_public_name():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/adding-a-backend.md").read_text()))
    assert {*members(backends.Backend), *backends.__all__} - named == set()


@pytest.mark.parametrize(
    ("backend", "options", "scheme"),
    [
        ("xnnpack", {}, "int8"),
        ("vulkan", {}, "int8"),
        ("metal", {"inductor_options": {"debug": True}}, None),
    ],
)
def test_what_a_backend_pastes_into_a_script_needs_no_explorer(backend, options, scheme):
    options = options | {"operator_blocklist": ["aten.relu.default"]}
    recipe = make_recipe(
        backend, options, fixes=["keep_on_cpu:aten.sin.default#2"], quantize=scheme
    )
    code = script(recipe, ["forward"])
    assert "explorer" not in code
    assert "class Call" not in code
    exec(code, {})


@pytest.mark.parametrize(
    ("backend", "op"), [("xnnpack", "aten.permute_copy.default"), ("aoti", "aten.permute.default")]
)
def test_keeping_one_call_from_a_backend_does_not_renumber_the_others(backend, op):
    model = Apply(lambda x: x.permute(1, 0).sigmoid().permute(1, 0).sigmoid().permute(1, 0))
    fix = f"keep_on_cpu:{op}#2,{op}#1"
    run = explore(model, torch.ones(2, 4), "tag", backend=backend, fixes=[fix])
    assert list(run.ops.backend.isna()) == [True, False, True, False, False]


def test_our_own_backends_are_declared_and_are_found_in_a_clone_with_no_metadata(monkeypatch):
    declared = {entry.name: entry.value for entry in registry.entry_points(group=registry.GROUP)}
    monkeypatch.setattr(registry, "entry_points", lambda group: [])
    assert {entry.name: entry.value for entry in registry._entry_points()} == declared


@pytest.mark.slow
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
