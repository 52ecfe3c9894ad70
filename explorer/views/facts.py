"""The lines on a first screen that give a text, the device, and what an app needs."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.index import Index
from explorer.analysis.optimization import in_brief
from explorer.analysis.requirements import requirements
from explorer.analysis.tables.requirements import requirement_change_rows
from explorer.analysis.tables.state import text_rows
from explorer.record.run import Record
from explorer.util import units
from explorer.views.schema import Fact
from explorer.views.words import has_several_methods

_MOST_NAMES, _MOST_NEEDS = 8, 4


def device_facts(record: Record, label: str = "Device") -> Iterator[Fact]:
    """The run's device, unless that is the host's Python runtime."""
    if record.device:
        yield Fact(label=label, text=str(record.device))


def text_facts(index: Index) -> Iterator[Fact]:
    """The text that the program wrote, and the float model's if that is another."""
    rows = list(text_rows(index))
    if len(rows) < 2:
        return
    ours, eagers = (" ".join(each.text.split()) for each in rows)
    if prompt := rows[0].prompt:
        yield Fact(label="Prompt", text=" ".join(prompt.split()))
    yield Fact(label="The program writes", text=ours)
    yield Fact(label="The float model writes", text="the same" if eagers == ours else eagers)


def need_facts(index: Index) -> Iterator[Fact]:
    """The names of what an app must link and load; then, in full, what each fix adds."""
    rows = list(requirements(index))
    # Every program has inputs, and an output that a fix cuts has a line of its own.
    names = [e.name for e in rows if e.kind != "input" and not (e.kind == "output" and e.fix)]
    if names:
        listed = units.listing(list(dict.fromkeys(names)), _MOST_NAMES)
        yield Fact(label="The app needs", text=listed)
    by_fix = defaultdict(list)
    for row in rows:
        if row.fix:
            by_fix[row.fix].append(_in_method(index, row.need, row.method))
    for fix, needs in by_fix.items():
        yield Fact(label=f"Because of {in_brief([fix])[0]}", text=_sentences(needs), stressed=True)


def changed_need_facts(a: Index, b: Index, subject: str) -> Iterator[Fact]:
    """What an app must do for run b's program and not for run a's. `subject` names the former."""
    rows = requirement_change_rows(a, b)
    if needs := [
        _in_method(b, _of(row.kind, row.name, row.b), row.method) for row in rows if row.b
    ]:
        yield Fact(label=f"New for {subject}", text=_sentences(needs), stressed=True)


def _of(kind: str, name: str, need: str) -> str:
    return f"{name}: {need}" if kind == "input" else need


def _in_method(index: Index, need: str, method: str | None) -> str:
    return f"{need} (in {method})" if method and has_several_methods(index) else need


def _sentences(needs: list[str]) -> str:
    text, rest = " ".join(f"{need}." for need in needs[:_MOST_NEEDS]), len(needs) - _MOST_NEEDS
    return f"{text} The table of requirements has {rest} more." if rest > 0 else text
