"""One lowering under observation: its record, and the upstream objects made so far."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from explorer.capture.keeping import Request
from explorer.capture.partition_reuse import EarlierPartitions
from explorer.capture.passes import PassRecorder
from explorer.capture.stages import StageReporter
from explorer.fx.programs import Programs

# A stored weight's name in the model, and the ops that read it.
WeightOrigin = tuple[str, tuple[int, ...]]
# `SeenCall` names for the two steps of delegating a whole program, with no partitioner.
DELEGATE_WHOLE = "to_backend on a whole program"
WRAP_DELEGATE = "to_edge on a lowered module"


@dataclass(frozen=True)
class SeenCall:
    """A call of one of ExecuTorch's entry points, without the programs or the manager."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class ReferenceModel:
    """Runs what a backend made of one partition, from its flat inputs to its outputs."""

    name: str
    run: Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class Edge:
    """Edge programs, with their manager's settings."""

    programs: Programs
    compile_config: Any
    constant_methods: Any

    @classmethod
    def in_manager(cls, manager: Any) -> "Edge":
        """The programs and settings of an `EdgeProgramManager`."""
        return cls(dict(manager._edge_programs), manager.compile_config, manager._config_methods)


@dataclass(frozen=True)
class Artefacts:
    """The upstream objects that a lowering has made so far. Frozen, so that forks can share it.

    Attributes:
        programs: The exported programs that were lowered.
        calls: The caller's own calls, in order.
        requests: What each partitioner asked to keep whole.
        untransformed: The edge programs before the transform passes, where a lowering resumes.
        edge: The edge programs, as the first partitioner received them.
        rounds: For each `to_backend`, the partitioner of each method.
        weight_origins: The weight behind each key of the named data store.
        quantized_by: How a watched script quantised the programs, if that was seen.
        quantized_shapes: The `dynamic_shapes` of each method's export after `quantize`.
        simulate_every_input: Measures the quantised graph again, where inputs were left out.
        rank_layers: Adds the ranking of the quantised layers to a record.
        idle_rewrites: The recipe's rewrites that found nothing to change.
        delegated: The programs as `to_executorch` received them, if they hold delegates.
        emitted: The `ExecutorchProgramManager`.
        reference_models: By partition id, for the backends that have one.
    """

    programs: Programs = field(default_factory=dict)
    calls: tuple[SeenCall, ...] = ()
    requests: tuple[Request, ...] = ()
    untransformed: Edge | None = None
    edge: Edge | None = None
    rounds: tuple[Mapping[str, Any], ...] = ()
    weight_origins: Mapping[str, WeightOrigin] = field(default_factory=dict)
    quantized_by: Any = None
    quantized_shapes: Mapping[str, Any] = field(default_factory=dict)
    simulate_every_input: Callable[["Observation"], object] | None = None
    rank_layers: Callable[["Observation"], None] | None = None
    idle_rewrites: set[Any] = field(default_factory=set)
    delegated: Programs = field(default_factory=dict)
    emitted: Any = None
    reference_models: Mapping[str, ReferenceModel] = field(default_factory=dict)

    @property
    def resumes(self) -> bool:
        """Whether a lowering that starts now has an earlier one's decomposition to go on from."""
        return bool(self.edge or self.untransformed)

    @property
    def observed_edge(self) -> Edge:
        """The edge programs, for work that needs them. Raises if they were not observed."""
        if self.edge is None:
            raise RuntimeError("the edge graph was not observed")
        return self.edge


class Stop(BaseException):
    """Ends a lowering early from inside upstream's call, which catches only `Exception`."""


class Driver:
    """The owner of a lowering, which is called back at each point where the lowering could end.

    This base class stands for a user's own script, which is never stopped or silenced. The
    pipeline's subclass raises `Stop`.
    """

    hides_output = False
    # Where partitions are kept for later lowerings, if they are.
    partitions: EarlierPartitions | None = None
    # How many processes may work on partitions at once.
    cores = 1

    def exported(self, observation: "Observation") -> None:
        """Called when a script has handed its exported programs to ExecuTorch."""

    def before_transform(self, observation: "Observation", edge: Edge) -> None:
        """Called with the edge programs that the entry point's transform passes will be given."""

    def decomposed(self, observation: "Observation") -> None:
        """Called when the edge ops have their ids, before any partitioner tags them."""

    def tagged(self, observation: "Observation") -> None:
        """Called when a round of tagging has ended, before its backends' `preprocess`."""

    def emitted(self, observation: "Observation") -> None:
        """Called when `to_executorch` has made the program."""

    def last_stage(self, observation: "Observation") -> str | None:
        """The stage after which the present round's backends may stop; None if they may not."""
        return None


class Observation:
    """A record being written, with its stage reporter, its pass recorder and its artefacts."""

    def __init__(self, stages: StageReporter, driver: Driver) -> None:
        self.stages, self.driver = stages, driver
        self.record = stages.record
        self.passes = PassRecorder(stages)
        self.artefacts = Artefacts()

    def keep(self, **artefacts: Any) -> None:
        """Set fields of `artefacts`."""
        self.artefacts = dataclasses.replace(self.artefacts, **artefacts)

    def fork(self) -> "Observation":
        """An independent copy of the observation, from which another lowering can continue."""
        duplicate = Observation(self.stages.for_copy(self.record.copy()), self.driver)
        duplicate.passes = self.passes.for_copy(duplicate.stages)
        duplicate.artefacts = self.artefacts
        return duplicate
