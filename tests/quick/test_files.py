"""Writing to the path that a user names. Every node here is one that the test makes."""

import argparse
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from records import Lowered

import explorer
from explorer.cli import main, outputs
from explorer.util.files import is_unedited, with_checksum, write_together

WRITERS = [lambda run, path: run.to_html(path), lambda run, path: run.save(path)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder and the home folder, with a saved run and code that must not run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "pkg").mkdir()
    for name in ("m.py", "helper.py", "pkg/__init__.py", "pkg/net.py", "m.pt2", "weights.bin"):
        (tmp_path / name).write_text("raise SystemExit('it ran')")
    Lowered().saved(tmp_path / "r.etrun")
    (tmp_path / "link.html").symlink_to("r.etrun")
    os.link(tmp_path / "r.etrun", tmp_path / "twin.html")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "report m:build -o m.py",
        "report m.py -o ./pkg/../m.py",
        "report ~/m.py:build --save m.py",
        "report pkg.net:build -o pkg/net.py",
        "report m.py:build -o helper.py",
        "report m.pt2 -o m.pt2",
        "report m.pt2 --pte m.pt2",
        "report m.py --pte helper.py",
        "report m.py --pte new --save new",
        "report ~/r.etrun -o ~/r.etrun",
        "report r.etrun -o link.html",
        "report r.etrun -o twin.html",
        "report m.py -o ~/new --save new",
        "compare m.py r.etrun -o ~/r.etrun",
        "check m.py --baseline ~/r.etrun --save r.etrun",
        "watch -o m.py -m m",
        "watch -o weights.bin m.py --weights=weights.bin",
    ],
)
def test_an_output_that_is_an_input_is_refused_before_any_work(folder, capsys, line):
    before = contents(folder)
    assert main(line.split()) == 2
    assert "would lose it" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_result_does_not_write_over_the_run_that_it_was_loaded_from(folder):
    run, before = explorer.load("~/r.etrun"), contents(folder)
    for write in (run.to_html, explorer.compare(Lowered().run(), "r.etrun").to_html):
        for source in (True, False):
            with pytest.raises(ValueError, match="would lose it"):
                write("link.html", source=source)
    assert contents(folder) == before
    assert explorer.load(run.save("r.etrun", source=False)).ops.equals(run.ops)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(tmp_path, write, exists):
    real, link = tmp_path / "elsewhere" / "real", tmp_path / "link"
    real.parent.mkdir()
    link.symlink_to(real)
    if exists:
        real.write_text("old")
    write(Lowered().run(), link)
    assert link.is_symlink()
    assert real.stat().st_size > 100


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode_and_owner(tmp_path, write, mode):
    path = tmp_path / "private"
    path.write_text("old")
    path.chmod(mode)
    if os.getuid() == 0:
        os.chown(path, 1234, 1234)
    owner = path.stat().st_uid
    write(Lowered().run(), path)
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (mode, owner)
    assert path.stat().st_size > 100


def test_a_fifo_is_written_to(folder):
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit((folder / "pipe").read_text)
        assert main(["report", "r.etrun", "-o", "pipe"]) == 0
        assert read.result(30).lower().startswith("<!doctype html>")
    assert (folder / "pipe").is_fifo()


def device(name, minor):
    """A node of the test's own for Linux's null (3) or full (7) device."""
    try:
        os.mknod(name, stat.S_IFCHR | 0o666, os.makedev(1, minor))
        os.close(os.open(name, os.O_WRONLY))
    except PermissionError:
        pytest.skip("device nodes cannot be made here")


def test_a_device_is_written_to_and_a_full_one_is_a_plain_error(folder, capsys):
    device("sink", 3)
    device("full", 7)
    assert main(["report", "r.etrun", "-o", "sink", "--save", "sink"]) == 0
    assert main(["report", "r.etrun", "-o", "full"]) == 2
    assert "could not be written: No space left" in capsys.readouterr().err
    assert [(folder / name).is_char_device() for name in ("sink", "full")] == [True, True]


def test_a_terminal_device_is_written_to():
    reader, terminal = os.openpty()
    Lowered("export").run().save(os.ttyname(terminal))
    assert os.read(reader, 2) == b"PK"
    os.close(reader)
    os.close(terminal)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("25 MiB", 25 * 2**20), ("25mib", 25 * 2**20), ("25Mi", 25 * 2**20), ("25M", 25_000_000),
        ("25mb", 25_000_000), ("100B", 100), ("100b", 100), (" 2.5 kB ", 2500), ("1e6", 10**6),
        ("1e3kb", 10**6), ("1_000", 1000), ("7 bytes", 7), ("1GiB", 2**30),
    ],
)  # fmt: skip
def test_sizes_are_read_as_people_write_them(folder, capsys, text, limit):
    assert main(["check", "r.etrun", "--max-size", text]) == int(limit < 100_000)
    assert f"(limit {limit:,})" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["2,5MB", "25,000", "25 Mbit", "MB", "-1MB", "nan", "inf", ""])
def test_an_ambiguous_size_gets_the_accepted_forms(folder, capsys, text):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "r.etrun", f"--max-size={text}"])
    assert "25 MiB" in capsys.readouterr().err


def test_a_count_is_not_a_size(folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "r.etrun", "--max-cpu-ops", "1kB"])
    assert "invalid limit value: '1kB'" in capsys.readouterr().err


def test_a_file_that_is_no_input_is_replaced(folder):
    shutil.copy("r.etrun", "old.html")
    assert main(["report", "r.etrun", "-o", "old.html"]) == 0
    assert "<html" in (folder / "old.html").read_text()


@pytest.mark.parametrize(
    ("line", "name"),
    [("report r.etrun", "report"), ("compare r.etrun r.etrun", "comparison")],
)
def test_a_default_name_replaces_only_a_report(folder, capsys, line, name):
    own, other = folder / f"{name}.html", folder / f"{name}.1.html"
    own.write_text("<!doctype html>\n<title>My notes on ExecuTorch Explorer</title>")
    before = contents(folder)
    for _ in range(2):
        assert main(line.split()) == 0
        assert f"Wrote {other}, since {own.name} is not" in capsys.readouterr().err
        assert contents(folder) == before | {other: other.read_bytes()}
    other.replace(own)
    with own.open("a") as file:
        file.write("older")
    assert main(line.split()) == 0
    assert (own.read_text().endswith("older"), other.exists()) == (False, False)


def test_a_later_lowering_and_a_file_made_meanwhile_replace_nothing(folder):
    flags = argparse.Namespace(output=None, save="r.etrun")
    page, saved = outputs.destinations(flags, "report.html")
    for name in ("report.html", "report-2.html", "r-2.etrun"):
        (folder / name).write_text("the script's own")
    Lowered().saved(folder / "r-3.etrun")
    found = [page, page.numbered(2), saved, saved.numbered(2), saved.numbered(3)]
    names = ["report.1.html", "report-2.1.html", "r.etrun", "r-2.1.etrun", "r-3.etrun"]
    assert [each.checked().name for each in found] == names


@pytest.mark.parametrize(
    "edit", [lambda text: f"# mine\n{text}", lambda text: f"{text}print()\n", lambda _: ""]
)
def test_a_script_is_ours_until_it_is_edited(tmp_path, edit):
    path = tmp_path / "repro.py"
    path.write_text(with_checksum("größe = 1\n"), encoding="utf-8")
    assert is_unedited(path)
    path.write_text(edit(path.read_text(encoding="utf-8")), encoding="utf-8")
    assert not is_unedited(path)


def test_files_that_belong_together_stay_whole_if_one_cannot_be_written(folder):
    def full_disk(file):
        raise OSError("No space left on device")

    before = contents(folder)
    with pytest.raises(OSError, match="No space"):
        write_together({folder / "weights.bin": b"new", folder / "m.pt2": full_disk})
    assert contents(folder) == before
