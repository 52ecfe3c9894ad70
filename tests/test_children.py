"""Children are forked from one kept launcher. Each starts clean, and dies alone."""

import importlib
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from processes import wait_until, workers
from support import explore, statuses
from torch import nn

from explorer.devices.device import RunFailed
from explorer.devices.host import launcher
from explorer.devices.host.worker import Worker
from explorer.lower import observed
from explorer.measure import benchmark

X = torch.ones(1, 3)


def test_each_run_has_new_children_from_the_same_launcher():
    with Worker(60) as first:
        ids = first.call(os.getpid), first.call(os.getppid)
        first.call(torch.set_default_dtype, torch.float64)
    assert statuses(explore(nn.ReLU(), X, "verify", backend="portable"))["verify"] == "ok"
    with Worker(60) as second:
        assert second.call(os.getppid) == ids[1]
        assert second.call(torch.get_default_dtype) == torch.float32
    assert not psutil.pid_exists(ids[0])


@pytest.mark.both_pairs
def test_a_crash_takes_down_only_its_own_child():
    with Worker(60) as bystander, Worker(60) as victim:
        with pytest.raises(RunFailed, match="SIGABRT"):
            victim.call(os.abort)
        with Worker(60) as next_one:
            assert next_one.call(os.getppid) == bystander.call(os.getppid)


def test_a_launcher_that_was_killed_is_replaced():
    with Worker(60) as worker:
        os.kill(worker.call(os.getppid), signal.SIGKILL)
        with pytest.raises(RunFailed, match="SIGKILL"):
            worker.call(time.sleep, 50)
    with Worker(60) as worker:
        assert worker.call(abs, -1) == 1


def test_children_that_are_killed_while_the_model_lowers_are_started_again(monkeypatch):
    with Worker(60) as worker:
        launcher_id = worker.call(os.getppid)
    lower, before = observed.lower, workers()

    def lower_and_kill(*args):
        wait_until(lambda: workers() - before)
        [child] = map(psutil.Process, workers() - before)
        assert child.ppid() == launcher_id
        child.kill()
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        lower(*args)

    monkeypatch.setattr(observed, "lower", lower_and_kill)
    assert statuses(explore(nn.ReLU(), X, "verify", backend="portable"))["verify"] == "ok"


def test_a_child_gets_the_present_folder_path_and_environment(tmp_path, monkeypatch):
    def where(worker):
        return worker.call(lambda: importlib.import_module("just_written").WHERE)

    with Worker(60) as before:
        before.wait_until_idle()
        for name in ("first", "second"):
            (folder := tmp_path / name).mkdir()
            (folder / "just_written.py").write_text(f"WHERE = {name!r}")
            monkeypatch.syspath_prepend(folder)
            monkeypatch.chdir(folder)
            with Worker(60) as worker:
                assert (worker.call(os.getcwd), where(worker)) == (str(folder), name)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        with Worker(60) as worker:
            assert worker.call(torch.get_num_threads) == 1
        assert before.call(abs, -1) == 1


def test_a_child_outlives_the_thread_that_started_the_launcher(monkeypatch):
    monkeypatch.setattr(launcher, "_kept", None)
    made = []
    thread = threading.Thread(target=lambda: made.append(Worker(60)) or made[0].wait_until_idle())
    thread.start()
    thread.join()
    with made[0] as worker:
        assert worker.call(time.sleep, 0.2) is None


def test_where_a_fork_cannot_serve_it_becomes_a_new_process(tmp_path, monkeypatch):
    source = launcher._CHILD.read_text().replace('SERVE = sys.platform == "linux"', "SERVE = False")
    (tmp_path / "child.py").write_text(source)
    monkeypatch.setattr(launcher, "_CHILD", tmp_path / "child.py")
    monkeypatch.setattr(launcher, "_kept", None)
    with Worker(60) as worker:
        own = psutil.Process(worker.call(os.getpid))
        assert own.cmdline() != own.parent().cmdline()


def test_children_import_while_the_model_lowers_and_never_while_it_is_timed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "slow_library.py").write_text(f"""
import os, pathlib, time, torch
class Layer(torch.nn.ReLU): pass
if os.getpid() != {os.getpid()}:
    pathlib.Path({str(tmp_path / "begun")!r}).touch()
    time.sleep(2)
    pathlib.Path({str(tmp_path / "done")!r}).touch()
""")
    monkeypatch.syspath_prepend(folder)
    lower, time_it, imported_first = observed.lower, benchmark.benchmark, []

    def lower_once_the_import_has_begun(*args):
        wait_until((tmp_path / "begun").exists)
        lower(*args)

    def noting(harness):
        imported_first.append((tmp_path / "done").exists())
        time_it(harness)

    monkeypatch.setattr(observed, "lower", lower_once_the_import_has_begun)
    monkeypatch.setattr("explorer.pipeline.results.benchmark", noting)
    before = workers()
    run = explore(importlib.import_module("slow_library").Layer(), X, None, backend="portable")
    del sys.modules["slow_library"]
    assert imported_first == [True]
    assert list(run.benchmarks.contender) == ["portable", "eager"]
    assert workers() <= before


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Installs and imports a library that runs some code in every process but this one."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)

    def install(code=""):
        (folder / "some_library.py").write_text(f"""
import os, threading, torch
class Layer(torch.nn.ReLU): pass
IMPORTED_BY = os.getpid()
if IMPORTED_BY != {os.getpid()}:
    {code or "pass"}
""")
        sys.modules.pop("some_library", None)
        importlib.invalidate_caches()
        return importlib.import_module("some_library")

    yield install
    del sys.modules["some_library"]


def in_a_child_with_the_library(expression):
    with Worker(60, ["some_library"]) as worker:
        return worker.call(lambda: eval(expression, vars(sys.modules["some_library"])))


def test_a_library_is_imported_once_for_many_children_until_it_is_edited(library):
    library()
    first = in_a_child_with_the_library("IMPORTED_BY, os.getpid(), globals().setdefault('N', 1)")
    second = in_a_child_with_the_library("IMPORTED_BY, os.getpid(), globals().get('N')")
    assert first[0] == second[0] not in (first[1], second[1])
    assert second[2] is None
    with Worker(60) as plain:
        assert not plain.call(lambda: "some_library" in sys.modules)
    library("EDITED = True")
    assert in_a_child_with_the_library("EDITED")
    wait_until(lambda: not psutil.pid_exists(first[0]))


def test_a_child_has_the_threads_of_a_library_that_starts_or_uses_some(library):
    library("(THREAD := threading.Thread(target=threading.Event().wait, daemon=True)).start()")
    assert in_a_child_with_the_library("THREAD.is_alive()")
    library("TABLE = torch.ones(10**6).exp()")
    assert in_a_child_with_the_library("torch.set_num_threads(2) or TABLE.log().sum()") == 10**6


def test_where_a_librarys_import_kills_a_child_the_exported_graph_is_timed(library):
    run = explore(library("os.abort()").Layer(), X, None, backend="portable")
    assert (run.failure, list(run.benchmarks.contender)) == (None, ["portable", "eager"])
    assert "the exported graph" in run.benchmarks.note[1]


@pytest.mark.parametrize(("large", "children"), [(49, 2), (48, 1)])
def test_a_large_models_eager_child_starts_only_after_verify(monkeypatch, large, children):
    before, time_it, counts = workers(), benchmark.benchmark, []

    def counting(harness):
        counts.append(len(workers() - before))
        time_it(harness)

    monkeypatch.setattr("explorer.devices.host.device._LARGE_MODEL", large)
    monkeypatch.setattr("explorer.pipeline.results.benchmark", counting)
    run = explore(nn.Linear(3, 3), X, None, backend="portable")
    assert counts == [children]
    assert list(run.benchmarks.contender) == ["portable", "eager"]
    assert run.benchmarks.note[1] == ""
