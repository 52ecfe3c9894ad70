"""The entries of Inductor's eager kernel cache (`torch._inductor.aoti_eager`).

Upstream's loader returns nothing for a whole op when one entry is bad, so its files are read here.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor import aoti_eager

from explorer.errors import WrongType, WrongValue
from explorer.record.eager import Entry
from explorer.util.files import write_atomically

_KERNEL_OBJECT = re.compile(r"(\w+\.kernel)\.o\b")


def overload(op: Any) -> Any:
    """The `OpOverload` given as itself or by a name such as `aten.add.Tensor`."""
    if isinstance(op, str):
        try:
            namespace, packet, name = op.split(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), name)
        except (ValueError, AttributeError):
            raise WrongValue(f"there is no op {op!r}; spell it like 'aten.add.Tensor'") from None
    if not isinstance(op, torch._ops.OpOverload):
        raise WrongType(f"op must be one overload, such as torch.ops.aten.add.Tensor, not {op!r}")
    return op


@dataclass(frozen=True, order=True)
class OpCache:
    """One op's entries for one device, which share the file `NAME.json`."""

    namespace: str
    name: str
    device: str

    @classmethod
    def of(cls, op: Any, device: str) -> "OpCache":
        """The cache that the dispatcher reads for an op. Its name leaves out `.default`."""
        namespace, _, name = str(op).removesuffix(".default").partition(".")
        return cls(namespace, name, device)

    @property
    def op(self) -> str:
        """The op's full name, such as `aten.relu.default`."""
        overload_name = "" if "." in self.name else ".default"
        return f"{self.namespace}.{self.name}{overload_name}"

    @property
    def is_registered(self) -> bool:
        """Whether a backend from `register_aoti_compile_backend` holds the entries, not a file."""
        return self.device in aoti_eager._aoti_compile_backends

    @property
    def path(self) -> Path:
        """The JSON file that lists the entries."""
        return aoti_eager.aoti_eager_cache_dir(self.namespace, self.device) / f"{self.name}.json"


@dataclass(frozen=True)
class Stored:
    """An entry, with its item in the file. A file that cannot be read is one entry with no item."""

    cache: OpCache
    entry: Entry
    item: Any = None

    @property
    def arguments(self) -> list[Any]:
        """The metadata that the entry records for each argument."""
        return list(self.item["meta_info"])


def everything(device: str | None, also: Iterable[str]) -> Iterator[Stored]:
    """Every entry for a device type, or for all.

    A registered backend cannot list its ops, so it is asked about those in `also`.
    """
    paths = aoti_eager.aoti_eager_cache_dir("", "").glob("*/*/*.json")
    caches = {OpCache(path.parts[-3], path.stem, path.parts[-2]) for path in paths}
    caches |= {OpCache.of(op, kind) for op in also for kind in aoti_eager._aoti_compile_backends}
    for cache in sorted(caches):
        if device in (None, cache.device):
            yield from read(cache)


def read(cache: OpCache) -> list[Stored]:
    """One op's entries, each with its status."""
    try:
        if cache.is_registered:
            items = aoti_eager.load_aoti_eager_cache(cache.namespace, cache.name, cache.device)
        elif not cache.path.exists():
            return []
        else:
            with aoti_eager.aoti_eager_op_conf_lock(cache.name):
                items = _items(cache)
    except (ValueError, OSError, RecursionError) as error:
        detail = f"{cache.path.name} cannot be read: {error}"
        return [Stored(cache, Entry(cache.op, cache.device, "corrupt", detail))]
    return [Stored(cache, _entry(cache, item), item) for item in items]


def _items(cache: OpCache) -> list[Any]:
    items = json.loads(cache.path.read_bytes())
    if not isinstance(items, list):
        raise ValueError("it does not hold a list")
    return items


def _entry(cache: OpCache, item: Any) -> Entry:
    op, device = cache.op, cache.device
    try:
        arguments, library = list(item["meta_info"]), cache.path.parent / item["kernel_path"]
        text = tuple(map(describe, arguments))
        names = (
            str(a[k]) for a in arguments for k in ("dtype", "dtype_value", "layout_value") if k in a
        )
        if unknown := [name for name in names if not hasattr(torch, name.rpartition(".")[2])]:
            raise ValueError(f"torch has no {unknown[0]}")
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        detail = f"the entry is malformed ({type(error).__name__}: {error})"
        return Entry(op, device, "corrupt", detail)
    status, detail = _status(cache, arguments, library)
    if not library.is_file():
        return Entry(op, device, status, detail, text, str(library))
    size = library.stat().st_size
    return Entry(op, device, status, detail, text, str(library), size, _source(library))


def _source(library: Path) -> str:
    """The C++ source of a library's kernel; or of its wrapper, if it has none.

    Builds of one op share a folder, so the kernel is found from the wrapper's link command.
    """
    wrapper = library.with_suffix(".cpp")
    text = wrapper.read_text(errors="replace") if wrapper.is_file() else ""
    kernels = (library.with_name(f"{name}.cpp") for name in _KERNEL_OBJECT.findall(text))
    return next((path.read_text(errors="replace") for path in kernels if path.is_file()), text)


def _status(cache: OpCache, arguments: list[Any], library: Path) -> tuple[str, str]:
    if not library.is_file() and not cache.is_registered:
        return "missing library", f"{library.name} is gone"
    if any(each.get("is_dynamic") for each in arguments):
        return "dynamic shape", "torch loads only entries with static shapes"
    if any("tensor_list" in each for each in arguments) and _loader_leaves_lists_as_text(cache):
        return "unloadable", "the dispatcher raises on loading an entry with a list of tensors"
    if cache.name.endswith(".default"):
        return "unused", f"the dispatcher reads {OpCache.of(cache.op, cache.device).path.name}"
    return "ok", "from the backend registered for this device" if cache.is_registered else ""


def _loader_leaves_lists_as_text(cache: OpCache) -> bool:
    items: Any = aoti_eager.load_aoti_eager_cache(cache.namespace, cache.name, cache.device)
    lists = (each.get("tensor_list", ()) for item in items for each in item["meta_info"])
    return any(isinstance(tensor["dtype"], str) for tensors in lists for tensor in tensors)


def describe(argument: dict[str, Any]) -> str:
    """An argument's recorded metadata as text, such as `float32[2] strides [1] on cpu`."""
    if "tensor_list" in argument:
        return f"[{', '.join(map(describe, argument['tensor_list']))}]"
    if "sizes" in argument:
        tensor = f"{str(argument['dtype']).removeprefix('torch.')}{argument['sizes']}"
        return f"{tensor} strides {argument['strides']} on {argument['device_type']}"
    if "string_value" in argument:
        return repr(argument["string_value"])
    values = (value for key, value in argument.items() if key.endswith("_value"))
    return ":".join(str(value) for value in values if value is not None)


def remove(stored: Stored) -> None:
    """Delete the entry; and its library, if that is in the cache and no other entry names it."""
    cache = stored.cache
    if cache.is_registered:
        raise WrongValue(f"the backend registered for {cache.device} has no way to remove an entry")
    with aoti_eager.aoti_eager_op_conf_lock(cache.name):
        try:
            kept = [item for item in _items(cache) if item != stored.item]
        except (ValueError, FileNotFoundError, RecursionError):
            kept = []
        _write(cache, kept)
    _delete_if_unused(cache, stored.entry.library)


def point_at(stored: Stored, library: str) -> None:
    """Give an entry another library. Upstream's compiler leaves an existing entry as it is."""
    cache = stored.cache
    changed = {
        **stored.item,
        "kernel_path": Path(library).relative_to(cache.path.parent).as_posix(),
    }
    with aoti_eager.aoti_eager_op_conf_lock(cache.name):
        _write(cache, [changed if item == stored.item else item for item in _items(cache)])
    _delete_if_unused(cache, stored.entry.library)


def _write(cache: OpCache, items: list[Any]) -> None:
    if items:
        write_atomically(cache.path, json.dumps(items, indent=4).encode())
    else:
        cache.path.unlink(missing_ok=True)


def _delete_if_unused(cache: OpCache, library: str | None) -> None:
    if library is None or not Path(library).resolve().is_relative_to(cache.path.parent.resolve()):
        return
    is_used = any(each.entry.library == library for each in everything(cache.device, ()))
    if not is_used and Path(library).suffix == ".so":
        Path(library).unlink(missing_ok=True)
