"""What capture asks of a backend's module. The defaults serve a backend that has none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from explorer.capture.hooks import Hooks
from explorer.capture.lowering import Lowering
from explorer.capture.refusals import Listener
from explorer.record.passes import Cell, Sheet


@dataclass
class Preprocessing:
    """One backend's turn at its partitions. `partition` is the one in hand."""

    lowering: Lowering
    backend_class: Any
    partitions: list[str]
    partition: str = ""

    def add_sheet(
        self,
        title: str,
        note: str,
        columns: tuple[str, ...],
        rows: list[tuple[tuple[Cell, ...], tuple[int, ...]]],
    ) -> None:
        """Add a table to the preprocess panel. Each row comes with the ops that it is about."""
        cells, op_ids = tuple(row for row, _ in rows), tuple(ids for _, ids in rows)
        self.lowering.record.sheets += (Sheet(title, note, self.partition, columns, cells, op_ids),)


class Adapter:
    listener: Callable[..., Listener] = Listener

    def __init__(self, name: str) -> None:
        self.name = name

    def preprocess_owner(self, backend_class: Any) -> Any:
        """The class whose `preprocess` is called once for each partition."""
        return backend_class

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        """Install hooks that last for this backend's turn."""


class Adapters(Protocol):
    def for_partitioner(self, partitioner: Any) -> Adapter: ...

    def for_backend_class(self, name: str) -> Adapter: ...
