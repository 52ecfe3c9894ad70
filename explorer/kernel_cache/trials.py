"""Compiles one call into the eager kernel cache, checks it against eager, and times both."""

import dataclasses
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import aoti_eager, config
from torch.utils import _pytree as pytree

from explorer.capture.log_capture import Log, logged
from explorer.devices.device import RunFailed
from explorer.devices.host.worker import Worker
from explorer.devices.in_turn import Rounds, in_turn
from explorer.errors import MachineFault
from explorer.kernel_cache import entries
from explorer.kernel_cache.entries import overload
from explorer.kernel_cache.matching import CachedCall, Refused
from explorer.measure.tolerance import Tolerance, least_precise
from explorer.record.eager import CompileResult

_TIMED_SECONDS, _CALL_SECONDS = 0.4, 120.0
# `aoti_compile_with_persistent_cache`'s own switches. Every other option is Inductor's.
EXPORT_FLAGS = ("remove_runtime_assertions", "disable_constraint_solver")


def device_of(args: Any, kwargs: Any) -> str:
    """The device type of the first tensor among the arguments; `cpu` if there is none."""
    tensors = (
        leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
    )
    return next((tensor.device.type for tensor in tensors), "cpu")


def compile_and_try(call: CachedCall, options: dict[str, Any] | None) -> CompileResult:
    """Compile a call unless it is cached, then check its kernel against eager and time both.

    With `options`, even empty ones, a kernel that is already cached is built again.
    """
    result = CompileResult(
        str(call.op), "", "refused", options=json.dumps(options) if options else ""
    )
    if not call.cache.is_registered:
        try:
            shown = ", ".join(map(entries.describe, call.recorded()))
        except Refused as error:
            return dataclasses.replace(result, detail=str(error))
        result = dataclasses.replace(result, arguments=shown)
        read = (each.entry for each in entries.read(call.cache))
        if corrupt := next((each for each in read if each.status == "corrupt"), None):
            detail = f"{corrupt.detail}. Compiling would overwrite it; repair or remove it first"
            return dataclasses.replace(result, detail=detail)
    if options is None and (library := call.lookup().library):
        return _tried(dataclasses.replace(result, status="hit", library=library), call)
    result = _compiled(result, call, options or {})
    return _tried(result, call) if result.library else result


def _compiled(result: CompileResult, call: CachedCall, options: dict[str, Any]) -> CompileResult:
    cache, log = call.cache, Log()
    flags = {name: options[name] for name in EXPORT_FLAGS if name in options}
    settings = {name: value for name, value in options.items() if name not in flags}
    # Upstream hands `options` to a registered backend, and ignores them itself.
    with logged(log, hide=True), config.patch({} if cache.is_registered else settings):
        library = aoti_eager.aoti_compile_with_persistent_cache(
            cache.namespace, cache.name, cache.device, False, call.op, call.args, call.kwargs,
            options=settings or None, **flags,
        )  # fmt: skip
    if not library:
        errors = [line.partition(": ")[2] for line in log.lines() if line.startswith("ERROR")]
        detail = errors[-1] if errors else "the compiler returned no library"
        return dataclasses.replace(result, status="failed", detail=detail)
    detail = ""
    if not cache.is_registered:
        if (own := call.own_entry()) and own.entry.library != library:
            entries.point_at(own, library)
        if reason := call.lookup().reason:
            detail = f"the dispatcher will not find it: {reason}"
    return dataclasses.replace(result, status="compiled", detail=detail, library=library)


def _tried(result: CompileResult, call: CachedCall) -> CompileResult:
    request = (result.op, result.library, call.args, call.kwargs, call.cache.device)
    try:
        with Worker(_CALL_SECONDS) as worker:
            ok, error, kernel_ms, eager_ms = worker.call(_check_and_time, *request)
    except (RunFailed, MachineFault) as failure:
        return dataclasses.replace(result, detail=f"the kernel could not be run: {failure}")
    return dataclasses.replace(
        result, ok=ok, max_abs_error=error, kernel_ms=kernel_ms, eager_ms=eager_ms
    )


def _check_and_time(
    name: str, library: str, args: Any, kwargs: Any, device: str
) -> tuple[bool, float | None, float, float]:
    op = overload(name)
    runners: Any = torch._C._aoti
    runner = (
        runners.AOTIModelContainerRunnerCuda(library, 1, device)
        if device == "cuda"
        else runners.AOTIModelContainerRunnerCpu(library, 1)
    )
    own_args, own_kwargs = pytree.tree_map_only(
        torch.Tensor,
        lambda t: (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t)
            if 0 not in t.stride()
            else t
        ),
        (args, kwargs),
    )
    tensors = [
        leaf
        for leaf in pytree.tree_leaves((own_args, own_kwargs))
        if isinstance(leaf, torch.Tensor)
    ]
    calls = (lambda: runner.run(tensors), lambda: op(*args, **kwargs))
    actual, expected = (pytree.tree_leaves(call()) for call in calls)
    tolerance = Tolerance(least_precise({str(t.dtype).removeprefix("torch.") for t in tensors}))
    verdicts = list(map(tolerance.judge, actual, expected))

    def milliseconds(call: Callable[[], Any]) -> float:
        started = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1000

    turns = [functools.partial(milliseconds, call) for call in calls]
    samples = in_turn(turns, Rounds(_TIMED_SECONDS, fewest=3, most=sys.maxsize))
    errors = [verdict.max_abs_error for verdict in verdicts if verdict.max_abs_error is not None]
    ok = len(actual) == len(expected) and all(verdict.ok for verdict in verdicts)
    return (
        ok,
        max(errors, default=None),
        statistics.median(samples[0]),
        statistics.median(samples[1]),
    )
