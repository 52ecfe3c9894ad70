"""What every fix can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node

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
