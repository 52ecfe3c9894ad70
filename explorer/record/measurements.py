"""What running the program showed: errors against eager, and times."""

from dataclasses import dataclass
from typing import Literal

SearchMethod = Literal["probe", "bisect", "none"]
FigureKind = Literal["total", "estimate", "other clock"]
# An idle desktop uses a few percent. One busy core of four already disturbs a thread pool.
_BUSY_LOAD = 0.2


@dataclass(frozen=True)
class Reference:
    """What the outputs were compared with, in eager mode.

    Attributes:
        kind: `model` is the user's module. `program` is the exported graph, where that is all
            that was given. `stand_in` is the exported graph in place of a module. `quantized`
            is the graph that `quantize=` made.
        why: Why the module could not be used.
    """

    kind: Literal["model", "program", "stand_in", "quantized"] = "model"
    why: str = ""


@dataclass(frozen=True)
class Check:
    """One output against eager.

    Attributes:
        input: 0 for the example, then the check inputs.
        ok: None where no comparison is possible.
        ran: False where the program gave no outputs at all for this input.
    """

    method: str
    input: int
    contender: str
    output: int
    ok: bool | None
    max_abs_error: float | None = None
    sqnr_db: float | None = None
    nan_mismatches: int = 0
    tolerance: str = ""
    detail: str = ""
    ran: bool = True


@dataclass(frozen=True)
class Probe:
    op_id: int
    ok: bool
    max_abs_error: float | None
    relative_error: float | None


@dataclass(frozen=True)
class Divergence:
    """The search for the first wrong op."""

    method: str
    wrong_undelegated: bool | None
    how: SearchMethod
    op_id: int | None
    note: str
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True)
class InputMismatch:
    method: str
    input: int
    kind: Literal["bound", "memory_order", "signature", "example_order"]
    message: str
    symbol: str | None = None


@dataclass(frozen=True)
class Timing:
    """Uninstrumented end-to-end samples.

    Attributes:
        round_sizes: How the samples were grouped in time.
        other_load: The share of the machine's cores that other programs used meanwhile.
        gpu_ms: A call's summed CUDA activity, with the L2 cache flushed. It is not a latency.
    """

    method: str
    contender: str
    threads: int
    samples_ms: tuple[float, ...]
    round_sizes: tuple[int, ...]
    load_ms: float | None = None
    first_call_ms: float | None = None
    note: str = ""
    other_load: float | None = None
    gpu_ms: float | None = None

    @property
    def busy(self) -> bool:
        return self.other_load is not None and self.other_load > _BUSY_LOAD


@dataclass(frozen=True)
class Event:
    """Time per call, the median over the profiled calls.

    Events with no `parent` do not overlap. The others are kernels inside that delegate call; one
    with no ops is the delegate's overhead.
    """

    name: str
    kind: Literal["op", "delegate", "kernel"]
    ms: float
    start_ms: float
    op_ids: tuple[int, ...] = ()
    partition: str | None = None
    parent: int | None = None
    kernel: int | None = None
    converts_layout: bool = False


@dataclass(frozen=True)
class Figure:
    """Something that a delegate logged, and that cannot be added to the other events.

    Attributes:
        kind: A `total` wraps other events. An `estimate` is from a cost model. One on an
            `other clock` may be either.
    """

    partition: str | None
    name: str
    kind: FigureKind
    value: float
    unit: str


@dataclass(frozen=True)
class Profile:
    """One method's events. `note` says which of a dump's calls were left out."""

    method: str
    source: str
    on_host: bool
    calls: int
    total_ms: float
    events: tuple[Event, ...]
    figures: tuple[Figure, ...] = ()
    note: str = ""


@dataclass(frozen=True)
class Peaks:
    """What a large float32 matrix product and a large copy reached on this machine."""

    gflops: float
    gbytes_per_second: float
