"""What is timed and how it is joined to ops. No test here judges a speed."""

import pytest
import torch
from executorch.devtools import Inspector
from executorch.runtime import Runtime
from support import explore, pasted, plain_edge
from torch import nn

from explorer import plots, samples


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
    assert sorted(table.index) == ["eager", "portable", "xnnpack"]
    assert set(table.threads) == {1}
    assert list(table.sample_times.map(len)) == list(table.samples)
    assert ((table.p10_ms <= table.median_ms) & (table.median_ms <= table.p90_ms)).all()
    own = table.loc["xnnpack"]
    assert own.speedup == pytest.approx(table.median_ms["eager"] / own.median_ms)
    assert own.speedup_low <= own.speedup <= own.speedup_high
    assert own.load_ms > 0
    assert own.first_call_ms > 0


@pytest.mark.both_pairs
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


def test_op_times_and_the_whole_call_are_those_that_upstreams_inspector_reads(tmp_path):
    model, args = samples.slow_vocoder(16)
    dump = etdump(tmp_path, model, args)
    joined = explore(model, args).with_etdump(dump)
    theirs = [event for block in Inspector(str(dump)).event_blocks for event in block.events]

    def times(name):
        return [event.perf_data.avg for event in theirs if event.name == name]

    by_kind = joined.events.groupby("kind").time_ms.apply(list)
    assert by_kind["op"] == pytest.approx(times("OPERATOR_CALL"))
    assert by_kind["delegate"] == pytest.approx(times("DELEGATE_CALL"))
    for by in ("op", "module", "backend"):
        drawn = sum(sum(trace.x) for trace in plots.timings(joined, by).data)
        assert [drawn] == pytest.approx(times("Method::execute"))


def test_an_etdump_from_elsewhere_is_joined_and_a_foreign_one_refused(tmp_path):
    model, args = samples.slow_vocoder(16)
    run = explore(model, args)
    joined = run.with_etdump(etdump(tmp_path, model, args))
    assert run.ops.time_ms.isna().all()
    assert joined.ops[joined.ops.backend.isna()].time_ms.notna().all()
    assert set(joined.events.source) == {"ETDump phone.etdump"}
    for other in (samples.transformer_block(4), (nn.Linear(2, 2), (torch.ones(1, 2),))):
        with pytest.raises(ValueError, match="not recorded from this run's program"):
            run.with_etdump(etdump(tmp_path, *other))
    with pytest.raises(ValueError, match="not an ETDump"):
        run.with_etdump(__file__)


@pytest.mark.slow
def test_torch_compile_can_be_a_contender():
    run = explore(
        nn.Linear(4, 4), torch.ones(1, 4), "benchmark", contenders=["torch.compile"], profile=False
    )
    assert sorted(run.benchmarks.contender) == ["eager", "torch.compile", "xnnpack"]
    assert run.events.empty


@pytest.mark.slow
def test_a_delegated_conv1d_is_offered_as_a_product_that_is_delegated_too(tmp_path):
    model, args = nn.Conv1d(128, 128, 3, 2, 1).eval(), (torch.randn(1, 128, 8000),)
    [costly] = (
        explore(model, args, None).findings.query("kind == 'costly_delegated_op'").itertuples()
    )
    fixed = explore(model, args, "verify", fixes=[costly.fix], pte=tmp_path / "m.pte")
    assert (costly.fix, fixed.failure) == ("conv1d_as_product", None)
    assert fixed.ops.backend.notna().all()
    assert not fixed.ops.op.str.contains("convolution").any()
    program = torch.export.export(model, args)
    assert pasted(costly.fix_code, program) == (tmp_path / "m.pte").read_bytes()
