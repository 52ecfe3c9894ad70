"""The page's types in Python, against those that the front end declares."""

import re
from pathlib import Path
from typing import get_args

import msgspec

from explorer.views import schema

PAGE_TS = (Path(__file__).parents[2] / "explorer" / "frontend" / "page.ts").read_text()
STRUCTS = [
    each
    for each in vars(schema).values()
    if isinstance(each, type) and issubclass(each, msgspec.Struct) and each is not msgspec.Struct
]


def declared(pattern):
    return dict(re.findall(pattern, PAGE_TS, re.MULTILINE | re.DOTALL))


def test_each_object_has_the_fields_of_its_interface():
    interfaces = declared(r"^export interface (\w+) \{(.*?)^\}")
    del interfaces["Figure"]  # Plotly's figures are plain dictionaries in Python.
    in_typescript = {
        name: set(re.findall(r"^  (\w+)\??:", body, re.MULTILINE))
        for name, body in interfaces.items()
    }
    in_python = {
        each.__name__: {*each.__struct_encode_fields__, each.__struct_config__.tag_field} - {None}
        for each in STRUCTS
        if not each.__struct_config__.array_like
    }
    assert in_python == in_typescript


def test_each_array_has_the_items_of_its_tuple_in_order():
    tuples = declared(r"^export type (\w+) = \[(.*?)\];")
    in_typescript = {name: re.findall(r"(\w+)\??:", body) for name, body in tuples.items()}
    in_python = {}
    for each in STRUCTS:
        if each.__struct_config__.array_like and each.__base__ is msgspec.Struct:
            # A subclass adds the item that is optional in TypeScript.
            [longest] = each.__subclasses__() or [each]
            in_python[each.__name__] = list(longest.__struct_fields__)
    assert in_python == in_typescript


def test_both_sides_list_the_same_blocks_under_the_same_tags():
    [union] = re.findall(r"^export type Block =(.*?);", PAGE_TS, re.MULTILINE | re.DOTALL)
    tags = declared(r'^export interface (\w+) \{\s+type: "(\w+)"')
    assert {each.__name__: each.__struct_config__.tag for each in get_args(schema.Block)} == tags
    assert set(re.findall(r"\w+", union)) == set(tags)
