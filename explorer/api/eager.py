"""`eager_cache`: Inductor's cache of single-op kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from explorer.analysis.tables.columns import as_frame
from explorer.analysis.tables.eager_cache import EntryRow, entry_rows
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.capture.noise import silenced
from explorer.errors import WrongType, WrongValue
from explorer.record.eager import Lookup, Trial
from explorer.views.eager_cache import eager_cache_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from pandas import DataFrame


def eager_cache(device: str | None = None, ops: Iterable[Any] = ()) -> "EagerCache":
    """The cache under `TORCHINDUCTOR_CACHE_DIR`, for one device type or all.

    A backend from `register_aoti_compile_backend` cannot list its ops: name them in `ops`.
    """
    return EagerCache(device, ops)


class EagerCache(Shown):
    """What `eager_cache` returns: the cached kernels, and a way to compile more."""

    def __init__(self, device: str | None, ops: Iterable[Any]) -> None:
        with silenced():
            from explorer.kernel_cache import cache
        if not isinstance(device, str | None):
            raise WrongType(f"device must be a device type such as 'cpu', not {device!r}")
        self._cache, self._device = cache, device
        self._ops = [str(cache.overload(op)) for op in ops]
        self._trials: list[Trial] = []

    def _entries(self) -> list[EntryRow]:
        return list(entry_rows(self._cache.entries(self._device, self._ops)))

    @property
    def table(self) -> "DataFrame":
        """One row for each cached kernel, read afresh."""
        return as_frame(EntryRow, self._entries())

    @property
    def trials(self) -> "DataFrame":
        """One row for each call of `compile` or `compile_op`."""
        return as_frame(Trial, self._trials)

    def _call(
        self, op: Any, args: Any, kwargs: Any
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any], str]:
        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        return (
            self._cache.overload(op),
            args,
            dict(kwargs or {}),
            self._device or self._cache.device_of(args, kwargs),
        )

    def lookup(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Lookup:
        """Whether this call would hit the cache, and if not, which field missed."""
        return self._cache.lookup(*self._call(op, args, kwargs))

    def compile(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Trial:
        """Compile `op` for these arguments, check it against eager, and time both."""
        trial = self._cache.compile_and_try(*self._call(op, args, kwargs))
        self._trials.append(trial)
        self._ops.append(trial.op)
        return trial

    def compile_op(self, run: Run, op_id: int) -> Trial:
        """`compile` for one of a run's ops, on made-up values of the shapes that it has there."""
        from explorer.fx import arguments

        ops = run._index.record.ops
        if not 0 <= op_id < len(ops):
            raise WrongValue(f"there is no op {op_id}: this run has {len(ops)}")
        try:
            op = self._cache.overload(ops[op_id].op)
            args, kwargs = arguments.decode(ops[op_id].arguments)
        except (ValueError, TypeError) as error:
            self._trials.append(Trial(ops[op_id].op, "", "refused", str(error)))
            return self._trials[-1]
        return self.compile(op, args, kwargs)

    def _page(self) -> Page:
        return eager_cache_page(self._entries(), self._trials)
