"""Which points of a sweep are `ok`, and which are kept."""

from concurrent.futures import Executor, Future

import pytest
from records import Lowered

import explorer
from explorer.optimizer import sweeping
from explorer.optimizer.points import Point, PointResult

pytestmark = pytest.mark.expects_gaps
POINT = Point("net", None, "xnnpack", None, None, {})


class Giving(Executor):
    def __init__(self, record):
        self.record = record

    def submit(self, *_):
        future = Future()
        future.set_result(PointResult(self.record))
        return future


def row(lowered, folder):
    results = sweeping.run_points([POINT], folder, Giving(lowered.record), lambda *_: None)
    return explorer.Sweep([POINT], results).table.iloc[0]


@pytest.mark.parametrize(
    ("lowered", "status", "is_kept"),
    [
        (Lowered(), "ok", True),
        (Lowered("emit").cannot_run_here(), "ok", True),
        (Lowered().gap("preprocess"), "ok", True),
        (Lowered("verify").wrong(), "failed", True),
        (Lowered("tag").then("preprocess", "interrupted"), "interrupted", False),
        (Lowered("emit").then("verify", "unavailable", "full").gap("verify"), "unavailable", False),
        (Lowered("tag").then("codegen", "unavailable", "no compiler"), "unavailable", False),
    ],
)
def test_only_a_finished_point_is_ok_or_resumed(tmp_path, lowered, status, is_kept):
    first = row(lowered, tmp_path)
    assert (first.status, bool(first.detail)) == (status, status != "ok")
    assert any(tmp_path.iterdir()) == is_kept
    # An earlier release saved every point.
    lowered.run().save(tmp_path / sweeping.file_name(POINT))
    second = row(Lowered(), tmp_path)
    assert (second.resumed, second.status) == (is_kept, status if is_kept else "ok")


def test_a_point_that_cannot_be_saved_keeps_its_figures(tmp_path):
    found = row(Lowered(), tmp_path / "removed")
    assert (found.status, found.median_ms) == ("failed", 1.0)
    assert "could not be saved" in found.detail


@pytest.mark.parametrize("name", ["runner", "libraries"])
def test_a_point_runs_again_once_its_runner_or_library_is_rebuilt(tmp_path, name):
    point, names = Point("net", None, "xnnpack", None, None, {name: tmp_path / "built"}), []
    for contents in ("old", "old", "new"):
        (tmp_path / "built").write_text(contents)
        names.append(sweeping.file_name(point))
    assert names[0] == names[1] != names[2]
