"""What running the program showed: errors against eager, and times."""

import itertools
import statistics
from dataclasses import dataclass
from typing import Literal

from explorer.record.graph import Shape
from explorer.util import ratios

SearchMethod = Literal["probe", "bisect", "none"]
FigureKind = Literal["total", "estimate", "other clock"]
# An idle desktop uses a few percent. One busy core of four already disturbs a thread pool.
_BUSY_LOAD = 0.2
# The `input` of a check on a step's inputs.
OF_A_STEP = -1


def input_name(number: int, step: int | None = None, *, generated: bool = False) -> str:
    if generated:
        return f"generated input {number}"
    if number == OF_A_STEP:
        return "a step's input" if step is None else f"the input of step {step}"
    return f"check input {number}" if number else "the example input"


@dataclass(frozen=True)
class Reference:
    """What the outputs were compared with, in eager mode.

    Attributes:
        kind: `model` is the user's module. `program` is the exported graph, where that is all
            that was given. `stand_in` is the exported graph in place of a module. `quantized`
            is the graph that `quantize=` made. A bare `.pte` may have `none`.
        why: Why the module could not be used.
    """

    kind: Literal["model", "program", "stand_in", "quantized", "none"] = "model"
    why: str = ""


@dataclass(frozen=True)
class Check:
    """One output against eager.

    Attributes:
        input: 0 for the example, then the check inputs, then the generated ones; or `OF_A_STEP`.
        ok: None where no comparison is possible.
        ran: False where the program gave no outputs at all for this input.
        mutated: The name of the input that is compared after the call. `output` is its place.
        vacuous: Why passing shows nothing, such as `all zero`.
        rounding: The relative error that rounding alone explains. None where the error comes in
            whole steps, as for integers and after a quantise op.
        generated: The explorer made the input up.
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
    step: int | None = None
    mutated: str | None = None
    vacuous: str = ""
    rounding: float | None = None
    generated: bool = False

    @property
    def input_name(self) -> str:
        return input_name(self.input, self.step, generated=self.generated)

    @property
    def subject(self) -> str:
        return f"the input `{self.mutated}`" if self.mutated else f"output {self.output}"


@dataclass(frozen=True)
class CutOutput:
    """An output of which `fix` returns a part. Only that part is compared with the model's."""

    fix: str
    method: str
    output: int
    model_shape: Shape
    shape: Shape

    def __str__(self) -> str:
        before, after = (", ".join(map(str, each)) for each in (self.model_shape, self.shape))
        name = f"output {self.output}" + ("" if self.method == "forward" else f" of {self.method}")
        return f"{self.fix} returns only the last position of {name}: [{after}], not [{before}]"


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
    kind: Literal["bound", "memory_order", "signature", "example_order", "repeated"]
    message: str
    symbol: str | None = None
    generated: bool = False


@dataclass(frozen=True)
class Timing:
    """Uninstrumented end-to-end samples.

    Attributes:
        round_sizes: How the samples were grouped in time.
        other_load: The share of the machine's cores that other programs used meanwhile.
        gpu_ms: A call's summed CUDA activity, with the L2 cache flushed. It is not a latency.
        label: That of the steps which were timed; None for the method's example.
        tokens: How many a language model takes in each of those steps.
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
    label: str | None = None
    tokens: int | None = None

    @property
    def subject(self) -> tuple[str, str | None]:
        """What was timed, by which contenders and runs are paired."""
        return self.method, self.label

    @property
    def name(self) -> str:
        return self.label or self.method

    @property
    def busy(self) -> bool:
        return self.other_load is not None and self.other_load > _BUSY_LOAD

    @property
    def round_medians(self) -> tuple[float, ...]:
        edges = itertools.accumulate(self.round_sizes, initial=0)
        return tuple(statistics.median(self.samples_ms[a:b]) for a, b in itertools.pairwise(edges))

    def over(self, other: "Timing") -> ratios.Ratio:
        """This median over the other's, which is how much quicker the other is."""
        value = statistics.median(self.samples_ms) / statistics.median(other.samples_ms)
        return ratios.of_rounds(value, self.round_medians, other.round_medians)

    def keeps_up_with(self, eager: "Timing") -> bool | None:
        """Whether it is no slower than `eager`. None where the samples do not show which."""
        speedup = eager.over(self)
        if speedup.is_slower:
            return False
        return (speedup.is_no_slower and len(self.round_sizes) >= ratios.FEWEST_ROUNDS) or None


@dataclass(frozen=True, slots=True)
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
    writes_back: str | None = None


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
    """The events of one method, or of its steps with one `label`.

    `note` says which of a dump's calls were left out.
    """

    method: str
    source: str
    on_host: bool
    calls: int
    total_ms: float
    events: tuple[Event, ...]
    figures: tuple[Figure, ...] = ()
    note: str = ""
    label: str | None = None

    @property
    def name(self) -> str:
        return self.label or self.method


@dataclass(frozen=True)
class Peaks:
    """What a large float32 matrix product and a large copy reached on this machine."""

    gflops: float
    gbytes_per_second: float
