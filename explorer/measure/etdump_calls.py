"""Reads an ETDump as a list of calls, in the dump's own ticks."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explorer.errors import WrongValue

INSTRUCTION_EVENTS = ("OPERATOR_CALL", "DELEGATE_CALL")
_TICKS_A_SECOND = {"ns": 1e9, "us": 1e6, "µs": 1e6, "ms": 1e3, "s": 1.0}


class DumpMismatch(WrongValue):
    """The ETDump was not recorded from this run's program."""


@dataclass(frozen=True)
class Span:
    """One timed event. `by_delegate` is true if a backend logged it, and not the runtime."""

    name: str
    instruction: int
    start: int
    ticks: int
    by_delegate: bool

    @property
    def end(self) -> int:
        """The tick at which the event ended."""
        return self.start + self.ticks

    def longer_by(self, other: "Span") -> "Span":
        """This span with the other's duration added."""
        return dataclasses.replace(self, ticks=self.ticks + other.ticks)


@dataclass(frozen=True)
class DumpedCall:
    """One call of a method, as an ETDump recorded it.

    Attributes:
        number: Its position among the dump's calls.
        input: Its bundled input's index, if it had one.
    """

    number: int
    input: int | None
    start: int
    ticks: int
    spans: tuple[Span, ...]


def ticks_a_second(name: str, scale: Any) -> float:
    """A clock's rate, from a unit, a `TimeScale` or hertz. `name` is the argument's, for errors."""
    unit = getattr(scale, "value", scale)
    if isinstance(unit, str) and unit.strip().lower() in _TICKS_A_SECOND:
        return _TICKS_A_SECOND[unit.strip().lower()]
    if isinstance(unit, int | float) and not isinstance(unit, bool) and 0 < unit < math.inf:
        return float(unit)
    raise WrongValue(
        f"{name} must be ns, us, ms or s; or, for cycles and other ticks, the clock's rate in "
        f"hertz, such as 400e6; not {scale!r}"
    )


def read_calls(data: bytes, name: str) -> list[DumpedCall]:
    """Parse an ETDump into the calls that ran an instruction. `name` is the file's, for errors."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    if data[8:10] != b"ED":
        raise DumpMismatch(f"{name} is not an ETDump")
    try:
        blocks = deserialize_from_etdump_flatcc(data).run_data
    except Exception as error:
        raise DumpMismatch(f"{name} is a damaged ETDump ({type(error).__name__})") from None
    calls: list[DumpedCall] = []
    for block in blocks:
        spans = [_span(each.profile_event) for each in block.events or () if each.profile_event]
        given = block.bundled_input_index
        bundled_input = given if given is not None and given >= 0 else None
        for whole, inside in _calls_in(spans):
            if any(span.name in INSTRUCTION_EVENTS for span in inside):
                ticks = sum(span.ticks for span in whole)
                calls.append(
                    DumpedCall(len(calls), bundled_input, whole[0].start, ticks, tuple(inside))
                )
    if not calls:
        raise DumpMismatch(
            f"{name} holds no timed instruction: build the runtime with its event tracer, and "
            "call the model"
        )
    return calls


def _span(event: Any) -> Span:
    ticks = event.end_time - event.start_time
    # A microcontroller's counter has 32 bits, and wraps.
    ticks = ticks % 2**32 if ticks < 0 else ticks
    name = event.name or event.delegate_debug_id_str or str(event.delegate_debug_id_int)
    return Span(name, event.instruction_id, event.start_time, ticks, by_delegate=not event.name)


def _calls_in(spans: list[Span]) -> Iterator[tuple[list[Span], list[Span]]]:
    """Each call's `Method::execute` or its several `Method::step`s, and the events inside them.

    An event is written when it ends, so what wraps others comes after them.
    """
    steps: list[Span] = []
    stepped: list[Span] = []
    waiting: list[Span] = []
    for span in spans:
        if span.name == "Method::execute":
            yield [span], waiting
            waiting = []
        elif span.name == "Method::step":
            if span.instruction == 0 and steps:
                yield steps, stepped
                steps, stepped = [], []
            steps.append(span)
            stepped += waiting
            waiting = []
        else:
            waiting.append(span)
    if steps:
        yield steps, stepped
