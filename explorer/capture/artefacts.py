"""The live objects that a lowering has made or been given so far, which later stages need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from explorer.capture.keeping import Request
from explorer.fx.programs import Programs

# A stored weight's name in the model, and the ops that read it.
WeightOrigin = tuple[str, tuple[int, ...]]
# The names of two calls that `backend_api.to_backend` leads to, with no partitioner.
DELEGATE_WHOLE = "to_backend on a whole program"
WRAP_DELEGATE = "to_edge on a lowered module"


@dataclass(frozen=True)
class SeenCall:
    """A call of one of ExecuTorch's entry points, without the programs or the manager."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Edge:
    """Edge programs, with their manager's settings."""

    programs: Programs
    compile_config: Any
    constant_methods: Any

    @classmethod
    def in_manager(cls, manager: Any) -> "Edge":
        return cls(dict(manager._edge_programs), manager.compile_config, manager._config_methods)


@dataclass(frozen=True)
class Artefacts:
    """Frozen, so that a fork of a lowering can share it.

    Attributes:
        programs: The exported programs that were lowered.
        calls: The caller's own calls, in order.
        requests: What each partitioner asked to keep whole.
        edge: As the first partitioner received it.
        rounds: For each `to_backend`, the partitioner of each method.
        weight_origins: By key in the named data store.
        quantized_by: How a watched script quantised the programs, if that was seen.
        delegated: As `to_executorch` received them, if they hold delegates.
        emitted: The `ExecutorchProgramManager`.
    """

    programs: Programs = field(default_factory=dict)
    calls: tuple[SeenCall, ...] = ()
    requests: tuple[Request, ...] = ()
    edge: Edge | None = None
    rounds: tuple[Mapping[str, Any], ...] = ()
    weight_origins: Mapping[str, WeightOrigin] = field(default_factory=dict)
    quantized_by: Any = None
    delegated: Programs = field(default_factory=dict)
    emitted: Any = None
