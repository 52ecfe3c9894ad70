"""`--script`: a program that runs alone, writes the same bytes, and holds no idle step."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from support import explore, pasted

import explorer
from explorer import samples
from explorer.cli import main

MODEL = """
import argparse
import torch
from torch import nn
from torch.export import Dim

argparse.ArgumentParser().parse_args()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 64)
        self.first, self.second = nn.Linear(64, 48), nn.Linear(48, 8)

    def forward(self, x):
        return self.second(self.first(x).relu())

    def look_up(self, ids, x):
        return self.first(self.table(ids + 1) + x)

def build():
    return Net().eval(), torch.randn(4, 64)

def dynamic():
    return Net().eval(), [torch.randn(4, 64)], {"x": {0: 2 * Dim("batch", max=8)}}

def calibration():
    for _ in range(3):
        yield 3 * torch.randn(4, 64)

def methods():
    named = {"ids": torch.tensor([1, 5]), "x": torch.randn(2, 64)}
    return {"forward": torch.randn(4, 64), "look_up": named}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    for name in ("net.py", "my-net.py"):
        (folder / name).write_text(MODEL)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "net", raising=False)
    return folder


def reported(*flags, script="export.py"):
    outputs = ["--pte", "ours.pte", "--script", script, "--save", "r.etrun"]
    assert main(["report", *flags, "--until", "emit", "--no-progress", *outputs]) == 0
    return explorer.load("r.etrun").script()


def run_here(script, out, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script), str(out)])
    monkeypatch.syspath_prepend(script.parent)
    sys.modules.pop("net", None)
    runpy.run_path(str(script), run_name="__main__")
    return out.read_bytes()


@pytest.mark.slow
@pytest.mark.both_pairs
def test_an_int8_script_is_short_and_runs_without_the_explorer_from_any_folder(project, tmp_path):
    (project / "tools").mkdir()
    code = reported(
        "net.py", "--quantize", "int8", "--calibration", "calibration", script="tools/export.py"
    )
    assert code == (project / "tools/export.py").read_text()
    assert len([line for line in code.splitlines() if line]) <= 45
    assert not any(word in code for word in ("explorer", str(tmp_path), "keep_", "kernels"))
    moved = project.rename(tmp_path / "moved")
    (tmp_path / "explorer.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, moved / "tools/export.py", "out.pte"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out.pte").read_bytes() == (moved / "ours.pte").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "my-net.py:dynamic --constant-method version=3",
        "net.py:dynamic --quantize int8_dynamic --fix keep_float:second",
        "net:dynamic --quantize 8da4w",
        "net.py --methods methods --quantize int8 --fix quantize_embeddings",
        "net.py --methods methods --quantize 8da4w --strict",
        "explorer.samples:slow_vocoder --fix fold_constants",
    ],
)
def test_a_script_writes_the_same_bytes(project, monkeypatch, flags):
    assert "explorer" not in reported(*flags.split()).partition("import ")[2]
    made = run_here(project / "export.py", project / "theirs.pte", monkeypatch)
    assert made == (project / "ours.pte").read_bytes()


def test_the_script_of_a_pt2_loads_it(project, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 8))
    torch.export.save(torch.export.export(model, (torch.randn(2, 64),)), "m.pt2")
    reported("m.pt2", "--quantize", "8da4w")
    made = run_here(project / "export.py", project / "theirs.pte", monkeypatch)
    assert made == (project / "ours.pte").read_bytes()


def test_a_fix_that_changed_nothing_is_left_out(tmp_path):
    model, args = samples.cnn(8)
    idle = ["simplify_attention", "expand_powers", "write_in_place", "products_as_linear"]
    run = explore(model, args, fixes=idle, pte=tmp_path / "m.pte")
    assert run.script() == explore(model, args).script()
    assert (
        pasted(run.script(), torch.export.export(model, args)) == (tmp_path / "m.pte").read_bytes()
    )


@pytest.mark.parametrize("script", ["net.py", "ours.pte", "my-net.py"])
def test_the_script_replaces_no_file_of_the_run(project, capsys, script):
    flags = ["--pte", "ours.pte", "--quantize", "int8", "--calibration", "my-net.py:calibration"]
    assert main(["report", "net.py", *flags, "--script", script]) == 2
    assert "--script" in capsys.readouterr().err
    assert (project / "net.py").read_text() == (project / "my-net.py").read_text() == MODEL
