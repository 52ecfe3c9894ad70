"""`eager_cache`: Inductor's cache of single-op kernels."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from explorer.analysis.tables.compiling import EntryRow, entry_rows
from explorer.analysis.tables.rows import as_frame, lists_columns
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.capture.log_capture import silenced
from explorer.errors import WrongType, WrongValue
from explorer.record.eager import CompileResult, Lookup
from explorer.record.graph import Op
from explorer.views.eager_cache import eager_cache_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from pandas import DataFrame

    from explorer.kernel_cache.entries import Stored
    from explorer.kernel_cache.matching import CachedCall


def eager_cache(device: str | None = None, ops: Iterable[Any] = ()) -> "EagerCache":
    """Open Inductor's cache of single-op kernels, for one device type or all.

    The cache is the one under `TORCHINDUCTOR_CACHE_DIR`.

    A backend from `register_aoti_compile_backend` cannot list its ops: name them in `ops`.
    """
    return EagerCache(device, ops)


class EagerCache(Shown):
    """The kernels in Inductor's eager cache, with methods to add and remove them."""

    def __init__(self, device: str | None, ops: Iterable[Any]) -> None:
        with silenced():
            from explorer.kernel_cache import entries
        if not isinstance(device, str | None):
            raise WrongType(f"device must be a device type such as 'cpu', not {device!r}")
        self._device = device
        self._ops = [str(entries.overload(op)) for op in ops]
        self._trials: list[CompileResult] = []

    def _stored(self) -> list["Stored"]:
        from explorer.kernel_cache import entries

        return list(entries.everything(self._device, self._ops))

    def _entries(self) -> list[EntryRow]:
        return list(entry_rows(each.entry for each in self._stored()))

    @property
    @lists_columns(EntryRow)
    def table(self) -> "DataFrame":
        """One row for each cached kernel, read afresh."""
        return as_frame(EntryRow, self._entries())

    @property
    @lists_columns(CompileResult)
    def trials(self) -> "DataFrame":
        """One row for each call of `compile` or `compile_op`."""
        return as_frame(CompileResult, self._trials)

    def _call(self, op: Any, args: Any, kwargs: Any) -> "CachedCall":
        from explorer.kernel_cache import entries, matching, trials

        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        device = self._device or trials.device_of(args, kwargs)
        return matching.CachedCall(entries.overload(op), args, dict(kwargs or {}), device)

    def _call_of(self, op: Op) -> "CachedCall":
        """One of a run's ops, on made-up values of the shapes that it has there."""
        from explorer.fx import arguments

        return self._call(op.op, *arguments.decode(op.arguments))

    def lookup(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Lookup:
        """Whether the dispatcher would find this call in the cache, and if not, why not."""
        from explorer.kernel_cache.matching import DoesNotFit

        try:
            return self._call(op, args, kwargs).lookup()
        except DoesNotFit as error:
            return Lookup(False, str(error))

    def compile(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
    ) -> CompileResult:
        """Compile `op` for these arguments, check it against eager, and time both.

        `options` are settings of `torch._inductor.config`, `remove_runtime_assertions` and
        `disable_constraint_solver`. With them, a cached kernel is built again and replaced.
        """
        from explorer.kernel_cache.matching import DoesNotFit

        checked = _checked(options)
        try:
            call = self._call(op, args, kwargs)
        except DoesNotFit as error:
            return self._noted(CompileResult(str(op), "", "refused", str(error)))
        return self._tried(call, checked)

    def compile_op(
        self, run: Run, op_id: int, *, options: Mapping[str, Any] | None = None
    ) -> CompileResult:
        """Compile one of a run's ops as `compile` does, on made-up values of the op's shapes."""
        op, checked = _op_of(run, op_id), _checked(options)
        try:
            call = self._call_of(op)
        except (ValueError, TypeError) as error:
            return self._noted(CompileResult(op.op, "", "refused", str(error)))
        return self._tried(call, checked)

    def _tried(self, call: "CachedCall", options: dict[str, Any] | None) -> CompileResult:
        from explorer.kernel_cache import trials

        self._ops.append(str(call.op))
        return self._noted(trials.compile_and_try(call, options))

    def _noted(self, trial: CompileResult) -> CompileResult:
        self._trials.append(trial)
        return trial

    def remove(
        self, which: Any, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> int:
        """Delete entries and their libraries. Returns how many there were.

        `which` is a row of `table`, by its number; or an op, for all of its entries; or an op with
        `args`, for the entry of that call.
        """
        from explorer.kernel_cache import entries

        if args is not None:
            return self._remove_call(self._call(which, args, kwargs))
        stored = self._stored()
        if not isinstance(which, numbers.Integral):
            op = str(entries.overload(which))
            chosen = [each for each in stored if each.entry.op == op]
        elif 0 <= int(which) < len(stored):
            chosen = [stored[int(which)]]
        else:
            raise WrongValue(f"there is no row {which}: the cache has {len(stored)} entries")
        for each in chosen:
            entries.remove(each)
        return len(chosen)

    def remove_op(self, run: Run, op_id: int) -> int:
        """Delete the entry that `compile_op` made for this op. Returns how many there were."""
        return self._remove_call(self._call_of(_op_of(run, op_id)))

    def _remove_call(self, call: "CachedCall") -> int:
        from explorer.kernel_cache import entries

        if stored := call.own_entry():
            entries.remove(stored)
        return int(stored is not None)

    def _page(self) -> Page:
        return eager_cache_page(self._entries(), self._trials)


def _op_of(run: Run, op_id: int) -> Op:
    ops = run._index.record.ops
    if not 0 <= op_id < len(ops):
        raise WrongValue(f"there is no op {op_id}: this run has {len(ops)}")
    return ops[op_id]


def _checked(options: Any) -> dict[str, Any] | None:
    from explorer.backends.inductor.options import check_inductor_options
    from explorer.kernel_cache.trials import EXPORT_FLAGS

    if options is None:
        return None
    if not isinstance(options, Mapping):
        raise WrongType(f"options must be a dict, not {options!r}")
    check_inductor_options({name: options[name] for name in options if name not in EXPORT_FLAGS})
    return dict(options)
