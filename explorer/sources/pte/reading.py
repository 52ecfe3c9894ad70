"""Fills a record from a `.pte`'s bytes. None of the file's code is run."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from pathlib import Path

from explorer.capture import file_parts, program_files
from explorer.capture.data_files import data_beside
from explorer.capture.emit import unplanned_outputs
from explorer.capture.file_parts import NamedData, Storage, StoredKey
from explorer.capture.program_files import DataFile, Extent, ProgramFile
from explorer.fx.programs import SHARED_ARENA
from explorer.record.program import PTE, Program
from explorer.record.run import Gap, Record
from explorer.sources.pte.methods import Contents
from explorer.util import units

_NOT_IN_A_FILE = {
    "export": "a .pte holds no source and no exported graph; explore the model for those",
    "decompose": "a .pte does not say which ATen calls its ops came from",
    "codegen": "a .pte holds no generated source",
}


@dataclass(frozen=True)
class Opened:
    """A `.pte` that was read, with its `.ptd` files. `missing` describes any weights not found."""

    path: Path
    data: list[Path]
    contents: Contents
    missing: str


def read(record: Record, path: Path, given: Sequence[Path]) -> Opened:
    """Fill the record from a `.pte`. With no `.ptd` files `given`, they are sought beside it."""
    file, data = program_files.open_program(path), list(map(program_files.open_data, given))
    problems: list[str] = []
    try:
        contents = Contents(record, file)
        needed = [k for _, k in contents.weights if isinstance(k, str) and k not in file.keys]
        if not given:
            data, problems = data_beside(path, needed)
        uses = {key: [(each.name, tuple(each.op_ids))] for key, each in contents.weights.items()}
        storage = _storage(file, data, contents)
        parts = file_parts.divide(storage, uses, contents.instructions, by_file=True)
    except (LookupError, TypeError) as error:
        raise program_files.damaged(path, error) from error
    every, shares = file.program.execution_plan, _shares_state(contents)
    absent = [key for key in needed if not any(key in each.keys for each in data)]
    record.is_bare = True
    record.program = Program(
        parts=parts,
        tensors=tuple(contents.tensors),
        arenas=tuple(
            arena for plan in every for arena in program_files.arenas(plan, shares_state=shares)
        ),
        instructions=tuple(contents.instructions),
        unplanned=tuple(
            program_files.unplanned(record.backends, has_constants=bool(contents.weights))
        ),
        methods=tuple(map(program_files.method, every)),
        stored_state=tuple(contents.stored_state),
        unplanned_outputs=tuple(each for plan in every for each in unplanned_outputs(plan)),
        lacks_weights=bool(absent),
    )
    _end_stages(record, record.program)
    missing = ""
    if absent:
        where = units.listing([each.name for each in given]) or f"any .ptd beside {path.name}"
        missing = (
            f"a .ptd is missing: the program needs {units.count(len(absent), 'weight')} not found "
            f"in {where}. Name the file with `data`, or `--data`. {' '.join(problems)}"
        ).strip()
        record.note_gap(Gap("emit", "The size of the weights", missing))
    return Opened(path, [each.path for each in data], contents, missing)


def _storage(file: ProgramFile, data: list[DataFile], contents: Contents) -> Storage:
    files = [(PTE, file), *((each.path.name, each) for each in data)]
    sizes: Counter[str] = Counter()
    for name, each in files:
        sizes[name] += each.size
    constants = _constants(file, contents)
    inline = sum(len(held) for held in constants.values() if not isinstance(held, Extent))
    return Storage(
        program=file.program,
        file_sizes=sizes,
        table_bytes=file.program_size - inline - program_files.inline_blob_bytes(file.program),
        constants=constants,
        blob=file.blob,
        named_data=[NamedData(name, each.keys, each.segments) for name, each in files],
    )


def _constants(file: ProgramFile, contents: Contents) -> dict[StoredKey, Sized]:
    """The bytes of each weight that the `.pte` stores by index, in a segment or its flatbuffer."""
    program = file.program
    found: dict[StoredKey, Sized] = {}
    for (kind, at), weight in contents.weights.items():
        if not isinstance(at, int):
            continue
        table = program.mutable_data_segments[0] if kind == "mutable" else program.constant_segment
        if table and table.offsets:
            start = file.segments[table.segment_index].offset + table.offsets[at]
            found[kind, at] = Extent(file.path, start, weight.bytes)
        else:
            found[kind, at] = program.constant_buffer[at].storage
    return found


def _shares_state(contents: Contents) -> bool:
    """Whether the methods share their mutable buffers, for which the file has no flag.

    `share_mutable_buffers` keeps one arena for state alone.
    """
    held = [each for each in contents.tensors if each.arena == SHARED_ARENA]
    return bool(held) and set(held) <= set(contents.state)


def _end_stages(record: Record, program: Program) -> None:
    for stage, why in _NOT_IN_A_FILE.items():
        record.set_stage(stage, "unavailable", why)
    delegates = units.count(len(record.partitions), "delegate")
    others = f"{units.count(len(record.refusals), 'op')} not delegated"
    record.set_stage("tag", "ok", f"{delegates}, and {others}; the file does not say why")
    if record.sheets:
        inside = f"{units.count(len(record.delegate_nodes), 'node')} in {delegates}"
        record.set_stage("preprocess", "ok", f"{inside}; the file does not hold their passes")
    else:
        record.set_stage(
            "preprocess", "unavailable", "the file has no delegate whose blob can be read"
        )
    size = units.size(program.file_bytes)
    record.set_stage("emit", "ok", f"{size} on disk, {program.describe_arenas()}")
