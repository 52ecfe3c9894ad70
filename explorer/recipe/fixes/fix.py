"""The base classes of every fix, and of the exact rewrites of the edge graph."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from explorer.backends.calls import Call
from explorer.backends.options import typed_value
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Op
from explorer.record.run import Record


@dataclass(frozen=True)
class Fix(ABC):
    """A change to a recipe.

    Attributes:
        name: How it is spelled, before any argument.
        example: An argument, for a fix that needs one.
        advice: Set by a fix that rewrites ops. It is offered only where it `fits` one.
    """

    name: ClassVar[str]
    example: ClassVar[str] = ""
    advice: ClassVar[str] = ""
    argument: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.argument}" if self.argument else self.name

    @classmethod
    @abstractmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator["Fix"]:
        """The fixes of this kind that the recipe can take, and that have something to work on."""

    @abstractmethod
    def apply(self, recipe: Recipe) -> Recipe:
        """The changed recipe. Raises `WrongValue` for one that cannot take it."""

    def fits(self, node: Node, record: Record) -> bool:
        """Whether it would rewrite this op of the edge graph."""
        return False

    def advice_for(self, node: Node) -> str:
        """What it does, given the first op that it fits."""
        return self.advice

    def works_on(self, record: Record) -> set[int]:
        """The ops that are worth rewriting, if it fits them."""
        return {op.id for op in undelegated_ops(record)}

    def add_labels(self, record: Record) -> None:  # noqa: B027
        """Keep in the record what a finding needs in order to speak of this fix."""


def name_and_value(argument: str) -> tuple[str, Any]:
    """From `NAME=VALUE`, where the value is JSON, a Python literal or a bare word."""
    name, _, text = argument.partition("=")
    return name, typed_value(text)


def undelegated_ops(record: Record) -> list[Op]:
    delegated = {op_id for partition in record.partitions for op_id in partition.op_ids}
    return [op for op in record.ops if op.id not in delegated]


def readers(value: Node) -> list[Node]:
    """The nodes that read this value's memory. In the emitted program a view is not a copy."""
    views = (user for user in value.users if user.target == exir_ops.edge.aten.view_copy.default)
    return [*value.users, *(each for view in views for each in readers(view))]


class Rewrite(ExportPass):
    """Replaces each call that `fits` with what `replacement` builds."""

    def fits(self, node: Node) -> bool:
        raise NotImplementedError

    def replacement(self, node: Node) -> Node:
        raise NotImplementedError

    def add(self, node: Node, op: Any, *args: Any) -> Node:
        """A new call, which takes its place in the source from `node`."""
        new = node.graph.call_function(op, args)
        new.meta = dict(node.meta)
        return new

    def call(self, graph_module: GraphModule) -> PassResult:
        for module in graph_module.modules():
            if not isinstance(module, GraphModule):
                continue
            for node in list(module.graph.nodes):
                if node.op == "call_function" and self.fits(node):
                    with node.graph.inserting_before(node):
                        node.replace_all_uses_with(self.replacement(node))
                    node.graph.erase_node(node)
            module.graph.eliminate_dead_code()
        # This works out the new calls' shapes.
        return super().call(graph_module)


class RewriteFix(Fix):
    """It is on offer where its rewrite fits an op that is on the CPU."""

    rewrite: ClassVar[type[Rewrite]]

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        yield cls()

    def fits(self, node: Node, record: Record) -> bool:
        return self.rewrite().fits(node)

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(self.rewrite, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)
