"""Decorators that give a public function the declared arguments.

Each sets the signature that `help()` and Jupyter show, lists the arguments in the docstring, and
refuses an unknown keyword. A type checker takes the parameters from the dataclass's constructor.
"""

import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from typing import Any, Concatenate, ParamSpec, TypeVar

from explorer.arguments.declared import Arguments, arguments_of
from explorer.arguments.schema import (
    GROUPS,
    REQUIRED,
    Argument,
    Function,
    declared_in,
    without_links,
)
from explorer.errors import UnknownArgument, WrongType, WrongValue, unknown

_P = ParamSpec("_P")
_Given = TypeVar("_Given", bound=Arguments)
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")


def takes(
    kind: Callable[_P, _Given], name: Function
) -> Callable[[Callable[[_Given], _Result]], Callable[_P, _Result]]:
    """Turn a function of one `kind` object into a function of that dataclass's fields."""

    def decorate(body: Callable[[_Given], _Result]) -> Callable[_P, _Result]:
        @functools.wraps(body)
        def function(*positional: _P.args, **keywords: _P.kwargs) -> _Result:
            return body(_gathered(kind, name, positional, keywords))

        _describe(function, [], _parameters(name))
        return function

    return decorate


def init_takes(
    kind: Callable[_P, _Given], name: Function
) -> Callable[[Callable[[_Self, _Given], None]], Callable[Concatenate[_Self, _P], None]]:
    """The form of `takes` for a class's `__init__`."""

    def decorate(body: Callable[[_Self, _Given], None]) -> Callable[Concatenate[_Self, _P], None]:
        @functools.wraps(body)
        def init(self: _Self, /, *positional: _P.args, **keywords: _P.kwargs) -> None:
            body(self, _gathered(kind, name, positional, keywords))

        _describe(init, [Parameter("self", Parameter.POSITIONAL_ONLY)], _parameters(name))
        return init

    return decorate


def passes_on(name: Function) -> Callable[[Callable[_P, _Result]], Callable[_P, _Result]]:
    """Spell out a function's `**arguments` as the declared arguments that apply to it."""

    def decorate(body: Callable[_P, _Result]) -> Callable[_P, _Result]:
        *own, _ = inspect.signature(body).parameters.values()
        names = [each.name for each in own]
        others = [each for each in arguments_of(name) if each.name not in names]

        @functools.wraps(body)
        def function(*positional: _P.args, **keywords: _P.kwargs) -> _Result:
            _refuse_unknown(name, keywords, [*names, *(each.name for each in others)])
            return body(*positional, **keywords)

        _describe(function, own, _as_keywords(others))
        return function

    return decorate


def _gathered(
    kind: Callable[..., _Given], name: Function, positional: Sequence[Any], keywords: dict[str, Any]
) -> _Given:
    """The call's arguments as one checked object.

    An argument that the function does not take is accepted at its default, so that the positions
    are those of `explore`.
    """
    fields = inspect.signature(kind)
    unknown_names = (each for each in keywords if each not in fields.parameters)
    _refuse_unknown(name, unknown_names, [each.name for each in arguments_of(name)])
    try:
        fields.bind(*positional, **keywords)
    except TypeError as error:
        raise WrongType(f"{name}: {error}") from None
    arguments = kind(*positional, **keywords)
    for each in arguments.given:
        if not each.applies_to(name):
            raise WrongValue(f"{each.name} does not apply to {name}")
    return arguments


def _refuse_unknown(name: Function, keywords: Iterable[str], known: list[str]) -> None:
    for keyword in keywords:
        if keyword not in known:
            raise UnknownArgument(*unknown(f"argument of {name}:", keyword, known).args)


def _parameters(name: Function) -> list[tuple[Parameter, str]]:
    """Each parameter with its help. Those after one that the function lacks are keyword-only."""
    positional = (each for each in declared_in(Arguments) if not each.is_keyword_only)
    leading = list(itertools.takewhile(lambda each: each.applies_to(name), positional))
    return [
        *(_parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in leading),
        *_as_keywords(arguments_of(name)[len(leading) :]),
    ]


def _as_keywords(arguments: list[Argument]) -> list[tuple[Parameter, str]]:
    by_group = sorted(arguments, key=lambda each: GROUPS.index(each.group))
    return [_parameter(each, Parameter.KEYWORD_ONLY) for each in by_group]


def _parameter(argument: Argument, kind: Any) -> tuple[Parameter, str]:
    default = Parameter.empty if argument.default is REQUIRED else argument.default
    parameter = Parameter(argument.name, kind, default=default, annotation=argument.annotation)
    return parameter, without_links(argument.help)


def _describe(function: Any, own: list[Parameter], declared: list[tuple[Parameter, str]]) -> None:
    """Set the signature, and add the declared arguments to the docstring's last section, Args."""
    parameters = [*own, *(parameter for parameter, _ in declared)]
    signature = inspect.signature(function).replace(parameters=parameters)
    function.__signature__ = signature
    function.__annotations__ = {
        each.name: each.annotation for each in parameters if each.annotation is not each.empty
    } | {"return": signature.return_annotation}
    text = inspect.cleandoc(function.__doc__ or "")
    lines = [text if "\nArgs:\n" in text else f"{text}\n\nArgs:"]
    for parameter, help in declared:
        entry = f"{parameter.name}: {help}"
        lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    function.__doc__ = "\n".join(lines)
