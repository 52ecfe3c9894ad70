"""Joining an ETDump from a device: its methods, its units, and what its delegates log."""

import json

import dumps
import pytest
import torch
from dumps import START, event, logged, one_delegate
from executorch.devtools import Inspector
from executorch.devtools.inspector import TimeScale
from executorch.runtime import Runtime
from support import Apply, explore, partitioner
from torch import nn

import explorer
from explorer.cli import main

MS = 10**6


@pytest.fixture(scope="module")
def on_vulkan():
    """Two partitions, around an op that Vulkan does not have."""
    model = Apply(lambda x: x.sin().exp().tanh().cumsum(0).cos().sqrt())
    return explore(model, torch.ones(4, 4), backend="vulkan")


@pytest.fixture(scope="module")
def linear():
    return explore(nn.Linear(4, 4), torch.ones(1, 4))


def vulkan_block(**how):
    first = [("aten.sin.default", 8 * MS), ("aten.exp.default", MS), ("aten.tanh.default", MS // 5)]
    second = [("aten.cos.default", 3 * MS), ("aten.sqrt.default", 2 * MS)]
    return dumps.block(
        [
            *dumps.vulkan_call(0, START, first, 40, **how),
            event("native_call_cumsum.out", 1, START + 10 * MS, MS // 2),
            event("OPERATOR_CALL", 1, START + 10 * MS, MS // 2),
            *dumps.vulkan_call(2, START + 11 * MS, second, 44, **how),
            event("Method::execute", -1, START, 17 * MS),
        ]
    )


@pytest.mark.parametrize("node_ids", [True, False])
@pytest.mark.both_pairs
def test_vulkans_shaders_go_to_their_own_ops_and_count_once(on_vulkan, tmp_path, node_ids):
    calls = (vulkan_block(node_ids=node_ids, resize=at == 1) for at in range(4))
    run = on_vulkan.with_etdump(dumps.write(tmp_path / "gpu.etdump", *calls))
    assert list(run.ops.time_ms) == pytest.approx([8, 1, 0.2, 0.5, 3, 2])
    assert set(run.ops.time_kind) == {"measured"}
    first = run.events[
        (run.events.partition == run.ops.partition[0]) & (run.events.kind == "kernel")
    ]
    assert list(first.name[first.op_ids.map(len) == 0]) == [
        "ETVK_COPY_INPUTS",
        "nchw_to_image_texture3d_float",
        "image_to_nchw_texture3d_float",
        "ETVK_COPY_OUTPUTS",
    ]
    assert first.start_ms.between(0, 9.8).all()
    spans = json.loads(run.to_trace(tmp_path / "t.json").read_text())["traceEvents"][1:]
    for span in spans:
        if span["cat"] == "delegate":
            end = span["ts"] + span["dur"]
        assert span["cat"] == "op" or span["ts"] + span["dur"] <= end
    again = explorer.load(run.save(tmp_path / "r.etrun"))
    assert "ETVK_COMPUTE_GRAPH_EXECUTE" in {each.name for each in again._index.profiles[0].figures}


def test_vulkans_nanoseconds_in_a_call_of_another_unit_are_not_rescaled(on_vulkan, tmp_path):
    dump = dumps.write(tmp_path / "gpu.etdump", vulkan_block())
    assert on_vulkan.with_etdump(dump, time_scale="us").ops.time_ms[0] == pytest.approx(8)
    with pytest.raises(ValueError, match="give the units with `time_scale`"):
        on_vulkan.with_etdump(dump, time_scale=1e12)


@pytest.fixture(scope="module")
def several_methods(tmp_path_factory):
    """A run, and a real dump of its program: a constant method, then `a`, `b`, `a`, `a`."""
    from executorch.exir import to_edge_transform_and_lower

    args, folder = (torch.ones(1, 4),), tmp_path_factory.mktemp("dump")
    models = {"a": nn.Linear(4, 4), "b": Apply(lambda x: x.cumsum(1)), "c": nn.Linear(4, 2)}
    with explorer.watch("emit") as watched:
        edge = to_edge_transform_and_lower(
            {name: torch.export.export(model, args) for name, model in models.items()},
            partitioner=[partitioner("xnnpack")],
            constant_methods={"get_max_seq_len": 8},
        )
        program = Runtime.get().load_program(edge.to_executorch().buffer, enable_etdump=True)
    program.load_method("get_max_seq_len").execute([])
    for name in "abaa":
        program.load_method(name).execute(args)
    program.write_etdump_result_to_file(str(folder / "llm.etdump"), str(folder / "debug.bin"))
    return watched.run, folder / "llm.etdump"


def test_a_dump_of_several_methods_gives_each_its_own_calls(several_methods):
    run, dump = several_methods
    assert set(run.with_etdump(dump, "b").events.method) == {"b"}
    (profile,) = run.with_etdump(dump, "a")._index.profiles
    assert profile.calls == 2
    assert "`calls=[0]`" in profile.note
    both = run.with_etdump(dump, calls=[1]).with_etdump(dump, "a", calls=[0])
    assert both.ops.time_ms[both.ops.method != "c"].notna().all()
    wholes = [
        e
        for b in Inspector(str(dump)).event_blocks
        for e in b.events
        if e.name == "Method::execute"
    ]
    theirs = [ms for each in wholes for ms in each.perf_data.raw]
    assert all(any(p.total_ms == pytest.approx(ms) for ms in theirs) for p in both._index.profiles)


def test_methods_that_a_dump_cannot_tell_apart_are_not_guessed(several_methods):
    run, dump = several_methods
    with pytest.raises(ValueError, match=r"call 0 of llm\.etdump fits a and c alike"):
        run.with_etdump(dump)
    with pytest.raises(ValueError, match="holds no call of b"):
        run.with_etdump(dump, "b", calls=[0])
    with pytest.raises(ValueError, match="from 0 to 3"):
        run.with_etdump(dump, "a", calls=[4])


@pytest.mark.parametrize(
    ("scale", "ms"), [("ns", 0.002), ("US", 2), (TimeScale.MS, 2000), (400e6, 0.005)]
)
def test_the_runtimes_tick_can_be_any_unit(linear, tmp_path, scale, ms):
    dump = dumps.write(tmp_path / "d.etdump", one_delegate(2000))
    assert linear.with_etdump(dump, time_scale=scale).ops.time_ms.sum() == pytest.approx(ms)


@pytest.mark.parametrize("scale", ["cycles", TimeScale.CYCLES, 0, True])
def test_cycles_need_the_clocks_rate(linear, tmp_path, scale):
    with pytest.raises(ValueError, match="the clock's rate in hertz"):
        linear.with_etdump(dumps.write(tmp_path / "d.etdump", one_delegate(1)), time_scale=scale)


def test_a_counter_that_wraps_gives_no_negative_time(linear, tmp_path):
    wrapped = [event(name, 0, 2**32 - 500, 0) for name in ("DELEGATE_CALL", "Method::execute")]
    for each in wrapped:
        each.end_time = 1500
    run = linear.with_etdump(dumps.write(tmp_path / "d.etdump", dumps.block(wrapped)))
    assert run.ops.time_ms.sum() == pytest.approx(0.002)


def test_durations_in_a_delegates_own_units_are_listed_and_not_added(linear, tmp_path):
    as_qnn_logs = [
        logged("RPC (execute) time (us)", 0, 0, 1900),
        logged("Accelerator (execute) time (cycles)", 0, 0, 2_000_000),
        logged("linear:OpId_2", 0, 0, 1_500_000),
    ]
    dump = dumps.write(tmp_path / "npu.etdump", one_delegate(2 * MS, *as_qnn_logs))

    def figures(run):
        assert run.ops.time_ms.sum() == pytest.approx(2)
        return [(each.value, each.unit) for each in run._index.profiles[0].figures]

    assert figures(linear.with_etdump(dump)) == [(1.9, "ms"), (2e6, "cycles"), (1.5e6, "ticks")]
    assert figures(linear.with_etdump(dump, delegate_time_scale=2e9)) == [
        (1.9, "ms"),
        (1, "ms"),
        (0.75, "ms"),
    ]


def test_an_event_that_wraps_others_is_not_added_to_them(linear, tmp_path):
    nested = [
        logged("first", 0, START + 10, MS // 2),
        logged("second", 0, START + MS, MS // 4),
        logged("all", 0, START + 5, 3 * MS // 2),
    ]
    run = linear.with_etdump(dumps.write(tmp_path / "d.etdump", one_delegate(2 * MS, *nested)))
    assert run.ops.time_ms.sum() == pytest.approx(0.75)


def test_calls_on_other_bundled_inputs_are_not_pooled(linear, tmp_path):
    calls = [
        one_delegate(ms * MS, bundled_input=at) for at, ms in ((0, 9), (0, 1), (1, 50), (1, 50))
    ]
    (profile,) = linear.with_etdump(dumps.write(tmp_path / "d.etdump", *calls))._index.profiles
    assert profile.total_ms == 1
    assert "other bundled inputs are left out: 2 and 3" in profile.note
    assert "took 9 ms" in profile.note


def test_a_method_that_was_stepped_through_is_read(on_vulkan, tmp_path):
    def steps(start):
        for at, name in enumerate(("DELEGATE_CALL", "OPERATOR_CALL", "DELEGATE_CALL")):
            yield event(name, at, start + 5 * MS * at, MS)
            yield event("Method::step", at, start + 5 * MS * at, MS + 1000)

    events = [*steps(START), *steps(2 * START), *steps(3 * START)]
    run = on_vulkan.with_etdump(dumps.write(tmp_path / "d.etdump", dumps.block(events)))
    assert [(each.calls, each.total_ms) for each in run._index.profiles] == [(2, 3.003)]


def test_the_command_joins_a_dump_to_a_saved_run(linear, tmp_path):
    dump = dumps.write(tmp_path / "d.etdump", one_delegate(2000))
    paths = [
        linear.save(tmp_path / "a.etrun"),
        "-o",
        tmp_path / "r.html",
        "--save",
        tmp_path / "b.etrun",
    ]
    assert main(["report", *map(str, paths), "--etdump", str(dump), "--time-scale", "1e6"]) == 0
    assert explorer.load(tmp_path / "b.etrun").ops.time_ms.sum() == pytest.approx(2)
