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
# The `input` of a check that belongs to a step of a sequence.
OF_A_STEP = -1


def input_name(number: int, step: int | None = None, *, generated: bool = False) -> str:
    """An input as messages name it, such as `the example input` or `check input 2`."""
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
    """The comparison of one output with eager's, on one input.

    Attributes:
        input: 0 for the example, then the check inputs, then the generated ones; or `OF_A_STEP`.
        ok: None where no comparison is possible.
        ran: False where the program gave no outputs at all for this input. With `ok` None, that is
            because the device's runner cannot make the call.
        mutated: The name of the input that is compared after the call. `output` is its place.
        vacuous: Why passing shows nothing, such as `all zero`.
        rounding: The relative error that rounding alone explains. None where the error comes in
            whole steps, as for integers and after a quantise op.
        generated: Whether the explorer made the input up.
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
        """The input that was compared, as messages name it."""
        return input_name(self.input, self.step, generated=self.generated)

    @property
    def subject(self) -> str:
        """What was compared, such as `output 0`, or an input that the call mutates."""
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
    """The comparison of one op's result with eager's, in the search for the first wrong op."""

    op_id: int
    ok: bool
    max_abs_error: float | None
    relative_error: float | None


@dataclass(frozen=True)
class Divergence:
    """The result of the search for the first op whose output is wrong."""

    method: str
    wrong_undelegated: bool | None
    how: SearchMethod
    op_id: int | None
    note: str
    probes: tuple[Probe, ...] = ()


@dataclass(frozen=True)
class InputMismatch:
    """How an input differs from the exported one, where that explains a failure."""

    method: str
    input: int
    kind: Literal["bound", "memory_order", "signature", "example_order", "repeated"]
    message: str
    symbol: str | None = None
    generated: bool = False


@dataclass(frozen=True)
class Timing:
    """One contender's end-to-end latencies on one method, with no instrumentation.

    Attributes:
        threads: 0 where a device's runner chose the number itself.
        round_sizes: How the samples were grouped in time.
        other_load: The share of the machine's cores that other programs used meanwhile.
        gpu_ms: A call's summed CUDA activity, with the L2 cache flushed. It is not a latency.
        label: The label of the steps that were timed; None for the method's example.
        tokens: How many tokens a language model takes in each of those steps.
        peak_bytes: The runner's peak resident memory, on a device that reports it.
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
    peak_bytes: int | None = None

    @property
    def subject(self) -> tuple[str, str | None]:
        """The method and the label, by which timings of different contenders or runs are paired."""
        return self.method, self.label

    @property
    def name(self) -> str:
        """The label of the timed steps, or else the method's name."""
        return self.label or self.method

    @property
    def busy(self) -> bool:
        """Whether other programs used enough of the machine to disturb the timing."""
        return self.other_load is not None and self.other_load > _BUSY_LOAD

    @property
    def round_medians(self) -> tuple[float, ...]:
        """The median of each round's samples, in order."""
        edges = itertools.accumulate(self.round_sizes, initial=0)
        return tuple(statistics.median(self.samples_ms[a:b]) for a, b in itertools.pairwise(edges))

    def over(self, other: "Timing") -> ratios.Ratio:
        """This median divided by the other's, which is the other's speed-up."""
        value = statistics.median(self.samples_ms) / statistics.median(other.samples_ms)
        return ratios.of_rounds(value, self.round_medians, other.round_medians)

    def keeps_up_with(self, eager: "Timing") -> bool | None:
        """Whether this is no slower than `eager`. None where the samples are inconclusive."""
        speedup = eager.over(self)
        if speedup.is_slower:
            return False
        return (speedup.is_no_slower and len(self.round_sizes) >= ratios.FEWEST_ROUNDS) or None


@dataclass(frozen=True, slots=True)
class Event:
    """The time of one op, delegate call or kernel: the median over the profiled calls.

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
    """A number that a delegate logged, and that cannot be added to the timed events.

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
    """The timed events of one method, or of its steps with one `label`.

    Attributes:
        on_host: Whether it is of the run's own calls, on the same runtime as its timings, which may
            be a device's. False for an ETDump that was joined later.
        note: Which of a dump's calls were left out.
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
        """The label of the profiled steps, or else the method's name."""
        return self.label or self.method


@dataclass(frozen=True)
class Peaks:
    """This machine's peak rates, from a large float32 matrix product and a large copy."""

    gflops: float
    gbytes_per_second: float


@dataclass(frozen=True)
class DeviceInfo:
    """The device that a program ran on, where that was not the host's Python runtime.

    Attributes:
        name: Its address, such as `local` or `ssh://pi@board`.
        system, cpu, cores: As in `Record.machine`. Empty if the device could not be reached.
        runner: What ran the program there, in words.
    """

    name: str
    system: str = ""
    cpu: str = ""
    cores: str = ""
    runner: str = ""

    def __str__(self) -> str:
        cores = self.cores and f"{self.cores} {'core' if self.cores == '1' else 'cores'}"
        hardware = ", ".join(filter(None, (self.cpu, self.system, cores)))
        known = "; ".join(filter(None, (hardware, self.runner)))
        return f"{self.name} ({known})" if known else self.name

    @property
    def in_words(self) -> str:
        """The device as a sentence names it, after "on"."""
        return {"local": "the local runner", "adb": "the adb device"}.get(self.name, self.name)
