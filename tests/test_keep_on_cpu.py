"""`keep_on_cpu` moves the op that it names, from whatever pattern it is in, and no other."""

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.schema import KernelCall
from support import Apply, explore, pasted
from torch import nn

pytestmark = pytest.mark.usefixtures("shared_children")


def convolutions():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 5, 1), nn.ReLU()]
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 4, 4),)


def linears():
    torch.manual_seed(0)
    model = Apply(lambda a, b, x: b(a(x).relu()).sigmoid(), nn.Linear(8, 6), nn.Linear(6, 4))
    return model, (torch.randn(2, 8),)


def kernels_called(pte):
    """Read from the file, with upstream's deserialiser."""
    [plan] = deserialize_pte_binary(pte.read_bytes()).program.execution_plan
    calls = (each.instr_args for each in plan.chains[0].instructions)
    names = (plan.operators[each.op_index].name for each in calls if isinstance(each, KernelCall))
    return [name.removeprefix("aten::") for name in names if "quantize" not in name]


BATCH_NORM = "_native_batch_norm_legit_no_training"


@pytest.mark.parametrize(
    ("build", "backend", "scheme", "op", "on_cpu"),
    [
        (convolutions, "xnnpack", None, "aten.relu.default", ["relu", "relu"]),
        (convolutions, "xnnpack", None, f"aten.{BATCH_NORM}.default", [BATCH_NORM]),
        (convolutions, "xnnpack", None, "aten.convolution.default#2", ["convolution"]),
        (linears, "xnnpack", None, "aten.linear.default#2", ["permute_copy", "addmm"]),
        (linears, "xnnpack", "int8", "aten.relu.default", ["permute_copy", "addmm", "relu"]),
        (convolutions, "xnnpack", "int8", "aten.relu.default#2", ["convolution", "relu"]),
        (linears, "xnnpack", "int8", "aten.sigmoid.default", ["sigmoid"]),
        (convolutions, "xnnpack", "int8", "aten.convolution.default#2", ["convolution"]),
        (linears, "xnnpack", "int8_dynamic", "aten.linear.default#1", ["permute_copy", "addmm"]),
        (convolutions, "vulkan", None, "aten.relu.default#1", ["relu"]),
        (linears, "vulkan", None, "aten.addmm.default#2", ["addmm"]),
        (convolutions, "vulkan+xnnpack", None, "aten.relu.default#2", ["relu"]),
        (linears, "xnnpack+vulkan", None, "aten.linear.default#2", ["permute_copy", "addmm"]),
        (convolutions, "aoti", None, "aten.relu.default#2", ["relu"]),
    ],
)
def test_the_op_is_in_the_file_and_the_numbers_hold(tmp_path, build, backend, scheme, op, on_cpu):
    pte, runs_here = tmp_path / "m.pte", backend == "xnnpack"
    run = explore(
        *build(),
        "verify" if runs_here else "emit",
        backend=backend.split("+"),
        quantize=scheme,
        fixes=[f"keep_on_cpu:{op}"],
        pte=pte,
    )
    assert run.failure is None
    assert kernels_called(pte) == on_cpu
    assert list(run.numerics.ok) == [True] * runs_here
    assert run.ops.backend.notna().any()
    assert set(run.findings.kind) <= {"calibrated_on_example"}


@pytest.mark.both_pairs
def test_one_op_is_counted_in_order_says_why_and_has_plain_code(tmp_path):
    model, args = convolutions()
    run = explore(model, args, fixes=["keep_on_cpu:aten.relu.default#2"], pte=tmp_path / "m.pte")
    [kept] = run.ops[run.ops.backend.isna()].itertuples()
    assert (kept.module, "keep_on_cpu" in kept.reason) == ("4", True)
    program = torch.export.export(model, args)
    assert pasted(run.script(), program) == (tmp_path / "m.pte").read_bytes()


@pytest.mark.parametrize("op", ["aten.relu.default#3", "aten.tanh.default"])
def test_an_op_that_the_model_lacks_is_reported(op):
    [finding] = explore(*convolutions(), "tag", fixes=[f"keep_on_cpu:{op}"]).findings.itertuples()
    assert (finding.kind, op in finding.message) == ("idle_fix", True)


@pytest.mark.parametrize("number", ["0", "first", ""])
def test_a_number_that_is_none_is_refused(number):
    with pytest.raises(ValueError, match="counting from 1"):
        explore(*linears(), fixes=[f"keep_on_cpu:aten.relu.default#{number}"])
