"""Measures how far each element of a value moves when every op before it is slightly inexact.

The edge graph is run in eager mode with each op's inputs perturbed at random. An element that is
computed from large terms moves far, even if they cancel. An element that a mask filled in, or that
is computed from small values, does not. An element at a rounding edge or a tie jumps.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import cutting, nodes
from explorer.fx.interpreting import CallNode, node_values
from explorer.fx.nodes import as_real
from explorer.measure.tolerance import Movement, least_precise
from explorer.record.graph import quantisation_role
from explorer.util import units

# Backends compute these as a difference from one, so their error does not shrink with the result.
_ABSOLUTELY_INEXACT = {
    "_log_softmax", "elu", "erf", "erfc", "expm1", "gelu", "log1p", "mish", "sigmoid", "softplus",
    "tanh",
}  # fmt: skip
# These choose among values, and no kernel promises which of two equal ones.
_SELECTIONS = ("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median")
_PRODUCTS, _LARGE = ("linear", "mm", "addmm"), 2**16
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign", "floor_divide", "remainder", "fmod")


class Sensitivity:
    """Tracks how far perturbations have moved each of the `wanted` nodes, for one input.

    Args:
        computes_in: Gives the dtype in which a node's delegate computes floats, if it has its own.
        after_earlier_calls: For a step of a sequence. Given a way to run each op, it runs the
            earlier steps that way, and returns the program with the state that they leave.

    Attributes:
        runs: How many perturbed runs have been made.
    """

    def __init__(
        self,
        program: ExportedProgram,
        inputs: list[Any],
        wanted: Collection[Node],
        computes_in: Callable[[Node], str | None],
        after_earlier_calls: Callable[[CallNode], ExportedProgram] | None = None,
    ) -> None:
        self._inputs, self._computes_in = inputs, computes_in
        self._started = after_earlier_calls or (lambda _: program)
        self._steps = set(filter(_can_jump, program.graph.nodes))
        values = node_values(program, inputs, {*wanted, *self._steps})
        self._exact = {node: value for node, value in values.items() if torch.is_tensor(value)}
        self._moved = {
            n: torch.zeros(as_real(v).shape) for n, v in self._exact.items() if n in wanted
        }
        self._jumped: set[Node] = set()
        self.runs = 0

    def of(self, node: Node) -> Movement | None:
        """How far a node's value has moved: infinitely, where a perturbation gave NaN."""
        if node not in self._moved:
            return None
        jumped = self._jumped and self._jumped & {node, *cutting.ancestors(node)}
        return Movement(self._moved[node], bool(jumped), any(map(_selects, jumped)))

    def draw(self) -> None:
        """Make one more perturbed run. Every second one has the opposite perturbations.

        Those cross any nearby threshold, so they follow at once if a value was seen to jump.
        """
        self._run()
        if self._jumped and self.runs % 2:
            self._run()

    def _run(self) -> None:
        seed, is_opposite = divmod(self.runs, 2)
        perturber = _Perturber(seed, -1 if is_opposite else 1, self._computes_in)
        program = self._started(perturber.call)
        values = node_values(program, self._inputs, self._exact, perturber.call, skips_weights=True)
        for node, exact in self._exact.items():
            if node in self._steps and not values[node].equal(exact):
                self._jumped.add(node)
            # A shape that depends on data may have changed.
            if node in self._moved and values[node].shape == exact.shape:
                distance = (as_real(values[node]).double() - as_real(exact).double()).abs()
                distance = distance.float().nan_to_num(math.inf, math.inf)
                self._moved[node] = self._moved[node].maximum(distance)
        self.runs += 1


def _name(node: Node) -> str:
    return units.short_op(nodes.op_name(nodes.producer(node).target))


def _selects(node: Node) -> bool:
    return _name(node) in _SELECTIONS


def _can_jump(node: Node) -> bool:
    """Whether the smallest change to a node's inputs can change its value by a whole step."""
    value, call = node.meta.get("val"), nodes.producer(node)
    if node.op != "call_function" or not isinstance(value, torch.Tensor) or not node.users:
        return False
    if _is_float(value):
        return _name(node) in _ROUNDINGS or call.kwargs.get("rounding_mode") is not None
    reads_floats = any(_is_float(each.meta.get("val")) for each in call.all_input_nodes)
    return _selects(node) or (reads_floats and not quantisation_role(nodes.op_name(call.target)))


class _Perturber:
    """Runs each op with its inputs perturbed by about the rounding error of its dtype."""

    def __init__(self, seed: int, sign: int, computes_in: Callable[[Node], str | None]) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._sign, self._computes_in = sign, computes_in

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        name = nodes.op_name(node.target)
        role = quantisation_role(name)
        if role == "quantize":
            return self._a_step_off(function(*args, **kwargs))
        if role or not nodes.is_op(node) or nodes.moves_data(node) or _gathers(node):
            return function(*args, **kwargs)
        spared = _large_factor(args) if units.short_op(name) in _PRODUCTS else None
        args, kwargs = pytree.tree_map_only(
            torch.Tensor,
            lambda each: each if each is spared else self._perturbed(node, each),
            (args, kwargs),
        )
        if _selects(node) and "dim" in nodes.arguments_by_name(node):
            return self._with_ties_broken_anew(node, args, kwargs)
        result = function(*args, **kwargs)
        if units.short_op(name) in _ABSOLUTELY_INEXACT and _is_float(result):
            return result.add(self._noise(result), alpha=self._size(node, result)).to(result.dtype)
        return result

    def _with_ties_broken_anew(
        self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a selection on shuffled values, and map its indices back to the real order."""
        function: Any = node.target
        given = nodes.arguments_by_name(node)
        values, axis = args[0], given["dim"]
        if given.get("stable") or not values.dim() or not isinstance(axis, int | None):
            return function(*args, **kwargs)
        count = values.numel() if axis is None else values.size(axis)
        order = torch.randperm(count, generator=self._generator)
        order = order if self._sign > 0 else order.flip(0)
        if axis is None:
            shuffled = values.flatten()[order].view(values.shape)
        else:
            shuffled = values.index_select(axis, order)
        result = function(shuffled, *args[1:], **kwargs)
        return order[result] if torch.is_tensor(result) else (result[0], order[result[1]])

    def _perturbed(self, node: Node, tensor: torch.Tensor) -> torch.Tensor:
        if _is_exact(tensor):
            return tensor
        noise, size = self._noise(tensor), self._size(node, tensor)
        result = torch.empty_like(tensor)
        if not tensor.is_complex():
            (least, most), fill = tensor.aminmax(), _below_any_score(tensor.dtype)
            if fill <= least and most < math.inf:
                # One pass, since this is most of a perturbed run's time. It would make NaN of inf.
                return torch.addcmul(tensor, tensor, noise, value=size, out=result)
            # A mask's fill is left alone. Perturbed, it would outweigh the scores, or overflow.
            noise = noise.masked_fill(tensor < fill, 0)
        return torch.mul(tensor, 1 + size * noise, out=result)

    def _a_step_off(self, quantised: Any) -> Any:
        if not isinstance(quantised, torch.Tensor) or quantised.is_floating_point():
            return quantised
        limits = torch.iinfo(quantised.dtype)
        steps = self._sign * self._noise(quantised).round().long()
        return (quantised.long() + steps).clamp(limits.min, limits.max).to(quantised.dtype)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Random values of this tensor's shape, uniform between -1 and 1. They are read-only."""
        pool, count = _random_pool(), like.numel()
        if 2 * count > len(pool):
            pool = pool.repeat(math.ceil(count / len(pool)) + 1)
        start = int(torch.randint(len(pool) - count, (), generator=self._generator))
        return pool[start : start + count].view(like.shape)

    def _size(self, node: Node, tensor: torch.Tensor) -> float:
        """The signed size of the perturbations of this op's tensor."""
        dtypes = {nodes.dtype_name(tensor.dtype), self._computes_in(node)}
        return self._sign * least_precise(dtypes).perturbation


@functools.cache
def _random_pool() -> torch.Tensor:
    """Values to take noise from. Drawing each anew would take longer than the model's own ops.

    Their number is prime, so they never repeat in step with a tensor's rows.
    """
    pool = torch.empty(2_000_003, dtype=torch.float32, device="cpu")
    return pool.uniform_(-1, 1, generator=torch.Generator().manual_seed(0))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _is_exact(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds only whole numbers, as a mask, a count or a position does.

    Those are not perturbed, since `1 - mask` may be multiplied by 1e9.
    """
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    # One row shows that most tensors do not.
    row = tensor[(0,) * (tensor.dim() - 1)] if tensor.numel() else tensor
    return row.equal(row.round()) and tensor.equal(tensor.round())


def _below_any_score(dtype: torch.dtype) -> float:
    return max(-1e8, torch.finfo(dtype).min / 2)


def _large_factor(args: tuple[Any, ...]) -> torch.Tensor | None:
    """A product's large weight, if it has one, which would be slow to perturb.

    Perturbing the other factor moves each term just as far.
    """
    factors = sorted((e for e in args if torch.is_tensor(e) and e.dim() > 1), key=torch.numel)
    if len(factors) != 2 or factors[1].numel() < _LARGE or _is_exact(factors[0]):
        return None
    return factors[1] if factors[1] is not factors[0] else None


def _gathers(node: Node) -> bool:
    """Whether the op is an embedding lookup, which is exact and would be slow to perturb."""
    return units.short_op(nodes.op_name(node.target)) == "embedding"
