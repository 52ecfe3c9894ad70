"""What is timed and how it is joined to ops. No test here judges a speed."""

import json

import pytest
import torch
from executorch.runtime import Runtime
from support import explore, plain_edge
from torch import nn

from explorer import plots, samples
from explorer.analysis import timing
from explorer.record.measurements import Timing


@pytest.fixture(scope="module")
def run():
    return explore(*samples.transformer_block(), "benchmark", contenders=["portable"], threads=1)


def etdump(folder, model, args):
    """As a device would record it: from the plain pipeline's program, with no explorer."""
    program = Runtime.get().load_program(
        plain_edge(model, args, "xnnpack").to_executorch().buffer, enable_etdump=True
    )
    program.load_method("forward").execute(args)
    program.write_etdump_result_to_file(str(folder / "phone.etdump"), str(folder / "debug.bin"))
    return folder / "phone.etdump"


def test_each_contender_keeps_its_samples_at_one_thread_count(run):
    table = run.benchmarks.set_index("contender")
    assert sorted(table.index) == ["eager", "portable", "xnnpack"] and set(table.threads) == {1}
    assert list(table.sample_times.map(len)) == list(table.samples)
    assert ((table.p10_ms <= table.median_ms) & (table.median_ms <= table.p90_ms)).all()
    own = table.loc["xnnpack"]
    assert own.speedup == pytest.approx(table.median_ms["eager"] / own.median_ms)
    assert (
        own.speedup_low <= own.speedup <= own.speedup_high
        and own.load_ms > 0
        and own.first_call_ms > 0
    )


def test_each_instruction_is_one_event_and_kernels_find_their_ops(run):
    events, ops = run.events, run.ops
    assert sorted(events[events.kind == "delegate"].partition) == sorted(run.partitions.partition)
    assert sorted(ids[0] for ids in events[events.kind == "op"].op_ids) == list(
        ops[ops.backend.isna()].id
    )
    products = events[events.name.str.startswith("Fully Connected")]
    assert sorted(ids[0] for ids in products.op_ids) == list(
        ops[ops.op == "aten.linear.default"].id
    )
    leaves = events[events.kind != "delegate"].time_ms.sum()
    assert ops.time_ms.sum() == pytest.approx(leaves)


@pytest.mark.parametrize("by", ["op", "module", "backend"])
def test_the_bars_and_the_unaccounted_rest_make_the_whole_call(run, by):
    outer = run.events[run.events.kind != "kernel"].time_ms.sum()
    whole = max(run._index.total_ms, outer)
    assert sum(sum(trace.x) for trace in plots.timings(run, by).data) == pytest.approx(whole)


def test_the_chrome_trace_holds_every_event(run, tmp_path):
    spans = [
        event
        for event in json.loads(run.to_trace(tmp_path / "t.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert [span["dur"] / 1000 for span in spans] == pytest.approx(list(run.events.time_ms))


def test_an_etdump_from_elsewhere_is_joined_and_a_foreign_one_refused(tmp_path):
    model, args = samples.slow_vocoder(16)
    run = explore(model, args)
    joined = run.with_etdump(etdump(tmp_path, model, args))
    assert (
        run.ops.time_ms.isna().all() and joined.ops[joined.ops.backend.isna()].time_ms.notna().all()
    )
    assert set(joined.events.source) == {"ETDump phone.etdump"}
    for other in (samples.transformer_block(4), (nn.Linear(2, 2), (torch.ones(1, 2),))):
        with pytest.raises(ValueError, match="not recorded from this run's program"):
            run.with_etdump(etdump(tmp_path, *other))
    with pytest.raises(ValueError, match="not an ETDump"):
        run.with_etdump(__file__)


def test_torch_compile_can_be_a_contender():
    run = explore(
        nn.Linear(4, 4), torch.ones(1, 4), "benchmark", contenders=["torch.compile"], profile=False
    )
    assert (
        sorted(run.benchmarks.contender) == ["eager", "torch.compile", "xnnpack"]
        and run.events.empty
    )


def test_drifting_rounds_are_noisy_and_widen_the_interval():
    def timed(*levels):
        return Timing(
            "forward",
            "x",
            1,
            tuple(level for level in levels for _ in range(5)),
            (5,) * len(levels),
        )

    steady, drifting = timed(2, 2, 2, 2), timed(1, 2, 2, 4)
    assert (timing.is_noisy(steady), timing.is_noisy(drifting)) == (False, True)
    assert timing.ratio(timed(4, 4, 4, 4), steady) == timing.Ratio(2, 2, 2)
    assert timing.ratio(drifting, steady).low < 1 < timing.ratio(drifting, steady).high
