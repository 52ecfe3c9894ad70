"""Divides a `.pte` on disk, and its `.ptd` files, into parts that add up to their sizes."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.capture.file_parts import Piece, piece_of, with_duplicates
from explorer.capture.program_files import DataFile, Extent, ProgramFile
from explorer.pipeline.bare.methods import Contents
from explorer.record.program import PTE, FilePart


def divide(file: ProgramFile, data: list[DataFile], contents: Contents) -> tuple[FilePart, ...]:
    own = [*_constants(file, contents), *_blobs(file, contents), *_named(PTE, file, contents)]
    inline = sum(len(held) for _, held in own if not isinstance(held, Extent))
    program = FilePart(PTE, "program", ("instructions and tables",), file.program_size - inline)
    pieces = _padded(PTE, file, [(program, None), *own], "alignment")
    for each in data:
        name = each.path.name
        pieces += _padded(name, each, list(_named(name, each, contents)), "index and alignment")
    return tuple(with_duplicates([piece for piece in pieces if piece[0].bytes]))


def _padded(name: str, file: DataFile, pieces: list[Piece], words: str) -> list[Piece]:
    rest = file.size - sum(part.bytes for part, _ in pieces)
    return [*pieces, (FilePart(name, "padding", (words,), rest), None)]


def _constants(file: ProgramFile, contents: Contents) -> Iterator[Piece]:
    program = file.program
    for (kind, at), weight in contents.weights.items():
        if not isinstance(at, int):
            continue
        table = program.mutable_data_segments[0] if kind == "mutable" else program.constant_segment
        if table and table.offsets:
            start = file.segments[table.segment_index].offset + table.offsets[at]
            held = Extent(file.path, start, weight.bytes)
        else:
            held = program.constant_buffer[at].storage
        yield piece_of(PTE, "constants", [(weight.name, tuple(weight.op_ids))], held)


def _blobs(file: ProgramFile, contents: Contents) -> Iterator[Piece]:
    """Delegates with equal bytes share one blob."""
    plans = {plan.name: plan for plan in file.program.execution_plan}
    uses, blobs = defaultdict(list), {}
    for row in (each for each in contents.instructions if each.kind == "delegate"):
        plan = plans[row.method]
        delegate = plan.delegates[plan.chains[0].instructions[row.index].instr_args.delegate_index]
        key = (delegate.processed.location, delegate.processed.index)
        uses[key].append((row.partition or row.name, row.op_ids))
        blobs[key] = file.blob(delegate)
    return (piece_of(PTE, "delegate blobs", uses[key], blob) for key, blob in blobs.items())


def _named(name: str, file: DataFile, contents: Contents) -> Iterator[Piece]:
    by_segment = defaultdict(list)
    for key, segment in file.keys.items():
        by_segment[segment].append(key)
    for segment, keys in by_segment.items():
        is_constant = all(("external", key) in contents.weights for key in keys)
        found = (
            contents.weights.get(("named", k)) or contents.weights.get(("external", k))
            for k in keys
        )
        uses = [
            (weight.name, tuple(weight.op_ids)) if weight else (key, ())
            for key, weight in zip(keys, found, strict=True)
        ]
        section = "constants" if is_constant else "named data"
        yield piece_of(name, section, uses, file.segments[segment])
