"""A copy of a record without the model's source text, for sharing. Names and line numbers stay."""

import dataclasses
import re

from explorer.record.run import Record

# Python prints the code under each `File "...", line N` of a traceback, indented further.
_QUOTED_CODE = re.compile(r'^([ \t]*)(File ".*", line \d+.*)(?:\n\1[ \t]+\S.*)+', re.MULTILINE)
# Shorter lines (`return x`, a lone bracket) say nothing, and would match ordinary words.
_SHORTEST_SECRET = 10


def without_source(record: Record) -> Record:
    lines = {text.strip() for file in record.sources.values() for text in file.values()}
    secrets = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len)

    def scrub(text: str) -> str:
        text = _QUOTED_CODE.sub(r"\1\2", text)
        for secret in reversed(secrets):
            text = text.replace(secret, "[source left out]")
        return text

    failure = record.failure and dataclasses.replace(
        record.failure,
        message=scrub(record.failure.message),
        traceback=scrub(record.failure.traceback),
    )
    return dataclasses.replace(
        record,
        sources={},
        # Export logs the partial graph with the source of every node, in no fixed format.
        log=(),
        failure=failure,
        stages={
            name: dataclasses.replace(stage, detail=scrub(stage.detail))
            for name, stage in record.stages.items()
        },
        gaps=tuple(
            dataclasses.replace(gap, detail=scrub(gap.detail), traceback=scrub(gap.traceback))
            for gap in record.gaps
        ),
    )
