"""A `.pte` with no model tells what the run that made it does, as far as its bytes can."""

import json
import re
import shutil
import tracemalloc
from collections import Counter

import pytest
import torch
from browsing import every_view, go
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.codegen.tools.gen_oplist import _get_operators
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from faults import floats
from playwright.sync_api import expect
from support import Apply, case, explore, plain_edge, statuses
from torch import nn

import explorer
from explorer.cli import main
from explorer.devices.host.worker import Worker
from explorer.optimizer.interleaved import Packed
from explorer.util import units

pytestmark = pytest.mark.usefixtures("shared_children")


class Network(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.conv = nn.Embedding(50, 8), nn.Conv2d(3, 8, 1)
        self.hidden, self.out = nn.Linear(8, width), nn.Linear(width, 4)
        self.eval()

    def forward(self, image, *, tokens):
        pooled = self.conv(image).relu().flatten(2).cumsum(-1)[..., -1]
        scores = self.out(self.hidden(pooled + self.words(tokens).sum(1)).tanh())
        return scores.masked_fill(scores > 9, -torch.inf), pooled


ARGS, KWARGS = (floats(2, 3, 6, 6),), {"tokens": torch.tensor([[1, 7, 3], [4, 4, 9]])}
EXTERNAL = ExecutorchBackendConfig(external_constants=True)


def build():
    return Apply(lambda linear, x: linear(x).cumsum(0), linear_of(0)), (floats(3, 8),)


def build_other():
    return Apply(lambda linear, x: linear(x).cumsum(0), linear_of(1)), (floats(3, 8),)


def linear_of(seed):
    torch.manual_seed(seed)
    return nn.Linear(8, 8)


def two_methods(**more):
    shared = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        emit_mutable_buffer_names=True,
    )
    programs = case("state_two_methods").build()[0]
    return explore(programs, backend_config=shared, constant_methods={"size": 7}, **more)


def branching(**more):
    model = Apply(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2)
    shapes = (({0: torch.export.Dim("rows", max=9)},),)
    return explore(model, (floats(3, 4),), dynamic_shapes=shapes, backend="portable", **more)


def network(width=32, until="emit", **more):
    return explore(Network(width), ARGS, until, kwargs=KWARGS, **more)


LOWERINGS = {
    "xnnpack": network,
    "vulkan": lambda **more: network(backend="vulkan", **more),
    "methods": two_methods,
    "external": lambda **more: network(backend_config=EXTERNAL, **more),
    "inline": lambda **more: network(
        backend_config=ExecutorchBackendConfig(extract_delegate_segments=False), **more
    ),
    "int8": lambda **more: network(quantize="int8_dynamic", **more),
    "branching": branching,
    "wide": lambda **more: network(4096, **more),
    "plain": lambda **more: explore(*build(), **more),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By name: the run that made a file, and its path."""
    found = {}

    def lowered(name):
        if name not in found:
            path = tmp_path_factory.mktemp(name) / "m.pte"
            found[name] = LOWERINGS[name](pte=path), path
        return found[name]

    return lowered


def nodes_by_call(run):
    nodes = run._index.record.delegate_nodes
    calls = run.instructions.partition.dropna()
    return [[node.kind for node in nodes if node.partition == each] for each in calls]


def part_sizes(run):
    return Counter(map(tuple, run.file_parts[["file", "section", "bytes"]].to_numpy()))


@pytest.mark.parametrize("name", list(LOWERINGS)[:7])
def test_a_bare_file_agrees_with_the_run_that_made_it(made, name, tmp_path):
    original, path = made(name)
    bare = explorer.load(explore(path).save(tmp_path / "r.etrun"))
    columns = ["method", "index", "kind", "name"]
    assert bare.instructions[columns].equals(original.instructions[columns])
    assert bare.methods.equals(original.methods)
    assert sorted(bare.partitions.backend) == sorted(original.partitions.backend)
    assert nodes_by_call(bare) == nodes_by_call(original)
    assert bare._index.record.program.arenas == original._index.record.program.arenas
    places = ["method", "arena", "offset"]
    assert {*map(tuple, bare.memory[places].to_numpy())} == {
        *map(tuple, original.memory[places].to_numpy())
    }
    assert part_sizes(bare) == part_sizes(original)
    assert bare.file_parts.bytes.sum() == sum(each.stat().st_size for each in path.parent.iterdir())
    assert set(bare.operators.name) == set(_get_operators(str(path)))
    assert statuses(bare)["export"] == statuses(bare)["decompose"] == "unavailable"
    assert bare.to_html(tmp_path / "r.html").exists()


def test_tensors_that_live_at_once_do_not_overlap(made):
    tensors = list(explore(made("xnnpack")[1]).memory.itertuples())
    for at, one in enumerate(tensors):
        for other in tensors[:at]:
            if one.first <= other.last and other.first <= one.last:
                assert (
                    one.offset + one.bytes <= other.offset
                    or other.offset + other.bytes <= one.offset
                )


def test_it_is_timed_on_made_up_inputs_that_are_labelled(made, show):
    run = explore(made("xnnpack")[1], until="benchmark")
    claims = run.claims.set_index("claim")
    assert list(claims.status[["runs", "matches", "speed"]]) == ["yes", "unchecked", "unchecked"]
    assert "made up" in claims.detail["runs"]
    assert list(run.benchmarks.note) == ["on made-up inputs"]
    assert list(run.inputs.name) == ["input 0", "tokens"]
    assert (
        run.ops[run.ops.op.isin(["aten.cumsum.out", "xnnpack.FullyConnected"])]
        .time_ms.notna()
        .all()
    )
    assert [each.name for each in made("xnnpack")[1].parent.iterdir()] == ["m.pte"]
    page = show(run)
    assert "are made up" in page.locator("header").inner_text()
    go(page, "emit", "Instructions")
    timed = run.events[run.events.kind != "kernel"].time_ms
    expect(page.locator(".etx-cell-ms").filter(has_text="s")).to_have_text(
        list(map(units.duration, timed))
    )
    for _ in every_view(page):
        assert "module" not in page.inner_text(".etx-panel")


def test_each_output_and_each_large_cost_of_a_file_is_named(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(256, 1024)

        def forward(self, x):
            return self.linear(x), x @ x.mT

    program = torch.export.export(Net().eval(), (torch.ones(2, 256, 256),))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    (tmp_path / "m.pte").write_bytes(lowered.to_executorch().buffer)
    run = explore(tmp_path / "m.pte", until="benchmark")
    assert run.claims.set_index("claim").detail["matches"].startswith("2 of 2 outputs")
    costliest = set(run.ops.nlargest(2, "time_ms").id)
    assert costliest <= set(run.findings.dropna(subset="cost_ms").op_ids.explode())


@pytest.mark.parametrize("name", ["xnnpack", "external", "int8"])
def test_it_is_checked_against_a_reference(made, name):
    path = made(name)[1]
    run = explore(path, ARGS, "verify", kwargs=KWARGS, reference=Network())
    assert list(run.numerics.ok) == [True, True]
    other = Network()
    other.out.weight.data.neg_()
    run = explore(path, None, "verify", reference=other)
    assert (run.failure.kind, list(run.numerics.ok)) == ("wrong_numbers", [False, True])


def test_an_input_that_does_not_fit_is_named(made):
    run = explore(made("plain")[1], (floats(5, 8),), "verify")
    assert "is float32[5, 8], and was exported as float32[3, 8]" in run.failure.headline


@pytest.mark.parametrize("name", ["methods", "branching"])
def test_other_programs_run(made, name):
    run = explore(made(name)[1], until="benchmark")
    assert run.failure is None
    assert set(run.benchmarks.method) == set(run.instructions.method)


def test_a_backend_that_the_runtime_lacks_is_unavailable(made):
    assert statuses(explore(made("vulkan")[1], until="verify"))["verify"] == "unavailable"


def test_a_dump_from_a_device_is_joined(made, tmp_path):
    path, dump = made("plain")[1], tmp_path / "d.etdump"
    program = Runtime.get().load_program(path, enable_etdump=True)
    program.load_method("forward").execute([floats(3, 8)])
    program.write_etdump_result_to_file(str(dump), str(tmp_path / "debug.bin"))
    assert explore(path).with_etdump(dump).ops.time_ms.gt(0).all()


def test_a_comparison_says_why_one_is_larger_and_slower(made):
    a, b = (explore(made(name)[1], until="benchmark") for name in ("xnnpack", "wide"))
    compared = explorer.compare(a, b)
    first = compared.bytes.iloc[0]
    assert (first.read_by, first.growth) == ("FullyConnected on xnnpack", (4096 - 32) * 13 * 4)
    assert "The bytes differ most in: named data for FullyConnected" in repr(compared)
    assert compared.kinds.set_index("op").b_time_ms["FullyConnected"] > 0
    assert compared.ops.empty
    mixed = explorer.compare(made("xnnpack")[0], a)
    assert not mixed.bytes.growth.any()


def test_the_commands_take_one(made, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small, wide, plain = (str(made(name)[1]) for name in ("xnnpack", "wide", "plain"))
    assert main(["check", small]) == 0
    assert main(["check", wide, "--baseline", small, "--until", "emit"]) == 1
    assert main(["check", plain, "--reference", f"{__file__}:build"]) == 0
    assert main(["check", plain, "--reference", f"{__file__}:build_other"]) == 1
    assert main(["compare", small, wide, "--until", "emit"]) == 0
    assert "bytes differ most" in capfd.readouterr().out
    assert main(["report", small, "--until", "emit", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["summary"]["partitions"] == len(
        made("xnnpack")[0].partitions
    )
    assert main(["operators", plain]) == 0
    assert capfd.readouterr().out == "aten::cumsum.out\n"
    for wrong in (
        ["optimize", small],
        ["report", small, "--fix", "fold_constants"],
        ["report", small, "-o", small],
    ):
        assert main(wrong) == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:200], "cut short"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: data[:4] + b"ET13" + data[8:], "newer ExecuTorch"),
        (lambda data: data[:4] + b"FT01" + data[8:], "it is a file of weights"),
        (lambda data: b"PK\3\4" + data[:4] * 99, "zip archive"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"hello" * 99, "is not a program"),
        (lambda data: data[:64] + b"\xff" * (len(data) - 64), "damaged"),
    ],
)
def test_a_bad_file_gets_its_cause(made, tmp_path, spoil, words):
    (tmp_path / "m.pte").write_bytes(spoil(made("xnnpack")[1].read_bytes()))
    with pytest.raises(ValueError, match=words):
        explore(tmp_path / "m.pte")


@pytest.mark.expects_gaps
def test_weights_are_found_or_said_to_be_missing(made, tmp_path):
    path = made("external")[1]
    [weights], alone = path.parent.glob("*.ptd"), shutil.copy(path, tmp_path)
    run = explore(alone, until="verify")
    assert "a .ptd is missing" in run.stages.set_index("stage").detail["verify"]
    assert not run.instructions.empty
    assert explore(alone, data=weights).gaps.empty
    for name in ("a.ptd", "b.ptd"):
        shutil.copy(weights, tmp_path / name)
    with pytest.raises(ValueError, match=r"a\.ptd and b\.ptd each hold"):
        explore(alone)
    (tmp_path / "a.ptd").write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"a\.ptd is cut short"):
        explore(alone, data=tmp_path / "a.ptd")


def test_reading_does_not_hold_the_weights(tmp_path):
    model = Apply(
        lambda words, linear, x: linear(words(x)), nn.Embedding(4000, 2000), nn.Linear(2000, 4000)
    )
    explore(model, (torch.tensor([1]),), pte=tmp_path / "m.pte")
    explore(tmp_path / "m.pte")
    tracemalloc.start()
    try:
        run = explore(tmp_path / "m.pte")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < run.file_parts.bytes.sum() / 20
    assert list(run.findings.kind) == ["large_weight"] * 2


@pytest.mark.expects_gaps
def test_a_delegate_that_cannot_be_read_is_one_op(made, monkeypatch):
    monkeypatch.setattr("explorer.backends.xnnpack.graph.decompiled", lambda *_: 1 / 0)
    path = made("xnnpack")[1]
    run = explore(path)
    monkeypatch.undo()
    assert set(run.partitions.ops) == {1}
    ends = ["input_bytes", "output_bytes"]
    assert run.partitions[ends].equals(explore(path).partitions[ends])


def lowered_with_weights(seed, pte):
    """Returns the bytes of the plain pipeline's .pte and .ptd."""
    model, args = linear_of(seed), (floats(3, 8),)
    assert not explore(model, args, backend="portable", backend_config=EXTERNAL, pte=pte).failure
    plain = plain_edge(model, args).to_executorch(EXTERNAL)
    return plain.buffer, bytes(*plain._tensor_data.values())


def as_opened(pte):
    program, weights = explore(pte)._inputs
    return program.read_bytes(), weights.read_bytes()


def test_programs_in_one_folder_keep_their_own_weights(tmp_path):
    encoder, decoder = tmp_path / "encoder.pte", tmp_path / "decoder.pte"
    made = {}
    for seed, pte in enumerate([encoder, encoder, decoder, encoder, decoder]):
        made[pte] = lowered_with_weights(seed, pte)
        assert {each: as_opened(each) for each in made} == made
    names = ["_default_external_constant.ptd", "decoder.pte._default_external_constant.ptd"]
    assert sorted(each.name for each in tmp_path.glob("*.ptd")) == names
    checked = explore(decoder, (floats(3, 8),), "verify", reference=linear_of(4))
    assert list(checked.numerics.ok) == [True]


def test_weights_are_replaced_only_where_no_other_program_may_read_them(made, tmp_path):
    source = made("external")[1]
    [weights] = source.parent.glob("*.ptd")
    old, other = weights.read_bytes(), lowered_with_weights(0, tmp_path / "m.pte")[1]

    def saved(folder, name, data):
        folder.mkdir(exist_ok=True)
        Packed(None, {"model.pte": source.read_bytes(), weights.name: data}).save(folder / name)
        return (folder / weights.name).read_bytes()

    shared, beside, orphan = (tmp_path / name for name in ("shared", "beside", "orphan"))
    assert [saved(shared, name, old) for name in ("a.pte", "b.pte")] == [old, old]
    assert len(list(shared.glob("*.ptd"))) == 1
    with pytest.warns(UserWarning, match=r"a\.pte were written to a\.pte\._default"):
        assert saved(shared, "a.pte", other) == old
    saved(beside, "a.pte", old)
    shutil.copy(made("xnnpack")[1], beside / "holds_its_weights.pte")
    assert saved(beside, "a.pte", other) == other
    saved(orphan, "a.pte", old)
    (orphan / "a.pte").unlink()
    with pytest.warns(UserWarning, match="Load it with that"):
        assert saved(orphan, "a.pte", other) == old


class OnDevice(BackendDetails):
    @staticmethod
    def preprocess(program, specs):
        return PreprocessResult(b"0123456789abcdef")


def test_a_delegates_outputs_on_a_device_are_not_state(tmp_path):
    everything = AllNodePartitioner("OnDevice", [CompileSpec("target_device", b"cuda:0")])
    program = torch.export.export(nn.Tanh(), (floats(64),))
    emitted = to_edge_transform_and_lower(program, partitioner=[everything]).to_executorch()
    (tmp_path / "m.pte").write_bytes(emitted.buffer)
    run = explore(tmp_path / "m.pte")
    assert run.partitions[["input_bytes", "output_bytes"]].values.tolist() == [[256, 256]]
    assert run.constants.empty


KERNEL_LIBRARIES = (
    "executorch.extension.pybindings.portable_lib",
    "executorch.kernels.quantized",
    "executorch.extension.llm.custom_ops.custom_ops",
)


@pytest.mark.both_pairs
def test_the_registry_holds_every_kernel_of_upstreams_libraries(made, capfd):
    assert main(["operators", str(made("xnnpack")[1]), "--cmake"]) == 0
    slots = int(re.search(r"-DMAX_KERNEL_NUM=(\d+)", capfd.readouterr().out)[1])
    # Loading kernels cannot be undone, so a child does it.
    with Worker(120, KERNEL_LIBRARIES) as worker:
        registered = worker.call(lambda: Runtime.get().operator_registry.operator_names)
    assert {"llama::custom_sdpa.out", "quantized_decomposed::add.out"} < registered
    # torchao's library is not in the wheel.
    assert len(registered) + 100 < slots
