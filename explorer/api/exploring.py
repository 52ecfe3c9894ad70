"""`explore`: one model, lowered and measured once."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.arguments import Settings
from explorer.capture.log_capture import silenced
from explorer.errors import WrongValue
from explorer.pipeline.preparing import (
    checked_settings,
    checked_stage,
    is_pte,
    model_files,
    prepare,
)
from explorer.record.run import ALL_STAGES
from explorer.util.files import StrPath, real_path

_MEASURING = (
    "tolerance", "timeout", "contenders", "threads", "benchmark_seconds", "profile",
    "generated_inputs",
)  # fmt: skip
_INPUTS = ("args", "kwargs", "check_inputs", "reference")
FOR_A_PTE = ("model", "data", "until", "progress", "title", *_INPUTS, *_MEASURING)


def explore(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    backend: Any = "xnnpack",
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    until: str | None = None,
    check_inputs: Any = (),
    fixes: Sequence[str] = (),
    pte: StrPath | None = None,
    *,
    compile_config: Any = None,
    transform_passes: Any = None,
    backend_config: Any = None,
    skip_passes: Sequence[str] = (),
    tolerance: tuple[float, float] | None = None,
    timeout: float = Settings.timeout,
    contenders: Sequence[str] = (),
    threads: int | None = None,
    benchmark_seconds: float = Settings.benchmark_seconds,
    profile: bool = True,
    progress: bool = True,
    quantize: Any = None,
    calibration: Iterable[Any] = (),
    reference: Any = None,
    metric: Callable[[Any, Any], Any] | str | None = None,
    min_sqnr_db: float | None = None,
    min_metric: float | None = None,
    calls: Iterable[Any] = (),
    strict: bool | None = None,
    constant_methods: Mapping[str, Any] | None = None,
    title: str | None = None,
    length: int | None = None,
    layers: int | None = None,
    search_seconds: float = Settings.search_seconds,
    data: StrPath | Sequence[StrPath] = (),
    generated_inputs: int = Settings.generated_inputs,
) -> Run:
    """Lower a model through the real ExecuTorch pipeline, run it, and record every stage.

    A model that breaks a stage, or a Ctrl-C, gives a partial run. Only a wrong call raises.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, `{method: ExportedProgram}`, a `.pt2` path,
            or "hf:NAME" for a model on Hugging Face or in a folder. A `.pte` path is read, and then
            run, which runs its code.
        args, kwargs: Example inputs; optional once exported, and by method where there are several.
        backend: "xnnpack", "vulkan", "aoti", "cuda", "metal", "portable", a `Partitioner`,
            or a list of these.
        options: That backend's options; for a list, `{backend: options}`.
        until: The last stage to run.
        check_inputs: Further inputs to verify, as argument tuples or keyword dicts.
        fixes: Values of the `fix` column of `findings`.
        pte: Where to write the `.pte`. Any `.ptd` goes beside it.
        compile_config, transform_passes, backend_config: Passed on to ExecuTorch.
        skip_passes: Passes of the backend's preprocess to leave out, named as in `run.passes`.
        tolerance: `(rtol, atol)`, in place of those chosen from the dtype and scale.
        timeout: Seconds that one call of the compiled model may take.
        contenders: Also time "portable" (no delegate) or "torch.compile".
        threads: For every contender; torch's own count by default.
        benchmark_seconds: The budget for the timed rounds of each method.
        profile: Whether to time each op and kernel. For AOTI that takes a second build.
        quantize: "int8", "int8_dynamic", "8da4w", a PT2E `Quantizer` or a torchao config.
        calibration: Batches, as argument tuples or keyword dicts; by default the example.
        reference: The float form of a `model` that is already quantised.
        metric: "top1", or a function of the float outputs and the quantised ones. Higher is better.
        min_sqnr_db, min_metric: What the `accuracy` claim needs. With neither, it needs 20 dB.
        calls: `Step`s or argument tuples, which are run in order on one loaded program.
        strict, constant_methods: Passed on to `torch.export` and to ExecuTorch.
        title: The run's name, in place of the model's class.
        length, layers: For "hf:NAME": the input's tokens or seconds, and how many layers to keep.
        search_seconds: For cutting the graph down to place a failure. 0 turns every search off.
        data: For a `.pte`: its `.ptd` files, if they are not beside it.
        generated_inputs: How many further inputs verify makes up, besides other sizes of each
            dynamic axis. 0 makes none of either.
    """
    if is_pte(model):
        return _opened(locals())
    last = checked_stage(until)
    experiment, recipe = prepare(
        model, args, kwargs, backend=backend, options=options, dynamic_shapes=dynamic_shapes,
        check_inputs=check_inputs, fixes=fixes, pte=pte, compile_config=compile_config,
        transform_passes=transform_passes, backend_config=backend_config, tolerance=tolerance,
        timeout=timeout, contenders=contenders, threads=threads,
        benchmark_seconds=benchmark_seconds, profile=profile, skip_passes=skip_passes,
        quantize=quantize, calibration=calibration, reference=reference, metric=metric,
        min_sqnr_db=min_sqnr_db, calls=calls, strict=strict, constant_methods=constant_methods,
        title=title, length=length, layers=layers, search_seconds=search_seconds, data=data,
        min_metric=min_metric, generated_inputs=generated_inputs,
    )  # fmt: skip
    if experiment.workload.calibration and not recipe.quantizing:
        raise WrongValue("calibration is for quantize, which was not given")
    if pte is not None and ALL_STAGES.index(last) < ALL_STAGES.index("emit"):
        raise WrongValue(f"pte is written by the emit stage, and until={last!r} stops before it")
    with ProgressLine(progress) as line:
        return Run(experiment.run(recipe, last, line))._made_from(*model_files(model))


def _opened(given: dict[str, Any]) -> Run:
    """The run of a `.pte`, from all of `explore`'s arguments."""
    for name, parameter in inspect.signature(explore).parameters.items():
        is_empty = isinstance(given[name], list | tuple | dict) and not given[name]
        if name not in FOR_A_PTE and not is_empty and given[name] != parameter.default:
            raise WrongValue(f"{name} needs the model: a .pte is already lowered")
    last = checked_stage(given["until"])
    settings = checked_settings(**{name: given[name] for name in _MEASURING})
    with silenced():
        from explorer.pipeline import bare

    path, inputs = Path(given["model"]).expanduser().absolute(), [given[name] for name in _INPUTS]
    with ProgressLine(given["progress"]) as line:
        record, data = bare.run(path, given["data"], inputs, settings, last, line)
    record.title = given["title"] or record.title
    return Run(record)._made_from(*map(real_path, (path, *data)))
