"""Decompositions for common ops that ExecuTorch has no kernel for, and torch's tables do not cover.

Each takes the arguments of its ATen op, and returns `NotImplemented` for a call that it leaves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[int]


def for_three_axes(sizes: Sizes) -> list[int]:
    """A size for each of three axes. ATen lets one size stand for all."""
    return list(sizes) * (3 // len(sizes))


def pool3d(pool2d: Any, x: Tensor, *sizes: Sizes, in_depth: Any = None) -> Tensor:
    """Pool each plane, and then across the planes.

    `sizes` are the kernel, stride, padding and any dilation. `in_depth` replaces `pool2d` for the
    second step.
    """
    each = list(map(for_three_axes, sizes))
    planes = pool2d(x.reshape(1, -1, *x.shape[-2:]), *(size[1:] for size in each))
    stacks = planes.reshape(1, -1, x.size(-3), planes.size(-2) * planes.size(-1))
    across = ((size[0], other) for size, other in zip(each, (1, 1, 0, 1), strict=False))
    pooled: Tensor = (in_depth or pool2d)(stacks, *across)
    return pooled.reshape(*x.shape[:-3], -1, *planes.shape[-2:])


def avg_pool3d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool3d` as two 2-D pools."""

    def dividing_by(divisor: int | None) -> Any:
        return lambda *args: torch.ops.aten.avg_pool2d(*args, ceil_mode, count_include_pad, divisor)

    first, second = dividing_by(divisor_override), dividing_by(divisor_override and 1)
    return pool3d(first, x, kernel_size, stride or kernel_size, padding, in_depth=second)


def max_pool3d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """`max_pool3d_with_indices` as two 2-D pools."""
    places = []

    def pool2d(*args: Any) -> Any:
        values, indices = torch.ops.aten.max_pool2d_with_indices(*args, ceil_mode)
        places.append(indices)
        return values

    pooled = pool3d(pool2d, x, kernel_size, stride or kernel_size, padding, dilation)
    in_plane, in_stack = places[0], places[1].flatten(2)
    plane = in_stack // (in_plane.size(-2) * in_plane.size(-1))
    indices = in_plane.reshape(1, in_stack.size(1), -1).gather(2, in_stack)
    return pooled, (indices + plane * (x.size(-2) * x.size(-1))).reshape(pooled.shape)


def adaptive_avg_pool3d(x: Tensor, output_size: Sizes) -> Tensor:
    """`adaptive_avg_pool3d` as two 2-D pools."""
    depth, height, width = output_size
    planes = functional.adaptive_avg_pool2d(x.reshape(1, -1, *x.shape[-2:]), (height, width))
    stacks = planes.reshape(1, -1, x.size(-3), height * width)
    pooled = functional.adaptive_avg_pool2d(stacks, (depth, height * width))
    return pooled.reshape(*x.shape[:-3], *output_size)


def adaptive_max_pool(x: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
    """An adaptive max pool, an axis at a time. A short window repeats its last element."""
    pooled_shape = x.shape[-len(output_size) :]
    indices = torch.arange(math.prod(pooled_shape)).view(pooled_shape).expand(x.shape)
    for axis, count in zip(range(x.dim() - 1, -1, -1), reversed(output_size), strict=False):
        size = x.size(axis)
        edges = torch.arange(count + 1) * size
        firsts, lasts = edges[:-1, None] // count, (edges[1:, None] - 1) // count
        longest = (size + 2 * count - 2) // count
        taken = torch.minimum(firsts + torch.arange(longest), lasts).flatten()
        x, indices = (
            each.index_select(axis, taken).unflatten(axis, (count, longest))
            for each in (x, indices)
        )
        indices = indices.gather(axis + 1, x.argmax(axis + 1, keepdim=True)).squeeze(axis + 1)
        x = x.amax(axis + 1)
    return x, indices


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    """A 3-D `convolution` as one 2-D convolution, with the planes that it reads as channels."""
    if x.dim() != 5:
        return NotImplemented
    stride, padding, dilation, extra = map(
        for_three_axes, (stride, padding, dilation, output_padding)
    )
    step, before, after = stride[0], padding[0], padding[0]
    offsets = [tap * dilation[0] for tap in range(weight.size(2))]
    reach = offsets[-1]
    if transposed:
        # In depth, this is a convolution by the flipped kernel of planes with zeros between them.
        x = functional.pad(x.unsqueeze(3), (0, 0, 0, 0, 0, step - 1)).flatten(2, 3)
        before, after = reach - before, reach - after + extra[0] - (step - 1)
        step, offsets, weight = 1, offsets[::-1], weight.transpose(1, 2).flatten(0, 1)
    else:
        weight = weight.flatten(1, 2)
    depth = (x.size(2) + before + after - reach - 1) // step + 1
    x = functional.pad(x, (0, 0, 0, 0, max(before, 0), max(after, 0)))[:, :, max(-before, 0) :]
    taps = torch.stack([x[:, :, at : at + (depth - 1) * step + 1 : step] for at in offsets], 2)
    planes = taps.flatten(1, 2).transpose(1, 2).flatten(0, 1)
    result = torch.convolution(
        planes, weight, bias, stride[1:], padding[1:], dilation[1:], transposed, extra[1:], groups
    )
    return result.unflatten(0, (x.size(0), depth)).transpose(1, 2).contiguous()


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts to `x`."""
    return torch.arange(x.size(dim)).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def stable_order(keys: Tensor, places: Tensor, dim: int) -> Tensor:
    """`places` sorted by the integers `keys`, and by themselves where keys are equal."""
    length = keys.size(dim)
    return (keys * length + places).topk(length, dim, largest=False).values % length


def sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """A stable `sort` by `topk`. A second `topk` puts the indices of equal values in order."""
    numbers = x.int() if x.dtype == torch.bool else x
    values, indices = numbers.topk(x.size(dim), dim, largest=descending)
    previous = values.index_select(dim, (torch.arange(x.size(dim)) - 1).clamp(min=0))
    # NaN is not equal to itself, but sorts as one value.
    is_new = (values != previous) & ((values == values) | (previous == previous))
    return values.to(x.dtype), stable_order(is_new.cumsum(dim), indices, dim)


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`kthvalue` by `sort`."""
    values, indices = (each.narrow(dim, k - 1, 1) for each in sort(x, dim))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` by `sort`. Where there is a NaN, it is the median."""
    if dim is None:
        return median(x.flatten(), 0)[0]
    values, indices = sort(x, dim)
    count = (x == x).sum(dim, keepdim=True)
    at = torch.where(count < x.size(dim), count, (count - 1) // 2)
    found = values.gather(dim, at), indices.gather(dim, at)
    return found if keepdim else tuple(each.squeeze(dim) for each in found)


def nanmedian(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`nanmedian` by `sort`."""
    if dim is None:
        return nanmedian(x.flatten(), 0)[0]
    values, indices = sort(x, dim)
    at = ((x == x).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    found = values.gather(dim, at), indices.gather(dim, at)
    return found if keepdim else tuple(each.squeeze(dim) for each in found)


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """`scatter_reduce` by `scatter_add`, or by scattering the largest value for each place."""
    if reduce == "prod":
        return NotImplemented
    src = src[tuple(map(slice, index.shape))]
    counts = torch.zeros_like(x, dtype=torch.long).scatter_add(dim, index, torch.ones_like(index))
    if reduce in ("sum", "mean"):
        total = (x if include_self else torch.where(counts > 0, 0, x)).scatter_add(dim, index, src)
        if reduce == "sum":
            return total
        counts = (counts + int(include_self)).clamp(min=1).to(x.dtype)
        return total / counts if x.is_floating_point() else total // counts
    # Either way, the value that wins comes last. A NaN always wins.
    flipped = -src if x.is_floating_point() else ~src
    by_value = (src if reduce == "amax" else flipped).topk(src.size(dim), dim, largest=False)[1]
    order = stable_order(index.gather(dim, by_value), positions(index, dim), dim)
    order = by_value.gather(dim, order)
    index, spare = index.gather(dim, order), x.size(dim)
    following = torch.cat([index, torch.full_like(index.narrow(dim, 0, 1), spare)], dim)
    wins = index != following.narrow(dim, 1, index.size(dim))
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    best = padded.scatter(dim, torch.where(wins, index, spare), src.gather(dim, order))
    best = best.narrow(dim, 0, spare)
    if not include_self:
        return best
    return torch.maximum(x, best) if reduce == "amax" else torch.minimum(x, best)


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """`index_reduce` by `scatter_reduce`."""
    spread = index.long().view(positions(source, dim).shape).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """`embedding_bag` as a lookup and a reduction. Its other three outputs serve gradients."""
    offsets, bags = offsets.long(), offsets.size(0) - include_last_offset
    starts = offsets.new_zeros(indices.size(0) + 1).scatter_add(
        0, offsets, torch.ones_like(offsets)
    )
    bag = starts[:-1].cumsum(0) - 1
    if padding_idx is not None:
        bag = torch.where(indices == padding_idx % weight.size(0), bags, bag)
    rows = functional.embedding(indices, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    # An extra bag takes the rows that belong to none.
    empty, reduce = weight.new_zeros(bags + 1, weight.size(1)), ("sum", "mean", "amax")[mode]
    reduced = index_reduce(empty, 0, bag, rows, reduce, include_self=False)
    return reduced[:bags], bag, bag, bag


def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """`multinomial` as a race: each item arrives after an exponential time over its weight."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], num_samples, -1)
    speeds = weights / -torch.rand(weights.shape).clamp(min=1e-30).log()
    return speeds.argmax(-1) if replacement else speeds.topk(num_samples).indices


BY_HAND: dict[str, Callable[..., Any]] = {
    "aten._adaptive_avg_pool3d.default": adaptive_avg_pool3d,
    "aten.adaptive_max_pool2d.default": adaptive_max_pool,
    "aten.adaptive_max_pool3d.default": adaptive_max_pool,
    "aten.avg_pool3d.default": avg_pool3d,
    "aten.convolution.default": conv3d,
    "aten.embedding_bag.default": embedding_bag,
    "aten.embedding_bag.padding_idx": embedding_bag,
    "aten.index_reduce.default": index_reduce,
    "aten.kthvalue.default": kthvalue,
    "aten.max_pool3d_with_indices.default": max_pool3d,
    "aten.median.default": median,
    "aten.median.dim": median,
    "aten.multinomial.default": multinomial,
    "aten.nanmedian.default": nanmedian,
    "aten.nanmedian.dim": nanmedian,
    "aten.scatter_reduce.two": scatter_reduce,
    "aten.sort.default": sort,
    "aten.sort.stable": sort,
}
