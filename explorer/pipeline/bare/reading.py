"""Fills a record from a `.pte`'s bytes. None of the file's code is run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from explorer.capture import plans, program_files
from explorer.capture.data_files import data_beside
from explorer.fx.programs import SHARED_ARENA
from explorer.pipeline.bare import parts
from explorer.pipeline.bare.methods import Contents
from explorer.record import units
from explorer.record.program import Program
from explorer.record.run import Gap, Record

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
        divided = parts.divide(file, data, contents)
    except (LookupError, TypeError) as error:
        raise program_files.damaged(path, error) from error
    every, shares = file.program.execution_plan, _shares_state(contents)
    record.is_bare, record.program = (
        True,
        Program(
            parts=divided,
            tensors=tuple(contents.tensors),
            arenas=tuple(
                arena for plan in every for arena in plans.arenas(plan, shares_state=shares)
            ),
            instructions=tuple(contents.instructions),
            unplanned=tuple(plans.left_out(record.backends, has_constants=bool(contents.weights))),
            methods=tuple(map(plans.method, every)),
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
