"""The model's source, with each line's ops and their fate in the margin."""

from collections import Counter, defaultdict

from explorer.analysis.index import Index
from explorer.record.graph import short_path
from explorer.views import blocks


def listing(index: Index, title: str = "") -> blocks.Block | None:
    """A line that calls a module stands for every op inside it."""
    record = index.record
    at_line: dict[tuple[str, int], list[int]] = defaultdict(list)
    own: dict[tuple[str, int], list[int]] = defaultdict(list)
    for op in record.ops:
        for place in {(frame.file, frame.line) for frame in op.site.frames}:
            at_line[place].append(op.id)
        if op.site.file and op.site.line:
            own[op.site.file, op.site.line].append(op.id)
    lines: list[str] = []
    numbers: list[int | None] = []
    ops: dict[int, blocks.Ops] = {}
    margin, callers = {}, []
    for file in dict.fromkeys(frame.file for call in record.aten for frame in call.site.frames):
        kept = record.sources.get(file, {})
        previous = None
        for number in sorted(kept):
            if number - 1 != previous:
                lines.append(short_path(file))
                numbers.append(None)
            if found := at_line.get((file, number)):
                ops[len(lines)] = found
                margin[len(lines)] = [*Counter(index.place(op_id) or "" for op_id in found).items()]
                callers += [len(lines)] * ((file, number) not in own)
            lines.append(kept[number].replace("\n", " "))
            numbers.append(previous := number)
    return blocks.code(
        "\n".join(lines), "python", title, ops, numbers=numbers, margin=margin, callers=callers
    )
