"""The front end's types for the page are those of the Python schema."""

from collections.abc import Mapping, Sequence
from typing import Literal

from make_page_ts import PAGE_TS, declaration, page_ts
from msgspec import Struct


def test_the_front_ends_types_are_up_to_date():
    assert PAGE_TS.read_text(encoding="utf-8") == page_ts(), "run `python tests/make_page_ts.py`"


def test_lists_literals_nested_structs_and_omitted_fields_keep_their_types():
    class Pair(Struct, array_like=True):
        sign: Literal["+", "-"]

    class LongerPair(Pair):
        size: float

    class Box(Struct, tag="box", omit_defaults=True, rename="camel"):
        first_pair: Pair | None
        names: Sequence[str | None]
        counts: Mapping[int, list[tuple[str, int]]]
        shown: bool = True

    assert declaration(Pair) == 'export type Pair = [sign: "+" | "-", size?: number];'
    assert declaration(Box).splitlines() == [
        "export interface Box {",
        '  type: "box";',
        "  firstPair: Pair | null;",
        "  names: (string | null)[];",
        "  counts: Record<number, [string, number][]>;",
        "  shown?: boolean;",
        "}",
    ]
