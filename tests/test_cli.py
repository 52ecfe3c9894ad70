"""The command line."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
from processes import command
from support import ROOT, statuses

import explorer
from explorer.cli import main

MODEL = """
import time, torch
print("loading")
class Net(torch.nn.Module):
    def __init__(self, slow):
        super().__init__()
        self.linear, self.slow = torch.nn.Linear(4, 4), slow
    def forward(self, x):
        return self.linear(x).cumsum(0) if self.slow else self.linear(x)
def build(): return Net(False), (torch.ones(2, 4),)
def worse(): return Net(True), (torch.ones(2, 4),)
def nothing(): return 3
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.slow
def test_report_prints_only_json_and_times_a_class_from_the_target_file(folder):
    done = command("report", "model.py:build", "--json", "--save", "r.etrun", cwd=folder)
    assert done.returncode == 0
    assert json.loads(done.stdout)["summary"]["partitions"] == 1
    assert "[3/8] tag" in done.stderr
    assert (folder / "report.html").exists()
    assert list(explorer.load(folder / "r.etrun").benchmarks.note) == ["", ""]


def test_a_failed_stage_exits_1_and_still_writes_the_report(folder):
    assert main(["report", f"{ROOT}/tests/cases/lstm_dynamic_length.py:build", "-o", "r.html"]) == 1
    assert "specialised" in (folder / "r.html").read_text()


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_stages(folder):
    arguments = [
        sys.executable,
        "-m",
        "explorer",
        "demo",
        "--backend",
        "vulkan",
        "--save",
        "r.etrun",
        "--no-open",
    ]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "preprocess" in line)
        process.send_signal(signal.SIGINT)
        process.stderr.read()
    found = statuses(explorer.load(folder / "r.etrun"))
    assert process.returncode == 130
    assert (found["tag"], found["preprocess"]) == (
        "ok",
        "interrupted",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "gone.py:build"], "no file at gone.py"),
        (["report", "gone.etrun"], "no saved run"),
        (["report", "no.such.module:build"], "no module"),
        (["report", "model.py:bild"], "build, worse"),
        (["report", "model.py:nothing"], "expected (model, args)"),
        (["report", "model"], "TARGET must be"),
        (["report", "model.py:build", "--backend", "tpu"], "xnnpack, vulkan"),
        (["report", "model.py:build", "--option", "fast=1"], "per_op_mode"),
        (["report", "model.py:build", "-o", "no/r.html"], "does not exist"),
        (["report", "model.py:build", "-o", "model.py"], "would lose it"),
        (["watch", "gone.py"], "no script"),
        (["check", "model.py:build", "--latency"], "--baseline"),
    ],
)
def test_a_wrong_call_exits_2_with_a_reason(folder, capsys, arguments, words):
    assert main(arguments) == 2
    assert words in capsys.readouterr().err
    assert not (folder / "report.html").exists()


def test_the_gate_holds_thresholds_and_a_baseline(folder, capsys):
    assert (
        main(
            [
                "check",
                "model.py:build",
                "--max-cpu-ops",
                "0",
                "--max-size",
                "1MB",
                "--max-error",
                "1e-4",
                "--save",
                "good.etrun",
            ]
        )
        == 0
    )
    assert capsys.readouterr().out.endswith("Passed.\n")
    assert (
        main(
            ["check", "model.py:worse", "--baseline", "good.etrun", "--json", "--save", "bad.etrun"]
        )
        == 1
    )
    failed = [
        each["check"] for each in json.loads(capsys.readouterr().out)["checks"] if not each["ok"]
    ]
    assert "cpu_ops against baseline" in failed
    assert main(["check", "good.etrun", "--baseline", "bad.etrun"]) == 0
    assert main(["check", "good.etrun", "--max-partitions", "0"]) == 1
    assert main(["compare", "good.etrun", "bad.etrun"]) == 0
    assert "Worse" in (folder / "comparison.html").read_text()


def test_the_gate_fails_on_a_figure_that_it_could_not_get(saved, folder, capsys):
    shutil.copy(saved["vulkan"], "r.etrun")
    assert main(["check", "r.etrun", "--max-error", "1"]) == 1
    assert "not known" in capsys.readouterr().out


def test_a_model_that_exits_fails_its_export(folder, capsys):
    (folder / "model.py").write_text(MODEL.replace("return self.linear(x).cum", "exit(0) #"))
    assert main(["check", "model.py:build"]) == 1
    assert re.search("export failed: .*SystemExit", capsys.readouterr().out)


SCRIPT = """
import argparse, atexit, ctypes, os, subprocess, sys, torch
flags = argparse.ArgumentParser().parse_args()
class Net(torch.nn.ReLU):
    def forward(self, x):
        os.system("echo from forward")
        return x.relu()
def build():
    argparse.ArgumentParser().parse_args()
    subprocess.run(["echo", "from a subprocess"])
    ctypes.CDLL(None).puts(b"from native code")
    atexit.register(print, "at exit")
    torch.save(Net(), "again.pt")
    torch.load("again.pt", weights_only=False)
    return torch.load("trained.pt", weights_only=False), (torch.ones(2),)
if __name__ == "__main__":
    torch.save(Net(), "trained.pt")
    open("runs", "a").write("ran")
"""


@pytest.mark.slow
def test_a_build_works_as_under_python_and_json_is_all_that_is_printed(folder):
    (folder / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    arguments = ("--json", "--backend", "XNNPACK", "--until", "Verify")
    done = command("report", "script.py:build", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["failure"] is None
    for words in ("from forward", "from a subprocess", "from native code", "at exit"):
        assert words in done.stderr
    assert (folder / "runs").read_text() == "ran"


def test_each_side_of_a_comparison_imports_the_files_beside_it(folder, capsys):
    for side, layer in (("a", "ReLU()"), ("b", "LayerNorm(2)")):
        (folder / side).mkdir()
        (folder / side / "its_layers.py").write_text(f"import torch\nnet = torch.nn.{layer}")
        (folder / side / "model.py").write_text(
            "import torch, its_layers\ndef build(): return its_layers.net, torch.ones(2)"
        )
    assert main(["compare", "a/model.py", "b/model.py", "--until", "tag"]) == 0
    assert "ops not delegated +1" in capsys.readouterr().out


def test_no_source_leaves_no_folder_in_a_real_failure(folder, capsys):
    (project := folder / "secret plans").mkdir()
    branching = MODEL.replace("if self.slow", "if x.sum().item() > 2")
    (project / "model.py").write_text(branching)
    line = ["report", f"{project}/model.py", "--json", "--save", "r.etrun", "--no-source"]
    assert main([*line, "--search-seconds", "0"]) == 1
    printed = capsys.readouterr().out
    everything = printed + repr(explorer.load("r.etrun")._index.record)
    for name in ("secret", folder.name, sys.prefix, f"{ROOT}/"):
        assert name not in everything
    failure = json.loads(printed)["failure"]
    assert (failure["file"], failure["line"]) == ("model.py", 9)
    assert "(model.py:9 in forward)" in failure["message"]
