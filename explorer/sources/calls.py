"""Turns inputs and `calls`, as users write them, into the calls to make on a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils import _pytree as pytree

from explorer.arguments import Step
from explorer.devices.device import MethodCall
from explorer.errors import WrongType, WrongValue
from explorer.fx.programs import cloned_as_linked
from explorer.sources.eager import EagerModel, Inputs

_BY_HAND = "To call another, name it in methods; or export each, and pass {method: program}."


@dataclass(frozen=True, eq=False)
class PlannedCall:
    """One call to make, with its inputs in the form of the method's example.

    Attributes:
        tokens: How many tokens a language model takes in this call.
    """

    method: str
    inputs: Inputs
    label: str | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Cycle:
    """Calls that are repeated in order, to time some of them.

    Attributes:
        timed: For each time to report, the positions of the calls that it is measured on.
    """

    calls: Sequence[PlannedCall]
    timed: list[list[int]]


def cycles(examples: Mapping[str, Inputs], steps: Sequence[PlannedCall]) -> list[Cycle]:
    """The cycles to time: the steps if any has a label, and each other method's example."""
    places: dict[tuple[str, str], list[int]] = {}
    for at, step in enumerate(steps):
        if step.label:
            places.setdefault((step.method, step.label), []).append(at)
    found = [Cycle(steps, list(places.values()))] if places else []
    others = (method for method in examples if method not in dict(places.keys()))
    return found + [Cycle([PlannedCall(method, examples[method])], [[0]]) for method in others]


def as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    """Positional inputs as a tuple, from a tuple, a list or one tensor. `name` is for errors."""
    if isinstance(value, torch.Tensor):
        return (value,)
    if not isinstance(value, list | tuple):
        hint = "; pass keyword inputs as kwargs" if isinstance(value, Mapping) else ""
        raise WrongType(
            f"{name} must be a tuple of inputs, a list or one tensor, not "
            f"{type(value).__name__}{hint}"
        )
    return tuple(value)


def check_tensors(name: str, inputs: Inputs) -> None:
    """Raise for a NumPy array, which no program takes."""
    if any(isinstance(each, numpy.ndarray) for each in pytree.tree_leaves(inputs)):
        raise WrongType(f"{name} has a NumPy array; convert it with torch.from_numpy")


def like_example(
    name: str, given: Step | Any, example: Inputs | None, parameters: Sequence[str]
) -> Inputs:
    """Inputs from a step, a tuple or a dict, split into args and kwargs as the example is.

    `name` is for errors, and `parameters` are the method's parameter names in order.
    """
    if not isinstance(given, Step):
        given = Step(kwargs=given) if isinstance(given, Mapping) else Step(given)
    args = as_tuple(name, () if given.args is None else given.args)
    if not isinstance(given.kwargs, Mapping | None):
        raise WrongType(f"the kwargs of {name} must be a dict, not {type(given.kwargs).__name__}")
    kwargs = dict(given.kwargs or {})
    if example is None:
        return args, kwargs
    # A program takes each input as the example gave it: by its place, or by its name.
    by_place, by_name = parameters[: len(example[0])], example[1]
    if twice := [key for key in parameters[: len(args)] if key in kwargs]:
        raise WrongType(f"{name} gives {twice[0]!r} twice")
    if unexpected := [key for key in kwargs if key not in (*by_place, *by_name)]:
        known = ", ".join((*by_place, *by_name))
        raise WrongValue(f"{name} has {unexpected[0]!r}, and the example has only: {known}")
    later = parameters[len(by_place) : len(args)]
    if later and len(by_place) + len(later) == len(args) and by_name.keys() >= set(later):
        kwargs |= dict(zip(later, args[len(by_place) :], strict=True))
        args = args[: len(by_place)]
    if given.kwargs:
        if missing := [key for key in by_place[len(args) :] if key not in kwargs]:
            raise WrongType(f"{name} lacks {missing[0]!r}")
        args += tuple(kwargs.pop(key) for key in by_place[len(args) :])
    return args, by_name | kwargs


def planned(
    given: Any, methods: Sequence[str], form: Callable[[str, str, Step], Inputs]
) -> list[PlannedCall]:
    """Check `explore`'s `calls`, and return them with copies of their inputs.

    `form` converts one step's inputs. It takes a name for errors, the method and the step.
    """
    if isinstance(given, Step | str | Mapping | torch.Tensor) or not hasattr(given, "__iter__"):
        raise WrongType(
            f"calls must be a list of steps or of argument tuples, not {type(given).__name__}"
        )
    steps = [_as_step(each, methods) for each in given]
    for number, step in enumerate(steps):
        if step.method not in methods:
            raise WrongValue(
                f"calls[{number}] names the method {step.method!r}. Choose from: "
                f"{', '.join(methods)}. {_BY_HAND if len(methods) == 1 else ''}".strip()
            )
        if not isinstance(step.label, str | None):
            raise WrongType(f"the label of calls[{number}] must be a string, not {step.label!r}")
    inputs = [form(f"calls[{at}]", step.method, step) for at, step in enumerate(steps)]
    pairs = zip(steps, cloned_as_linked(inputs), strict=True)
    return [PlannedCall(step.method, own, step.label or None) for step, own in pairs]


def _as_step(given: Any, methods: Sequence[str]) -> Step:
    if isinstance(given, Step):
        return given
    method = methods[0] if len(methods) == 1 else "forward"
    return Step((), given, method) if isinstance(given, Mapping) else Step(given, None, method)


def flat_calls(model: EagerModel, calls: Iterable[PlannedCall]) -> list[MethodCall]:
    """The calls with flat inputs, as a program takes them."""
    return [(call.method, model.flat(call.method, call.inputs)) for call in calls]
