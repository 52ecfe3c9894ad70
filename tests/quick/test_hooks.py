"""A hook never changes what upstream's call does, whatever has become of either."""

import sys
import types

import pytest

from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target
from explorer.record.run import Record

pytestmark = pytest.mark.expects_gaps
TARGET = Target("upstream", "Emitter.emit", ("node", "index"))


@pytest.fixture
def upstream(monkeypatch):
    def with_method(method):
        module = types.ModuleType("upstream")
        module.Emitter = type("Emitter", (), {"emit": method})
        monkeypatch.setitem(sys.modules, "upstream", module)
        return module.Emitter()

    return with_method


def call_hooked(call, hook):
    record = Record()
    with Hooks(record, "emit") as hooks:
        hooks.wrap(TARGET, hook)
        return call(), record.gaps


@pytest.mark.parametrize(
    ("method", "call", "doctor_objects"),
    [
        (lambda self, node, index: index, lambda e: e.emit("n", index=3), False),
        (lambda self, node, index=3, *, new: index, lambda e: e.emit("n", new=1), False),
        (lambda self, new, node, index: index, lambda e: e.emit(0, "n", 3), True),
        (lambda self, renamed, index: index, lambda e: e.emit(renamed="n", index=3), True),
        (lambda self, *args: args[1], lambda e: e.emit("n", 3), True),
    ],
)
def test_a_hook_finds_its_parameters_in_another_signature(upstream, method, call, doctor_objects):
    emitter, seen = upstream(method), []

    def hook(upstream_call, node, index):
        seen.append((node, index))
        return upstream_call()

    assert call_hooked(lambda: call(emitter), hook) == (3, ())
    assert seen == [("n", 3)]
    assert bool(TARGET.problem()) == doctor_objects
    assert type(emitter).emit is method


def test_a_parameter_that_is_gone_is_a_gap(upstream):
    emitter = upstream(lambda self, node: "done")
    result, gaps = call_hooked(lambda: emitter.emit("n"), lambda call, node, index: call())
    assert result == "done"
    assert [gap.detail for gap in gaps] == ["TypeError: it no longer takes `index`"]
    assert TARGET.problem() == "Emitter.emit takes (node), not (node, index)"


@pytest.mark.parametrize("gone", ["module", "class", "method"])
def test_a_target_that_is_gone_is_a_gap(upstream, monkeypatch, gone):
    emitter = upstream(lambda self: None)
    if gone == "module":
        monkeypatch.delitem(sys.modules, "upstream")
    elif gone == "class":
        del sys.modules["upstream"].Emitter
    else:
        del type(emitter).emit
    _, gaps = call_hooked(lambda: None, None)
    assert [gap.what for gap in gaps] == ["What Emitter.emit does"]
    assert "is gone" in TARGET.problem()


@pytest.mark.parametrize("hook", [lambda call, *_: 1 / 0, lambda call, *_: (call(), 1 / 0)])
def test_a_hooks_own_error_is_a_gap_and_upstream_runs_once(upstream, hook):
    calls = []
    emitter = upstream(lambda self, node, index: calls.append(node) or "done")
    result, (gap,) = call_hooked(lambda: emitter.emit("n", 3), hook)
    assert (result, calls) == ("done", ["n"])
    assert "ZeroDivisionError" in gap.traceback


def test_upstreams_own_error_passes_through_and_is_no_gap(upstream):
    emitter, record = upstream(lambda self, node, index: {}[node]), Record()
    with Hooks(record, "emit") as hooks, pytest.raises(KeyError):
        hooks.wrap(TARGET, lambda call, *_: call())
        emitter.emit("n", 3)
    assert record.gaps == ()
