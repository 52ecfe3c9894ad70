"""What the declaration of an argument holds: its help, its check, its flag and where it applies."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# The functions that take these arguments. ".pte" is `explore` on a program with no model.
Function = Literal["explore", ".pte", "optimize", "reduce", "Explorer", "sweep", "watch"]
Command = Literal[
    "demo", "report", "compare", "check", "optimize", "reduce", "operators", "watch", "doctor"
]
# Takes an argument's name and value. Returns the value in its one form, or raises `WrongCall`.
Check = Callable[[str, Any], Any]

REQUIRED: Any = dataclasses.MISSING
# These lower nothing themselves, so they take only the arguments that name them.
_BY_REQUEST = (".pte", "watch")


@dataclass(frozen=True)
class Group:
    """A heading in the reference and in `--help`.

    Attributes:
        no_flags_on: The commands that never reach the work which this group's arguments steer.
    """

    title: str
    no_flags_on: tuple[Command, ...] = ()


INPUTS = Group("The model and its inputs")
LOWERING = Group("Lowering")
DEVICE = Group("Where the program runs", no_flags_on=("operators",))
VERIFYING = Group("Verifying", no_flags_on=("operators",))
ACCURACY = Group("Accuracy of a quantised model")
TIMING = Group("Timing", no_flags_on=("reduce", "operators"))
THE_RUN = Group("The run")
GROUPS = (INPUTS, LOWERING, DEVICE, VERIFYING, ACCURACY, TIMING, THE_RUN)


@dataclass(frozen=True)
class Flag:
    """How an argument is written on a command line. The flag has the argument's name.

    Attributes:
        metavar: The placeholder for its value; a tuple where it takes several values.
        parse: Turns one typed word into a value.
        form: A `switch` is `--name` or `--no-name`. `repeated` values are gathered in a list, and
            `assignments` (NAME=VALUE, repeated) in a dict. A `function` names a function of the
            user's, which returns the value.
        alias: A second name, without its dashes.
        help: Replaces the argument's help, where that speaks of Python objects.
        not_on: The commands that have no use for it.
    """

    metavar: str | tuple[str, ...] = ""
    parse: Callable[[str], Any] = str
    form: Literal["value", "switch", "repeated", "assignments", "function"] = "value"
    alias: str = ""
    help: str = ""
    not_on: tuple[Command, ...] = ()


SWITCH = Flag(form="switch")


@dataclass(frozen=True, eq=False)
class Argument:
    """One declared argument. `argument` describes the fields that a declaration gives."""

    default: Any
    help: str
    group: Group
    check: Check | None
    flag: Flag | None
    also_for: tuple[Function, ...]
    not_for: tuple[Function, ...]
    # From the dataclass field that holds the declaration.
    name: str = ""
    annotation: Any = Any
    is_keyword_only: bool = True

    def applies_to(self, function: Function) -> bool:
        """Whether `function` takes this argument."""
        if function in _BY_REQUEST:
            return function in self.also_for
        return function not in self.not_for

    def checked(self, value: Any) -> Any:
        """The value in its one form. Raises `WrongCall` for a wrong one."""
        return self.check(self.name, value) if self.check and value is not self.default else value

    def is_given(self, value: Any) -> bool:
        """Whether the value asks for anything: it is not None, empty or the default."""
        if isinstance(value, list | tuple | dict):
            return bool(value)
        # A tensor cannot be compared with `==`.
        return not (
            value is None or (isinstance(value, str | int | float) and value == self.default)
        )

    @property
    def flag_names(self) -> list[str]:
        """The flag and any alias, with their dashes."""
        names = (self.name.replace("_", "-"), self.flag.alias) if self.flag else ()
        return [f"--{name}" for name in names if name]


def argument(
    default: Any,
    help: str,
    group: Group,
    *,
    check: Check | None = None,
    flag: Flag | None = None,
    also_for: tuple[Function, ...] = (),
    not_for: tuple[Function, ...] = (),
) -> Any:
    """A dataclass field that declares an argument.

    Args:
        help: A sentence or two of Markdown, whose links are relative to `docs/`.
        check: None where only torch or ExecuTorch can judge the value, so that its user checks it.
        flag: None where a command line cannot express the value.
        also_for: Which of "watch" and ".pte" take it. By default neither does.
        not_for: Which of the other functions refuse it. Their commands then lack its flag.
    """
    declaration = Argument(default, help, group, check, flag, also_for, not_for)
    return dataclasses.field(default=default, metadata={"argument": declaration})


def declared_in(kind: type) -> tuple[Argument, ...]:
    """The arguments that a dataclass declares or inherits, in its constructor's order."""
    found = (
        dataclasses.replace(
            field.metadata["argument"],
            name=field.name,
            annotation=field.type,
            is_keyword_only=field.kw_only,
        )
        for field in dataclasses.fields(kind)
        if "argument" in field.metadata
    )
    return tuple(sorted(found, key=lambda each: each.is_keyword_only))


def without_links(markdown: str) -> str:
    """A help text with each link reduced to its words."""
    return re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", markdown)
