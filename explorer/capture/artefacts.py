"""The live objects that a lowering has made or been given so far, which later stages need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from explorer.capture.keeping import Request
from explorer.fx.programs import Programs

# A stored weight's name in the model, and the ops that read it.
WeightOrigin = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class SeenCall:
    """A call of one of ExecuTorch's entry points, without the programs or the manager."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Edge:
    """The edge programs as the first partitioner received them, with their manager's settings."""

    programs: Programs
    compile_config: Any
    constant_methods: Any


@dataclass(frozen=True)
class Artefacts:
    """Frozen, so that a fork of a lowering can share it.

    Attributes:
        programs: The exported programs that were lowered.
        calls: The caller's own calls, in order.
        requests: What each partitioner asked to keep whole.
        rounds: For each `to_backend`, the partitioner of each method.
        weight_origins: By key in the named data store.
        emitted: The `ExecutorchProgramManager`.
    """

    programs: Programs = field(default_factory=dict)
    calls: tuple[SeenCall, ...] = ()
    requests: tuple[Request, ...] = ()
    edge: Edge | None = None
    rounds: tuple[Mapping[str, Any], ...] = ()
    weight_origins: Mapping[str, WeightOrigin] = field(default_factory=dict)
    emitted: Any = None
