"""Recording a user's own lowering code."""

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir import to_edge_transform_and_lower as imported_long_before
from executorch.exir.pass_base import ExportPass
from support import (
    case,
    command,
    explore,
    partitioner,
    placement,
    plain_edge,
    plain_placement,
    statuses,
)
from torch import nn

import explorer
from explorer import samples

SCRIPT = """
import sys, torch
from executorch.exir import to_edge_transform_and_lower
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
assert __name__ == "__main__" and sys.argv[1:] == ["-o", "mine"]
for width in (2, 3):
    program = torch.export.export(torch.nn.Linear(width, 2), (torch.ones(1, width),))
    to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
sys.exit(7)
"""


def test_a_script_gets_the_same_bytes_and_is_verified_and_timed():
    model, args = samples.slow_vocoder(16)
    with explorer.watch(benchmark_seconds=0.2) as watched:
        edge = imported_long_before(
            torch.export.export(model, args), partitioner=[partitioner("xnnpack")]
        )
        built = edge.to_executorch().buffer
    assert built == plain_edge(model, args, "xnnpack").to_executorch().buffer
    (run,) = watched.runs
    assert run.info["title"] == "Vocoder" and run.findings.fix[0] == "fold_constants"
    assert run.numerics.ok.all() and sorted(run.benchmarks.contender) == ["eager", "xnnpack"]
    assert list(run.ops.reason.fillna("")) == list(
        explore(model, args, "tag").ops.reason.fillna("")
    )


def test_one_edge_program_sent_two_ways_gives_two_runs():
    with explorer.watch("emit") as watched:
        edge = to_edge(torch.export.export(*samples.cnn(8))).transform([ExportPass()])
        lowered = [edge.to_backend(partitioner(name)) for name in ("xnnpack", "vulkan")]
        expected = [plain_placement(each) for each in lowered]
        lowered[1].transform([ExportPass()])  # Unused, as in ExecuTorch's own LLM exporter.
        lowered[1].to_executorch()
    assert [placement(run) for run in watched.runs] == expected
    assert [statuses(run)["emit"] for run in watched.runs] == ["skipped", "ok"]
    assert all("ExportPass" in set(run.passes.name) for run in watched.runs)


def test_a_script_that_raises_keeps_its_run_and_its_exception():
    model, args, _ = case("unbatched_maxpool_pass_crash").build()
    with pytest.raises(Exception, match="ChannelsLast"), explorer.watch() as watched:
        plain_edge(model, args, "xnnpack")
    assert watched.run.failure.step == "ChannelsLastTaggedReshapePass"


def test_explore_inside_watch_and_lowerings_after_it_are_not_recorded():
    with explorer.watch() as watched:
        inner = explore(nn.ReLU(), torch.ones(2))
    plain_edge(nn.ReLU(), (torch.ones(2),))
    assert watched.run is None and len(inner.ops) == 1


def test_the_command_reports_each_lowering_and_passes_on_the_exit_status(tmp_path):
    (tmp_path / "export_it.py").write_text(SCRIPT)
    for way in (["export_it.py"], ["-m", "export_it"]):
        done = command(
            "watch",
            "--until",
            "emit",
            "-o",
            "r.html",
            "--save",
            "r.etrun",
            *way,
            "-o",
            "mine",
            cwd=tmp_path,
        )
        assert done.returncode == 7, done.stderr
        assert [
            list(explorer.load(tmp_path / name).inputs["shape"])
            for name in ("r.etrun", "r-2.etrun")
        ] == [[(1, 2)], [(1, 3)]]
        (tmp_path / "r-2.html").unlink()
