"""Divides a `.pte` and its `.ptd` files into parts that add up to each file's size.

`divide` serves both a program that was just emitted and a bare file. Each gives it a `Storage`,
which says where the bytes are, and the names and readers that it knows for the weights.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from executorch.exir import schema

from explorer.capture import program_files
from explorer.capture.data_files import ptd_name
from explorer.fx import marks
from explorer.record.program import PTE, FilePart, Instruction

# "constant" or "mutable" with a buffer's index; or "external" or "named" with a key of named data.
StoredKey = tuple[str, int | str]
# A name that some stored bytes go by, and the ops that read them under that name.
Use = tuple[str, tuple[int, ...]]
Uses = Mapping[StoredKey, Sequence[Use]]
# A part with its bytes, or with anything of their length that compares as they do.
_Piece = tuple[FilePart, Sized]

# Equal small tensors (a scale, a row of zeros) are chance, not a weight stored twice.
_SMALLEST_DUPLICATE = 1024


class NamedData(NamedTuple):
    """Buffers that a file holds by key. `keys` gives the index in `buffers` of each key's data."""

    file: str
    keys: Mapping[str, int]
    buffers: Sequence[Sized]


@dataclasses.dataclass(frozen=True)
class Storage:
    """Where a program's bytes are, in memory or on disk. It refers to them and copies none.

    Attributes:
        program: Upstream's `Program`.
        file_sizes: By file name, with the `.pte` first.
        table_bytes: The size of the flatbuffer, less any blobs and weights inside it.
        constants: The constants and the mutable buffers' initial values in the `.pte`.
        blob: Gives the blob of one of `program`'s delegates.
    """

    program: Any
    file_sizes: Mapping[str, int]
    table_bytes: int
    constants: Mapping[StoredKey, Sized]
    blob: Callable[[Any], Sized]
    named_data: Sequence[NamedData]


def stored_key(tensor: Any) -> StoredKey:
    """The key under which a serialised tensor's data is stored."""
    extra = tensor.extra_tensor_info
    if extra and extra.location == schema.TensorDataLocation.EXTERNAL:
        return "external", extra.fully_qualified_name
    return "mutable" if tensor.allocation_info else "constant", tensor.data_buffer_idx


def entries_by_file(store: Any) -> dict[str, Any]:
    """A named data store's entries, under the name of the file that each goes in."""
    external = {ptd_name(tag): entries for tag, entries in store.external_data.items()}
    return {PTE: store.pte_data, **external}


def emitted_storage(manager: Any, config: Any) -> Storage:
    """The storage of an `ExecutorchProgramManager`. `config` is what `to_executorch` was given."""
    output, pte = manager._emitter_output, manager._pte_data
    program = output.program
    table_bytes, _ = program_files.flatbuffer_span(pte._buffers[0], len(pte))
    if not getattr(config, "extract_delegate_segments", True):
        table_bytes -= program_files.inline_blob_bytes(program)
    ptd_sizes = {ptd_name(tag): len(cord) for tag, cord in manager._tensor_data.items()}
    by_kind = {"constant": program.constant_buffer, "mutable": output.mutable_data or ()}
    return Storage(
        program=program,
        file_sizes={PTE: len(pte), **ptd_sizes},
        table_bytes=table_bytes,
        constants={
            (kind, index): buffer.storage
            for kind, buffers in by_kind.items()
            for index, buffer in enumerate(buffers)
        },
        blob=lambda delegate: program.backend_delegate_data[delegate.processed.index].data,
        named_data=list(_emitted_named_data(manager._named_data, output)),
    )


def _emitted_named_data(store: Any, output: Any) -> Iterator[NamedData]:
    """The backends' named data, and then the emitter's external constants."""
    entries = entries_by_file(store) if store else {}
    for file, own in entries.items():
        yield NamedData(file, {key: each.buffer_index for key, each in own.items()}, store.buffers)
    buffers = output.external_constant_buffer
    for tag, indices in output.external_constant_map.items():
        file = ptd_name(tag)
        # Within one `.ptd`, upstream stores equal bytes once.
        held = [store.buffers[each.buffer_index] for each in entries.get(file, {}).values()]
        keys = {key: index for key, index in indices.items() if buffers[index] not in held}
        yield NamedData(file, keys, buffers)


def divide(
    storage: Storage, uses: Uses, instructions: Iterable[Instruction], *, by_file: bool = False
) -> tuple[FilePart, ...]:
    """The parts of a program's files, in order of kind; or with `by_file`, file by file."""
    constants = storage.constants.items()
    pieces = [
        (FilePart(PTE, "program", ("instructions and tables",), storage.table_bytes), b""),
        *(_piece(PTE, "constants", uses.get(key, ()), data) for key, data in constants),
        *_blobs(storage, instructions),
        *(piece for named in storage.named_data for piece in _named_pieces(named, uses)),
    ]
    for file, size in storage.file_sizes.items():
        rest = size - sum(part.bytes for part, _ in pieces if part.file == file)
        name = "alignment" if file == PTE else "index and alignment"
        pieces.append((FilePart(file, "padding", (name,), rest), b""))
    if by_file:
        files = list(storage.file_sizes)
        pieces.sort(key=lambda piece: files.index(piece[0].file))
    return tuple(_with_duplicates([piece for piece in pieces if piece[0].bytes]))


def _piece(file: str, section: str, uses: Sequence[Use], data: Sized) -> _Piece:
    names = tuple(dict.fromkeys(name for name, _ in uses)) or ("unnamed",)
    op_ids = marks.unique(op_id for _, ids in uses for op_id in ids)
    return FilePart(file, section, names, len(data), op_ids), data


def _blobs(storage: Storage, instructions: Iterable[Instruction]) -> Iterator[_Piece]:
    """A piece for each delegate blob. Delegates with equal bytes share one."""
    plans = {plan.name: plan for plan in storage.program.execution_plan}
    uses, delegates = defaultdict(list), {}
    for row in (each for each in instructions if each.kind == "delegate"):
        plan = plans[row.method]
        delegate = plan.delegates[plan.chains[0].instructions[row.index].instr_args.delegate_index]
        place = (delegate.processed.location, delegate.processed.index)
        uses[place].append((row.partition or row.name, row.op_ids))
        delegates[place] = delegate
    for place, delegate in delegates.items():
        yield _piece(PTE, "delegate blobs", uses[place], storage.blob(delegate))


def _named_pieces(named: NamedData, uses: Uses) -> Iterator[_Piece]:
    """A piece for each buffer. Keys with equal bytes share one."""
    by_buffer = defaultdict(list)
    for key, index in named.keys.items():
        by_buffer[index].append(key)
    for index, keys in by_buffer.items():
        section = "constants" if all(("external", key) in uses for key in keys) else "named data"
        known = [
            use
            for key in keys
            for use in uses.get(("named", key)) or uses.get(("external", key)) or [(key, ())]
        ]
        yield _piece(named.file, section, known, named.buffers[index])


def _with_duplicates(pieces: list[_Piece]) -> Iterator[FilePart]:
    """The parts, each marked if an earlier one has the same bytes or the same weight rearranged."""
    originals: dict[int, list[int]] = defaultdict(list)
    for at, (part, data) in enumerate(pieces):
        same_as = None
        if part.bytes >= _SMALLEST_DUPLICATE and part.section in ("constants", "named data"):
            alike = (each for each in originals[part.bytes] if _repeats((part, data), pieces[each]))
            if (same_as := next(alike, None)) is None:
                originals[part.bytes].append(at)
        yield dataclasses.replace(part, same_as=same_as)


def _repeats(piece: _Piece, earlier: _Piece) -> bool:
    (part, data), (first, first_data) = piece, earlier
    same_weight = first.section != part.section and not set(first.names).isdisjoint(part.names)
    return same_weight or first_data == data
