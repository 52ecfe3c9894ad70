"""Fills a record from a `.pte`'s bytes. None of the file's code is run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from explorer.capture import program_files
from explorer.capture.data_files import data_beside
from explorer.capture.file_parts import Piece, piece_of, with_duplicates
from explorer.capture.program_files import DataFile, Extent, ProgramFile
from explorer.fx.programs import SHARED_ARENA
from explorer.record.program import PTE, FilePart, Program
from explorer.record.run import Gap, Record
from explorer.sources.pte.methods import Contents
from explorer.util import units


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
    by_name = {plan.name: plan for plan in file.program.execution_plan}
    uses, blobs = defaultdict(list), {}
    for row in (each for each in contents.instructions if each.kind == "delegate"):
        plan = by_name[row.method]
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


_NOT_IN_A_FILE = {
    "export": "a .pte holds no source and no exported graph; explore the model for those",
    "decompose": "a .pte does not say what its ops came from",
    "codegen": "a .pte holds no generated source",
}


@dataclass(frozen=True)
class Opened:
    """A file that was read. `missing` says which weights were not found, if any were not."""

    path: Path
    data: list[Path]
    contents: Contents
    missing: str


def read(record: Record, path: Path, given: Sequence[Path]) -> Opened:
    """With no `.ptd` files `given`, those that it needs are sought beside it."""
    file, data = program_files.open_program(path), list(map(program_files.open_data, given))
    problems: list[str] = []
    try:
        contents = Contents(record, file)
        needed = [k for _, k in contents.weights if isinstance(k, str) and k not in file.keys]
        if not given:
            data, problems = data_beside(path, needed)
        divided = divide(file, data, contents)
    except (LookupError, TypeError) as error:
        raise program_files.damaged(path, error) from error
    every, shares = file.program.execution_plan, _shares_state(contents)
    record.is_bare, record.program = (
        True,
        Program(
            parts=divided,
            tensors=tuple(contents.tensors),
            arenas=tuple(
                arena for plan in every for arena in program_files.arenas(plan, shares_state=shares)
            ),
            instructions=tuple(contents.instructions),
            unplanned=tuple(
                program_files.left_out(record.backends, has_constants=bool(contents.weights))
            ),
            methods=tuple(map(program_files.method, every)),
        ),
    )
    _end_stages(record, record.program)
    missing = ""
    if absent := [key for key in needed if not any(key in each.keys for each in data)]:
        where = units.listing([each.name for each in given]) or f"any .ptd beside {path.name}"
        missing = (
            f"a .ptd is missing: it needs {units.count(len(absent), 'weight')} not in {where}. "
            f"Name the file with `data`, or `--data`. {' '.join(problems)}"
        ).strip()
        record.note_gap(Gap("emit", "The size of the weights", missing))
    return Opened(path, [each.path for each in data], contents, missing)


def _shares_state(contents: Contents) -> bool:
    """The file has no flag for it. `share_mutable_buffers` keeps one arena for state alone."""
    held = [each for each in contents.tensors if each.arena == SHARED_ARENA]
    return bool(held) and set(held) <= set(contents.state)


def _end_stages(record: Record, program: Program) -> None:
    for stage, why in _NOT_IN_A_FILE.items():
        record.set_stage(stage, "unavailable", why)
    delegates = units.count(len(record.partitions), "delegate")
    on_cpu = units.count(len(record.refusals), "op")
    record.set_stage("tag", "ok", f"{delegates}, and {on_cpu} on the CPU; the file has no reasons")
    if record.sheets:
        inside = f"{units.count(len(record.delegate_nodes), 'node')} in {delegates}"
        record.set_stage("preprocess", "ok", f"{inside}; the file does not hold their passes")
    else:
        record.set_stage("preprocess", "unavailable", "it has no delegate whose blob can be read")
    size = units.size(program.file_bytes)
    record.set_stage("emit", "ok", f"{size} on disk, {program.describe_arenas()}")
