"""What capture needs from a backend's package, with defaults for a backend that has no package."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from explorer.capture.hooks import Hooks, observing
from explorer.capture.targets import Target
from explorer.record.compiled import DelegateNeed, Estimate, Listing
from explorer.record.delegates import DelegateFault
from explorer.record.passes import Cell, Conversion, ConversionKind, DelegateNode, Line, Sheet
from explorer.record.run import Label, Record

if TYPE_CHECKING:
    from explorer.capture.line_diff import ReadLines
    from explorer.capture.observation import Observation
    from explorer.capture.pass_hooks import OnPass
    from explorer.capture.refusals import Listener

# A table's row, with the ops that it is about.
SheetRow = tuple[tuple[Cell, ...], tuple[int, ...]]


@dataclass
class Preprocessing:
    """One backend's `preprocess` of its partitions, and what its hooks add to the record.

    Attributes:
        backend_class: Upstream's `BackendDetails` subclass.
        begin: Moves on to the partition that a program holds. `preprocess` does so by itself.
        partitions: The ids of all the partitions that the backend was given.
        partition: The id of the partition that it is working on.
        sheets, conversions, nodes: What has been added for the record so far.
        reserialise: Set by a backend whose work on this partition may serve a later lowering.
    """

    observation: "Observation"
    backend_class: Any
    begin: Callable[[Any], None]
    partitions: list[str] = field(default_factory=list)
    partition: str = ""
    sheets: list[Sheet] = field(default_factory=list)
    conversions: list[Conversion] = field(default_factory=list)
    nodes: list[DelegateNode] = field(default_factory=list)
    reserialise: Callable[[Mapping[int, int]], bytes] | None = None

    @property
    def record(self) -> Record:
        """The record of the lowering."""
        return self.observation.record

    def observing(self, what: str) -> AbstractContextManager[None]:
        """A block in which an error becomes a gap named `what`, and the lowering goes on."""
        return observing(self.record, "preprocess", what)

    def add_sheet(
        self, title: str, note: str, columns: tuple[str, ...], rows: Sequence[SheetRow]
    ) -> None:
        """Add a table to the preprocess panel."""
        cells, op_ids = tuple(row for row, _ in rows), tuple(ids for _, ids in rows)
        self.sheets.append(Sheet(title, note, self.partition, columns, cells, op_ids))

    def add_conversion(
        self, kind: ConversionKind, description: str, size: int, op_ids: tuple[int, ...]
    ) -> None:
        """Note a copy of `size` bytes that the backend inserted for these ops."""
        self.conversions.append(Conversion(self.partition, kind, description, size, op_ids))

    def add_nodes(self, nodes: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        """Note the kind and the ops of each node of the serialised graph, in order."""
        self.nodes += [DelegateNode(self.partition, *each) for each in nodes]

    def add_faults(self, faults: Iterable[DelegateFault]) -> None:
        """Note the calls of the serialised graph on which the runtime is known to fail."""
        self.record.delegate_faults += tuple(replace(e, partition=self.partition) for e in faults)

    def follow(self, language: str, graph: Any, read: "ReadLines") -> None:
        """List the passes that are run on `graph`, which is the partition in another language."""
        self.observation.passes.follow_converted(self.partition, language, graph, read)

    def add_listing(self, language: str, lines: Iterable[Line]) -> None:
        """Show the partition as the backend's compiler has it, in the `codegen` stage."""
        listing = Listing(self.partition, language, tuple(lines))
        self.record.listings += (listing,)
        self.add_nodes((line.target, line.ids) for line in listing.lines if line.is_op)

    def add_estimate(self, estimate: Estimate) -> None:
        """Note the cycles and the memory that the backend's compiler estimates."""
        self.record.estimates += (replace(estimate, partition=self.partition),)

    def add_need(self, need: DelegateNeed) -> None:
        """Add a row to `run.requirements`."""
        self.record.delegate_needs += (replace(need, partition=self.partition),)

    def add_reference_model(self, name: str, run: Callable[[list[Any]], list[Any]]) -> None:
        """Have `verify` simulate the partition with `run`, from its flat inputs to its outputs."""
        from explorer.capture.observation import ReferenceModel

        known = self.observation.artefacts.reference_models
        self.observation.keep(reference_models={**known, self.partition: ReferenceModel(name, run)})

    def narrow_only(self, op_ids: Iterable[int]) -> None:
        """Note that only these ops compute in the partition's `precision`, and not the others."""
        self.record.partitions = tuple(
            replace(each, in_float32=frozenset(each.op_ids).difference(op_ids))
            if each.id == self.partition and each.precision
            else each
            for each in self.record.partitions
        )

    def close(self) -> None:
        """Put what was added in the record.

        It is done once, since the record's tuples are too slow to grow one by one.
        """
        self.record.sheets += tuple(self.sheets)
        self.record.conversions += tuple(self.conversions)
        self.record.delegate_nodes += tuple(self.nodes)


class Adapter:
    """The part of a backend's interface that capture uses.

    Attributes:
        title: The backend's name as it is written in a sentence.
        colour: As `#rrggbb`. With none, the page picks one.
        is_npu: Whether the CPU beside it is so slow that each op left to that is a finding.
        reuses_partitions: Whether its hooks set `Preprocessing.reserialise`.
        hook_targets: The upstream functions that it hooks or whose local variables are read.
    """

    title = ""
    colour = ""
    is_npu = reuses_partitions = False
    schemes: tuple[str, ...] = ()
    hook_targets: tuple[Target, ...] = ()

    def __init__(self, name: str) -> None:
        self.name = name

    def add_label(self, record: Record) -> None:
        """Store the backend's title and colour in the record, if it has a colour."""
        if self.colour:
            record.labels[self.name] = Label(
                self.title or self.name, self.colour, self.is_npu, self.schemes
            )

    def add_to(self, record: Record) -> None:
        """List the backend among the record's backends, with its label."""
        self.add_label(record)
        if self.name not in record.backends:
            record.backends += (self.name,)

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        """The `Listener` that finds out why this partitioner does not delegate an op."""
        from explorer.capture.refusals import Listener

        return Listener(record, name, partitioner)

    def precision(self, compile_specs: list[Any]) -> str | None:
        """The dtype in which a partition with these specs computes floats, if not the graph's."""
        return None

    def catch_passes(self, hooks: Hooks, backend_class: Any, on_pass: "OnPass") -> None:
        """Route to `on_pass` the backend's passes that are neither pass objects nor `*_pass`."""

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        """Install hooks that last while the backend preprocesses its partitions."""


def backend_class_named(name: str) -> Any:
    """The `BackendDetails` subclass that upstream would pick for this backend id, or None."""
    from executorch.exir.backend.backend_details import BackendDetails

    return {each.__name__: each for each in BackendDetails.__subclasses__()}.get(name)


class Adapters(Protocol):
    """Finds the adapter for an upstream object. The backend registry implements it."""

    def for_partitioner(self, partitioner: Any) -> Adapter:
        """The adapter of the backend that a partitioner delegates to."""

    def for_backend_class(self, name: str) -> Adapter:
        """The adapter for the name of a `BackendDetails` subclass."""
