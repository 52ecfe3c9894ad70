"""What the machine, the binding or a signal does is not the model's failure, and leaves nothing."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch
from executorch.runtime import Runtime
from processes import is_gone, wait_until
from support import Apply, explore, plain_edge, statuses
from torch import nn

from explorer.devices.host import launcher

X = torch.randn(4, 3)


def is_blamed(run):
    return run.failure is not None or "no" in set(run.claims.status[run.claims.claim != "speed"])


@contextlib.contextmanager
def files_limited_to(size):
    """Stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("backend", "size", "stage"), [("portable", 200_000, "verify"), ("xnnpack", 100, "preprocess")]
)
def test_a_full_temp_folder_is_the_machines_fault(backend, size, stage):
    model, example = nn.Linear(256, 256), torch.ones(1, 256)
    explore(model, example, backend=backend)  # Imports write their bytecode.
    with files_limited_to(size):
        run = explore(model, example, "verify", backend=backend)
    assert not is_blamed(run)
    assert statuses(run)[stage] == "unavailable"
    assert "TMPDIR" in run.gaps.detail.iloc[-1]
    assert len(run.ops)


def test_a_pte_that_cannot_be_written_is_a_failure_but_not_of_lowering(tmp_path):
    (tmp_path / "m.pte").write_text("old")
    with files_limited_to(200_000):
        run = explore(
            nn.Linear(256, 256), torch.ones(1, 256), backend="portable", pte=tmp_path / "m.pte"
        )
    assert "It lowers, but the program could not be written." in repr(run)
    assert run.failure.step == "writing m.pte"
    assert "no" not in set(run.claims.status)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_temp_folder_that_was_cleaned_away_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert statuses(explore(nn.ReLU(), X, "verify"))["verify"] == "ok"
    assert list((tmp_path / "gone").iterdir()) == []


def test_files_in_the_working_folder_do_not_stand_in_for_the_childs_modules(tmp_path, monkeypatch):
    for name in ("random", "pickle", "numpy", "torch", "explorer"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert statuses(explore(nn.ReLU(), X, "verify", backend="portable"))["verify"] == "ok"


@pytest.mark.expects_gaps
def test_a_child_that_does_not_start_is_the_machines_fault(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text("import no_such_library")
    monkeypatch.setattr(launcher, "_CHILD", tmp_path / "child.py")
    monkeypatch.setattr(launcher, "_kept", None)
    run = explore(nn.ReLU(), X, "verify", backend="portable")
    assert not is_blamed(run)
    assert "no_such_library" in run.gaps.detail[0]


def test_a_str_argument_is_verified_and_timed():
    model = Apply(lambda x, mode, scale, nothing: x * scale if mode == "scaled" else x)
    run = explore(model, (X, "scaled", 2.5, None), "benchmark")
    assert not is_blamed(run)
    assert list(run.numerics.ok) == [True]
    assert len(run.events)


def test_a_transposed_example_is_verified_where_its_program_works():
    run = explore(Apply(lambda x: x.contiguous().sin()), X.t(), "benchmark")
    assert not is_blamed(run)
    assert list(run.numerics.ok) == [True]
    assert "input_example_order" in set(run.findings.kind)


def test_where_a_transposed_example_makes_a_program_that_cannot_run_the_example_is_blamed():
    model, example = nn.Linear(4, 4), X.t()
    program = Runtime.get().load_program(plain_edge(model, (example,)).to_executorch().buffer)
    with pytest.raises(RuntimeError, match="execute"):
        program.load_method("forward").execute([example.contiguous()])
    run = explore(model, example, "verify", backend="portable")
    assert run.failure.kind == "input"
    assert list(run.findings.kind[run.findings.severity == "error"]) == ["input_example_order"]
    assert ".contiguous()" in run.findings.advice[0]
    assert explore(model, example.contiguous(), "verify", backend="portable").failure is None


@pytest.mark.parametrize(
    ("function", "backend"), [(lambda x: x, "aoti"), (lambda x: (3, None, x), "xnnpack")]
)
def test_a_model_with_no_ops_has_no_gap(function, backend):
    run = explore(Apply(function), X, "benchmark", backend=backend)
    assert not is_blamed(run)
    assert run.gaps.empty


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_file_and_no_child(tmp_path, number):
    code = """import torch, explorer
explorer.explore(torch.nn.ReLU(), torch.ones(2), backend="portable", benchmark_seconds=600)"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("explorer-*/*/model.pte")))
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(number)
    assert process.returncode == -number
    if number == signal.SIGTERM:
        assert list(tmp_path.glob("explorer-*")) == []
    assert len(children) >= 2
    wait_until(lambda: all(map(is_gone, children)) and not list(tmp_path.glob("explorer-*")))


def test_a_child_whose_parent_died_before_it_could_notice_ends_at_once():
    not_its_parent = os.getppid()
    command = [sys.executable, "-X", "importtime", launcher._CHILD, "0", str(not_its_parent)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0
    assert "torch" not in done.stderr


def test_the_users_signal_handlers_are_left_alone():
    before = signal.getsignal(signal.SIGHUP), signal.signal(signal.SIGTERM, print)
    try:
        explore(nn.ReLU(), X, "verify", backend="portable")
        assert (signal.getsignal(signal.SIGHUP), signal.getsignal(signal.SIGTERM)) == (
            before[0],
            print,
        )
    finally:
        signal.signal(signal.SIGTERM, before[1])


_CONFIRMS = """
import sys
from explorer.arguments import Settings
from explorer.diagnose.reproducer import why_unconfirmed
from explorer.record.run import Failure, Record

script = f"import os, time; open({sys.argv[1]!r}, 'w').write(str(os.getpid())); time.sleep(300)"
why_unconfirmed(script, Record(failure=Failure("emit", "a step", "It broke.")), Settings())
"""


def test_a_reproducer_ends_with_the_process_that_runs_it(tmp_path):
    noted = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", _CONFIRMS, noted]) as process:
        wait_until(lambda: noted.exists() and noted.read_text())
        script = psutil.Process(int(noted.read_text()))
        process.terminate()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return script.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended)
