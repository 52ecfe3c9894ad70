"""Calibration batches, which are checked as early as possible and never held in memory."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import torch
from torch.utils import _pytree as pytree

from explorer.errors import WrongType, WrongValue
from explorer.fx import nodes
from explorer.recipe.flows import as_call
from explorer.sources.eager import Inputs

_FORM = "an iterable of batches, each a tuple of arguments, a dict of them or one tensor"


class Calibration:
    """One method's calibration batches, from any iterable, each checked against the example.

    Args:
        names: The method's parameter names, in order.
        sizes_are_fixed: Each tensor must have its example's shape, and not only its rank.

    Attributes:
        forms: Which of `tuple`, `dict` and `Tensor` the batches so far have been.
    """

    def __init__(
        self, batches: Any, example: Inputs, names: Sequence[str], *, sizes_are_fixed: bool
    ) -> None:
        if isinstance(batches, torch.Tensor | Mapping | str):
            raise WrongType(f"calibration must be {_FORM}; put a single batch in a list")
        self._example, self._names, self._sizes_are_fixed = example, names, sizes_are_fixed
        self._spool: IO[bytes] | None = None
        self._spooled = 0
        self.forms: set[type] = set()
        try:
            stream = iter(batches)
        except TypeError:
            raise WrongType(f"calibration must be {_FORM}, not {type(batches).__name__}") from None
        first = list(itertools.islice(stream, 1))
        if not first:
            raise WrongValue("calibration gave no batch; a generator can be used only once")
        self._is_one_off = stream is batches
        self._batches = itertools.chain(first, stream) if self._is_one_off else batches
        for number, batch in enumerate(batches if isinstance(batches, list | tuple) else first):
            self._check(number, batch)

    def keep_for_later_runs(self) -> None:
        """Save a generator's batches to a temporary file as they are used, to replay them later."""
        if self._is_one_off and self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._replayed() if self._spool else self._batches):
            self._check(number, batch)
            yield batch

    def _replayed(self) -> Iterator[Any]:
        assert self._spool is not None
        self._spool.seek(0)
        for _ in range(self._spooled):
            yield pickle.load(self._spool)
        for batch in self._batches:
            # A slice would be stored with all of the tensor that it is from.
            pickle.dump(pytree.tree_map_only(torch.Tensor, torch.clone, batch), self._spool)
            self._spooled += 1
            yield batch

    def _check(self, number: int, batch: Any) -> None:
        args, kwargs = as_call(batch, self._names, self._example)
        if isinstance(batch, Mapping):
            self.forms.add(dict)
        else:
            self.forms.add(tuple if isinstance(batch, list | tuple) else torch.Tensor)
        wanted_args, wanted_kwargs = self._example
        lead = f"calibration batch {number}"
        if unexpected := [name for name in kwargs if name not in wanted_kwargs]:
            raise WrongValue(f"{lead} has {unexpected[0]!r}, which the example does not")
        if args and not wanted_args:
            keys = ", ".join(wanted_kwargs)
            raise WrongValue(f"{lead} must be a dict, like the example, with no labels: {keys}")
        if len(args) != len(wanted_args):
            hint = "; leave out any labels" if len(args) > len(wanted_args) else ""
            counts = f"{len(args)} positional arguments, and the example {len(wanted_args)}"
            raise WrongValue(f"{lead} has {counts}{hint}")
        given, wanted = pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(self._example)
        for value, like in itertools.zip_longest(given, wanted):
            if isinstance(like, torch.Tensor) and not self._fits(value, like):
                found = nodes.value_text(value) if torch.is_tensor(value) else type(value).__name__
                raise WrongValue(
                    f"{lead} has {found} where the example has {nodes.value_text(like)}. Give "
                    "batches like the example; an axis may differ only if it is dynamic."
                )

    def _fits(self, value: Any, like: torch.Tensor) -> bool:
        if not isinstance(value, torch.Tensor) or value.dtype != like.dtype:
            return False
        return value.shape == like.shape if self._sizes_are_fixed else value.dim() == like.dim()


def is_given(batches: Iterable[Any] | None) -> bool:
    """Whether the `calibration` argument was given, without consuming a generator."""
    return batches is not None and not (isinstance(batches, list | tuple) and not batches)
