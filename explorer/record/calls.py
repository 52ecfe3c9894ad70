"""A sequence of calls on one loaded program, against one copy of the model."""

from dataclasses import dataclass

from explorer.record.measurements import Check


@dataclass(frozen=True)
class Token:
    id: int
    text: str


@dataclass(frozen=True)
class CalledStep:
    """One call.

    Attributes:
        inputs: Their dtypes and shapes, as text.
        token, eager_token: For a language model, the likeliest next token of the program, and of
            the float model in eager.
    """

    method: str
    label: str | None
    inputs: str
    token: Token | None = None
    eager_token: Token | None = None


@dataclass(frozen=True)
class FrozenAttribute:
    """A Python attribute that `forward` changes. The program keeps its first value for good."""

    name: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Calls:
    """What the sequence showed.

    Attributes:
        checks: Each has its `step`. They end with the first step that is wrong or does not run.
        given: The steps were asked for, and are not the default ones.
        at_fault: The state to which the first wrong step was traced.
    """

    steps: tuple[CalledStep, ...]
    checks: tuple[Check, ...]
    given: bool
    attributes: tuple[FrozenAttribute, ...] = ()
    at_fault: tuple[str, ...] = ()

    def name_of(self, number: int) -> str:
        """`step 2 (decode)`. Steps count from 0, as the items of `calls` do."""
        step = self.steps[number]
        several_methods = len({each.method for each in self.steps}) > 1
        about = step.label or (step.method if several_methods else f"call {number + 1}")
        return f"step {number} ({about})"
