"""A copy of a record without source text, folders or the device's address, for sharing.

The model's names and line numbers stay.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import TypeVar

from explorer.record.graph import Refusal
from explorer.record.measurements import Check, DeviceInfo
from explorer.record.run import Record
from explorer.util.collector import without_collections
from explorer.util.paths import map_strings, without_paths

_Item = TypeVar("_Item")
# Python prints the code under each `File "...", line N` of a traceback, indented further.
_QUOTED_CODE = re.compile(r'^([ \t]*)(File ".*", line \d+.*)(?:\n\1[ \t]+\S.*)+', re.MULTILINE)
_LINE_OF_CODE = re.compile(r'File ".*", line \d+.*\n[ \t]+(?!File ")(\S.*)')
_PUBLIC_PACKAGES = ("executorch.", "torch.", "torchao.")
# Shorter lines (`return x`, a lone bracket) reveal nothing, and would match ordinary words.
_SHORTEST_SECRET = 10
_UNNAMED = {"ssh": "ssh://<host>", "adb": "adb://<serial>"}
_ADDRESS = re.compile(r"(?:ssh|adb)://(?:(?P<user>.+)@)?\[?(?P<host>[^<]+?)\]?(?::\d+)?/?", re.I)
# Where ssh and adb name a device. Through an alias, that is a name which the address lacks.
_NAMED_BY_A_CLIENT = re.compile(
    r"(?<=connect to host )\S+(?: port \d+)?|(?<=resolve hostname )[^\s:]+"
    r"|(?<=[Cc]onnection to )\S+(?: port \d+|(?= closed)|(?=: ))"
    r"|(?<=Connection closed by )\S+ port \d+|(?<=Connection reset by )\S+ port \d+"
    r"|(?<=[Hh]ost key for )\S+|(?<=host key is known for )\S+|(?<=Permanently added ')[^']+"
    r"|(?<=authenticity of host ')[^']+|(?<=Timeout, server )\S+|(?<=device ')[^']+(?=' not found)"
    r"|[\w.-]+@[\w.:-]*\w|(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?"
)


@without_collections()
def without_source(record: Record) -> Record:
    """A copy of the record with no source text, log, absolute path or device address."""
    record = without_paths(map_strings(_without_known_source(record), _without_quoted_code))
    if record.libraries:
        # A relative path is left elsewhere, but a library's says where the user builds.
        names = "|".join(re.escape(re.split(r"[/\\]", each)[-1]) for each in record.libraries)
        folders = re.compile(rf"[^\s'\"(]*[/\\](?=(?:{names})(?!\w))")
        record = _with_messages(record, lambda text: folders.sub("", text))
        record.libraries = tuple(folders.sub("", each) for each in record.libraries)
    if device := record.device:
        record = _with_messages(record, lambda text: without_address(text, device.name))
        record.device = unnamed(device)
    return record


def unnamed(device: DeviceInfo) -> DeviceInfo:
    """A device as a run without source has it: its kind, hardware and runner, but no address."""
    runner = without_address(without_paths(device.runner), device.name)
    kind, _, target = device.name.partition("://")
    name = _UNNAMED.get(kind, kind) if target else kind
    return dataclasses.replace(device, name=name, runner=runner)


def is_unnamed(device: DeviceInfo) -> bool:
    """Whether a device's address was left out."""
    return device.name in _UNNAMED.values()


def without_address(text: str, address: str) -> str:
    """A message without the user, the host or the serial number of the device at this address."""
    if (kind := address[:3].lower()) not in _UNNAMED:
        return text
    blank = _UNNAMED[kind].partition("://")[2]
    parts = _ADDRESS.fullmatch(address)
    if parts:
        text = text.replace(address, _UNNAMED[kind])
    text = _NAMED_BY_A_CLIENT.sub(blank, text)
    for name, replacement in ((parts["host"], blank), (parts["user"], "<user>")) if parts else ():
        if name:
            word = rf"(?<![\w<]){re.escape(name)}(?![\w>]|\.py\b|://)"
            text = re.sub(word, replacement, text, flags=re.IGNORECASE)
    return text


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

    return dataclasses.replace(
        _with_messages(record, scrub),
        sources={},
        # Export logs the partial graph with the source of every node, in no fixed format.
        log=(),
        pass_info={
            name: info if name.startswith(_PUBLIC_PACKAGES) else dataclasses.replace(info, doc="")
            for name, info in record.pass_info.items()
        },
        refusals=tuple(map(_without_condition, record.refusals)),
    )


def _with_messages(record: Record, change: Callable[[str], str]) -> Record:
    """A copy with `change` applied to each field that may quote an error or name the device."""

    def changed(item: _Item, *fields: str) -> _Item:
        texts = {name: change(getattr(item, name)) for name in fields}
        return dataclasses.replace(item, **texts)  # type: ignore[type-var]

    def checks(own: tuple[Check, ...]) -> tuple[Check, ...]:
        return tuple(changed(each, "detail") for each in own)

    failure, calls, replay = record.failure, record.calls, record.replay
    return dataclasses.replace(
        record,
        failure=failure and changed(failure, "message", "traceback", "explanation"),
        checks=checks(record.checks),
        calls=calls and dataclasses.replace(calls, checks=checks(calls.checks)),
        text=record.text and changed(record.text, "detail"),
        replay=replay and dataclasses.replace(replay, checks=checks(replay.checks)),
        stages={name: changed(stage, "detail") for name, stage in record.stages.items()},
        gaps=tuple(changed(gap, "what", "detail", "traceback") for gap in record.gaps),
        divergence=record.divergence and changed(record.divergence, "note"),
        generated=tuple(changed(each, "refusal") for each in record.generated),
        timings=tuple(changed(each, "note") for each in record.timings),
        profiles=tuple(changed(each, "source", "note") for each in record.profiles),
    )


def _without_condition(refusal: Refusal) -> Refusal:
    if not refusal.quotes_code:
        return refusal
    detail = f"{refusal.partitioner}'s support check returned False"
    return dataclasses.replace(refusal, detail=detail, quotes_code=False, values="")
