"""The hand-written decompositions, against the ATen ops that they replace."""

import random

import pytest
import torch

from explorer.recipe.decompositions import BY_HAND

aten = torch.ops.aten


def values(*shape, dtype=torch.float32, nans=True):
    """Few distinct values, so that there are ties."""
    x = torch.randint(-3, 4, shape).to(dtype)
    return (
        x.masked_fill(torch.rand(shape) < 0.1, torch.nan) if nans and x.is_floating_point() else x
    )


def three(low, high):
    return [random.randint(low, high) for _ in range(3)]


def coin():
    return random.random() < 0.5


def volume(low=5):
    return values(*[2] * coin(), 3, *three(low, 9), nans=False)


def window():
    kernel = three(1, 3)
    return (
        kernel,
        random.choice([[], [2], three(1, 3)]),
        [random.randint(0, k // 2) for k in kernel],
    )


def convolution():
    groups, transposed, stride = random.choice([1, 2]), coin(), three(1, 3)
    weight = torch.randn(*((4, 6 // groups) if transposed else (6, 4 // groups)), *three(1, 3))
    extra = [random.randrange(each) * transposed for each in stride]
    x, bias = torch.randn(2, 4, *three(5, 7)), torch.randn(6) if coin() else None
    return x, weight, bias, stride, three(0, 2), three(1, 2), transposed, extra, groups


def along_an_axis():
    dtype = random.choice([torch.float32, torch.int64, torch.float16])
    return values(*three(1, 7), dtype=dtype), random.randint(-3, 2), coin()


def scattering():
    dim, dtype = random.randint(-3, 2), random.choice([torch.float32, torch.int64])
    index, reduce = torch.randint(4, three(1, 4)), random.choice(["sum", "mean", "amax", "amin"])
    return values(4, 4, 4, dtype=dtype), dim, index, values(5, 5, 5, dtype=dtype), reduce


def indexing():
    dim, reduce = random.randint(-2, 1), random.choice(["mean", "amax", "amin"])
    return values(4, 4), dim, torch.randint(4, (6,)), values(4, 6).movedim(1, dim), reduce


def bags():
    mode, has_last, dtype = random.randrange(3), coin(), random.choice([torch.int32, torch.int64])
    offsets = torch.tensor(
        [0, *sorted(random.choices(range(9), k=3)), *[8] * has_last], dtype=dtype
    )
    weights = torch.randn(8) if mode == 0 and coin() else None
    indices = torch.randint(5, (8,), dtype=dtype)
    return torch.randn(5, 3), indices, offsets, False, mode, False, weights, has_last


ARGUMENTS = {
    aten._adaptive_avg_pool3d.default: lambda: (volume(1), three(1, 6)),
    aten.adaptive_max_pool2d.default: lambda: (
        values(2, *three(1, 9), nans=False),
        three(1, 6)[1:],
    ),
    aten.adaptive_max_pool3d.default: lambda: (volume(1), three(1, 6)),
    aten.avg_pool3d.default: lambda: (
        volume(),
        *window(),
        coin(),
        coin(),
        random.choice([None, 5]),
    ),
    aten.convolution.default: convolution,
    aten.embedding_bag.default: bags,
    aten.embedding_bag.padding_idx: lambda: (*bags(), random.choice([None, 2, -1])),
    aten.index_reduce.default: indexing,
    aten.kthvalue.default: lambda: (torch.randn(4, 5), random.randint(1, 4), 0, coin()),
    aten.max_pool3d_with_indices.default: lambda: (volume(), *window(), three(1, 2), coin()),
    aten.median.default: lambda: along_an_axis()[:1],
    aten.median.dim: along_an_axis,
    aten.nanmedian.default: lambda: along_an_axis()[:1],
    aten.nanmedian.dim: along_an_axis,
    aten.scatter_reduce.two: scattering,
    aten.sort.default: along_an_axis,
    aten.sort.stable: lambda: (values(3, 40) > 0,),
}


def test_every_decomposition_is_tested():
    assert {*map(str, ARGUMENTS), "aten.multinomial.default"} == set(BY_HAND)


@pytest.mark.parametrize("op", ARGUMENTS, ids=str)
def test_a_decomposition_gives_what_its_op_gives(op):
    for seed in range(60):
        random.seed(seed), torch.manual_seed(seed)
        args, named = ARGUMENTS[op](), {each.name for each in op._schema.arguments}
        kwargs = {"include_self": coin(), "stable": True}
        kwargs = {name: value for name, value in kwargs.items() if name in named}
        ours, torchs = BY_HAND[str(op)](*args, **kwargs), op(*args, **kwargs)
        if "embedding_bag" in str(op):
            ours, torchs = ours[0], torchs[0]
        torch.testing.assert_close(
            ours,
            torchs,
            atol=1e-4,
            rtol=1e-5,
            equal_nan=True,
            msg=lambda text, seed=seed: f"seed {seed}: {text}",
        )


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_as_often_as_torchs(replacement):
    torch.manual_seed(0)
    weights = torch.tensor([1.0, 0.0, 5.0, 2.0]).expand(20_000, 4)
    draws = (
        f(weights, 2, replacement) for f in (BY_HAND["aten.multinomial.default"], aten.multinomial)
    )
    ours, torchs = ((each[:, 0] * 4 + each[:, 1]).bincount(minlength=16) for each in draws)
    assert (ours == 0).equal(torchs == 0)
    assert (ours - torchs).abs().max() < 400
