"""What a model keeps between calls, and what keeping it costs."""

from collections import defaultdict
from dataclasses import dataclass

from explorer.analysis.index import Index, once_for_each_run
from explorer.record.graph import Constant


@dataclass(frozen=True)
class Buffer:
    """One mutated buffer of the model, with its `Constant` in each method that has it."""

    holders: list[Constant]
    # By method. It is None where a delegate holds the buffer, or nothing was emitted.
    copied_bytes: dict[str, int | None]

    @property
    def name(self) -> str:
        """The buffer's name in the first method that writes to it."""
        return self.writers[0].name

    @property
    def bytes(self) -> int:
        """The size of one copy of the buffer."""
        return self.holders[0].bytes

    @property
    def writers(self) -> list[Constant]:
        """The buffer's `Constant` in each method that writes to it."""
        return [each for each in self.holders if each.kind == "mutated buffer"]

    @property
    def op_ids(self) -> tuple[int, ...]:
        """The ids of the ops that write to the buffer."""
        ids = (op_id for each in self.writers for op_id in (each.written_by, *each.updates))
        return tuple(dict.fromkeys(op_id for op_id in ids if op_id is not None))

    @property
    def most_copied(self) -> int | None:
        """The bytes copied to update the buffer, in one call of the method that copies most."""
        return max((each for each in self.copied_bytes.values() if each is not None), default=None)


@once_for_each_run
def buffers(index: Index) -> list[Buffer]:
    """The buffers that any method mutates."""
    groups: dict[object, list[Constant]] = defaultdict(list)
    for each in index.record.constants:
        if each.state is not None or each.kind == "mutated buffer":
            groups[each.name if each.state is None else each.state].append(each)
    found = []
    for holders in groups.values():
        writers = [each for each in holders if each.kind == "mutated buffer"]
        if writers:
            found.append(Buffer(holders, {each.method: _copied(index, each) for each in writers}))
    return found


def _copied(index: Index, buffer: Constant) -> int | None:
    """The bytes copied in one call: the whole buffer for each functional update and write-back."""
    program = index.record.program
    if program is None or buffer.partition or buffer.state is None:
        return None
    rows = [row for row in program.instructions if row.method == buffer.method]
    in_place = {
        i for row in rows if _is_in_place(row.name) and not row.writes_back for i in row.op_ids
    }
    updates = [i for i in buffer.updates if i not in in_place and i not in index.partition_of]
    return buffer.bytes * (len(updates) + sum(row.writes_back == buffer.name for row in rows))


def _is_in_place(kernel: str) -> bool:
    return kernel.partition(".")[0].endswith("_")


def tokens_equal(index: Index) -> tuple[int, int] | None:
    """How many of a language model's tokens equal eager's, and how many there are."""
    steps = index.record.calls.steps if index.record.calls else ()
    pairs = [(step.token, step.eager_token) for step in steps if step.token and step.eager_token]
    return (sum(ours.id == eagers.id for ours, eagers in pairs), len(pairs)) if pairs else None
