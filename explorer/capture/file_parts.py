"""Divides the `.pte` and each `.ptd` into parts that add up to the file's size."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from executorch.exir import schema

from explorer.capture.data_files import write_program
from explorer.capture.observation import Artefacts
from explorer.fx import marks
from explorer.record.program import PTE, FilePart, Instruction

# The model's names for each constant buffer, with the ops that read each name.
Stored = dict[tuple[str, int | str], list[tuple[str, tuple[int, ...]]]]
# A part with its bytes, or with anything of their length that compares as they do.
Piece = tuple[FilePart, Any]
# Equal small tensors (a scale, a row of zeros) are chance, not a weight stored twice.
_SMALLEST_DUPLICATE = 1024


def stored_key(tensor: Any) -> tuple[str, int | str]:
    extra = tensor.extra_tensor_info
    if extra and extra.location == schema.TensorDataLocation.EXTERNAL:
        return "external", extra.fully_qualified_name
    return "mutable" if tensor.allocation_info else "constant", tensor.data_buffer_idx


def ptd_name(tag: str) -> str:
    return tag if tag.endswith(".ptd") else f"{tag}.ptd"


def entries_by_file(store: Any) -> dict[str, Any]:
    """A named data store's entries, under the name of the file that each goes in."""
    external = {ptd_name(tag): entries for tag, entries in store.external_data.items()}
    return {PTE: store.pte_data, **external}


def write_files(manager: Any, pte: Path) -> list[Path]:
    """Write the program, with each `.ptd` beside it. Returns those."""
    data = {ptd_name(tag): cord.write_to_file for tag, cord in manager._tensor_data.items()}
    return write_program(pte, manager.write_to_file, data)


def divide(
    artefacts: Artefacts, config: Any, stored: Stored, instructions: tuple[Instruction, ...]
) -> tuple[FilePart, ...]:
    """The parts of the emitted files. `config` is what `to_executorch` was given."""
    from executorch.exir._serialize._program import _get_extended_header

    manager = artefacts.emitted
    blobs = list(_delegate_blobs(manager, instructions))
    pieces = [*_constants(manager, stored), *blobs, *_named_data(artefacts, stored)]

    def rest(file: str, size: int) -> int:
        return size - sum(part.bytes for part, _ in pieces if part.file == file)

    size = len(manager._pte_data)
    header = _get_extended_header(manager._pte_data._buffers[0])
    program = header.program_size if header else rest(PTE, size)
    if header and not getattr(config, "extract_delegate_segments", True):
        program -= sum(part.bytes for part, _ in blobs)
    pieces.insert(0, (FilePart(PTE, "program", ("instructions and tables",), program), None))
    pieces.append((FilePart(PTE, "padding", ("alignment",), rest(PTE, size)), None))
    for tag, data in manager._tensor_data.items():
        file = ptd_name(tag)
        padding = FilePart(file, "padding", ("index and alignment",), rest(file, len(data)))
        pieces.append((padding, None))
    return tuple(with_duplicates([piece for piece in pieces if piece[0].bytes]))


def piece_of(file: str, section: str, uses: list[tuple[str, tuple[int, ...]]], data: Any) -> Piece:
    names = tuple(dict.fromkeys(name for name, _ in uses)) or ("unnamed",)
    op_ids = marks.unique(op_id for _, ids in uses for op_id in ids)
    return FilePart(file, section, names, len(data), op_ids), data


def _constants(manager: Any, stored: Stored) -> Iterator[Piece]:
    output = manager._emitter_output
    for kind, buffers in (
        ("constant", output.program.constant_buffer),
        ("mutable", output.mutable_data),
    ):
        for index, buffer in enumerate(buffers or ()):
            yield piece_of(PTE, "constants", stored.get((kind, index), []), buffer.storage)


def _delegate_blobs(manager: Any, instructions: tuple[Instruction, ...]) -> Iterator[Piece]:
    program = manager.executorch_program
    plans = {plan.name: plan for plan in program.execution_plan}
    uses = defaultdict(list)
    for row in instructions:
        plan = plans[row.method]
        call = plan.chains[0].instructions[row.index].instr_args
        if isinstance(call, schema.DelegateCall):
            blob = plan.delegates[call.delegate_index].processed.index
            uses[blob].append((row.partition or row.name, row.op_ids))
    for index, blob in enumerate(program.backend_delegate_data):
        yield piece_of(PTE, "delegate blobs", uses[index], blob.data)


def _named_data(artefacts: Artefacts, stored: Stored) -> Iterator[Piece]:
    named, output = artefacts.emitted._named_data, artefacts.emitted._emitter_output
    files: dict[str, dict[int, list[tuple[str, tuple[int, ...]]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    entries = entries_by_file(named) if named else {}
    for file, keys in entries.items():
        for key, entry in keys.items():
            files[file][entry.buffer_index].append(artefacts.weight_origins.get(key, (key, ())))
    held = defaultdict(list)
    for file, buffers in files.items():
        for index, uses in buffers.items():
            held[file].append(named.buffers[index])
            yield piece_of(file, "named data", uses, named.buffers[index])
    for tag, indices in output.external_constant_map.items():
        by_buffer: dict[int, list[tuple[str, tuple[int, ...]]]] = defaultdict(list)
        for name, index in indices.items():
            by_buffer[index] += stored.get(("external", name), [(name, ())])
        for index, uses in by_buffer.items():
            data = output.external_constant_buffer[index]
            # Within one `.ptd`, upstream stores equal bytes once.
            if data not in held[ptd_name(tag)]:
                yield piece_of(ptd_name(tag), "constants", uses, data)


def with_duplicates(pieces: list[Piece]) -> list[FilePart]:
    """Mark a part that holds the same bytes as an earlier one, or the same weight rearranged."""
    originals: dict[int, list[int]] = defaultdict(list)
    parts = []
    for at, (part, data) in enumerate(pieces):
        same_as = None
        if part.bytes >= _SMALLEST_DUPLICATE and part.section in ("constants", "named data"):
            alike = (each for each in originals[part.bytes] if _repeats((part, data), pieces[each]))
            if (same_as := next(alike, None)) is None:
                originals[part.bytes].append(at)
        parts.append(dataclasses.replace(part, same_as=same_as))
    return parts


def _repeats(piece: Piece, earlier: Piece) -> bool:
    (part, data), (first, first_data) = piece, earlier
    same_weight = first.section != part.section and not set(first.names).isdisjoint(part.names)
    return same_weight or first_data == data
