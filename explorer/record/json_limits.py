"""Bounds on a JSON document, checked before a decoder builds anything from it."""

import itertools
import re

MAX_NESTING = 32
# Real runs take about 20 bytes a value, so they meet the limit on bytes first.
MAX_VALUES = 2**24
_CHUNK_BYTES = 2**20
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_LONG_INTEGER = re.compile(rb"[\[,:]-?(\d{19,})(?=[\],}])")


def exceeded(document: bytes, *, integers: bool = True) -> str | None:
    """Words for the first bound that the document passes, or None."""
    skeleton = _without_strings(document)
    if skeleton is None:
        return f"is too large: it holds more than {MAX_VALUES:,} values"
    # A decoder recurses, even through fields that it skips.
    brackets = skeleton.translate(None, _NOT_BRACKETS)[: 2 * MAX_VALUES]
    if max(itertools.accumulate(_DEPTH_STEP[each] for each in brackets), default=0) > MAX_NESTING:
        return f"is nested too deeply: the limit is {MAX_NESTING} levels"
    long_ones = (match[1] for match in _LONG_INTEGER.finditer(skeleton))
    if integers and any(len(digits) > 19 or int(digits) >= 2**63 for digits in long_ones):
        return "is damaged: it holds an integer of more than 64 bits"
    return None


def _without_strings(document: bytes) -> bytes | None:
    """Its punctuation and numbers; None as soon as those show too many values."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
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
