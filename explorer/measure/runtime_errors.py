"""Turns a `RunFailed` into a `Failure`, with the error's name, the runtime's log and the op."""

import functools
import re
from pathlib import Path

import executorch.exir

from explorer.devices.device import RunFailed, RunTimedOut
from explorer.record.program import Instruction
from explorer.record.run import Failure, Record

_CODE = re.compile(r"(?:error|status|code)[: ]+0x:?([0-9a-fA-F]{1,2})\b")
_INSTRUCTION = re.compile(r"failed at instruction (?:\d+:)?(\d+)")
_RUNTIME_LINE = re.compile(
    r"^(?:[EF] \S+ executorch:(\S+:\d+)\]|\[(\S+:\d+)\]|[EF]/ExecuTorch:) (.*)$", re.MULTILINE
)
_CHATTY_FILES = ("cpuinfo_utils", "threadpool")
# Said on every load, by a runtime that was built without the verifier.
_CHATTER = "verification requested but not available"


@functools.cache
def _error_names() -> dict[int, str]:
    header = Path(executorch.exir.__file__).parents[1] / "include/executorch/runtime/core/error.h"
    text = header.read_text() if header.exists() else ""
    return {
        int(code, 16): name
        for name, code in re.findall(r"^\s*(\w+) = (0x\w+),", text, re.MULTILINE)
    }


def runtime_messages(error: RunFailed) -> list[str]:
    """The messages that the runtime logged, without repeats or routine notices."""
    found = _RUNTIME_LINE.findall(f"{error.output}\n{error}")
    texts = (text.strip() for a, b, text in found if not (a or b).startswith(_CHATTY_FILES))
    return list(dict.fromkeys(text for text in texts if _CHATTER not in text))


def summary(error: RunFailed) -> str:
    """Describe a failed call, with the error code's name and the runtime's first message on top."""
    lines = runtime_messages(error)[:6]
    code = _CODE.search(str(error))
    name = code and f"{_error_names().get(int(code[1], 16), 'error')} (0x{code[1]})"
    if error.died:
        return "\n".join((f"{lines[0]}. {error}", *lines[1:])) if lines else str(error)
    if name and lines:
        return "\n".join((f"{name}: {lines[0]}", *lines[1:]))
    return f"{name}: {error}" if name else "\n".join((str(error), *lines))


def describe(record: Record, stage: str, step: str, method: str, error: RunFailed) -> Failure:
    """The failure of a method in the runtime, placed at the op that its log points to, if any."""
    trace = "\n".join(part for part in (error.traceback, error.output) if part)
    instruction = _failing_instruction(record, method, error)
    partition = instruction.partition if instruction else None
    failure = Failure(
        stage,
        step,
        summary(error),
        trace,
        partition=partition,
        signal=error.signal,
        stopped_after=error.seconds if isinstance(error, RunTimedOut) else None,
    )
    # A delegate fails as a whole, which singles out an op only if it holds one.
    ids = instruction.op_ids if instruction else ()
    return record.failure_at(failure, ids[0] if ids and (not partition or len(ids) == 1) else None)


def _failing_instruction(record: Record, method: str, error: RunFailed) -> Instruction | None:
    rows = [
        row
        for row in (record.program.instructions if record.program else ())
        if row.method == method
    ]
    if match := _INSTRUCTION.search(f"{error.output}\n{error}"):
        return next((row for row in rows if row.index == int(match[1])), None)
    return None
