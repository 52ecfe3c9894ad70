"""The flags that stand for declared arguments: their grammar, their help and their values."""

import argparse
from typing import Any

from explorer.arguments.declared import flags_of
from explorer.arguments.schema import GROUPS, Argument, Command, Flag, without_links
from explorer.backends import registry
from explorer.backends.options import typed_value

# Values by the name of their argument. A function is still the text that names it.
Given = dict[str, Any]


def add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    """Give a command's parser the flag of each argument that applies to it, under headings."""
    for group in GROUPS:
        section = parser.add_argument_group(group.title)
        for each in flags_of(command):
            if each.flag and each.group is group:
                text = without_links(help_of(each)).replace("`", "").replace("%", "%%")
                if each.name == "backend":
                    text += f" Installed: {', '.join(registry.installed())}."
                section.add_argument(
                    *each.flag_names, dest=each.name, help=text, **_grammar(each.flag)
                )


def help_of(argument: Argument) -> str:
    """A flag's help in Markdown, with its default and whether it can be repeated."""
    assert argument.flag is not None
    sentences, default = [argument.flag.help or argument.help], argument.default
    if argument.flag.form in ("repeated", "assignments"):
        sentences.append("It can be repeated.")
    if isinstance(default, bool):
        sentences.append(f"Default: {'on' if default else 'off'}.")
    elif isinstance(default, str | int | float):
        sentences.append(f"Default: {default if isinstance(default, str) else f'{default:g}'}.")
    return " ".join(sentences)


def given_by(flags: argparse.Namespace) -> Given:
    """The arguments whose flags were typed, checked before any of the user's code is run."""
    given: Given = {}
    for each in flags_of(flags.command):
        assert each.flag is not None
        # An empty word, as from a variable that is not set, asks for nothing.
        if (value := getattr(flags, each.name)) in (None, ""):
            continue
        value = dict(value) if each.flag.form == "assignments" else value
        given[each.name] = value if each.flag.form == "function" else each.checked(value)
    return given


def _grammar(flag: Flag) -> dict[str, Any]:
    """The keywords of `add_argument` that read this form of flag."""
    if flag.form == "switch":
        return {"action": argparse.BooleanOptionalAction}
    if flag.form == "assignments":
        return {"action": "append", "type": _assignment, "metavar": "NAME=VALUE"}
    return {
        "action": "append" if flag.form == "repeated" else "store",
        "type": flag.parse,
        "metavar": flag.metavar,
        "nargs": len(flag.metavar) if isinstance(flag.metavar, tuple) else None,
    }


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, typed_value(value)
