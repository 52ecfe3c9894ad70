"""Partitions are lowered on several cores, and the run ends as it does on one."""

import logging
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from processes import forks, is_gone, wait_until
from support import Apply, explore, plain_edge, statuses, tables
from torch import nn

import explorer
from explorer.util.work_ahead import WorkAhead

X = (torch.ones(2, 3),)


def four_partitions():
    def chain(*given):
        *layers, x = given
        for layer in layers:
            x = layer(x).cumsum(0)
        return x

    torch.manual_seed(0)
    return Apply(chain, *(nn.Linear(3 + at, 4 + at) for at in range(4)))


@pytest.fixture
def in_the_third_partition(monkeypatch):
    """Has a function called with the graph, where XNNPACK has run its passes on that partition."""

    def install(function):
        original = xnnpack_preprocess.generate_node_to_external_map

        def patched(program, module):
            if (result := module.graph.output_node().args[0][0].meta["val"]).shape[-1] == 6:
                function(result)
            return original(program, module)

        monkeypatch.setattr(xnnpack_preprocess, "generate_node_to_external_map", patched)

    return install


@pytest.mark.both_pairs
def test_the_pte_and_the_tables_are_those_of_one_core(tmp_path, on_three_cores):
    model = four_partitions()
    run = explore(model, X, pte=tmp_path / "m.pte")
    assert on_three_cores == [True] * 3
    plain = plain_edge(model, X, "xnnpack").to_executorch().buffer
    assert (tmp_path / "m.pte").read_bytes() == plain
    assert tables(run) == tables(explore(model, X, shortcuts=False))
    with explorer.watch(until="emit", progress=False):
        plain_edge(model, X, "xnnpack").to_executorch()
    assert len(on_three_cores) == 3
    assert not forks()


def test_a_later_lowering_reuses_what_the_forks_made(tmp_path, on_three_cores):
    model = Apply(lambda inner, x: inner(x * torch.ones(3).cumsum(0)), four_partitions())
    live = explorer.Explorer(model, X, pte=tmp_path / "m.pte", progress=False)
    live.start("emit")
    live._fixes = ("fold_constants",)
    assert "3 of them reused" in live.start("emit").stages.set_index("stage").detail["preprocess"]
    explore(model, X, fixes=["fold_constants"], shortcuts=False, pte=tmp_path / "plain.pte")
    assert (tmp_path / "m.pte").read_bytes() == (tmp_path / "plain.pte").read_bytes()


def test_a_partition_that_fails_in_a_fork_is_the_runs_failure(
    on_three_cores, in_the_third_partition
):
    in_the_third_partition(lambda _: 1 / 0)
    failure = explore(four_partitions(), X).failure
    assert (failure.stage, failure.partition) == ("preprocess", "xnnpack-2")
    assert "ZeroDivisionError" in failure.message
    assert on_three_cores == [True, False]


def test_what_a_fork_would_lose_is_done_again(on_three_cores, in_the_third_partition):
    in_the_third_partition(lambda _: logging.getLogger("upstream").warning("look out"))
    assert explore(four_partitions(), X).log.count("look out") == 1
    assert on_three_cores == [True, False, True]


def test_so_is_a_partition_that_adds_a_guard(on_three_cores, in_the_third_partition):
    in_the_third_partition(lambda value: bool(value.shape[0] < 7))
    explore(four_partitions(), X, dynamic_shapes=(({0: torch.export.Dim("rows", max=9)},),))
    assert on_three_cores == [True, False, True]


@pytest.mark.parametrize(
    "trouble",
    [lambda: signal.raise_signal(signal.SIGKILL), lambda: time.sleep(600)],
    ids=["crash", "hang"],
)
def test_a_fork_that_crashes_or_hangs_is_not_waited_for(tmp_path, trouble):
    def work(item):
        (tmp_path / item).touch()
        trouble()

    with WorkAhead(["a", "b"], work, 2) as ahead:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        assert ahead.take("a") is ahead.take("b") is None
    assert not forks()


def test_a_fork_that_is_ended_at_work_leaves_no_file_and_no_program(tmp_path):
    def work(_):
        program = subprocess.Popen(["sleep", "600"])
        (tmp_path / "new").write_text(f"{program.pid} {tempfile.mkdtemp()}")
        (tmp_path / "new").rename(tmp_path / "made")
        program.wait()

    with WorkAhead(["a"], work, 1):
        wait_until((tmp_path / "made").exists)
        pid, folder = (tmp_path / "made").read_text().split(" ", 1)
        program = psutil.Process(int(pid))
    assert not Path(folder).exists()
    wait_until(lambda: is_gone(program), seconds=10)


def test_ctrl_c_leaves_no_fork(on_three_cores, in_the_third_partition, monkeypatch):
    in_the_third_partition(lambda _: time.sleep(600))

    def interrupt(*_):
        assert forks()
        raise KeyboardInterrupt

    monkeypatch.setattr(WorkAhead, "take", interrupt)
    assert statuses(explore(four_partitions(), X))["preprocess"] == "interrupted"
    assert not forks()
