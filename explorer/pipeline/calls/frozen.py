"""Experiments on the Python attributes that a model's `forward` changes."""

import contextlib
import linecache
from collections.abc import Callable, Iterator, Sequence

from explorer.capture import source
from explorer.fx.attributes import Attributes
from explorer.pipeline.calls.plans import PlannedCall
from explorer.pipeline.calls.playing import InEager, Result
from explorer.pipeline.harness import Harness
from explorer.record.calls import FrozenAttribute

# Each takes the sequence once more.
_MOST_ATTRIBUTES = 12


def located(harness: Harness, steps: Sequence[PlannedCall]) -> tuple[FrozenAttribute, ...]:
    """Each with the line that first changes it."""
    if not (names := harness.eager.changed_attributes[:_MOST_ATTRIBUTES]):
        return ()
    with harness.eager.in_sequence() as models:
        eager, attributes = InEager(harness, models, steps), Attributes(models["forward"])
        # The sequence has already reported a step that eager does not take.
        with (
            attributes.lines_that_change(names, _is_hidden) as lines,
            contextlib.suppress(Exception),
        ):
            for number in range(len(steps)):
                if len(lines) < len(names):
                    eager.step(number)
    texts = ((frame, linecache.getline(frame.file, frame.line)) for frame in lines.values())
    source.keep_frames(harness.record.sources, texts)
    return tuple(
        FrozenAttribute(name, lines[name].file, lines[name].line)
        if name in lines
        else FrozenAttribute(name)
        for name in names
    )


def _is_hidden(file: str) -> bool:
    return source.in_library(file) or file.startswith(source.PACKAGE_FOLDER)


def those_that_matter(
    harness: Harness, steps: Sequence[PlannedCall], is_right: Callable[[Result], bool]
) -> Iterator[FrozenAttribute]:
    """Those which, frozen alone, make the model itself go wrong at the last of these steps."""
    for attribute in harness.record.calls.attributes if harness.record.calls else ():
        with harness.eager.in_sequence() as models:
            eager = InEager(harness, models, steps)
            reset = Attributes(models["forward"]).resetter(attribute.name)
            try:
                for number in range(len(steps)):
                    reset()
                    result = eager.step(number)
                matters = not is_right(result)
            except Exception:
                matters = True
        if matters:
            yield attribute
