"""Joins ETDumps that `executor_runner` wrote on Vulkan's real runtime, on software drivers.

Each holds five calls of a program that ExecuTorch 1.5.1 lowered from `vulkan_dumps/models.py`.
"""

from pathlib import Path

import pytest
from support import explore
from vulkan_dumps.models import make

DUMPS = Path(__file__).with_name("vulkan_dumps")
# For each program: its model, its settings, and an op with a word of the shader that computes it.
CASES = {
    "cnn": ("cnn", {}, "max_pool2d", "max_pool2d"),
    "block": ("block", {}, "_softmax", "softmax"),
    "split": ("split", {}, "sigmoid", "sigmoid"),
    "cnn_int8": ("cnn", {"quantize": "int8"}, "convolution", "conv2d"),
    "cnn_fp16": ("cnn", {"options": {"force_fp16": True}}, "max_pool2d", "half"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_shader_of_a_real_dump_goes_to_its_own_op(name):
    kind, settings, op, shader = CASES[name]
    lowered = explore(*make(kind), backend="vulkan", **settings)
    assert "error" not in set(lowered.findings.severity)
    dumps = sorted(DUMPS.glob(f"{name}.*.etdump"))
    assert dumps
    for dump in dumps:
        run = lowered.with_etdump(dump)
        kernels = run.events[run.events.kind == "kernel"]
        is_overhead = kernels.name.str.contains("^ETVK_|^nchw_to_|_to_nchw")
        assert list(kernels.op_ids.map(len) == 0) == list(is_overhead)
        own = run.ops[run.ops.op.str.startswith(f"aten.{op}")].iloc[0]
        assert own.time_ms > 0
        assert any(shader in each.name for each in kernels.itertuples() if own.id in each.op_ids)
