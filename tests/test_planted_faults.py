"""Verify on generated models: a planted fault is always found, and a healthy model never blamed.

Many models go through one lowering as its methods. For a wider search than the tests make:
`python tests/test_planted_faults.py 20` tries that many seeds and prints the counts.
"""

import random
import sys
from dataclasses import dataclass

import pytest
import torch
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from support import explore
from torch import nn

pytestmark = pytest.mark.usefixtures("shared_children")

WIDTH = 16
STEMS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "norm": lambda: nn.LayerNorm(WIDTH),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
}
COLUMNS = torch.arange(WIDTH)
# What becomes of the scores, which hold the fault, on their way to the first output.
SURROUNDINGS = {
    "alone": lambda scores, x: scores,
    "tiny": lambda scores, x: scores * 0.01,
    "one masked": lambda scores, x: scores.masked_fill(COLUMNS == 3, -1e4),
    "most masked": lambda scores, x: scores.masked_fill(COLUMNS > 1, -torch.finfo(x.dtype).max / 9),
    "mask added": lambda scores, x: scores + (COLUMNS > 7).to(x.dtype) * -1e4,
    "boxes beside": lambda scores, x: torch.cat([x.abs() * 300, scores], 1),
    "boxes among": lambda scores, x: torch.where(COLUMNS % 4 == 0, scores, x * 3000),
    "boxes above": lambda scores, x: torch.cat([x.flatten() * 300, scores[0]]),
}
# A second output, which has no fault.
BYSTANDERS = {
    "zero but for rounding": lambda x: nn.functional.layer_norm(x, (WIDTH,)).mean(-1),
    "cancelling": lambda x: x.softmax(-1).sum(-1) - 1,
    "tails": lambda x: nn.functional.gelu(x - 5),
    "clipped": lambda x: (x @ x.t() - 1).relu(),
    "random": lambda x: torch.rand(2),
}
FAULTS = {
    "tanh": lambda call, x: call(ops.edge.aten.tanh.default, x),
    "negated": lambda call, x: call(
        ops.edge.aten.sigmoid.default, call(ops.edge.aten.neg.default, x)
    ),
    "1% off": lambda call, x: call(
        ops.edge.aten.mul.Scalar, call(ops.edge.aten.sigmoid.default, x), 1.01
    ),
}


@dataclass(frozen=True)
class Generated:
    stem: tuple[str, ...]
    surroundings: str
    bystander: str
    dtype: torch.dtype
    fault: str


class Model(nn.Module):
    def __init__(self, generated):
        super().__init__()
        self.generated = generated
        self.stem = nn.Sequential(*(STEMS[name]() for name in generated.stem))

    def forward(self, x):
        x = self.stem(x)
        first = SURROUNDINGS[self.generated.surroundings](x.sigmoid(), x)
        return first, BYSTANDERS[self.generated.bystander](x)


class Plant(ExportPass):
    def __init__(self, fault):
        super().__init__()
        self.fault = FAULTS[fault]

    def call_operator(self, op, args, kwargs, meta):
        def call(other, *operands):
            return ExportPass.call_operator(self, other, operands, {}, meta)

        if op == ops.edge.aten.sigmoid.default:
            return self.fault(call, args[0])
        return super().call_operator(op, args, kwargs, meta)


def generate(seed):
    """One model for each kind of surroundings, and as many again, by method name."""
    chance, models = random.Random(seed), {}
    for number, surroundings in enumerate([*SURROUNDINGS] * 2):
        dtype = chance.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        models[f"model{number}"] = Generated(
            stem=("linear", *chance.sample(sorted(STEMS), chance.randint(0, 2)), "linear"),
            surroundings=surroundings,
            bystander=chance.choice(sorted(BYSTANDERS)),
            dtype=dtype,
            # One percent is within half precision's own error.
            fault=chance.choice(sorted(FAULTS) if dtype == torch.float32 else ["tanh", "negated"]),
        )
    return models


def misses_and_false_alarms(seed):
    torch.manual_seed(seed)
    models = generate(seed)
    programs = {
        name: torch.export.export(
            Model(each).to(each.dtype).eval(), (3 * torch.randn(8, WIDTH, dtype=each.dtype),)
        )
        for name, each in models.items()
    }
    plants = {name: [Plant(each.fault)] for name, each in models.items()}
    healthy = explore(programs, until="verify").numerics
    planted = explore(
        programs, until="verify", backend="portable", transform_passes=plants
    ).numerics
    assert len(planted) == 2 * len(models)
    misses, false_alarms = [], []
    for row in planted[planted.output == 0].itertuples():
        if row.ok is not False:
            misses.append(models[row.method])
    for row in (*healthy.itertuples(), *planted[planted.output == 1].itertuples()):
        is_random = row.output == 1 and models[row.method].bystander == "random"
        if row.ok is not (None if is_random else True):
            false_alarms.append((models[row.method], row))
    return misses, false_alarms


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_generated_models_give_no_miss_and_no_false_alarm(seed):
    assert misses_and_false_alarms(seed) == ([], [])


if __name__ == "__main__":
    results = [misses_and_false_alarms(seed) for seed in range(int(sys.argv[1]))]
    missed, alarmed = (
        [each for found in column for each in found] for column in zip(*results, strict=True)
    )
    print(*missed, *alarmed, sep="\n")
    models = len(results) * len(generate(0))
    print(f"{models} models: {len(missed)} misses, {len(alarmed)} false alarms")
