"""A Sphinx extension that fills in the parts of the manual which are made from the code.

A page marks such a part with `<!-- generated: NAME -->`, which GitHub does not show. Each part is
Markdown, so Sphinx checks its links as it does the page's own.
"""

import argparse
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from sphinx.application import Sphinx

from explorer.arguments.declared import arguments_of, flags_of
from explorer.arguments.schema import GROUPS, REQUIRED, Argument, Command, Function, without_links
from explorer.cli.flags import help_of
from explorer.cli.parser import parser

DOCS = Path(__file__).parents[1]
_MARK = re.compile(r"^<!-- generated: (.+) -->$", re.MULTILINE)
# How a docstring or a command's help names a page.
_PAGE = re.compile(r"\bdocs/([\w/-]+)\.md\b")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)")
_FLAG = re.compile(r"(?<![\w`-])--?[a-z][a-z-]*")
_COMMANDS: tuple[Command, ...] = get_args(Command)
# The functions that take the declared arguments, by the names that autodoc gives them.
_TAKERS: dict[str, Function] = {f"explorer.{name}": name for name in get_args(Function)}


def readme() -> Iterator[str]:
    """The README, with its links made relative to `docs/`."""
    yield _RELATIVE_LINK.sub("../", (DOCS.parent / "README.md").read_text(encoding="utf-8"))


def arguments() -> Iterator[str]:
    """The arguments of `explore`, under a heading for each group."""
    for group in GROUPS:
        yield f"### {group.title}"
        for each in arguments_of("explore"):
            if each.group is group:
                also = each.also_for and f"Also for {_code(each.also_for)}."
                refused = each.not_for and f"Not for {_code(each.not_for)}."
                yield _entry(f"`{_with_default(each)}`", each.help, also, refused)


def commands() -> Iterator[str]:
    """Each command, with its operands and its own flags."""
    for name, command in _command_parsers().items():
        yield f"### {name}"
        yield f"```text\n{command.format_usage().removeprefix('usage: ')}```"
        yield _as_markdown(command.description or "")
        shared = {each.name for each in flags_of(name) if _is_shared(each)}
        for action in command._actions:
            if action.dest not in {"help", *shared}:
                yield _entry(_spelled(action), _as_markdown(action.help or ""))


def flags() -> Iterator[str]:
    """The flags of `explore`'s arguments, each once, with the commands that have it."""
    actions = {
        action.dest: action
        for action in (each for own in _command_parsers().values() for each in own._actions)
    }
    for group in GROUPS:
        yield f"### {group.title}"
        for each in arguments_of("explore"):
            if each.group is group and each.flag:
                yield _entry(_spelled(actions[each.name]), help_of(each), _commands_with(each))


def report(name: str) -> Iterator[str]:
    """A link to one of the gallery's reports, if `gallery.py` has written it."""
    if (DOCS / "_build/gallery/reports" / f"{name}.html").exists():
        yield f'<p><a class="report" href="../reports/{name}.html">Open the report</a></p>'
    else:
        yield "*This copy of the site was built without the reports.*"


def _command_parsers() -> dict[Command, argparse.ArgumentParser]:
    [found] = (each.choices for each in parser()._actions if each.dest == "command")
    assert isinstance(found, dict)
    return found


def _is_shared(argument: Argument) -> bool:
    """Whether this is one of `explore`'s arguments, and not a function's own of the same name."""
    return any(
        (each.name, each.help) == (argument.name, argument.help) for each in arguments_of("explore")
    )


def _commands_with(argument: Argument) -> str:
    having = [
        command
        for command in _COMMANDS
        if any(each.name == argument.name and _is_shared(each) for each in flags_of(command))
    ]
    others = [each for each in _COMMANDS if each not in having]
    if len(having) < len(others):
        return f"Only for {_code(having)}."
    return f"Not for {_code(others)}." if others else ""


def _spelled(action: argparse.Action) -> str:
    """An operand, or each name of a flag with the placeholder for its value."""
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar
    names = [f"{name} {value or ''}".strip() for name in action.option_strings]
    return _code(names or [value or action.dest])


def _with_default(argument: Argument) -> str:
    default = argument.default
    if default is REQUIRED or default in (None, ()):
        return argument.name
    return f"{argument.name}={json.dumps(default) if isinstance(default, str) else default}"


def _as_markdown(help: str) -> str:
    return _PAGE.sub(r"[](\1.md)", _FLAG.sub(r"`\g<0>`", help))


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _entry(term: str, *sentences: str | tuple[()]) -> str:
    return f"{term}\n: {' '.join(each for each in sentences if each)}"


_PARTS: dict[str, Callable[..., Iterator[str]]] = {
    each.__name__: each for each in (readme, arguments, commands, flags, report)
}


def _fill_in(app: Sphinx, page: str, source: list[str]) -> None:
    def part(mark: re.Match[str]) -> str:
        name, *words = mark[1].split()
        return "\n\n".join(_PARTS[name](*words))

    # In the site, the README is the front page.
    source[0] = re.sub(r"\]\(([./]*)README\.md", r"](\1docs/index.md", _MARK.sub(part, source[0]))


def _shared_entries(function: Function) -> dict[str, str]:
    """The docstring's entry for each argument that the page lists once for all functions."""
    shared = filter(_is_shared, arguments_of(function))
    return {each.name: f"{each.name}: {without_links(each.help)}" for each in shared}


def _shorten_signature(
    app: Sphinx, what: str, name: str, target: Any, *_: Any
) -> tuple[str, None] | None:
    """Write the shared arguments as `**arguments`, except for those that lead the signature."""
    if name.startswith("explorer.panels."):
        # A widget's `__new__` hides the signature of its `__init__`.
        return "(run)", None
    if name not in _TAKERS:
        return None
    shared = _shared_entries(_TAKERS[name])
    kept = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(target).parameters.values()
        if each.name not in shared or each.kind is not each.KEYWORD_ONLY
    ]
    rest = inspect.Parameter("arguments", inspect.Parameter.VAR_KEYWORD)
    return str(inspect.Signature([*kept, rest])), None


def _edit_docstring(
    app: Sphinx, what: str, name: str, target: Any, options: Any, lines: list[str]
) -> None:
    """Link the pages that a docstring names, and leave out the shared arguments."""
    text = _PAGE.sub(r":doc:`/docs/\1`", "\n".join(lines))
    for entry in _shared_entries(_TAKERS[name]).values() if name in _TAKERS else ():
        text = re.sub(r"\n    " + r"\s*".join(map(re.escape, entry.replace(" ", ""))), "", text)
    lines[:] = re.sub(r"\nArgs:\s*$", "", text).split("\n")
    if what in ("attribute", "property"):
        # Napoleon takes what is before a colon in the first line for a type. This is a comment.
        lines[:0] = ["..", ""]


def setup(app: Sphinx) -> None:
    """Connect the extension."""
    app.connect("source-read", _fill_in)
    app.connect("autodoc-process-signature", _shorten_signature)
    # Before napoleon, which has the default priority of 500.
    app.connect("autodoc-process-docstring", _edit_docstring, priority=400)
