"""The declaration of each argument. `schema.argument` says what one holds.

An argument that code below `pipeline` reads while it measures goes in `_Measuring`, and arrives
there in `Settings`. Any other goes in `Arguments`, below `KW_ONLY`.
"""

# `argument` returns a `dataclasses.field`.
# ruff: noqa: RUF009

import concurrent.futures
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from explorer.arguments import checks
from explorer.arguments.address import Address
from explorer.arguments.schema import (
    ACCURACY,
    DEVICE,
    INPUTS,
    LOWERING,
    REQUIRED,
    SWITCH,
    THE_RUN,
    TIMING,
    VERIFYING,
    Argument,
    Command,
    Flag,
    Function,
    argument,
    declared_in,
)
from explorer.errors import WrongValue
from explorer.record.quantization import DEFAULT_MAX_KL, DEFAULT_MIN_SQNR_DB, SCHEMES, TOP1
from explorer.record.run import ALL_STAGES, STAGES
from explorer.util.files import StrPath

_NEEDS_A_RUNNER = (
    "an Android device needs runner, the path of an executor_runner that is built for it. "
    "ExecuTorch's devtools/scripts/benchmark_android.sh builds one; see also "
    "https://docs.pytorch.org/executorch/stable/using-executorch-building-from-source.html"
)
_SECONDS, _COUNT = Flag("SECONDS", float), Flag("N", int)


def decibels(typed: str) -> float:
    """Read a level from a command line, with or without `dB` after it."""
    return float(typed.lower().removesuffix("db"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Measuring:
    """The arguments that say how a program is run, judged and timed."""

    device: str | None = argument(
        None,
        "The [device](devices.md) to verify and time on: `local`, `ssh://[USER@]HOST[:PORT]`, "
        "`adb` or `adb://SERIAL`; by default this machine's Python runtime.",
        DEVICE,
        check=checks.device,
        flag=Flag("DEVICE"),
        also_for=(".pte", "watch"),
    )
    runner: StrPath | None = argument(
        None,
        "Your own [`executor_runner`](devices.md#your-own-executor_runner), built for that device; "
        "by default the explorer builds its own runner.",
        DEVICE,
        check=checks.file,
        flag=Flag("FILE"),
        also_for=(".pte", "watch"),
    )
    libraries: StrPath | Sequence[StrPath] = argument(
        (),
        "[Shared libraries](devices.md#further-backends-and-kernels) that register further "
        "backends or kernels, to load into the runtime.",
        DEVICE,
        check=checks.files,
        flag=Flag("FILE", form="repeated"),
        also_for=(".pte", "watch"),
    )
    generated_inputs: int = argument(
        3,
        "How many [further inputs](stages.md#generated-inputs) the verify stage generates. It also "
        "tries other sizes of each dynamic axis; 0 turns both off.",
        VERIFYING,
        check=checks.count,
        flag=_COUNT,
        also_for=(".pte", "watch"),
    )
    tolerance: tuple[float, float] | None = argument(
        None,
        "The `(rtol, atol)` within which outputs must match eager; by default it is "
        "[chosen for each output](stages.md#tolerances) from its dtype and scale.",
        VERIFYING,
        check=checks.tolerance,
        flag=Flag(("RTOL", "ATOL"), float),
        also_for=(".pte", "watch"),
    )
    timeout: float = argument(
        120.0,
        "The time limit for one call of the program, in seconds.",
        VERIFYING,
        check=checks.positive_seconds,
        flag=_SECONDS,
        also_for=(".pte", "watch"),
    )
    threads: int | None = argument(
        None,
        "The number of threads for the program, for eager and for any other contender; by default "
        "torch's own count.",
        VERIFYING,
        check=checks.positive_integer,
        flag=_COUNT,
        also_for=(".pte", "watch"),
    )
    metric: Callable[[Any, Any], Any] | str | None = argument(
        None,
        f'`"{TOP1}"`, or a function that [scores](quantization.md#accuracy) the float outputs and '
        "the quantised ones; higher is better.",
        ACCURACY,
        check=checks.metric,
        flag=Flag(
            "F",
            form="function",
            help=f"`{TOP1}`, or a function that [scores](quantization.md#accuracy) the float "
            "outputs and the quantised ones; higher is better.",
        ),
        also_for=("watch",),
    )
    min_metric: float | None = argument(
        None,
        "The lowest score of the metric that passes the `accuracy` claim.",
        ACCURACY,
        check=checks.number,
        flag=Flag("X", float),
        also_for=("watch",),
    )
    min_sqnr_db: float | None = argument(
        None,
        "The lowest signal-to-quantisation-noise ratio (SQNR; higher is better) against the float "
        f"model that passes the `accuracy` claim; {DEFAULT_MIN_SQNR_DB:g} dB where no limit "
        "is given.",
        ACCURACY,
        check=checks.decibels,
        flag=Flag("DB", decibels, alias="min-sqnr"),
        also_for=("watch",),
    )
    max_kl: float | None = argument(
        None,
        "For a language model: the largest mean [KL divergence](quantization.md#language-models) "
        "from the float model, in nats a token, that passes the `accuracy` claim; "
        f"{DEFAULT_MAX_KL:g} where no limit is given.",
        ACCURACY,
        check=checks.amount,
        flag=Flag("NATS", float),
        also_for=("watch",),
    )
    thorough: bool = argument(
        False,
        "Whether to [judge every check input in full](stages.md#many-check-inputs), and to rank "
        "every quantised layer, even where nothing is wrong.",
        ACCURACY,
        check=checks.boolean,
        flag=SWITCH,
        also_for=("watch",),
    )
    benchmark_seconds: float = argument(
        2.0,
        "The time budget for each method's timed rounds.",
        TIMING,
        check=checks.positive_seconds,
        flag=_SECONDS,
        also_for=(".pte", "watch"),
    )
    contenders: Sequence[str] = argument(
        (),
        "What to time besides the program and eager: `portable` (the model with no delegate) or "
        "`torch.compile`.",
        TIMING,
        check=checks.contenders,
        flag=Flag("NAME", form="repeated"),
        also_for=(".pte", "watch"),
    )
    profile: bool = argument(
        True,
        "Whether to time each op and kernel, which for AOTI takes a second build.",
        TIMING,
        flag=SWITCH,
        also_for=(".pte", "watch"),
    )
    shortcuts: bool = argument(
        True,
        "Whether the explorer's own lowerings take the [shortcuts](performance.md#shortcuts) that "
        "make them quicker; turn them off to rule them out as a cause.",
        LOWERING,
        check=checks.boolean,
        flag=SWITCH,
        also_for=("watch",),
    )
    search_seconds: float = argument(
        60.0,
        "The time limit for all the searches that [find the op behind a failure]"
        "(failures.md#placing-an-error-that-names-no-op) by cutting the graph down; 0 turns "
        "them off.",
        THE_RUN,
        check=checks.seconds,
        flag=_SECONDS,
        also_for=("watch",),
    )

    def __post_init__(self) -> None:
        for each in declared_in(type(self)):
            object.__setattr__(self, each.name, each.checked(getattr(self, each.name)))
        if self.runner and not self.device:
            raise WrongValue("runner needs a device, such as device='local'")
        if self.device and Address.of(self.device).kind == "adb" and not self.runner:
            raise WrongValue(_NEEDS_A_RUNNER)
        if self.device and "torch.compile" in self.contenders:
            raise WrongValue(
                "torch.compile runs on this machine, so it is no contender on a device"
            )
        if (least := self.min_metric) is None:
            return
        if self.metric is None:
            raise WrongValue(f"min_metric needs a metric, such as metric={TOP1!r}")
        if isinstance(self.metric, str) and not 0 <= least <= 1:
            raise WrongValue(f"min_metric for {TOP1} is a share from 0 to 1, not {least!r}")

    @property
    def is_remote(self) -> bool:
        """Whether programs run on another machine, which this one's load does not disturb."""
        return self.device not in (None, "local")

    @property
    def library_paths(self) -> tuple[Path, ...]:
        """`libraries`, in the form that its check leaves."""
        return checks.files("libraries", self.libraries)

    @property
    def least_sqnr_db(self) -> float | None:
        """The SQNR that the `accuracy` claim needs, or None where another limit decides."""
        return self.min_sqnr_db if self.has_accuracy_goal else DEFAULT_MIN_SQNR_DB

    @property
    def has_accuracy_goal(self) -> bool:
        """Whether the caller said how much accuracy is needed, which lets `optimize` quantise."""
        return any(each is not None for each in (self.min_sqnr_db, self.min_metric, self.max_kl))


@dataclass(frozen=True, kw_only=True)
class Settings(_Measuring):
    """How to run, judge and time a program: the measuring arguments, without the model.

    Attributes:
        in_depth: Whether a run that passes still ranks its quantised layers, and tries changes on
            its costly ops. It is no argument: a search turns it off for its candidates.
    """

    in_depth: bool = True


@dataclass(frozen=True, eq=False)
class Arguments(_Measuring):
    """One call's arguments, checked as far as they can be without torch or ExecuTorch."""

    # Callers pass these ten by position, so their order is fixed.
    model: Any = argument(
        REQUIRED,
        "An `nn.Module`, which is [left as it was](side-effects.md#your-model); an "
        "`ExportedProgram` or `{method: ExportedProgram}`; a `.pt2` path; a "
        '[`.pte` path](bare-pte.md); or [`"hf:NAME"`](hugging-face.md).',
        INPUTS,
        also_for=(".pte",),
        not_for=("sweep",),
    )
    args: Any = argument(
        None,
        "The example inputs, as a tuple, a list or one tensor. They are optional for an exported "
        "model. With several methods, give a dict by method.",
        INPUTS,
        flag=Flag(
            "F",
            form="function",
            alias="inputs",
            help="For a `.pte`: a function that returns the inputs to run it on.",
            not_on=("demo", "optimize", "reduce"),
        ),
        also_for=(".pte",),
        not_for=("sweep",),
    )
    kwargs: Mapping[str, Any] | None = argument(
        None,
        "The example's keyword inputs. With several methods, give a dict by method.",
        INPUTS,
        also_for=(".pte",),
    )
    backend: Any = argument(
        "xnnpack",
        "A [backend's name](backends.md) in any letter case, a `Partitioner`, or a list of these.",
        LOWERING,
        flag=Flag(
            "B",
            help="A [backend's name](backends.md) in any letter case, or several joined by `+`.",
        ),
        not_for=("sweep",),
    )
    options: Mapping[str, Any] | None = argument(
        None,
        "The backend's options; for a list of backends, `{backend: options}`.",
        LOWERING,
        flag=Flag(
            form="assignments",
            alias="option",
            help="An option of the backend; with several backends, `BACKEND.NAME=VALUE`.",
        ),
        not_for=("sweep",),
    )
    dynamic_shapes: Any = argument(
        None,
        "The dynamic axes of the inputs, as for `torch.export.export`. With several methods, give "
        "a dict by method.",
        INPUTS,
    )
    until: str | None = argument(
        None,
        f"The last stage to run, in any letter case: {', '.join(ALL_STAGES)}.",
        THE_RUN,
        check=checks.stage,
        flag=Flag("STAGE", not_on=("operators",)),
        also_for=(".pte", "watch"),
        not_for=("optimize",),
    )
    check_inputs: Any = argument(
        (),
        "[Further inputs to verify](stages.md#many-check-inputs): any iterable of argument tuples "
        "or keyword dicts, which get the example's other `kwargs`. With several methods, "
        "give a dict by method.",
        INPUTS,
        flag=Flag(
            "F", form="function", help="A function that returns or yields further inputs to verify."
        ),
        also_for=(".pte",),
    )
    fixes: Sequence[str] = argument(
        (),
        "The [fixes](fixes.md) to apply, spelled as findings give them.",
        LOWERING,
        check=checks.one_or_several,
        flag=Flag("FIX", form="repeated", alias="fix"),
    )
    pte: StrPath | None = argument(
        None,
        "[Where to write](side-effects.md#your-files) the `.pte`; any `.ptd` goes "
        "[beside it](side-effects.md#weights-in-a-ptd).",
        THE_RUN,
        flag=Flag("m.pte", not_on=("compare",)),
        not_for=("sweep",),
    )

    _: KW_ONLY
    methods: Mapping[str, Any] | None = argument(
        None,
        "[Several methods](state.md#several-methods) of the module to export, in place of `args`: "
        "each one's name, with its example as an argument tuple or a keyword dict.",
        INPUTS,
        check=checks.values_by_name,
        flag=Flag(
            "F",
            form="function",
            help="A function that returns the module's [methods](state.md#several-methods) to "
            "export, as a dict of their examples by name.",
            not_on=("demo",),
        ),
    )
    length: int | None = argument(
        None,
        "For `hf:NAME`: the [input's length](hugging-face.md), in tokens or seconds.",
        INPUTS,
        check=checks.positive_integer,
        flag=Flag("N", int, not_on=("demo",)),
    )
    layers: int | None = argument(
        None,
        "For `hf:NAME`: how many of the model's layers to keep.",
        INPUTS,
        check=checks.positive_integer,
        flag=Flag("N", int, not_on=("demo",)),
    )
    context: int | None = argument(
        None,
        "For a [language model](hugging-face.md#language-models) by name: how many positions its "
        "cache holds; by default 2,048 (512 for an encoder-decoder), or the model's limit if less.",
        INPUTS,
        check=checks.positive_integer,
        flag=Flag("N", int, not_on=("demo",)),
    )
    text: str | StrPath | None = argument(
        None,
        "For a language model by name: your own text, or a `Path` to it, on which to "
        "[judge the quantised model](quantization.md#language-models); by default English prose.",
        ACCURACY,
        check=checks.text_or_file,
        flag=Flag(
            "FILE",
            Path,
            help="For a language model by name: a file of your own text, on which to "
            "[judge the quantised model](quantization.md#language-models).",
            not_on=("demo",),
        ),
    )
    data: StrPath | Sequence[StrPath] = argument(
        (),
        "For a `.pte`: its `.ptd` files of weights; by default those beside it.",
        INPUTS,
        check=checks.data_files,
        flag=Flag("w.ptd", form="repeated", not_on=("demo",)),
        also_for=(".pte",),
        not_for=("optimize", "reduce", "Explorer", "sweep"),
    )
    quantize: Any = argument(
        None,
        f"A [quantisation scheme](quantization.md#schemes) ({', '.join(SCHEMES)}), a PT2E "
        "`Quantizer` or a torchao config.",
        LOWERING,
        flag=Flag(
            "SCHEME",
            help=f"A [quantisation scheme](quantization.md#schemes): {', '.join(SCHEMES)}.",
        ),
    )
    calibration: Iterable[Any] = argument(
        (),
        "The batches that calibrate `quantize`, as argument tuples or keyword dicts; by default "
        "the example.",
        LOWERING,
        flag=Flag(
            "F",
            form="function",
            help="A function that returns or yields the batches that calibrate `--quantize`.",
        ),
    )
    skip_passes: Sequence[str] = argument(
        (),
        "Passes of the backend's preprocess to [leave out](backends.md#skipping-passes), named as "
        "in the run's list of passes.",
        LOWERING,
        check=checks.pass_names,
        flag=Flag("NAME", form="repeated", alias="skip-pass"),
    )
    strict: bool | None = argument(
        None,
        "Whether `torch.export` runs in strict mode; by default torch decides.",
        LOWERING,
        check=checks.boolean,
        flag=SWITCH,
    )
    constant_methods: Mapping[str, Any] | None = argument(
        None,
        "Methods to add to the program, by name, each of which returns a constant value.",
        LOWERING,
        check=checks.values_by_name,
        flag=Flag(form="assignments", alias="constant-method"),
    )
    compile_config: Any = argument(
        None, "An `EdgeCompileConfig`, passed on to `to_edge_transform_and_lower`.", LOWERING
    )
    transform_passes: Any = argument(
        None,
        "Your own passes on the edge graph, passed on to `to_edge_transform_and_lower`.",
        LOWERING,
        check=checks.transform_passes,
    )
    backend_config: Any = argument(
        None, "An `ExecutorchBackendConfig`, passed on to `to_executorch`.", LOWERING
    )
    calls: Iterable[Any] = argument(
        (),
        "[`Step`s](state.md) or argument tuples, to run in order on one loaded program; a model "
        "with state gets a few by default.",
        INPUTS,
        flag=Flag(
            "F",
            form="function",
            help="A function that returns the [steps](state.md) to run in order on one loaded "
            "program.",
        ),
    )
    reference: Any = argument(
        None,
        "The float form of a `model` that is already quantised; or the model that a `.pte` was "
        "made from.",
        ACCURACY,
        flag=Flag(
            "F",
            form="function",
            help="A `.pt2`, or a function that builds a model: the float form of a quantised "
            "target, or the model that a `.pte` was made from.",
        ),
        also_for=(".pte",),
    )
    title: str | None = argument(
        None,
        "The run's name; by default the model's class, or its file's name.",
        THE_RUN,
        check=checks.text,
        flag=Flag("TEXT"),
        also_for=(".pte",),
    )
    progress: bool = argument(
        True,
        "Whether to show what is under way, such as `partition 40 of 154`; a log gets a line for "
        "each stage, and one every 10 s.",
        THE_RUN,
        flag=SWITCH,
        also_for=(".pte", "watch"),
        not_for=("sweep",),
    )

    @property
    def last_stage(self) -> str:
        """The stage that `until` names, or the last of all."""
        return self.until or STAGES[-1]

    @property
    def settings(self) -> Settings:
        """The measuring arguments alone."""
        return Settings(**{each.name: getattr(self, each.name) for each in declared_in(Settings)})

    @property
    def given(self) -> list[Argument]:
        """The arguments that are not None, empty or at their default."""
        return [each for each in declared_in(type(self)) if each.is_given(getattr(self, each.name))]

    def refuse_a_generator_of_inputs(self) -> None:
        """Raise if `check_inputs` cannot be sent to another process."""
        if checks.has_generator(self.check_inputs):
            raise WrongValue(
                "check_inputs is a generator, which cannot be sent to the processes that lower the "
                "model. Pass a list or a DataLoader."
            )

    def refuse_unused(self, *, quantizes: bool) -> None:
        """Raise for `calibration`, `text` or `pte` where the call would never get to use it."""
        if not quantizes and any(each.name == "calibration" for each in self.given):
            raise WrongValue("calibration is for quantize, which was not given")
        if not quantizes and self.text is not None:
            raise WrongValue("text is for judging quantize, which was not given")
        if self.pte is not None and ALL_STAGES.index(self.last_stage) < ALL_STAGES.index("emit"):
            raise WrongValue(
                f"pte is written by the emit stage, and until={self.until!r} stops before it"
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class OptimizeArguments(Arguments):
    """The arguments of `optimize`: those of `explore`, and two of its own."""

    budget_seconds: float = argument(
        600.0,
        "The time limit for the whole search; a candidate that would end later is not started.",
        THE_RUN,
        check=checks.seconds_or_infinity,
        flag=Flag("SECONDS", float, alias="budget"),
    )
    executor: concurrent.futures.Executor | None = argument(
        None, "Where candidates are lowered, as for `sweep`; this process times them.", THE_RUN
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ReduceArguments(Arguments):
    """The arguments of `reduce`, whose search is its whole work and so has a limit of its own."""

    search_seconds: float = argument(
        600.0,
        "The time limit for cutting the model down.",
        THE_RUN,
        check=checks.positive_seconds,
        flag=_SECONDS,
    )


def arguments_of(function: Function) -> list[Argument]:
    """The declared arguments that a function takes."""
    kind = {"optimize": OptimizeArguments, "reduce": ReduceArguments}.get(function, Arguments)
    return [each for each in declared_in(kind) if each.applies_to(function)]


def flags_of(command: Command) -> list[Argument]:
    """The declared arguments that a command has a flag for."""
    if command == "doctor":
        return [each for each in declared_in(Arguments) if each.group is DEVICE]
    calls: dict[Command, Function] = {"optimize": "optimize", "reduce": "reduce", "watch": "watch"}
    return [
        each
        for each in arguments_of(calls.get(command, "explore"))
        if each.flag and command not in (*each.flag.not_on, *each.group.no_flags_on)
    ]
