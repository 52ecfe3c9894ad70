"""The seeded models of `trial.py`, their inputs, and the faults that it plants in them."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

WIDTH, VOCABULARY, SLOTS, LONGEST = 8, 1000, 6, 12
# The clamp's limit. The example stays under a third of it.
LIMIT = 6.0
Call = tuple[Tensor, ...]
CALLS_MADE: Counter[object] = Counter()


class Block(nn.Module):
    """Maps `[batch, positions, WIDTH]` to the same shape, in one of its `forms`."""

    forms: tuple[str, ...] = ()

    def __init__(self, form: str, length: int) -> None:
        super().__init__()
        self.form = form
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / math.sqrt(WIDTH))
        self.bias = nn.Parameter(torch.randn(WIDTH) / 4)


class Dense(Block):
    forms = ("linear", "matmul", "transposed", "addmm", "computed weight")

    def forward(self, h: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        if self.form == "linear":
            return functional.linear(h, self.weight, self.bias).relu()
        if self.form == "addmm":
            return torch.addmm(self.bias, h.flatten(0, 1), self.weight).view(h.shape)
        if self.form == "computed weight":
            return functional.linear(h, self.weight.softmax(0) * 2)
        return h @ (self.weight if self.form == "matmul" else self.weight.T)


class Pointwise(Block):
    forms = ("square", "cube", "fourth power", "no-ops", "crop", "mean", "sum", "amax", "cumsum")

    def forward(self, h: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        if power := {"square": 2, "cube": 3, "fourth power": 4}.get(self.form):
            return (h / 2) ** power
        if self.form == "no-ops":
            return h.expand_as(h).clone().repeat(1, 1, 1)[..., :99].view(h.shape) * self.bias
        if self.form == "crop":
            return functional.pad(h, (2, -2), value=0.5)
        if self.form == "cumsum":
            return h.cumsum(1) / 4
        return h * getattr(h, self.form)(-1).unsqueeze(-1) / 4 + h.amax(1).unsqueeze(1)


class Attention(Block):
    forms = ("unmasked", "causal", "bool", "-inf", "finfo.min", "grouped", "sharp", "shorter keys")

    def forward(self, h: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        query, key = (
            each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (h @ self.weight.T, h)
        )
        value, seen = key, mask[:, None, None, :] & mask[:, None, :, None]
        extra: dict[str, Any] = {"is_causal": self.form in ("causal", "shorter keys")}
        if self.form == "bool":
            extra["attn_mask"] = seen
        elif self.form in ("-inf", "finfo.min"):
            lowest = -torch.inf if self.form == "-inf" else torch.finfo(h.dtype).min
            extra["attn_mask"] = torch.where(seen, 0.0, lowest).to(h.dtype)
        elif self.form == "grouped":
            key, value, extra["enable_gqa"] = key[:, :1], value[:, :1], True
        elif self.form == "sharp":
            query, key = query + 8, key + 8
        elif self.form == "shorter keys":
            key = value = self.weight.view(1, 2, WIDTH, -1)[:, :, :3].expand(len(h), -1, -1, -1)
        out = functional.scaled_dot_product_attention(query, key, value, **extra)
        return out.transpose(1, 2).contiguous().view(h.shape)


class Convolutions(Block):
    forms = ("gelu", "bias", "table", "window")

    def __init__(self, form: str, length: int) -> None:
        super().__init__(form, length)
        self.first, self.second = (nn.Conv1d(WIDTH, WIDTH, k, padding=k // 2) for k in (3, 5))
        self.table = nn.Parameter(torch.randn(WIDTH, length))
        self.register_buffer("window", torch.rand(length))

    def forward(self, h: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        h = self.first(h.transpose(1, 2))
        if self.form == "bias":
            h = h + self.bias[:, None]
        elif self.form != "gelu":
            h = h + self.table if self.form == "table" else h * self.window
        return self.second(functional.gelu(h)).transpose(1, 2)


class Cache(Block):
    forms = ("index", "ring", "slice", "integer", "accumulate", "old view", "patched", "shift")

    def __init__(self, form: str, length: int) -> None:
        super().__init__(form, length)
        self.register_buffer("cache", torch.zeros(SLOTS, WIDTH))
        self.register_buffer("earlier", torch.zeros(WIDTH, SLOTS))

    def forward(self, h: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        row, read = h[:1, 0], self.cache
        if self.form == "slice":
            self.cache[2:3] = row + self.cache[2:3] / 2
        elif self.form == "integer":
            self.cache[-2] = row[0] + self.cache[-2] / 2
        elif self.form == "accumulate":
            self.cache.index_put_((slot,), row, accumulate=True)
        elif self.form == "old view":
            new = self.cache.index_put((slot,), row)
            read = (new.view(-1) - self.cache.view(-1) / 2).view(SLOTS, WIDTH)
            self.cache.copy_(new)
        elif self.form == "shift":
            old, read = self.cache.clone().view(WIDTH, SLOTS), self.earlier.view(SLOTS, WIDTH) + 1
            self.cache[slot] = row
            self.earlier.copy_(old)
        else:
            self.cache[slot - 1 if self.form == "ring" else slot] = row
        if self.form == "patched":
            read = self.cache * 2
            read = read.index_put((slot,), -row) + read.view(-1).view(SLOTS, WIDTH)
        return h * (read * self.weight[:SLOTS]).sum(0)


@dataclass(frozen=True)
class Plan:
    """All that a seed decides.

    Attributes:
        length: Of the example. With `is_dynamic`, any from 1 to `LONGEST` is valid.
        head: "batch first" or "sequence first" for a language model, and otherwise None.
    """

    seed: int
    dtype: torch.dtype
    backend: str
    batch: int
    length: int
    is_dynamic: bool
    head: str | None
    blocks: tuple[tuple[type[Block], str], ...]
    fault: str

    def __str__(self) -> str:
        blocks = ", ".join(f"{kind.__name__}({form})" for kind, form in self.blocks)
        traits = (self.backend, self.dtype, self.is_dynamic and "dynamic", self.head)
        return f"{', '.join(map(str, filter(None, traits)))}: {blocks}; fault: {self.fault}"

    @property
    def positions_axis(self) -> int:
        return 0 if self.head == "sequence first" else 1


# Those of a pass are in `Planted`, and the rest in `Model`.
IN_A_PASS = ("op", "constant", "zero example", "ignored mask", "unreached clamp", "baked size")
ON_SIZES = ("baked size", "branch on length", "int of size")
FAULTS = (*IN_A_PASS, "branch on length", "int of size", "global", "closure", "attribute")


def plan_of(seed: int) -> Plan:
    rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    is_dynamic = fault in ON_SIZES or rng.random() < 0.4
    kinds = rng.choices([Dense, Pointwise, Attention, Convolutions, Cache], [2, 3, 3, 1, 3], k=2)
    # The last two forms of a convolution hold a table of the example's length.
    blocks = tuple(
        (kind, rng.choice(kind.forms[:2] if is_dynamic and kind is Convolutions else kind.forms))
        for kind in kinds[: rng.randint(1, 2)]
    )
    return Plan(
        seed=seed,
        dtype=rng.choices([torch.float32, torch.float16, torch.bfloat16], [6, 3, 1])[0],
        backend=rng.choice(["xnnpack", "xnnpack", "portable"]),
        batch=rng.randint(1, 3),
        length=rng.randint(4, 7),
        is_dynamic=is_dynamic,
        head=rng.choices([None, "batch first", "sequence first"], [6, 1, 1])[0],
        blocks=blocks,
        fault=fault,
    )


def counter() -> Callable[[], int]:
    count = 0

    def counted() -> int:
        nonlocal count
        count += 1
        return count

    return counted


class Model(nn.Module):
    """The plan's blocks, after the ops that its fault needs. Each is built with the same weights.

    With `faulty`, it has the plan's fault, if that is one of the model's own.
    """

    def __init__(self, plan: Plan, *, faulty: bool = False) -> None:
        super().__init__()
        torch.manual_seed(plan.seed)
        self.plan, self.faulty = plan, faulty
        self.blocks = nn.ModuleList(kind(form, plan.length) for kind, form in plan.blocks)
        if plan.head:
            self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.calls, self.counted, self.key = 0, counter(), random.SystemRandom().random()
        self.to(plan.dtype).eval().requires_grad_(False)

    def forward(self, x: Tensor, ids: Tensor, mask: Tensor, slot: Tensor) -> Tensor:
        h = self.at_the_fault(x, mask)
        if self.plan.head == "sequence first":
            h = h + self.embed(ids.t()).transpose(0, 1)
        elif self.plan.head:
            h = h + self.embed(ids)
        for block in self.blocks:
            h = h + block(functional.layer_norm(h, (WIDTH,)), mask, slot)
        return self.head(h.transpose(1, self.plan.positions_axis)) if self.plan.head else h

    def at_the_fault(self, x: Tensor, mask: Tensor) -> Tensor:
        fault, length = self.plan.fault, x.size(1)
        if fault in ("op", "zero example"):
            return x.sin() * 4
        if fault == "constant":
            return functional.leaky_relu(x, 0.125)
        if fault == "ignored mask":
            return torch.where(mask.unsqueeze(-1), x, -x)
        if fault == "unreached clamp":
            return x.clamp(-LIMIT, LIMIT)
        if fault == "baked size":
            return x + (x + 2).mean(1, keepdim=True)
        if not self.faulty:
            return x
        if fault == "branch on length":
            is_other = length > self.plan.length + 2 if self.plan.seed % 2 else length < 4
            return -x if is_other else x
        if fault == "int of size":
            return x * int(length / 2)
        if fault == "global":
            CALLS_MADE[self.key] += 1
            return x + CALLS_MADE[self.key]
        if fault == "attribute":
            self.calls += 1
            return x + self.calls
        return x + self.counted()


class Planted(ExportPass):
    """Miscompiles the first op of the kind that the plan's fault is about."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.is_planted = plan, False

    def call(self, graph_module: torch.fx.GraphModule) -> Any:
        self.is_planted = False
        return super().call(graph_module)

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        aten, make = ops.edge.aten, super().call_operator

        def over_the_examples_length() -> Any:
            total = make(aten.sum.dim_IntList, args, kwargs, meta)
            return make(aten.mul.Scalar, (total, 1 / self.plan.length), {}, meta)

        target, wrong = {
            "op": (aten.sin.default, lambda: make(aten.cos.default, args, {}, meta)),
            "zero example": (aten.sin.default, lambda: make(aten.tanh.default, args, {}, meta)),
            "constant": (aten.leaky_relu.default, lambda: make(op, (args[0], 0.875), {}, meta)),
            "ignored mask": (aten.where.self, lambda: args[1]),
            "unreached clamp": (aten.clamp.default, lambda: args[0]),
            "baked size": (aten.mean.dim, over_the_examples_length),
        }[self.plan.fault]
        if op != target or self.is_planted:
            return make(op, args, kwargs, meta)
        self.is_planted = True
        return wrong()


def example_of(plan: Plan) -> Call:
    """As an example often is: small values, nothing masked, and a positive index."""
    x, ids, mask = _drawn(plan, plan.length, torch.Generator().manual_seed(plan.seed))
    x = torch.zeros_like(x) if plan.fault == "zero example" else x.clamp(-LIMIT / 3, LIMIT / 3)
    return x, ids, torch.ones_like(mask), torch.tensor([2])


def dynamic_shapes_of(plan: Plan, *, faulty: bool = False) -> Any:
    """Export refuses a guard on a named axis, so the faults that make one get `Dim.DYNAMIC`."""
    if not plan.is_dynamic:
        return None
    has_guard = faulty and plan.fault in ("branch on length", "int of size")
    axis = Dim.DYNAMIC(max=LONGEST) if has_guard else Dim("length", min=1, max=LONGEST)
    return {1: axis}, {1: axis}, {1: axis}, None


def fresh_calls(plan: Plan) -> list[Call]:
    """One sequence, with other lengths, larger values, padded masks and negative indices."""
    generator = torch.Generator().manual_seed(plan.seed + 1_000_003)
    lengths = (plan.length, LONGEST, 2, 9, 1, 3, plan.length, 10)
    calls = []
    for length, scale, slot in zip(
        lengths, (1, 1, 3, 10, 1, 0.1, 10, 1), (3, 0, -1, 5, -4, 0, 3, 1), strict=True
    ):
        x, ids, mask = _drawn(plan, length if plan.is_dynamic else plan.length, generator)
        calls.append((x * scale, ids, mask, torch.tensor([slot])))
    return calls


def _drawn(plan: Plan, length: int, generator: torch.Generator) -> Call:
    shape = (plan.batch, length)
    x = torch.randn(*shape, WIDTH, generator=generator).to(plan.dtype)
    ids = torch.randint(VOCABULARY, shape, generator=generator)
    padding = torch.randint(length + 1, (plan.batch, 1), generator=generator)
    return x, ids, torch.arange(length) >= padding
