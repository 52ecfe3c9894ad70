"""The model's source listing, with a margin that says where each line's ops run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from explorer.analysis.index import Index, once_for_each_run
from explorer.plots.style import place_label
from explorer.record.graph import short_path
from explorer.record.run import Record
from explorer.views.schema import CodeBlock, Ops


@dataclass(frozen=True, kw_only=True)
class _Line:
    """A line of the listing. One with no number is a heading, which names the file."""

    text: str
    number: int | None = None
    op_ids: Ops = ()
    only_calls: bool = False


def line_text(record: Record, file: str | None, line: int | None) -> str:
    """The text of a source line, or an empty string if the run does not hold it."""
    return record.sources.get(file or "", {}).get(line or 0, "").strip()


def source_listing(index: Index, title: str = "") -> CodeBlock | None:
    """A listing of every function that an op came from.

    A line that calls a module is linked to all of that module's ops.
    """
    listing = _listing(index)
    return listing and replace(listing, title=title)


@once_for_each_run
def _listing(index: Index) -> CodeBlock | None:
    lines = list(_lines(index))
    if not lines:
        return None
    ops = {at: line.op_ids for at, line in enumerate(lines) if line.op_ids}
    return CodeBlock(
        title="",
        language="python",
        lines=[line.text.replace("\n", " ") for line in lines],
        ops=ops,
        numbers=[line.number for line in lines],
        margin={at: _margin(index, op_ids) for at, op_ids in ops.items()},
        callers=[at for at, line in enumerate(lines) if line.only_calls],
    )


def _lines(index: Index) -> Iterator[_Line]:
    record = index.record
    ops_under = _ops_under_each_line(index)
    innermost = {(stack[-1].file, stack[-1].line) for stack in index.ops_by_stack if stack}
    stacks = dict.fromkeys(call.site.frames for call in record.aten)
    for file in dict.fromkeys(frame.file for stack in stacks for frame in stack):
        texts = record.sources.get(file, {})
        for number in sorted(texts):
            if number - 1 not in texts:
                yield _Line(text=short_path(file))
            op_ids = ops_under.get((file, number), [])
            only_calls = bool(op_ids) and (file, number) not in innermost
            yield _Line(text=texts[number], number=number, op_ids=op_ids, only_calls=only_calls)


def _ops_under_each_line(index: Index) -> dict[tuple[str, int], list[int]]:
    """By file and line, the ops that have that line anywhere in their stack."""
    found: dict[tuple[str, int], list[int]] = defaultdict(list)
    for stack, op_ids in index.ops_by_stack.items():
        for file_and_line in {(frame.file, frame.line) for frame in stack}:
            found[file_and_line] += op_ids
    return {file_and_line: sorted(op_ids) for file_and_line, op_ids in found.items()}


def _margin(index: Index, op_ids: Ops) -> list[tuple[str, int]]:
    counts = Counter(map(index.place, op_ids))
    return [(place_label(place or ""), count) for place, count in counts.items()]
