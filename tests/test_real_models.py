"""MiniLM, distilgpt2 and a ResNet, downloaded from Hugging Face.

The counts of partitions and of CPU ops are those that the plain pipeline gives.
"""

import pytest
from support import explore

from benchmarks.models import build, crops, resnet
from explorer.cli import main

pytestmark = pytest.mark.usefixtures("shared_children")


@pytest.mark.parametrize(
    ("name", "backend", "partitions"),
    [("minilm", "xnnpack", 25), ("minilm", "vulkan", 13), ("distilgpt2", "vulkan", None)],
)
def test_every_op_has_a_line_and_every_cpu_op_a_reason(name, backend, partitions):
    run = explore(*build(name), "tag", backend=backend)
    assert run.ops.line.notna().mean() >= 0.98
    assert partitions in (None, len(run.partitions))
    assert set(run.ops[run.ops.backend.isna()].reason_kind) <= {"reported", "derived"}


def test_distilgpt2s_cpu_ops_read_as_a_handful_of_causes_with_attention_as_one():
    run = explore(*build("distilgpt2"), "tag")
    left = run.ops[run.ops.backend.isna()]
    assert (len(left), len(run.partitions)) == (155, 39)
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
