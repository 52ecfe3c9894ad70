"""Recording a user's own lowering code."""

import copy
import inspect

import pytest
import torch
from executorch.exir import EdgeProgramManager, to_edge
from executorch.exir import to_edge_transform_and_lower as imported_long_before
from executorch.exir.backend.backend_api import MethodProgramsPartitionerSpec, to_backend
from executorch.exir.pass_base import ExportPass
from processes import command
from support import (
    Apply,
    case,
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

pytestmark = pytest.mark.usefixtures("shared_children")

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


@pytest.mark.both_pairs
def test_a_script_gets_the_same_bytes_and_is_verified_and_timed():
    model, args = samples.slow_vocoder(16)
    with explorer.watch(benchmark_seconds=0.2) as watched:
        edge = imported_long_before(
            torch.export.export(model, args), partitioner=[partitioner("xnnpack")]
        )
        built = edge.to_executorch().buffer
    assert built == plain_edge(model, args, "xnnpack").to_executorch().buffer
    (run,) = watched.runs
    assert run.info["title"] == "Vocoder"
    assert "fold_constants" in set(run.findings.fix)
    assert run.numerics.ok.all()
    assert sorted(run.benchmarks.contender) == ["eager", "xnnpack"]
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


def in_two_steps(programs, partitioners):
    edge = to_edge(programs, constant_methods={"size": 3})
    return edge.transform([ExportPass()]).to_backend(partitioners[0])


def for_one_method_only(programs, partitioners):
    return imported_long_before(programs, partitioner={"a": [], "b": [partitioners[0]]})


def one_method_after_the_other(programs, partitioners):
    edge = imported_long_before(programs, partitioner={"a": partitioners[:1], "b": []})
    return edge.to_backend({"b": partitioners[1]})


@pytest.mark.parametrize("lower", [in_two_steps, for_one_method_only, one_method_after_the_other])
def test_a_watched_runs_script_is_the_same_lowering(lower):
    def programs():
        return {name: torch.export.export(model, (torch.ones(1, 4),)) for name in "ab"}

    model = nn.Linear(4, 4)
    partitioners = [partitioner("xnnpack"), partitioner("xnnpack", per_op_mode=True)]
    with explorer.watch("emit") as watched:
        built = lower(programs(), partitioners).to_executorch().buffer
    own = {
        "partitioner_1": partitioners[0],
        "partitioner_2": partitioners[1],
        "constant_methods": {"size": 3},
        "transform_passes": [ExportPass()],
    }
    namespace = {}
    exec(watched.run.script(), namespace)
    taken = inspect.signature(namespace["lower"]).parameters
    again = namespace["lower"](programs(), **{name: own[name] for name in own if name in taken})
    assert again.buffer == built


def test_a_fix_for_a_script_that_lowers_in_steps_keeps_its_steps_and_cures():
    model, args = samples.slow_vocoder(16)
    with explorer.watch("emit") as watched:
        to_edge(torch.export.export(model, args)).to_backend(partitioner("xnnpack"))
    namespace = {}
    exec(watched.run.findings.fix_code[0], namespace)
    with explorer.watch("emit") as fixed:
        namespace["lower"](torch.export.export(model, args), partitioner_1=partitioner("xnnpack"))
    assert "to_edge_transform_and_lower" not in fixed.run.script()
    assert fixed.run.ops.backend.notna().all()


def test_the_wrong_op_is_found_in_a_script_that_lowers_in_steps():
    model, args, _ = case("conv_softmax_wrong_axis").build()
    with explorer.watch("verify", progress=False) as watched:
        edge = to_edge(torch.export.export(model, args))
        edge.to_backend(partitioner("xnnpack")).to_executorch()
    assert watched.run.failure.op == "aten._softmax.default"
    assert "only when delegated" in watched.run.failure.message


def each_program_directly(edge):
    for method in sorted(edge.methods):
        edge._edge_programs[method] = to_backend(
            edge.exported_program(method), partitioner("xnnpack")
        )
    return edge


def all_programs_directly(edge):
    chosen = dict.fromkeys(edge.methods, partitioner("xnnpack"))
    return EdgeProgramManager(
        to_backend(MethodProgramsPartitionerSpec(edge._edge_programs, chosen))
    )


def a_copy(edge):
    return copy.deepcopy(edge).to_backend(partitioner("xnnpack"))


def a_copy_one_program_at_a_time(edge):
    programs = {method: edge.exported_program(method) for method in sorted(edge.methods)}
    copies = copy.deepcopy(programs)
    lowered = {"a": programs["a"], "b": copies["b"]}
    return EdgeProgramManager(
        {name: to_backend(each, partitioner("xnnpack")) for name, each in lowered.items()}
    )


def by_hand(edge):
    programs = {method: edge.exported_program(method) for method in sorted(edge.methods)}
    return EdgeProgramManager(programs).to_backend(partitioner("xnnpack"))


@pytest.mark.parametrize(
    "delegate",
    [each_program_directly, all_programs_directly, a_copy, a_copy_one_program_at_a_time, by_hand],
)
def test_programs_are_followed_out_of_their_manager_and_into_copies(delegate):
    def lowered():
        return delegate(to_edge({name: torch.export.export(model, args) for name in "ab"}))

    model, args = Apply(lambda layer, x: layer(x).cumsum(0), nn.Linear(4, 4)), (torch.ones(2, 4),)
    with explorer.watch("emit") as watched:
        built = lowered().to_executorch().buffer
    assert built == lowered().to_executorch().buffer
    (run,) = watched.runs
    assert list(run.ops.backend.fillna("cpu")) == ["xnnpack", "xnnpack", "cpu"] * 2
    assert sorted(run.passes[run.passes.name == "ConvertToLinearPass"].method) == ["a", "b"]
    assert run.file_parts.bytes.sum() == len(built)
    assert all(row.op_ids for row in run._index.record.program.instructions)


def test_a_manager_from_before_the_block_is_followed_from_its_edge_graph():
    edge = to_edge(torch.export.export(*samples.cnn(8)))
    with explorer.watch("emit") as watched:
        lowered = edge.to_backend(partitioner("xnnpack"))
        expected = plain_placement(lowered)
        lowered.to_executorch()
    assert placement(watched.run) == expected
    assert watched.run.ops.line.notna().all()


@pytest.mark.both_pairs
def test_a_whole_program_given_to_a_backend_is_one_run_through_its_second_export():
    model, args = Apply(lambda x: x.sigmoid() + x), (torch.ones(4),)
    with explorer.watch("verify", progress=False) as watched:
        edge = to_edge(torch.export.export(model, args))
        lowered = to_backend("XnnpackBackend", edge.exported_program(), [])
        to_edge(torch.export.export(lowered, args, strict=True)).to_executorch()
    (run,) = watched.runs
    assert list(run.ops.partition) == ["xnnpack-0"] * 2
    assert run.numerics.ok.all()
    assert run.findings.empty
    assert "AllNodePartitioner('XnnpackBackend', compile_specs)" in run.script()


@pytest.mark.expects_gaps
def test_a_delegate_lowered_before_the_export_is_a_partition_and_not_a_cpu_op():
    args = (torch.ones(4),)
    edge = to_edge(torch.export.export(Apply(lambda x: x.sigmoid() + x), args))
    lowered = to_backend("XnnpackBackend", edge.exported_program(), [])
    model = Apply(lambda inner, x: inner(x).cumsum(0), lowered)
    run = explore(torch.export.export(model, args, strict=True), until="verify", backend="portable")
    assert list(run.ops.backend.fillna("cpu")) == ["xnnpack", "xnnpack", "cpu"]
    assert list(run.gaps.what) == ["The preprocess of xnnpack-0"]
    assert run.numerics.ok.all()


def test_a_script_that_raises_keeps_its_run_and_its_exception():
    model, args, _ = case("unbatched_maxpool_pass_crash").build()
    with pytest.raises(Exception, match="ChannelsLast"), explorer.watch() as watched:
        plain_edge(model, args, "xnnpack")
    assert watched.run.failure.step == "ChannelsLastTaggedReshapePass"


def test_explore_inside_watch_and_lowerings_after_it_are_not_recorded():
    with explorer.watch() as watched:
        inner = explore(nn.ReLU(), torch.ones(2))
    plain_edge(nn.ReLU(), (torch.ones(2),))
    assert watched.run is None
    assert len(inner.ops) == 1


@pytest.mark.slow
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
