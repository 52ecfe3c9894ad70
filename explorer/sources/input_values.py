"""Generates inputs that play the same role as the example's: data for data, a mask for a mask."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy
import torch

from explorer.fx import nodes
from explorer.fx.nodes import as_real
from explorer.record.generated import GeneratedInput, MadeUpValue, Pattern

_Kind = Literal["constant", "mask", "counting", "sorted", "indices", "data"]
_Choice = tuple[Pattern, float, float]
# Audio samples, pixels and quantised values have these dtypes. Indices have the wider ones.
_SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16)


@dataclass(frozen=True)
class Variation:
    """How one generated input departs from the example.

    Attributes:
        turn: 0, 1 or 2. A constant tensor says little of its role, so each turn guesses another.
        spread: The standard deviation of floats, as a multiple of the example's.
        gentle: Floats stay within the example's range, and other values stay as they are. This is
            the second try, for a model that refuses the first.
    """

    turn: int = 0
    spread: float = 1.0
    gentle: bool = False


def _kind(values: torch.Tensor) -> _Kind:
    """Guess a tensor's role from its values."""
    head = values.flatten()[:3]
    if values.is_floating_point() and head.isfinite().all() and head.unique().numel() == 3:
        return "data"
    finite = values[values.isfinite()]
    first = values.flatten()[:1]
    others = values[values != first]
    if not (finite.numel() and others.numel()):
        return "constant"
    rows, is_float = _rows(values), values.is_floating_point()
    if not is_float and rows.size(1) > 2 and bool((rows.diff() == 1).all()):
        return "counting"
    if bool((others == others[0]).all()) and (first.item() == 0 or others[0] == 0):
        return "mask"
    if is_float:
        return "data"
    is_sorted = values.numel() > 2 and bool((values.flatten().diff() >= 0).all())
    return "sorted" if is_sorted else "indices"


def _rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, _row_length(values.shape))


def _row_length(shape: Sequence[int]) -> int:
    """The length of the last axis that is longer than 1."""
    return next((size for size in reversed(shape) if size > 1), 1)


def is_placeholder(inputs: Any) -> bool:
    """Whether no tensor holds real data: each is constant, a padding mask or a run of positions."""
    return not any(map(_holds_data, nodes.tensors(inputs)))


def _holds_data(tensor: torch.Tensor) -> bool:
    values = as_real(tensor)
    kind = _kind(values)
    if kind == "mask":
        rows = _rows(values)
        return bool(((rows[:, 1:] != rows[:, :-1]).sum(1) > 1).any())
    # A lone token is constant too.
    is_lone_value = (
        values.numel() == 1 and math.isfinite(values.item()) and values.item() not in (0, 1)
    )
    return is_lone_value or kind not in ("constant", "counting")


def planned(
    names: Sequence[str], example: list[Any], shapes: Sequence[Any], variation: Variation
) -> tuple[MadeUpValue, ...]:
    """A plan for each flat input that is to differ from the example's.

    `shapes` are as `DynamicSizes.shapes_at` gives them.
    """
    found, is_alone = [], len(nodes.tensors(example)) == 1
    for at, (name, value, shape) in enumerate(zip(names, example, shapes, strict=True)):
        if isinstance(shape, int) and shape != value:
            found.append(MadeUpValue(name, at, "int", None, (), "constant", shape))
        elif isinstance(value, torch.Tensor) and (
            choice := _choice(value, shape, variation, is_alone=is_alone)
        ):
            first, second = (None if each == -math.inf else each for each in choice[1:])
            order = tuple(range(value.dim()) if value.is_contiguous() else value.dim_order())
            dtype = nodes.dtype_name(value.dtype)
            found.append(MadeUpValue(name, at, dtype, shape, order, choice[0], first, second))
    return tuple(found)


def _choice(
    tensor: torch.Tensor, shape: tuple[int, ...], variation: Variation, *, is_alone: bool
) -> _Choice | None:
    """The pattern and parameters to generate a tensor from, or None to keep the example's."""
    values, is_resized = as_real(tensor), tuple(tensor.shape) != shape
    kind, finite = _kind(values), values[values.isfinite()].double()
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    is_float = values.is_floating_point()
    # Positions and offsets accompany other data, so a model's only input is not one of those.
    if is_alone and kind in ("counting", "sorted") and not variation.gentle:
        kind = "indices"
    if kind == "counting" and variation.turn == 1 and not variation.gentle:
        return "counting", low + 1, low + 1
    has_structure = kind in ("counting", "sorted") or (variation.gentle and kind == "mask")
    if not is_resized and (has_structure or (variation.gentle and not is_float)):
        return None
    if kind == "mask":
        head = values.flatten()[0]
        tail = values[values != head][0]
        first, second = (float(each.nan_to_num(0, 0, -math.inf)) for each in (head, tail))
        return "padded", first, second
    if kind in ("counting", "sorted"):
        return "counting", low, low
    if kind == "constant":
        return _for_a_constant(low, tensor, variation)
    if is_float:
        return _for_floats(finite, variation)
    # A negative index or label is a special marker, so other negative values are not valid.
    if low < 0 < high and tensor.dtype not in _SMALL_INTEGERS:
        low = 0
    # Where an index is written to twice, no kernel promises which write stays.
    is_distinct = values.unique().numel() == values.numel() and math.prod(shape) <= high - low + 1
    return "distinct" if is_distinct else "integers", low, high


def _for_floats(finite: torch.Tensor, variation: Variation) -> _Choice:
    low, high = float(finite.min()), float(finite.max())
    if variation.gentle or (low >= 0 and not variation.turn):
        return "uniform", low, high
    # A fill of -1e9 would otherwise set the scale of all the values beside it.
    usual = finite[finite.abs() <= 1e3 * finite.abs().median()] if finite.median() else finite
    return "normal", float(usual.mean()), (float(usual.std(correction=0)) or 1) * variation.spread


def _for_a_constant(value: float, tensor: torch.Tensor, variation: Variation) -> _Choice:
    """Values for a constant, which may be a placeholder for data or a mask that hides nothing."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if variation.gentle:
        near = sorted((value / 2, value)) if value else (0.0, 1.0)
        return ("uniform", near[0], near[1]) if is_float else ("constant", value, value)
    if is_float:
        is_mask = value == 1 and variation.turn == 1 and tensor.numel() > 1
        return ("padded", 1, 0) if is_mask else ("normal", 0, (abs(value) or 1) * variation.spread)
    if value in (0, 1) and tensor.numel() > 1:
        return "padded", value, 1 - value
    if tensor.dtype == torch.bool:
        flipped = float(value if variation.turn == 1 else not value)
        return "constant", flipped, flipped
    # An index of 0 is where `position - 1` wraps around.
    if variation.turn == 1:
        return "constant", 0, 0
    return "integers", min(value, 0), max(value, 1)


def built(generated: GeneratedInput) -> dict[str, Any]:
    """The values of a generated input, by argument name.

    They come from NumPy's `RandomState`, which gives the same numbers in every release.
    """
    chance = numpy.random.RandomState(generated.seed)
    return {each.name: _built(each, chance) for each in generated.values}


def in_place_of(example: list[Any], generated: GeneratedInput) -> list[Any]:
    """The example's flat inputs, with the generated values in their places."""
    made = dict(zip((e.position for e in generated.values), built(generated).values(), strict=True))
    return [made.get(at, value) for at, value in enumerate(example)]


def _built(plan: MadeUpValue, chance: numpy.random.RandomState) -> Any:
    first, second = (-math.inf if each is None else each for each in (plan.first, plan.second))
    if plan.shape is None:
        return int(first)
    dtype = getattr(torch, plan.dtype)
    if dtype.is_complex:
        parts = dataclasses.replace(plan, dtype="float64")
        values = torch.complex(_built(parts, chance), _built(parts, chance))
    else:
        values = torch.as_tensor(_drawn(plan.pattern, first, second, plan.shape, chance))
    return torch.empty_permuted(plan.shape, plan.dim_order, dtype=dtype).copy_(
        values.view(plan.shape)
    )


def _drawn(
    pattern: Pattern,
    first: float,
    second: float,
    shape: tuple[int, ...],
    chance: numpy.random.RandomState,
) -> Any:
    count, length = math.prod(shape), _row_length(shape)
    places = numpy.arange(count) % length
    match pattern:
        case "normal":
            return chance.normal(first, second, count)
        case "uniform":
            return chance.uniform(first, second, count)
        case "distinct" if second - first < 2**24:
            return chance.permutation(int(second - first) + 1)[:count] + int(first)
        case "integers" | "distinct":
            return chance.randint(int(first), min(int(second), 2**62) + 1, count, dtype="int64")
        case "counting":
            return places + int(first)
        case "padded":
            heads = chance.randint(1, max(length, 2), count // length).repeat(length)
            return numpy.where(places < heads, float(first), float(second))
    return numpy.full(count, float(first))
