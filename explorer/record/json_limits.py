"""Bounds on a JSON document, checked before a decoder builds anything from it."""

import itertools
import re
from collections.abc import Iterator

MAX_NESTING = 32
# Real runs take about 20 bytes a value, so they meet the limit on bytes first.
MAX_VALUES = 2**24
_CHUNK_BYTES = 2**16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NOT_PUNCTUATION_OR_DIGITS = bytes(set(range(256)) - set(b'[]{},".0123456789'))
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# As signed bytes, these are 1 and -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_LONG_INTEGER = re.compile(rb"[\[,:]-?(\d{19,})(?=[\],}])")


def exceeded(document: bytes, *, integers: bool = True) -> str | None:
    """Words for the first bound that the document passes, or None."""
    skeleton = _without_strings(b"".join(map(_punctuation, _chunks(document))))
    if skeleton is None:
        return f"is too large: it holds more than {MAX_VALUES:,} values"
    # A decoder recurses, even through fields that it skips.
    steps = memoryview(skeleton.translate(_DEPTH_STEPS, _NOT_BRACKETS)).cast("b")
    if max(itertools.accumulate(steps[: 2 * MAX_VALUES]), default=0) > MAX_NESTING:
        return f"is nested too deeply: the limit is {MAX_NESTING} levels"
    if integers and b"L" in skeleton:
        long_ones = _LONG_INTEGER.finditer(_without_strings(_unescaped(document)) or b"")
        if any(len(each[1]) > 19 or int(each[1]) >= 2**63 for each in long_ones):
            return "is damaged: it holds an integer of more than 64 bits"
    return None


def _chunks(document: bytes) -> Iterator[bytes]:
    """Small copies are quicker to make. Each ends at a comma, so no number or escape is split."""
    start = 0
    while end := document.find(b",", start + _CHUNK_BYTES) + 1:
        yield document[start:end]
        start = end
    yield document[start:]


def _unescaped(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"").replace(b'\\"', b"")


def _punctuation(chunk: bytes) -> bytes:
    """With an `L` wherever a long integer may stand. It is far quicker to scan than the whole."""
    short = _unescaped(chunk).translate(_DIGITS_TO_ZEROS, _NOT_PUNCTUATION_OR_DIGITS)
    # A float's fraction can be as long.
    short = short.replace(b".0000", b".").replace(b"0" * 19, b"L")
    return short.translate(None, b".0").replace(b'""', b"")


def _without_strings(unescaped: bytes) -> bytes | None:
    """What stands outside its strings; None as soon as that shows too many values."""
    kept, values, in_string = [], 0, False
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        pieces = unescaped[start : start + _CHUNK_BYTES].split(b'"')
        outside = b"".join(pieces[int(in_string) :: 2]).translate(None, b" \t\r\n")
        in_string ^= len(pieces) % 2 == 0
        kept.append(outside)
        values += sum(map(outside.count, b",[{"))
        if values > MAX_VALUES:
            return None
    return b"".join(kept)
