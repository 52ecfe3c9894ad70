"""Whether the dispatcher would find a call in the cache.

Its matcher is C++ that cannot be asked without compiling on a miss, so this follows its rules. The
tests hold the two together.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import aoti_eager

from explorer.errors import WrongValue
from explorer.kernel_cache import entries
from explorer.kernel_cache.entries import OpCache, Stored
from explorer.record.eager import Lookup

# The set of dispatch keys is recorded too, and the matcher overrides it.
_COMPARED = (
    "device_index", "dtype", "sizes", "strides", "requires_grad", "string_value", "dtype_value",
    "layout_value", "device_type_value", "device_index_value",
)  # fmt: skip


class Refused(Exception):
    """The cache cannot hold such a call."""


class DoesNotFit(WrongValue):
    """The arguments are not those that the op takes."""


@dataclass(frozen=True)
class _Argument:
    declared: Any
    value: Any

    @property
    def is_default(self) -> bool:
        """Whether the value is the default, in type too: 1.0 is not the default 1."""
        default = self.declared.default_value
        is_alike = self.declared.has_default_value() and type(self.value) is type(default)
        return is_alike and bool(self.value == default)


class CachedCall:
    """A call of an op, as the dispatcher hands it to the cache."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> None:
        self.op, self.cache = op, OpCache.of(op, device)
        self._arguments = _bound(op, args, kwargs)

    def _for_compiler(self) -> list[_Argument]:
        """The arguments, less those at their default that no positional argument follows."""
        given = [each for each in self._arguments if not each.is_default]
        positional = [each for each in self._arguments if not each.declared.kwarg_only]
        while positional and positional[-1].is_default:
            positional.pop()
        return [*positional, *(each for each in given if each.declared.kwarg_only)]

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments that the compiler is given."""
        return tuple(each.value for each in self._for_compiler() if not each.declared.kwarg_only)

    @property
    def kwargs(self) -> dict[str, Any]:
        """The keyword arguments that the compiler is given."""
        named = (each for each in self._for_compiler() if each.declared.kwarg_only)
        return {each.declared.name: each.value for each in named}

    def recorded(self) -> list[dict[str, Any]]:
        """The metadata that compiling would write. Raises `Refused` where the compiler would."""
        return [_metadata(each, self.cache.device) for each in self._for_compiler()]

    def lookup(self) -> Lookup:
        """Whether the dispatcher would find this call; if not, how the nearest entry differs."""
        try:
            wanted = self._wanted()
        except Refused as error:
            return Lookup(False, str(error))
        cached = entries.read(self.cache)
        if bad := next((each.entry for each in cached if each.entry.status != "ok"), None):
            why = "torch loads none of this op's kernels, because of one entry"
            return Lookup(False, f"{why}: {bad.status}, {bad.detail}")
        if not cached:
            return Lookup(False, f"the cache has no kernel for {self.op} on {self.cache.device}")
        nearest = min(cached, key=lambda each: len(_differences(wanted, each.arguments)))
        if differences := _differences(wanted, nearest.arguments):
            return Lookup(False, "; ".join(differences))
        return Lookup(True, "", nearest.entry.library)

    def own_entry(self) -> Stored | None:
        """The entry that compiling this call wrote, whether or not the dispatcher hits it."""
        try:
            recorded = {str(at): each for at, each in enumerate(self.recorded())}
        except Refused:
            return None
        readable = (each for each in entries.read(self.cache) if each.entry.status != "corrupt")
        return next((each for each in readable if not _differences(recorded, each.arguments)), None)

    def _wanted(self) -> dict[str, dict[str, Any]]:
        """The metadata that the dispatcher looks for, by argument name."""
        returns = self.op._schema.returns
        if not returns or not all(isinstance(each.type, torch.TensorType) for each in returns):
            raise Refused("the dispatcher uses the cache only for ops that return tensors")
        wanted = {}
        for each in (each for each in self._arguments if not each.is_default):
            name = each.declared.name
            if each.value is None and str(each.declared.type) == "Optional[Tensor]":
                continue
            if isinstance(each.declared.type, torch.TensorType) and not torch.is_tensor(each.value):
                raise Refused(
                    f"the dispatcher looks `{name}` up as a tensor, and records it as a number"
                )
            wanted[name] = _metadata(each, self.cache.device)
        return wanted


def _bound(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Argument]:
    declared = op._schema.arguments
    positional = [each.name for each in declared if not each.kwarg_only]
    given = dict(zip(positional, args, strict=False))
    extra = [name for name in kwargs if name in given or name not in {e.name for e in declared}]
    given |= kwargs
    absent = [e.name for e in declared if e.name not in given and not e.has_default_value()]
    if len(args) > len(positional) or extra or absent:
        raise DoesNotFit(f"these arguments do not fit {op._schema}")
    return [
        _Argument(each, _converted(each, given.get(each.name, each.default_value)))
        for each in declared
    ]


def _converted(declared: Any, value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    takes_float = str(declared.type) in ("float", "Optional[float]")
    return float(value) if takes_float and isinstance(value, int) else value


def _metadata(argument: _Argument, device: str) -> dict[str, Any]:
    value = argument.value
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
        raise Refused(
            f"its argument `{argument.declared.name}` is {_kind_of(value)}, and the cache takes "
            "only tensors, lists of tensors, scalars, strings, dtypes, devices and layouts"
        )
    return extractors[type(value)](value)  # type: ignore[no-any-return]


def _kind_of(value: Any) -> str:
    if value is None:
        return "None"
    return "a list of numbers" if isinstance(value, list) else f"a {type(value).__name__}"


def _differences(wanted: dict[str, Any], cached: list[Any]) -> list[str]:
    if len(wanted) != len(cached):
        return [f"the number of arguments is {len(wanted)}, cached {len(cached)}"]
    found = []
    for (name, ours), theirs in zip(wanted.items(), cached, strict=True):
        if "tensor_list" in ours:
            items = {f"{name}[{at}]": each for at, each in enumerate(ours["tensor_list"])}
            found += _differences(items, theirs.get("tensor_list", []))
        elif "scalar_value" in ours:
            if not _same_scalar(value := ours["scalar_value"], held := theirs.get("scalar_value")):
                found.append(f"scalar_value of `{name}` is {value}, cached {held}")
        else:
            found += [
                f"{field} of `{name}` is {ours[field]}, cached {theirs.get(field)}"
                for field in _COMPARED
                if field in ours and str(ours[field]) != str(theirs.get(field))
            ]
    return found


def _same_scalar(first: Any, second: Any) -> bool:
    """Compare scalars as the dispatcher does: True is 1, and neither is 1.0."""
    return isinstance(first, float) == isinstance(second, float) and bool(first == second)
