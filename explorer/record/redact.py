"""A copy of a record without source text or folders, for sharing. Names and line numbers stay."""

import dataclasses
import re

from explorer.record.graph import Refusal
from explorer.record.measurements import Check
from explorer.record.run import Record
from explorer.util.collector import without_collections
from explorer.util.paths import map_strings, without_paths

# Python prints the code under each `File "...", line N` of a traceback, indented further.
_QUOTED_CODE = re.compile(r'^([ \t]*)(File ".*", line \d+.*)(?:\n\1[ \t]+\S.*)+', re.MULTILINE)
_LINE_OF_CODE = re.compile(r'File ".*", line \d+.*\n[ \t]+(?!File ")(\S.*)')
_PUBLIC_PACKAGES = ("executorch.", "torch.", "torchao.")
# Shorter lines (`return x`, a lone bracket) reveal nothing, and would match ordinary words.
_SHORTEST_SECRET = 10


@without_collections()
def without_source(record: Record) -> Record:
    """A copy of the record with no source text, log or absolute path."""
    return without_paths(map_strings(_without_known_source(record), _without_quoted_code))


def _without_quoted_code(text: str) -> str:
    return _QUOTED_CODE.sub(r"\1\2", text) if 'File "' in text else text


def _without_known_source(record: Record) -> Record:
    lines = {text.strip() for file in record.sources.values() for text in file.values()}
    if record.failure:
        # A bare `assert` in the user's own pass is quoted in the message too.
        lines.update(_LINE_OF_CODE.findall(record.failure.traceback))
    secrets = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len)

    def scrub(text: str) -> str:
        text = _without_quoted_code(text)
        for secret in reversed(secrets):
            text = text.replace(secret, "[source left out]")
        return text

    def scrubbed(checks: tuple[Check, ...]) -> tuple[Check, ...]:
        return tuple(dataclasses.replace(each, detail=scrub(each.detail)) for each in checks)

    calls = record.calls and dataclasses.replace(record.calls, checks=scrubbed(record.calls.checks))
    failure = record.failure and dataclasses.replace(
        record.failure,
        message=scrub(record.failure.message),
        traceback=scrub(record.failure.traceback),
        explanation=scrub(record.failure.explanation),
    )
    replay = record.replay and dataclasses.replace(
        record.replay, checks=scrubbed(record.replay.checks)
    )
    return dataclasses.replace(
        record,
        sources={},
        # Export logs the partial graph with the source of every node, in no fixed format.
        log=(),
        failure=failure,
        pass_info={
            name: info if name.startswith(_PUBLIC_PACKAGES) else dataclasses.replace(info, doc="")
            for name, info in record.pass_info.items()
        },
        refusals=tuple(map(_without_condition, record.refusals)),
        checks=scrubbed(record.checks),
        calls=calls,
        replay=replay,
        stages={
            name: dataclasses.replace(stage, detail=scrub(stage.detail))
            for name, stage in record.stages.items()
        },
        gaps=tuple(
            dataclasses.replace(gap, detail=scrub(gap.detail), traceback=scrub(gap.traceback))
            for gap in record.gaps
        ),
    )


def _without_condition(refusal: Refusal) -> Refusal:
    if not refusal.quotes_code:
        return refusal
    detail = f"{refusal.partitioner}'s support check returned False"
    return dataclasses.replace(refusal, detail=detail, quotes_code=False, values="")
