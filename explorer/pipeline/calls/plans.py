"""The calls that are made: a sequence to check, and the cycles to time."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

from explorer.measure.contenders import MethodCall
from explorer.measure.reference import EagerModel, Inputs
from explorer.measure.written import WrittenProgram

# State that a call sets from its input shows only if the next input differs. No value grows, so
# each stays within a quantised model's calibration.
_SCALES = (1.0, 0.5, 0.75)


@dataclass(frozen=True, eq=False)
class PlannedCall:
    """A step, with its inputs in the form of the method's example.

    Attributes:
        tokens: How many a language model takes in it.
    """

    method: str
    inputs: Inputs
    label: str | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Generation:
    """What a language model says in eager mode: the likeliest token after each step."""

    tokens: tuple[int, ...]
    text_of: Callable[[int], str]


def by_default(examples: Mapping[str, Inputs], carried: Collection[int]) -> list[PlannedCall]:
    """Each method twice, and the first again. `carried` are the ids of the mutated inputs."""

    generator = torch.Generator().manual_seed(0)

    def scaled(inputs: Inputs, scale: float) -> Inputs:
        def vary(tensor: torch.Tensor) -> torch.Tensor:
            is_free = tensor.is_floating_point() and id(tensor) not in carried
            if not is_free or scale == 1:
                return tensor
            if tensor.nan_to_num(0, 0, 0).any():
                return tensor * scale
            # Scaling an example of zeros would make the same call again.
            return torch.empty_like(tensor).uniform_(0, scale, generator=generator)

        varied: Inputs = pytree.tree_map_only(torch.Tensor, vary, inputs)
        return varied

    rounds = (PlannedCall(m, scaled(examples[m], scale)) for scale in _SCALES for m in examples)
    return list(itertools.islice(rounds, 2 * len(examples) + 1))


@dataclass(frozen=True)
class Cycle:
    """Calls that are repeated in order, to time some of them.

    Attributes:
        timed: For each figure to report, the places of the calls that it is made from.
    """

    calls: Sequence[PlannedCall]
    timed: list[list[int]]

    def taken_by(self, program: WrittenProgram, model: EagerModel) -> list[MethodCall]:
        return [(c.method, program.taken(model.flat(c.method, c.inputs))) for c in self.calls]


def cycles(examples: Mapping[str, Inputs], steps: Sequence[PlannedCall]) -> list[Cycle]:
    """The steps, if any has a label; and the example of each method that has no such step."""
    places: dict[tuple[str, str], list[int]] = {}
    for at, step in enumerate(steps):
        if step.label:
            places.setdefault((step.method, step.label), []).append(at)
    found = [Cycle(steps, list(places.values()))] if places else []
    others = (method for method in examples if method not in dict(places.keys()))
    return found + [Cycle([PlannedCall(method, examples[method])], [[0]]) for method in others]
