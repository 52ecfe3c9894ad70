"""The graph that a backend reads from a delegate's blob in a `.pte`."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from explorer.record.delegates import DelegateFault
from explorer.util.tempfiles import temporary_folder

# Gives a blob's bytes from an offset, up to a length, so that its weights need not be read.
ReadBytes = Callable[[int, int], bytes]
_NOT_FINITE = re.compile(rb"(?<=[\s-])(inf|nan)(?=,?\n)")


@dataclass(frozen=True)
class BlobTensor:
    """A tensor in a delegate's graph.

    Attributes:
        key: For a constant, its key in the named data; empty where it is in the blob itself.
        argument: For an input or an output, its place among the delegate call's arguments.
    """

    dtype: str
    shape: tuple[int, ...]
    bytes: int
    key: str | None = None
    argument: int | None = None
    is_quantized: bool = False


@dataclass(frozen=True)
class BlobNode:
    """A node in a delegate's graph.

    Attributes:
        kind: What `Backend.kernel_ops` matches ETDump events to.
        op: The name to show.
        reads, writes: Keys of `Blob.tensors`.
    """

    kind: str
    op: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]


@dataclass(frozen=True)
class Blob:
    """A delegate's graph. Nodes refer to `tensors` by key.

    Attributes:
        faults: Gives its known faults, from the number of arguments of the delegate's call. Their
            `op_ids` are positions in `nodes`.
    """

    nodes: list[BlobNode]
    tensors: dict[int, BlobTensor]
    faults: Callable[[int], list[DelegateFault]] | None = None


def decompiled(schema: bytes, flatbuffer: bytes) -> Any:
    """A flatbuffer as dicts and lists, read with ExecuTorch's `flatc`."""
    from executorch.exir._serialize._flatbuffer import _flatc_decompile

    with temporary_folder() as folder:
        (folder / "schema.fbs").write_bytes(schema)
        (folder / "graph.bin").write_bytes(flatbuffer)
        paths = (str(folder / name) for name in ("", "schema.fbs", "graph.bin"))
        _flatc_decompile(*paths, ["--raw-binary"])
        text = (folder / "graph.json").read_bytes()
    # `flatc` spells infinity and NaN in a way that Python's parser rejects.
    return json.loads(_NOT_FINITE.sub(lambda m: b"NaN" if m[0] == b"nan" else b"Infinity", text))
