"""With `source=False`, no output holds an absolute path."""

import base64
import dataclasses
import gzip
import re

import pytest
from conftest import SAVED
from records import Lowered

import explorer
from explorer.api.optimizing import Optimization
from explorer.cli import main
from explorer.optimizer.points import Point, PointResult
from explorer.record.graph import Frame
from explorer.record.optimization import Search, Trial
from explorer.record.run import Gap
from explorer.util.paths import without_paths

FILE = "/home/alice/secret plans/net.py"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/alice/a (old), b/m.py", line 3', 'File "m.py", line 3'),
        ("/home/o'brien/Acme, Inc/m.py", "m.py"),
        ("/home/alice/m.py:12", "m.py:12"),
        ("see /home/alice/My Work/m.py:3 and a/b.", "see m.py:3 and a/b."),
        ("The temp folder is /scratch/alice; TMPDIR", "The temp folder is <folder 1>; TMPDIR"),
        ("no room in /home/alice.smith.", "no room in <folder 1>."),
        ("/data/tiny model, 2 of 4 layers", "<folder 1>, 2 of 4 layers"),
        ("g++ -I/opt/alice/inc -o /tmp/alice/k.so", "g++ -I<folder 1> -o k.so"),
        ("{'cache': PosixPath('/workspace')}", "{'cache': PosixPath('<folder 1>')}"),
        ("file:///home/alice/w.bin or ~/plans/v.bin", "file://w.bin or v.bin"),
        (r'File "C:\Users\alice\m.py", line 1', 'File "m.py", line 1'),
        ("in /home/alice/env/site-packages/torch/nn/linear.py", "in torch/nn/linear.py"),
        ("/tmp/ipykernel_7/12.py", "ipykernel_7/12.py"),
        ('"/home/alice/m.py" (ome/alice/m.py:3 in f)', '"m.py" (m.py:3 in f)'),
        ("in /a/x/m.py, /a/y/m.py, /a/x/m.py", "in m.py, 2/m.py, m.py"),
    ],
)
def test_a_path_keeps_only_its_files_name(text, expected):
    assert without_paths(text) == expected
    assert without_paths(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://pytorch.org/docs/export.html",
        "x = (a + b)/c/d / e; y /= 2; // a comment\n/* another */ z[0]/n",
        "#include <torch/csrc/api.h>",
        "12 tokens/s, 2/3 and/or <b>bold</b>",
        "HuggingFaceTB/SmolLM2-135M",
    ],
)
def test_other_slashes_are_left_alone(text):
    assert without_paths(text) == text


def revealing():
    lowered = Lowered(on_cpu=[1]).failed("verify", f"It broke in {FILE}.", file=FILE, line=1)
    for at, file in enumerate((FILE, "/home/alice/other/net.py")):
        frames = (Frame(file, at + 1, "forward"),)
        site = dataclasses.replace(lowered.record.ops[at].site, frames=frames)
        lowered.change("ops", at, site=site).change("aten", at, site=site)
    return lowered.set(
        title="/home/alice/secret plans",
        options={"cache": "/home/alice/cache"},
        scripts={"": "lower(cache='/home/alice/cache')"},
        gaps=(Gap("benchmark", "A thing", f"OSError: {FILE}", f'File "{FILE}", line 2'),),
    )


def text_of(report):
    html = report.read_text()
    packed = base64.b64decode(re.search(r'id="etx-page">([^<]*)', html)[1])
    return html.partition('id="etx-page"')[0] + gzip.decompress(packed).decode()


def swept(record):
    point = Point("net", None, "xnnpack", {"cache": "/home/alice/cache"}, None, {})
    return explorer.Sweep([point] * 2, [PointResult(record), PointResult(None, f"no {FILE}")])


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    "make",
    [
        explorer.Run,
        lambda record: explorer.compare(Lowered().run(), explorer.Run(record)),
        lambda record: Optimization(Search((Trial((), record, "baseline"),), None, "finished", 1)),
        swept,
    ],
)
def test_no_result_shows_a_folder(tmp_path, make):
    result = make(revealing().record)
    assert "alice" in text_of(result.to_html(tmp_path / "whole.html"))
    shared = text_of(result.to_html(tmp_path / "r.html", source=False))
    assert not re.search("alice|secret", shared + result.to_markdown(source=False))


@pytest.mark.expects_gaps
def test_files_stay_apart_and_lines_keep_their_place(tmp_path):
    shared = explorer.load(revealing().run().save(tmp_path / "r.etrun", source=False))
    assert shared.ops[["file", "line"]].values.tolist() == [["net.py", 1], ["2/net.py", 2]]
    assert (shared.failure.file, shared.failure.line) == ("net.py", 1)
    assert not re.search("alice|secret", repr(shared._index.record))


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    "line",
    ["report r.etrun", "report r.etrun --json", "report r.etrun --markdown", "check r.etrun --json",
     "compare r.etrun r.etrun --markdown"],
)  # fmt: skip
def test_no_command_prints_a_folder(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    revealing().saved("r.etrun")
    main(line.split())
    assert "alice" in capsys.readouterr().out
    main([*line.split(), "--no-source"])
    assert not re.search("alice|secret", capsys.readouterr().out)


@pytest.mark.expects_gaps
@pytest.mark.parametrize("path", sorted(SAVED.glob("v2_*.etrun")), ids=lambda path: path.stem)
def test_a_real_run_with_no_absolute_path_is_unchanged(path):
    record = explorer.load(path)._index.record
    assert without_paths(record) == record
