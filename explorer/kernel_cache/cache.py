"""Inductor's eager kernel cache (`torch._inductor.aoti_eager`): its entries, and calls to it.

Upstream's loader returns nothing for a whole op when one entry is bad, so its files are read here.
"""

import json
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._inductor import aoti_eager
from torch.utils import _pytree as pytree

from explorer.capture.noise import Log, logged
from explorer.errors import MachineFault, WrongType, WrongValue
from explorer.measure.tolerance import Tolerance, least_precise
from explorer.measure.worker import ChildFailed, Worker
from explorer.record.eager import Entry, Lookup, Trial

_TIMED_SECONDS, _CALL_SECONDS = 0.4, 120.0


def overload(op: Any) -> Any:
    """From `torch.ops.aten.add.Tensor`, or its name."""
    if isinstance(op, str):
        try:
            namespace, packet, name = op.split(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), name)
        except (ValueError, AttributeError):
            raise WrongValue(f"there is no op {op!r}; spell it like 'aten.add.Tensor'") from None
    if not isinstance(op, torch._ops.OpOverload):
        raise WrongType(f"op must be one overload, such as torch.ops.aten.add.Tensor, not {op!r}")
    return op


def _key(op: Any) -> tuple[str, str]:
    namespace, _, name = str(op).partition(".")
    return namespace, name


def entries(device: str | None, also: Iterable[str]) -> Iterator[Entry]:
    """A registered backend cannot list its ops, so it is asked about those in `also`."""
    root = aoti_eager.aoti_eager_cache_dir("", "")
    found = {(path.parts[-3], path.stem, path.parts[-2]) for path in root.glob("*/*/*.json")}
    found |= {(*_key(op), kind) for op in also for kind in aoti_eager._aoti_compile_backends}
    for namespace, name, kind in sorted(found):
        if device in (None, kind):
            yield from (entry for entry, _ in _read(namespace, name, kind))


def _read(namespace: str, name: str, device: str) -> list[tuple[Entry, list[Any]]]:
    op, folder = f"{namespace}.{name}", aoti_eager.aoti_eager_cache_dir(namespace, device)
    own = device in aoti_eager._aoti_compile_backends
    try:
        if own:
            items = aoti_eager.load_aoti_eager_cache(namespace, name, device)
        elif not (folder / f"{name}.json").exists():
            return []
        else:
            with aoti_eager.aoti_eager_op_conf_lock(name):
                items = json.loads((folder / f"{name}.json").read_bytes())
        if not isinstance(items, list):
            raise ValueError("it does not hold a list")
    except (ValueError, OSError, RecursionError) as error:
        return [(Entry(op, device, "corrupt", f"{name}.json cannot be read: {error}"), [])]
    return [_entry(op, device, folder, item, own) for item in items]


def _entry(op: str, device: str, folder: Path, item: Any, own: bool) -> tuple[Entry, list[Any]]:
    try:
        arguments, library = list(item["meta_info"]), folder / item["kernel_path"]
        text = tuple(map(_describe, arguments))
        names = (
            str(a[k]) for a in arguments for k in ("dtype", "dtype_value", "layout_value") if k in a
        )
        if unknown := [name for name in names if not hasattr(torch, name.rpartition(".")[2])]:
            raise ValueError(f"torch has no {unknown[0]}")
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        return Entry(
            op, device, "corrupt", f"the entry is malformed ({type(error).__name__}: {error})"
        ), []
    status, detail = "ok", "from the backend registered for this device" if own else ""
    if not library.is_file() and not own:
        status, detail = "missing library", f"{library.name} is gone"
    elif any(each.get("is_dynamic") for each in arguments):
        status, detail = "dynamic shape", "upstream loads static shapes only"
    sources = (
        sorted(library.parent.glob("*.kernel.cpp")) or sorted(library.parent.glob("*.cpp"))
        if library.is_file()
        else []
    )
    source = "\n".join(path.read_text(errors="replace") for path in sources)
    size = library.stat().st_size if library.is_file() else None
    return Entry(op, device, status, detail, text, str(library), size, source), arguments


def _describe(argument: dict[str, Any]) -> str:
    if "tensor_list" in argument:
        return f"[{', '.join(map(_describe, argument['tensor_list']))}]"
    if "sizes" in argument:
        dtype = str(argument["dtype"]).removeprefix("torch.")
        return (
            f"{dtype}{argument['sizes']} strides {argument['strides']} on {argument['device_type']}"
        )
    values = [
        value for key, value in argument.items() if key.endswith("_value") and value is not None
    ]
    return (
        repr(argument["string_value"]) if "string_value" in argument else ":".join(map(str, values))
    )


def _metadata(name: str, value: Any, device: str) -> dict[str, Any]:
    """As upstream's compiler would record this argument; it raises for one that it rejects."""
    if isinstance(value, torch.Tensor):
        return aoti_eager.extract_tensor_metadata(False, value)
    if isinstance(value, list) and value and all(isinstance(item, torch.Tensor) for item in value):
        return aoti_eager.extract_tensor_list_metadata(False, value)
    if isinstance(value, aoti_eager.supported_scalar_types()):
        return aoti_eager.extract_scalar_metadata(device, value)
    extractors: dict[Any, Any] = {
        str: aoti_eager.extract_string_metadata,
        torch.dtype: aoti_eager.extract_dtype_metadata,
        torch.device: aoti_eager.extract_device_metadata,
        torch.layout: aoti_eager.extract_layout_metadata,
    }
    if type(value) not in extractors:
        raise NotImplementedError(
            f"its argument `{name}` is {_kind_of(value)}, and the cache takes only tensors, lists "
            "of tensors, scalars, strings, dtypes, devices and layouts"
        )
    return extractors[type(value)](value)  # type: ignore[no-any-return]


def _kind_of(value: Any) -> str:
    if value is None:
        return "None"
    return "a list of numbers" if isinstance(value, list) else f"a {type(value).__name__}"


def _wanted(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {
        name: _metadata(name, value, device)
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
    }


def _differences(wanted: dict[str, Any], cached: list[Any]) -> list[str]:
    if len(wanted) != len(cached):
        return [f"the number of arguments is {len(wanted)}, cached {len(cached)}"]
    found = []
    for (name, ours), theirs in zip(wanted.items(), cached, strict=True):
        if "tensor_list" in ours and "tensor_list" in theirs:
            items = {f"{name}[{at}]": each for at, each in enumerate(ours["tensor_list"])}
            found += _differences(items, theirs["tensor_list"])
        else:
            found += [
                f"{field} of `{name}` is {value}, cached {theirs.get(field)}"
                for field, value in ours.items()
                if str(value) != str(theirs.get(field))
            ]
    return found


def device_of(args: Any, kwargs: Any) -> str:
    tensors = (
        leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
    )
    return next((tensor.device.type for tensor in tensors), "cpu")


def lookup(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> Lookup:
    try:
        wanted = _wanted(op, args, kwargs, device)
    except NotImplementedError as error:
        return Lookup(False, str(error))
    cached = _read(*_key(op), device)
    if bad := next((entry for entry, _ in cached if entry.status != "ok"), None):
        return Lookup(
            False,
            f"upstream loads none of this op's kernels, because of one entry: {bad.status}, "
            f"{bad.detail}",
        )
    if not cached:
        return Lookup(False, f"the cache has no kernel for {op} on {device}")
    nearest, entry = min(
        ((_differences(wanted, each), entry) for entry, each in cached),
        key=lambda pair: len(pair[0]),
    )
    return Lookup(not nearest, "; ".join(nearest), None if nearest else entry.library)


def compile_and_try(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> Trial:
    own = device in aoti_eager._aoti_compile_backends
    try:
        shown = "" if own else ", ".join(map(_describe, _wanted(op, args, kwargs, device).values()))
    except NotImplementedError as error:
        return Trial(str(op), "", "refused", str(error))
    if not own and (corrupt := [e for e, _ in _read(*_key(op), device) if e.status == "corrupt"]):
        return Trial(
            str(op),
            shown,
            "refused",
            f"{corrupt[0].detail}. Compiling would overwrite it; repair or delete it first",
        )
    library, log = lookup(op, args, kwargs, device).library, Log()
    status = "hit" if library else "compiled"
    with logged(log, hide=True):
        library = library or aoti_eager.aoti_compile_with_persistent_cache(
            *_key(op), device, False, op, args, kwargs
        )
    if not library:
        errors = [line for line in log.lines() if line.startswith("ERROR")]
        return Trial(
            str(op),
            shown,
            "failed",
            errors[-1].partition(": ")[2] if errors else "the compiler returned no library",
        )
    try:
        with Worker(_CALL_SECONDS) as worker:
            return Trial(
                str(op),
                shown,
                status,
                "",
                library,
                *worker.call(_check_and_time, str(op), library, args, kwargs, device),
            )
    except (ChildFailed, MachineFault) as error:
        return Trial(str(op), shown, status, f"it could not be run: {error}", library)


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
    samples: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + _TIMED_SECONDS
    while len(samples[0]) < 3 or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            started = time.perf_counter()
            call()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append((time.perf_counter() - started) * 1000)
    errors = [verdict.max_abs_error for verdict in verdicts if verdict.max_abs_error is not None]
    ok = len(actual) == len(expected) and all(verdict.ok for verdict in verdicts)
    return (
        ok,
        max(errors, default=None),
        statistics.median(samples[0]),
        statistics.median(samples[1]),
    )
