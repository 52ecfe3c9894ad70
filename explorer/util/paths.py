"""Takes absolute paths out of any plain data, since they hold user and project names."""

import dataclasses
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct, structs

_Value = TypeVar("_Value")

_ROOT = r"(?:~?/(?=[\w.])|[A-Za-z]:(?:\\{1,2}|/)(?=[\w.])|\\\\(?=\w+\\\w))"
_WORD = r"""[^\s/\\"'`,;:<>|*?()\[\]{}“”]*[^\s/\\"'`,;:<>|*?()\[\]{}“”.]"""
_SLASH = r"(?:/+|\\+)"
# A folder's name may hold spaces, but a word with an extension is taken to end the path.
_FOLDER = rf"(?:\.\.?|(?![^\s/\\]*\.\w+ ){_WORD}(?: \(?{_WORD}\)?){{0,4}}){_SLASH}"
# A slash after a word or a bracket divides, or belongs to a URL or to a relative path.
_START = r"(?:(?<![\w/\\.)\]}*<…])|(?<=file://)|(?<=-[ILB])|(?<=-isystem)|(?<=\\[nt]))"
# Where a path fills a pair of quotes or leads a string, its ends are known whatever it holds.
_WHOLE = re.compile(
    rf"""(?<="){_ROOT}[^\n"]*(?=")|(?<='){_ROOT}[^\n']*(?=')|"""
    rf"""^{_ROOT}[^\n"]*?(?=, [^/\\:]*(?::|$)|:[\s\d]|$)"""
)
_SEPARATOR = re.compile(_SLASH)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]+(.+)")
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$")
_FILE_NAME = re.compile(r"[^.].*\.[A-Za-z]\w{0,7}")
_HOMES = ("home", "Users")


def without_paths(value: _Value) -> _Value:
    """A copy in which a file has only its name, and a folder is `<folder N>`.

    A second file of the same name is `2/NAME`, and a library's keeps its path in the package.
    """
    texts: dict[str, None] = {}

    def note(text: str) -> str:
        if "/" in text or "\\" in text:
            texts[text] = None
        return text

    map_strings(value, note)
    paths = _paths_in(texts, _WHOLE)
    pattern = _pattern(paths)
    names = _short_names([*paths, *_paths_in(texts, pattern)])
    tails = _Tails(names)
    changed = {
        text: tails.shortened(pattern.sub(lambda found: names[found[0]], text)) for text in texts
    }
    return map_strings(value, lambda text: changed.get(text, text))


def map_strings(value: _Value, change: Callable[[str], str]) -> _Value:
    """`value` with `change` applied to every string in it. Unchanged parts are not copied."""
    seen: dict[int, Any] = {}

    def mapped(item: Any) -> Any:
        if isinstance(item, str):
            return item if (new := change(item)) == item else new
        if item is None or isinstance(item, int | float):
            return item
        if id(item) not in seen:
            seen[id(item)] = rebuilt(item)
        return seen[id(item)]

    def rebuilt(item: Any) -> Any:
        if isinstance(item, dict):
            return {mapped(key): mapped(each) for key, each in item.items()}
        if isinstance(item, tuple | list | set | frozenset):
            members = list(map(mapped, item))
            is_same = all(new is old for new, old in zip(members, item, strict=True))
            return item if is_same else type(item)(members)
        replace: Any = structs.replace if isinstance(item, Struct) else dataclasses.replace
        fields = getattr(item, "__struct_fields__", ()) or getattr(item, "__dataclass_fields__", ())
        changes = {
            name: new for name in fields if (new := mapped(old := getattr(item, name))) is not old
        }
        return replace(item, **changes) if changes else item

    result: _Value = mapped(value)
    return result


def _paths_in(texts: dict[str, None], pattern: re.Pattern[str]) -> list[str]:
    return list(dict.fromkeys(path for text in texts for path in pattern.findall(text)))


def _pattern(known: list[str]) -> re.Pattern[str]:
    """A pattern for paths in free text. The `known` paths match even with unusual characters."""
    leads = {path[: end.start()] for path in known for end in _SEPARATOR.finditer(path)}
    odd = [each for each in {*known, *leads} if re.search(r"[^\w/\\.-]", each)]
    rest = rf"(?:{_FOLDER})*(?:{_WORD})?"
    exact = (
        rf"{re.escape(each)}(?!\w)(?:{_SLASH}{rest})?"
        for each in sorted(odd, key=len, reverse=True)
    )
    return re.compile(rf"{_START}(?:{'|'.join((*exact, _ROOT + rest))})")


def _short_names(paths: list[str]) -> dict[str, str]:
    parts = {path: tuple(_SEPARATOR.split(path.rstrip("/\\"))) for path in paths}
    parents = {own[:end] for own in parts.values() for end in range(1, len(own))}
    counts: Counter[str] = Counter()
    names: dict[tuple[str, ...], str] = {}
    for path, own in parts.items():
        if own in names:
            continue
        is_folder = own in parents or own[-2] in _HOMES or os.path.isdir(path)
        if installed := _INSTALLED.fullmatch(path):
            name = installed[1]
        elif cell := _NOTEBOOK_CELL.search(path):
            name = cell[0]
        else:
            name = own[-1] if _FILE_NAME.fullmatch(own[-1]) and not is_folder else ""
        counts[name] += 1
        if not name:
            names[own] = f"<folder {counts[name]}>"
        else:
            names[own] = name if counts[name] == 1 else f"{counts[name]}/{name}"
    return {path: names[own] for path, own in parts.items()}


class _Tails:
    """Finds paths that have lost their start: torch writes `/home/a/m.py` as `ome/a/m.py`."""

    def __init__(self, names: dict[str, str]) -> None:
        self._names, self._short = names, set(names.values())
        self._by_file: dict[str, list[str]] = defaultdict(list)
        for path, name in names.items():
            if path.endswith(file := "/" + name.rpartition("/")[2]):
                self._by_file[file].append(path)

    def shortened(self, text: str) -> str:
        for file, paths in self._by_file.items():
            end = len(text)
            while (at := text.rfind(file, 0, end)) >= 0:
                end = at + len(file)
                length, path = max((_shared_end(text, end, each), each) for each in paths)
                start, name = end - length, self._names[path]
                is_whole = not re.match(r"[\w/]", text[start - 1 : start])
                if is_whole and length > len(file) and text[start:end] not in self._short:
                    text, at = text[:start] + name + text[end:], start
                end = at
        return text


def _shared_end(text: str, end: int, path: str) -> int:
    """How many characters before `end` are also the last ones of `path`."""
    pairs = zip(reversed(text[max(0, end - len(path)) : end]), reversed(path), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
