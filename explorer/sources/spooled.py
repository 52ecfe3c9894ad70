"""A method's inputs, of which all but the first are kept in a temporary file if they are large."""

import io
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from explorer.fx import nodes
from explorer.fx.programs import cloned
from explorer.sources.eager import Inputs
from explorer.util.tempfiles import temp_root

_MOST_BYTES_IN_MEMORY = 16e6


@dataclass(frozen=True)
class _Stored:
    """Stands for a tensor, at this place in the file."""

    start: int
    length: int


class SpooledInputs(Sequence[Inputs]):
    """Copies of the inputs from any iterable, in memory that does not grow with their number."""

    def __init__(self, inputs: Iterable[Inputs]) -> None:
        self._inputs: list[Inputs] = []
        self._file: Any = None
        held = 0
        for each in map(cloned, inputs):
            held += nodes.byte_count(each)
            fits = held <= _MOST_BYTES_IN_MEMORY or not self._inputs
            self._inputs.append(each if fits else pytree.tree_map(self._stored, each))

    def _stored(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return value
        self._file = self._file or tempfile.TemporaryFile(dir=temp_root())  # noqa: SIM115
        start = self._file.tell()
        torch.save(value, self._file)
        self._file.flush()
        return _Stored(start, self._file.tell() - start)

    def _read(self, place: _Stored) -> Any:
        return torch.load(io.BytesIO(os.pread(self._file.fileno(), place.length, place.start)))

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, at: Any) -> Any:
        found = self._inputs[at]
        is_first = at == 0 or self._file is None
        return found if is_first else pytree.tree_map_only(_Stored, self._read, found)
