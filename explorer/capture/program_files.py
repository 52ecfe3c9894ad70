"""Opens a `.pte` or a `.ptd` without loading its weights, and describes serialised methods."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from executorch.extension.flat_tensor.serialize import serialize as flat_tensor

from explorer.errors import MissingFile, WrongValue
from explorer.fx import nodes
from explorer.fx.programs import SHARED_ARENA
from explorer.record.graph import Shape
from explorer.record.program import Arena, InstructionKind, Method
from explorer.util import units

_HEAD, _SAMPLE, _CHUNK = 64, 256, 2**20
_PROGRAM, _DATA = b"ET12", b"FT01"
# By the first two bytes of a flatbuffer's file identifier.
_FILE_KINDS = {
    b"ET": "a program, a .pte",
    b"FT": "a file of weights, a .ptd",
    b"BP": "a bundled program, which holds a .pte and its test inputs",
    b"ED": "an ETDump",
}


@dataclass(frozen=True, eq=False)
class Extent:
    """A range of a file's bytes. It compares by content, and reads only as much as that needs."""

    path: Path
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Extent) and (self.size, self._head) == (other.size, other._head)):
            return False
        starts = range(0, self.size, _CHUNK)
        return all(self.read(at, _CHUNK) == other.read(at, _CHUNK) for at in starts)

    def __hash__(self) -> int:
        return self.size

    @functools.cached_property
    def _head(self) -> bytes:
        return self.read(0, _SAMPLE)

    def read(self, start: int, length: int) -> bytes:
        """Up to `length` bytes, from `start` within the range."""
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            return file.read(max(0, min(length, self.size - start)))


@dataclass(frozen=True)
class DataFile:
    """An opened `.ptd`: its segments, and the segment that holds each key of its named data."""

    path: Path
    size: int
    segments: list[Extent]
    keys: dict[str, int]


@dataclass(frozen=True)
class ProgramFile(DataFile):
    """An opened `.pte`. `program` is upstream's `Program`, from the first `program_size` bytes."""

    program: Any
    program_size: int

    def blob(self, delegate: Any) -> Extent | bytes:
        """A delegate's blob: a segment of the file, or bytes if it is inside the flatbuffer."""
        at: int = delegate.processed.index
        if delegate.processed.location == schema.DataLocation.SEGMENT:
            return self.segments[at]
        return bytes(self.program.backend_delegate_data[at].data)


def open_program(path: Path) -> ProgramFile:
    """Read a `.pte`'s flatbuffer. Raises if the file is missing, damaged or of another format."""
    from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program

    whole = _identified(path, _PROGRAM)
    size, base = flatbuffer_span(whole.read(0, _HEAD), whole.size)
    _check_length(whole, size)
    try:
        program = _flatbuffer_to_program(whole.read(0, size))
    except Exception as error:
        raise damaged(path, error) from error
    _check_version(path, program.version, EXECUTORCH_SCHEMA_VERSION)
    keys = {each.key: each.segment_index for each in program.named_data or ()}
    return ProgramFile(path, whole.size, _segments(whole, base, program), keys, program, size)


def open_data(path: Path) -> DataFile:
    """Read a `.ptd`'s index. Raises if the file is missing, damaged or of another format."""
    whole = _identified(path, _DATA)
    header = flat_tensor.FlatTensorHeader.from_bytes(whole.read(8, _HEAD))
    size = header.flatbuffer_offset + header.flatbuffer_size
    _check_length(whole, size)
    try:
        index = flat_tensor._deserialize_to_flat_tensor(whole.read(0, size))
    except Exception as error:
        raise damaged(path, error) from error
    _check_version(path, index.version, flat_tensor._FLAT_TENSOR_VERSION)
    keys = {each.key: each.segment_index for each in index.named_data}
    return DataFile(path, whole.size, _segments(whole, header.segment_base_offset, index), keys)


def damaged(path: Path, error: Exception) -> WrongValue:
    """The error to raise for a file whose contents could not be parsed."""
    return WrongValue(
        f"{path.name} is cut short or damaged, or holds something that this ExecuTorch does not "
        f"know ({type(error).__name__}: {error})"
    )


def _identified(path: Path, wanted: bytes) -> Extent:
    """The whole file, if it has the `wanted` identifier. Otherwise raises with what it is."""
    if not path.is_file():
        raise MissingFile(f"there is no file at {path}")
    whole = Extent(path, 0, path.stat().st_size)
    try:
        head = whole.read(0, _HEAD)
    except OSError as error:
        raise WrongValue(f"{path.name} cannot be read: {error.strerror}") from None
    found, kind = head[4:8], _FILE_KINDS[wanted[:2]]
    if found == wanted or not head:
        _check_length(whole, _HEAD)
        return whole
    if found[:2] == wanted[:2] and found[2:].isdigit():
        age = "a newer" if found > wanted else "an older"
        formats = f"its format is {found.decode()}, and this one reads {wanted.decode()}"
        raise WrongValue(f"{path.name} is from {age} ExecuTorch: {formats}")
    if head.startswith(b"version https://git-lfs"):
        raise WrongValue(f"{path.name} is a Git LFS pointer: run `git lfs pull`")
    other = "a zip archive, as a .pt2 is" if head[:2] == b"PK" else _FILE_KINDS.get(found[:2])
    raise WrongValue(f"{path.name} is not {kind}" + (f": it is {other}" if other else ""))


def _check_version(path: Path, version: int, known: int) -> None:
    if version > known:
        raise WrongValue(
            f"{path.name} is from a newer ExecuTorch: its schema has version {version}, and this "
            f"one reads up to {known}"
        )


def _check_length(whole: Extent, needed: int) -> None:
    if whole.size < needed:
        raise WrongValue(
            f"{whole.path.name} is cut short: it has {whole.size:,} bytes, and needs at least "
            f"{needed:,}. Copy it again."
        )


def _segments(whole: Extent, base: int, index: Any) -> list[Extent]:
    segments: Sequence[Any] = index.segments or ()
    _check_length(
        whole, max((base + each.offset + each.size for each in segments if each.size), default=0)
    )
    return [Extent(whole.path, base + each.offset, each.size) for each in segments]


def flatbuffer_span(head: bytes, file_size: int) -> tuple[int, int]:
    """The size of a `.pte`'s flatbuffer and the offset of its segments, from its first bytes."""
    from executorch.exir._serialize._program import _get_extended_header

    header = _get_extended_header(head)
    return (header.program_size, header.segment_base_offset) if header else (file_size, 0)


def inline_blob_bytes(program: Any) -> int:
    """The total size of the delegate blobs that a `Program` holds in itself."""
    return sum(len(blob.data) for blob in program.backend_delegate_data or ())


def called(plan: Any, call: Any) -> tuple[str, InstructionKind]:
    """The name and the kind of an instruction."""
    if isinstance(call, schema.KernelCall):
        kernel = plan.operators[call.op_index]
        return f"{kernel.name}.{kernel.overload}" if kernel.overload else kernel.name, "kernel"
    if isinstance(call, schema.DelegateCall):
        return plan.delegates[call.delegate_index].id, "delegate"
    return type(call).__name__, "other"


def arenas(plan: Any, *, shares_state: bool) -> Iterator[Arena]:
    """The memory arenas of an execution plan. `shares_state` is `share_mutable_buffers`."""
    devices = {
        each.buffer_idx: f"{each.device_type.name.lower()}:{each.device_index}"
        for each in plan.non_const_buffer_device or ()
        if each.device_type != schema.DeviceType.CPU
    }
    # The first entry is a placeholder.
    for number, size in list(enumerate(plan.non_const_buffer_sizes))[1:]:
        shared = shares_state and number == SHARED_ARENA
        yield Arena(plan.name, number, size, devices.get(number, "cpu"), shared)


def method(plan: Any) -> Method:
    """The name and the signature of an execution plan."""

    def texts(ids: Iterable[int]) -> tuple[str, ...]:
        return tuple(value_text(plan.values[each].val) for each in ids)

    return Method(plan.name, texts(plan.inputs), texts(plan.outputs))


def unplanned(backends: Iterable[str], *, has_constants: bool) -> Iterator[tuple[str, str]]:
    """The kinds of memory that are in no memory plan, each with the reason."""
    if has_constants:
        yield "constants", "they are read in place from the file"
    for backend in dict.fromkeys(backends):
        yield f"{backend}'s tensors and packed weights", "a delegate allocates its own memory"
    yield "kernel scratch space", "it comes from the runtime's temporary allocator"


def dtype_of(tensor: Any) -> str:
    """The name of a serialised tensor's dtype, such as `float32`."""
    return nodes.dtype_name(get_scalar_type(tensor.scalar_type))


def shape_of(tensor: Any) -> Shape:
    """A serialised tensor's shape. Every size of a dynamic one is a bound, as in `≤32`.

    The file does not say which axes vary.
    """
    is_static = tensor.shape_dynamism == schema.TensorShapeDynamism.STATIC
    return tuple(int(size) if is_static else f"≤{size}" for size in tensor.sizes)


def byte_count(tensor: Any) -> int:
    """A serialised tensor's size in bytes, at its largest shape."""
    return int(math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize)


def value_text(value: Any) -> str:
    """A serialised value as short text: a tensor's dtype and shape, or a scalar's value."""
    if isinstance(value, schema.Tensor):
        return units.tensor(dtype_of(value), shape_of(value))
    if isinstance(value, schema.Int | schema.Double | schema.Bool | schema.String):
        return repr(next(iter(vars(value).values())))
    return "None" if isinstance(value, schema.Null) else type(value).__name__
