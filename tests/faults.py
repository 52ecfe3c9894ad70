"""Small models that fail as users' models do. A comment `# at fault` marks the line to name."""

import dataclasses
import inspect
import math
from typing import Any

import torch
from support import Apply
from torch import nn
from torch.export import Dim
from torch.nn import functional

FAULTS = {}


@dataclasses.dataclass(frozen=True)
class Fault:
    """`cause` and `cure` are words that the first finding must have."""

    function: Any
    args: tuple
    cause: str
    cure: str
    layers: tuple
    shapes: Any
    arguments: dict

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.function)
        return next((first + at for at, text in enumerate(lines) if "# at fault" in text), None)

    def build(self):
        torch.manual_seed(0)
        model = Apply(self.function, *(make() for make in self.layers))
        # `Apply` takes its inputs as one tuple.
        return model, self.args, self.shapes and (self.shapes,)


def fault(*args, cause, cure, layers=(), shapes=None, **arguments):
    def listed(function):
        FAULTS[function.__name__] = Fault(function, args, cause, cure, layers, shapes, arguments)
        return function

    return listed


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def ints(*values):
    return torch.tensor(values)


LENGTH = ({0: Dim("length", min=2, max=32)},)


@fault(floats(4), cause="depends on the values", cure="torch.where")
def branch_on_tensor(x):
    if x.max() > 0:  # at fault
        return x + 1
    return x


@fault(floats(4), cause="depends on the values", cure="torch.where", strict=True)
def branch_under_dynamo(x):
    if x.max() > 0:  # at fault
        return x + 1
    return x


@fault(floats(4), cause="depends on the values", cure="a fixed count")
def loop_until_small(x):
    while x.abs().sum() > 1:  # at fault
        x = x / 2
    return x


@fault(floats(4), ints(3), cause="as a Python number", cure="mask")
def loop_count_from_data(x, count):
    for _ in range(count.item()):  # at fault
        x = x * 2
    return x


@fault(floats(8), cause="size that depends on the values", cure="torch._check")
def length_of_a_selection(x):
    kept = x[x > 0]  # at fault
    if len(kept) > 2:
        return kept[:2]
    return kept


@fault(floats(4), cause="NumPy", cure="strict=True")
def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)  # at fault


@fault(floats(6), cause="length <= 8", cure="max=8", shapes=LENGTH)
def shorter_than_declared(x):
    table = torch.arange(8.0)
    assert x.shape[0] <= 8  # at fault
    return x + table[: x.shape[0]]


@fault(floats(6, 3), cause="length", cure="2*", shapes=LENGTH)
def pairs_of_rows(x):
    return x.view(-1, 2, 3).sum(1)  # at fault


@fault(floats(6), cause="specialised to 6", cure="fixed", shapes=LENGTH)
def fixed_by_a_constant(x):
    y = x.relu()
    return y + torch.ones(6)  # at fault


@fault(
    floats(6), floats(6), cause="equal", cure="rows", shapes=({0: Dim("rows")}, {0: Dim("cols")})
)
def two_names_for_one_length(x, y):
    return x * y  # at fault


@fault(floats(40), cause="40", cure="max=", shapes=LENGTH)
def example_outside_its_range(x):
    return x + 1


@fault(floats(1, 3), cause="example", cure="2", shapes=({0: Dim.DYNAMIC},))
def example_of_one(x):
    return x.sum(1)


@fault(floats(4), floats(4), cause="dynamic_shapes", cure="each input", shapes=LENGTH)
def too_few_shapes(x, y):
    return x + y


class Result:
    def __init__(self, scores):
        self.scores = scores


@fault(floats(4), cause="Result", cure="tuple")
def returns_an_object(x):
    scores = x.softmax(0)
    return Result(scores)  # at fault


@fault(Result(floats(4)), cause="Result", cure="tensors")
def takes_an_object(given):
    return given.scores + 1


@fault(floats(4), cause="differ", cure="same")
def unlike_branches(x):
    return torch.cond(x.sum() > 0, lambda y: y.clone(), lambda y: y.long(), (x,))  # at fault


@fault(floats(2, 5), cause="eager", cure="example", layers=[lambda: nn.Linear(4, 4)])
def wrong_width(linear, x):
    return linear(x)  # at fault


@fault(ints(1, 2).int(), ints(3), cause="int32", cure=".to(")
def joins_mixed_integers(x, y):
    doubled = torch.cat([x, x])
    return torch.cat([doubled, y])  # at fault


@fault(floats(4), cause="complex", cure="real")
def complex_scalar(x):
    return (x * 1j).imag  # at fault


@fault(floats(4, 2), cause="complex", cure="real")
def complex_product(x):
    pairs = torch.view_as_complex(x)
    return torch.view_as_real(pairs * pairs)  # at fault


@fault(floats(3, 3), cause="Core ATen", cure="other ops")
def determinant(x):
    y = x + 1
    return torch.linalg.det(y)  # at fault


@fault(floats(6), cause="Core ATen", cure="other ops")
def running_maximum(x):
    return x.relu().cummax(0).values  # at fault


@fault(floats(8), ints(3), cause="no upper bound", cure="torch._check")
def size_from_data(x, count):
    size = count.item()
    torch._check(size >= 0)
    return torch.zeros(size) + x.sum()  # at fault


@fault(floats(6), cause="cannot be emitted", cure="tensor", shapes=LENGTH)
def root_of_a_length(x):
    y = x + 1
    return y / x.shape[0] ** 0.5  # at fault


@fault(floats(6), cause="cannot be emitted", cure="tensor", shapes=LENGTH)
def square_of_a_length(x):
    return x.new_ones(x.shape[0] ** 2)  # at fault


@fault(ints(6, 2), cause="by zero", cure="clamp", check_inputs=[(ints(6, 0),)])
def divides_by_zero(x):
    return torch.div(x + 1, x, rounding_mode="floor")  # at fault


@fault(floats(4), cause="out of range", cure="clamp", check_inputs=[(floats(4) + 9,)])
def index_out_of_range(x):
    table = torch.arange(8.0)
    return table[x.abs().long()]  # at fault


@fault(floats(3, 2, 2, 2, 2, 2, 2), cause="at most 6", cure="axes")
def seven_axes(x):
    return x + x  # at fault


@fault(floats(*[1] * 16, 2), cause="at most 16", cure="axes", backend="portable")
def seventeen_axes(x):
    return x.sum(0)  # at fault


@fault(floats(3, 8, 8), cause="batch axis", cure="from being delegated")
def unbatched_pooling(x):
    y = x.sigmoid()
    return functional.avg_pool2d(y, 2, count_include_pad=False)  # at fault


@fault(floats(4, 6), cause="no kernel", cure="with other ops")
def sorts(x):
    return x.relu().sort().values  # at fault


@fault(floats(2, 4, 6).permute(2, 0, 1), cause="axis order", cure="contiguous")
def permuted_example(x):
    return x.cumsum(0)


@fault(floats(4), ints(2), cause="depends on the values", cure="index")
def writes_at_an_item(x, place):
    y = x.clone()
    y[place.item()] = 0  # at fault
    return y


@fault(floats(4), cause="as a Python number", cure="tensor")
def float_of_a_tensor(x):
    return x * math.exp(float(x[0]))  # at fault
