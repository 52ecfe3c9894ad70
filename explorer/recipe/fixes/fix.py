"""The base class of every fix, and the base classes for those that rewrite ops."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.fx import GraphModule, Node

from explorer.backends.calls import Call
from explorer.backends.options import edge_op, typed_value
from explorer.fx.nodes import aten_target
from explorer.fx.programs import Programs
from explorer.recipe.recipe import Recipe
from explorer.record.graph import Op
from explorer.record.run import Record

# What a fix can change, in the pipeline's order. "emit" is the call of `to_executorch`, and
# "outputs" means that the program returns only a part of an output.
Change = Literal[
    "exported graph", "quantisation", "edge graph", "partitioning", "backend options", "emit",
    "outputs",
]  # fmt: skip


@dataclass(frozen=True)
class Fix(ABC):
    """A named change to a recipe. Every subclass declares `name`, `exact` and `changes`.

    Attributes:
        name: The fix's spelling, before any argument.
        changes: The parts of the lowering that the fix changes.
        order: `optimize` applies fixes by rising order, and equal ones in the order it found them.
        only_removes_work: Whether the fix cannot cost time, as one that swaps a kernel may.
        example: A sample argument. A fix takes an argument only if this is set.
        advice: A sentence for findings, set by a fix that rewrites ops. Such a fix is offered only
            where it `fits` an op.
        argument: The text after the colon in `name:argument`.
    """

    name: ClassVar[str]
    changes: ClassVar[tuple[Change, ...]]
    order: ClassVar[int] = 0
    only_removes_work: ClassVar[bool] = False
    example: ClassVar[str] = ""
    advice: ClassVar[str] = ""
    argument: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.argument}" if self.argument else self.name

    @property
    @abstractmethod
    def exact(self) -> bool:
        """Whether the outputs stay the eager model's up to rounding, on every input.

        There is no default, since `optimize` tries exact fixes without being asked. Set a class
        attribute, or a property where the argument decides. What is not known is not exact.
        """

    @property
    def is_rewrite(self) -> bool:
        """Whether the fix changes a graph, and nothing else."""
        return {"exported graph", "edge graph"}.issuperset(self.changes)

    @property
    def cuts_outputs(self) -> bool:
        """Whether the fixed program may return only a part of one of the model's outputs."""
        return "outputs" in self.changes

    @classmethod
    @abstractmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator["Fix"]:
        """The fixes of this kind that the recipe can take, and that have something to work on."""

    @abstractmethod
    def apply(self, recipe: Recipe) -> Recipe:
        """The recipe with this fix. Raises `WrongValue` if the recipe cannot take it."""

    def applies_to(self, programs: Programs) -> bool:
        """Whether a candidate finds work in these exported programs, where only they can say."""
        return True

    def fits(self, node: Node, record: Record) -> bool:
        """Whether the fix would rewrite this op of the edge graph."""
        return False

    def advice_for(self, node: Node) -> str:
        """The sentence that says what the fix does, given the first op that it fits."""
        return self.advice

    def works_on(self, record: Record) -> set[int]:
        """The ids of the ops worth rewriting if the fix fits: by default, non-delegated ops."""
        return {op.id for op in undelegated_ops(record)}

    def removed_ops(self, record: Record) -> set[int]:
        """The ids of the ops that the fix removes, whether or not they are delegated.

        `optimize` ranks the fix by their cost. A fix with `advice` is ranked by the ops it `fits`.
        """
        return set()

    def cut_output(self, output: Any, returned: Any) -> Any:
        """The part of an eager output that matches `returned`, the edge graph's node for it."""
        return output

    def add_labels(self, record: Record) -> None:  # noqa: B027
        """Add to the record the label of any backend that a finding names with this fix."""


def name_and_value(argument: str) -> tuple[str, Any]:
    """Split `NAME=VALUE`, where the value is JSON, a Python literal or a bare word."""
    name, _, text = argument.partition("=")
    return name, typed_value(text)


def aten_op(name: str) -> Any:
    """The op with a name such as `aten.sort.default`. Raises `WrongValue` if there is none."""
    return aten_target(edge_op(name))


def undelegated_ops(record: Record) -> list[Op]:
    """The edge ops that are in no partition."""
    delegated = {op_id for partition in record.partitions for op_id in partition.op_ids}
    return [op for op in record.ops if op.id not in delegated]


def readers(value: Node) -> list[Node]:
    """The nodes that read this value's memory. In the emitted program a view is not a copy."""
    views = (user for user in value.users if user.target == exir_ops.edge.aten.view_copy.default)
    return [*value.users, *(each for view in views for each in readers(view))]


class Rewrite(ExportPass):
    """A pass that replaces each call that `fits` with what `replacement` builds."""

    def fits(self, node: Node) -> bool:
        """Whether this call is to be replaced."""
        raise NotImplementedError

    def replacement(self, node: Node) -> Node:
        """Build the calls that replace `node`, and return the one that gives its result."""
        raise NotImplementedError

    def add(self, node: Node, op: Any, *args: Any) -> Node:
        """Insert a call of `op`, with the source line and other metadata of `node`."""
        new = node.graph.call_function(op, args)
        new.meta = dict(node.meta)
        return new

    def call(self, graph_module: GraphModule) -> PassResult:
        """Replace every call that fits, in control-flow subgraphs too."""
        modules = [each for each in graph_module.modules() if isinstance(each, GraphModule)]
        calls = (node for each in modules for node in each.graph.nodes)
        if not any(node.op == "call_function" and self.fits(node) for node in calls):
            return PassResult(graph_module, False)
        for module in modules:
            for node in list(module.graph.nodes):
                if node.op == "call_function" and self.fits(node):
                    with node.graph.inserting_before(node):
                        node.replace_all_uses_with(self.replacement(node))
                    node.graph.erase_node(node)
            module.graph.eliminate_dead_code()
        # Retracing works out the new calls' shapes.
        return super().call(graph_module)


class RewriteFix(Fix):
    """A fix that runs one `Rewrite` on the edge graph, offered where that fits an op."""

    rewrite: ClassVar[type[Rewrite]]
    changes = ("edge graph",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        yield cls()

    def fits(self, node: Node, record: Record) -> bool:
        return self.rewrite().fits(node)

    def apply(self, recipe: Recipe) -> Recipe:
        passes = (*recipe.extra_passes, Call(self.rewrite, pasted=True))
        return dataclasses.replace(recipe, extra_passes=passes)


class OpsFix(Fix):
    """A fix that runs `rewrite` on the exported graph, for ops such as `sort,median.dim`."""

    rewrite: ClassVar[Callable[..., Any]]
    changes = ("exported graph",)
    example = "median.dim"

    @classmethod
    def of(cls, ops: Iterable[str]) -> Fix:
        """The fix for these ATen ops, in its short spelling."""
        return cls(",".join(each.removeprefix("aten.").removesuffix(".default") for each in ops))

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """None: it is offered only once it has been tried on a failure."""
        return iter(())

    @property
    def op_names(self) -> list[str]:
        """The full names of its ops, such as `aten.sort.default`."""
        given = (each.strip().removeprefix("aten.") for each in self.argument.split(","))
        return [f"aten.{each}" if "." in each else f"aten.{each}.default" for each in given]

    def keywords(self) -> dict[str, Any]:
        """The arguments of `rewrite`, besides the program."""
        return {"ops": list(map(aten_op, self.op_names))}

    def apply(self, recipe: Recipe) -> Recipe:
        rewrite = functools.partial(type(self).rewrite, **self.keywords())
        return dataclasses.replace(recipe, rewrites=(*recipe.rewrites, rewrite))
