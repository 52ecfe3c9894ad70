"""How far each element of a value moves when every op before it is slightly inexact.

The edge graph is run in eager mode with each op's inputs nudged at random. An element that comes
from large terms moves far, even if they cancel. One that a mask filled in, or that comes from small
values, does not, whatever stands beside it.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.fx import nodes, traits
from explorer.fx.interpreting import node_values
from explorer.measure.tolerance import Arithmetic, as_real, least_precise
from explorer.record import units
from explorer.record.graph import quantisation_role

# Backends compute these as a difference from one, so their error does not shrink with the result.
_ABSOLUTELY_INEXACT = {
    "_log_softmax", "elu", "erf", "erfc", "expm1", "gelu", "log1p", "mish", "sigmoid", "softplus",
    "tanh",
}  # fmt: skip


class Sensitivity:
    """The largest movement seen so far in each of the `wanted` nodes, for one input.

    Args:
        computes_in: The dtype that a node's delegate computes floats in, if not their own.

    Attributes:
        moved: By node, for those that hold floats. It is infinite where a nudge gave NaN.
        draws: How many pairs of nudged runs have been made.
    """

    def __init__(
        self,
        program: ExportedProgram,
        inputs: list[Any],
        wanted: Collection[Node],
        computes_in: Callable[[Node], str | None],
    ) -> None:
        self._program, self._inputs, self._computes_in = program, inputs, computes_in
        values = node_values(program, inputs, wanted)
        self._exact = {node: as_real(value) for node, value in values.items() if _is_float(value)}
        self.moved = {node: torch.zeros(value.shape) for node, value in self._exact.items()}
        self.draws = 0

    def draw(self) -> None:
        """Run with one set of nudges and with their opposite, so that a threshold is crossed."""
        for sign in (1, -1):
            nudger = _Nudger(self.draws, sign, self._computes_in)
            values = node_values(self._program, self._inputs, self._exact, nudger.call)
            for node, exact in self._exact.items():
                nudged = as_real(values[node])
                # A shape that depends on data may have changed.
                if nudged.shape == exact.shape:
                    distance = (nudged.double() - exact.double()).abs().float()
                    self.moved[node] = self.moved[node].maximum(
                        distance.nan_to_num(math.inf, math.inf)
                    )
        self.draws += 1


class _Nudger:
    def __init__(self, seed: int, sign: int, computes_in: Callable[[Node], str | None]) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._sign, self._computes_in = sign, computes_in

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        name = nodes.op_name(node.target)
        role = quantisation_role(name)
        if role == "quantize":
            return self._a_step_off(function(*args, **kwargs))
        if role or not nodes.is_op(node) or traits.moves_data(node) or _gathers(node):
            return function(*args, **kwargs)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda tensor: self._nudged(node, tensor), (args, kwargs)
        )
        result = function(*args, **kwargs)
        if units.short_op(name) in _ABSOLUTELY_INEXACT and _is_float(result):
            noise = self._arithmetic(node, result).nudge * self._noise(result)
            return (result + noise).to(result.dtype)
        return result

    def _nudged(self, node: Node, tensor: torch.Tensor) -> torch.Tensor:
        # Masks, counts and positions are exact, and a nudged `1 - mask` would be multiplied by 1e9.
        if not _is_float(tensor) or (tensor.is_floating_point() and tensor.equal(tensor.round())):
            return tensor
        factor = self._noise(tensor).mul_(self._arithmetic(node, tensor).nudge).add_(1)
        # It may be the largest weight, so a plain one gets no further copy.
        if tensor.dtype == factor.dtype and tensor.stride() == factor.stride():
            return factor.mul_(tensor)
        return torch.empty_like(tensor).copy_(tensor * factor)

    def _a_step_off(self, quantised: Any) -> Any:
        if not isinstance(quantised, torch.Tensor) or quantised.is_floating_point():
            return quantised
        limits = torch.iinfo(quantised.dtype)
        steps = self._noise(quantised).round().long()
        return (quantised.long() + steps).clamp(limits.min, limits.max).to(quantised.dtype)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        """Uniform between -1 and 1."""
        noise = torch.empty(like.shape).uniform_(-1, 1, generator=self._generator)
        return noise.mul_(self._sign)

    def _arithmetic(self, node: Node, tensor: torch.Tensor) -> Arithmetic:
        return least_precise({nodes.dtype_name(tensor.dtype), self._computes_in(node)})


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _gathers(node: Node) -> bool:
    """It is exact, and nudging its whole table would be slow."""
    return units.short_op(nodes.op_name(node.target)) == "embedding"
