"""Writes `frontend/page.ts` from `views/schema.py`: `python tests/make_page_ts.py`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from msgspec import Struct, structs

from explorer.views import schema

PAGE_TS = Path(__file__).parents[1] / "explorer" / "frontend" / "page.ts"
HEADER = """// deno-fmt-ignore-file
// The page's types. Do not edit: they are declared and documented in `explorer/views/schema.py`,
// and `python tests/make_page_ts.py` writes this file from that one."""
ALIASES = {name: getattr(schema, name) for name in ("Ops", "Cell", "Tone", "CellKind", "Block")}
PLAIN = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    Any: "unknown",
}


def type_of(hint):
    """The TypeScript type of the JSON that msgspec writes for this annotation."""
    return next((name for name, alias in ALIASES.items() if hint == alias), None) or expanded(hint)


def expanded(hint):
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal:
        return " | ".join(json.dumps(each, ensure_ascii=False) for each in args)
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(type_of, args)))
    if origin in (list, Sequence):
        item = type_of(args[0])
        return f"({item})[]" if "|" in item else f"{item}[]"
    if origin is tuple:
        return f"[{', '.join(map(type_of, args))}]"
    if origin in (dict, Mapping):
        return f"Record<{', '.join(map(type_of, args))}>"
    if isinstance(hint, str):  # A forward reference.
        return hint
    # `Any` is not a class before Python 3.11.
    return hint.__name__ if hint is not Any and issubclass(hint, Struct) else PLAIN[hint]


def declaration(struct):
    """A struct as an interface, or as a tuple if it is written as an array."""
    config = struct.__struct_config__
    # A subclass appends items, which the front end sees as optional.
    [widest] = struct.__subclasses__() or [struct]
    members = [f'{config.tag_field}: "{config.tag}"'] if config.tag else []
    for field in structs.fields(widest):
        is_appended = field.name not in struct.__struct_fields__
        is_optional = is_appended or (config.omit_defaults and not field.required)
        members.append(f"{field.encode_name}{'?' if is_optional else ''}: {type_of(field.type)}")
    if config.array_like:
        return f"export type {struct.__name__} = [{', '.join(members)}];"
    body = "".join(f"  {member};\n" for member in members)
    return f"export interface {struct.__name__} {{\n{body}}}"


def page_ts():
    aliases = (f"export type {name} = {expanded(alias)};" for name, alias in ALIASES.items())
    declared = (each for each in vars(schema).values() if getattr(each, "__base__", None) is Struct)
    return "\n\n".join((HEADER, "\n".join(aliases), *map(declaration, declared))) + "\n"


if __name__ == "__main__":
    PAGE_TS.write_text(page_ts(), encoding="utf-8")
