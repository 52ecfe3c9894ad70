"""`eager_cache`: Inductor's cache of single-op kernels."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from explorer.analysis import tables
from explorer.api.run import Run
from explorer.api.shown import Shown
from explorer.capture.noise import silenced
from explorer.record.eager import Entry, Lookup, Trial
from explorer.views import collections
from explorer.views.blocks import Block

if TYPE_CHECKING:
    from pandas import DataFrame


def eager_cache(device: str | None = None, ops: Iterable[Any] = ()) -> "EagerCache":
    """The cache under `TORCHINDUCTOR_CACHE_DIR`, for one device type or all.

    A backend from `register_aoti_compile_backend` cannot list its ops: name them in `ops`.
    """
    return EagerCache(device, ops)


def _frame(kind: Any, rows: Iterable[Any]) -> "DataFrame":
    return tables.frame(
        (field.name for field in dataclasses.fields(kind)), map(dataclasses.astuple, rows)
    )


class EagerCache(Shown):
    def __init__(self, device: str | None, ops: Iterable[Any]) -> None:
        with silenced():
            from explorer.kernel_cache import cache
        if not isinstance(device, str | None):
            raise TypeError(f"device must be a device type such as 'cpu', not {device!r}")
        self._cache, self._device = cache, device
        self._ops = [str(cache.overload(op)) for op in ops]
        self._trials: list[Trial] = []

    def _entries(self) -> list[Entry]:
        return list(self._cache.entries(self._device, self._ops))

    @property
    def table(self) -> "DataFrame":
        """One row for each cached kernel, read afresh."""
        return _frame(Entry, self._entries())

    @property
    def trials(self) -> "DataFrame":
        """One row for each call of `compile` or `compile_op`."""
        return _frame(Trial, self._trials)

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
        self._trials.append(trial := self._cache.compile_and_try(*self._call(op, args, kwargs)))
        self._ops.append(trial.op)
        return trial

    def compile_op(self, run: Run, op_id: int) -> Trial:
        """`compile` for one of a run's ops, on made-up values of the shapes that it has there."""
        from explorer.fx import arguments

        ops = run._index.record.ops
        if not 0 <= op_id < len(ops):
            raise ValueError(f"there is no op {op_id}: this run has {len(ops)}")
        try:
            op = self._cache.overload(ops[op_id].op)
            args, kwargs = arguments.decode(ops[op_id].arguments)
        except (ValueError, TypeError) as error:
            self._trials.append(Trial(ops[op_id].op, "", "refused", str(error)))
            return self._trials[-1]
        return self.compile(op, args, kwargs)

    def _page(self) -> Block:
        return collections.eager_cache(self._entries(), self._trials)
