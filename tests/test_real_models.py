"""MiniLM, distilgpt2 and a ResNet, downloaded from Hugging Face."""

import operator

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from support import explore, partitioner

from benchmarks.models import build, crops, resnet
from explorer.cli import main

pytestmark = [pytest.mark.usefixtures("shared_children"), pytest.mark.network, pytest.mark.slow]


class Tagged(BaseException):
    pass


def plain_counts(model, args, backend):
    """The partitions, and the ops outside them, as the plain pipeline's partitioner tags them."""
    own = partitioner(backend)
    partition = own.partition

    def partition_and_stop(program):
        raise Tagged(partition(program).tagged_exported_program)

    own.partition = partition_and_stop
    with pytest.raises(Tagged) as stopped:
        to_edge_transform_and_lower(torch.export.export(model, args), partitioner=[own])
    calls = [n for n in stopped.value.args[0].graph.nodes if n.op == "call_function"]
    tags = [n.meta.get("delegation_tag") for n in calls if n.target is not operator.getitem]
    return len(set(tags) - {None}), tags.count(None)


def counts(run):
    return len(run.partitions), int(run.ops.backend.isna().sum())


@pytest.mark.parametrize(
    ("name", "backend"),
    [("minilm", "xnnpack"), ("minilm", "vulkan"), ("distilgpt2", "vulkan")],
)
def test_every_op_has_a_line_and_every_op_that_is_not_delegated_a_reason(name, backend):
    run = explore(*build(name), "tag", backend=backend)
    assert run.ops.line.notna().mean() >= 0.98
    assert name != "minilm" or counts(run) == plain_counts(*build(name), backend)
    assert set(run.ops[run.ops.backend.isna()].reason_kind) <= {"reported", "derived"}


def test_distilgpt2s_undelegated_ops_read_as_a_handful_of_causes_with_attention_as_one():
    run = explore(*build("distilgpt2"), "tag")
    left = run.ops[run.ops.backend.isna()]
    assert counts(run) == plain_counts(*build("distilgpt2"), "xnnpack")
    assert "unknown" not in set(left.reason_kind)
    assert run.ops.line.notna().mean() >= 0.98
    assert sorted(run.causes.op_ids.sum()) == list(left.id)
    assert len(run.causes) < len(left) / 10
    from_attention = left[left.origin_op == "aten.scaled_dot_product_attention.default"]
    attention = run.findings[run.findings.fix == "simplify_attention"].iloc[0]
    assert attention.op_ids == list(from_attention.id)
    assert attention.file.endswith("sdpa_attention.py")


def test_every_kernel_of_minilm_links_to_ops_and_a_line():
    kernels = explore(*build("minilm"), "codegen", backend="aoti").kernels
    assert len(kernels) > 50
    assert kernels.op_ids.map(len).min() > 0
    assert kernels.line.notna().all()


@pytest.fixture(scope="module")
def photographs():
    model, [args] = resnet(), crops(1, seed=0)

    def quantised(until, divisor=255, **more):
        data = crops(4, seed=1, divisor=divisor)
        return explore(model, args, until, quantize="int8", calibration=data, **more)

    return quantised


def test_a_resnet_ruined_by_its_calibration_is_told_so_and_fails_the_gate(photographs, tmp_path):
    run = photographs("verify", divisor=255 * 255)
    assert run.accuracy.sqnr_db[0] < 12
    assert list(run.findings.kind) == ["calibration_mismatch"]
    assert run.failure is None
    assert main(["check", str(run.save(tmp_path / "r.etrun"))]) == 1


def test_a_well_calibrated_resnet_gains_4_db_from_the_offered_fix(photographs):
    before = photographs("quantize")
    assert "calibration_mismatch" not in set(before.findings.kind)
    after = photographs("verify", fixes=[before.findings.fix.dropna().iloc[0]])
    assert after.accuracy.sqnr_db[0] >= before.accuracy.sqnr_db[0] + 4
    assert after.quantization.quantized.mean() > 0.6
