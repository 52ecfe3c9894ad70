"""`check` on saved runs: what cannot be judged fails, with the reason."""

import json
import sys
import zipfile

import pytest
from records import Lowered

from explorer.analysis import gate
from explorer.cli import main
from explorer.devices import machine


@pytest.fixture
def check(tmp_path, capsys):
    def checked(lowered, *flags, baseline=None):
        target = lowered if isinstance(lowered, str) else lowered.saved(tmp_path / "r.etrun")
        against = ["--baseline", baseline.saved(tmp_path / "base.etrun")] if baseline else []
        status = main(["check", target, *flags, *against])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return checked


@pytest.mark.parametrize(
    ("now", "status", "words"),
    [
        (Lowered(), 0, "within noise"),
        (Lowered(ms=0.5), 0, "2x faster"),
        (Lowered(ms=50), 1, "50x slower"),
        (Lowered(ms=50).on(id="another name"), 1, "50x slower"),
        (
            Lowered().on(cpu="Another CPU"),
            1,
            "cannot be judged: 1x faster, from different machines",
        ),
        (
            Lowered(ms=2).busy(),
            1,
            "cannot be judged: 2x slower, with run b timed on a busy machine",
        ),
        (Lowered("verify"), 1, "has no timing"),
    ],
)
def test_latency_against_a_baseline(check, now, status, words):
    found, printed = check(now, "--latency", baseline=Lowered())
    assert found == status
    assert words in printed


def test_a_machine_keeps_its_id_under_another_name(monkeypatch):
    before = machine.describe()
    monkeypatch.setattr("platform.node", lambda: "runner-4711")
    assert machine.describe() == before


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("lowered", "words"),
    [
        (Lowered().set(partitions=()).gap("tag"), "gap in tag"),
        (Lowered().set(partitions=()), "The tagging is unavailable"),
        (Lowered().set(program=None), "gap in emit"),
        (Lowered().change("checks", 0, ok=None, detail="random"), "matches: not checked"),
        (Lowered("emit").then("verify", "skipped", "no inputs"), "runs: not checked: no inputs"),
        (Lowered("export").then("decompose", "unavailable", "no Triton"), "no Triton"),
    ],
)
def test_what_was_not_seen_fails_even_with_no_limit(check, lowered, words):
    status, printed = check(lowered)
    assert status == 1
    assert words in printed


@pytest.mark.expects_gaps
def test_a_gap_that_no_check_relies_on_fails_nothing(check):
    status, printed = check(Lowered().gap("preprocess"), "--json")
    assert status == 0
    assert [gap["stage"] for gap in json.loads(printed)["gaps"]] == ["preprocess"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_empty_record_fails_as_the_target_and_as_the_baseline(check, tmp_path, version):
    empty = str(tmp_path / "empty.etrun")
    with zipfile.ZipFile(empty, "w") as file:
        file.writestr("manifest.json", json.dumps({"format": "etrun", "version": version}))
        file.writestr("record.json", "{}")
    status, printed = check(empty)
    assert status == 1
    assert "no stage was run" in printed
    status, printed = check(Lowered(), "--baseline", empty)
    assert status == 1
    assert "no figure to compare with" in printed


@pytest.mark.expects_gaps
def test_a_baseline_that_lost_its_tagging_fails_and_one_that_stopped_early_does_not(check):
    assert check(Lowered(), baseline=Lowered().set(partitions=()))[0] == 1
    assert check(Lowered(), baseline=Lowered("tag"))[0] == 0


def test_a_backend_that_cannot_run_here_passes_its_limits_and_says_what_was_not_checked(check):
    status, printed = check(Lowered("emit").cannot_run_here(), "--max-cpu-ops", "0")
    assert status == 0
    assert "--    runs: not checked: verify is unavailable: no such runtime" in printed
    assert check(Lowered("emit").cannot_run_here(), "--max-error", "1")[0] == 1


def test_an_interrupted_run_exits_as_after_ctrl_c(check):
    assert check(Lowered("tag").then("preprocess", "interrupted"))[0] == 130


@pytest.mark.parametrize("body", ["def build(): sys.exit()", "sys.exit(0)"])
def test_a_build_that_exits_does_not_pass(check, tmp_path, monkeypatch, body):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(f"import sys\n{body}")
    status, printed = check(f"{tmp_path}/model.py:build")
    assert status == 2
    assert "called sys.exit" in printed


@pytest.mark.parametrize("error", [ValueError, TypeError, OSError])
def test_a_fault_of_ours_gives_its_traceback_and_is_no_wrong_call(check, monkeypatch, error):
    def broken(*_, **__):
        raise error("our own bug")

    monkeypatch.setattr(gate, "results", broken)
    status, printed = check(Lowered())
    assert status == 70
    assert "Traceback" in printed
