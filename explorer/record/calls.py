"""A sequence of calls on one loaded program, compared with the same calls in eager."""

from dataclasses import dataclass

from explorer.record.measurements import Check


@dataclass(frozen=True)
class Token:
    """A language model's token, with its decoded text."""

    id: int
    text: str


@dataclass(frozen=True)
class CalledStep:
    """One call in a sequence.

    Attributes:
        inputs: The inputs' dtypes and shapes, as text.
        token, eager_token: For a language model, the likeliest next token of the program, and of
            the float model in eager.
    """

    method: str
    label: str | None
    inputs: str
    token: Token | None = None
    eager_token: Token | None = None


@dataclass(frozen=True)
class Text:
    """What a program wrote, beside what the float model writes in eager.

    Attributes:
        text: None if the program wrote nothing.
        by_runner: Whether ExecuTorch's LLM runner was to write it. If not, it is the steps' tokens.
        ok: Whether the runner wrote what the program gives when called step by step. None where
            that was not checked.
        detail: Why `ok` is not true.
    """

    prompt: str
    eager_text: str
    text: str | None = None
    by_runner: bool = False
    ok: bool | None = None
    detail: str = ""


@dataclass(frozen=True)
class TokenTime:
    """The median time of a decode step at one position in the cache."""

    position: int
    ms: float


@dataclass(frozen=True)
class FrozenAttribute:
    """A Python attribute that `forward` changes, and that export freezes at its first value."""

    name: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Calls:
    """The steps of a sequence of calls, and their results.

    Attributes:
        checks: The comparisons with eager, up to the first step that is wrong or does not run.
        given: Whether the user gave the steps, in place of the default ones.
        at_fault: The state to which the first wrong step was traced.
    """

    steps: tuple[CalledStep, ...]
    checks: tuple[Check, ...]
    given: bool
    attributes: tuple[FrozenAttribute, ...] = ()
    at_fault: tuple[str, ...] = ()

    def name_of(self, number: int) -> str:
        """A step's name, such as `step 2 (decode)`. Steps count from 0, as in `calls`."""
        step = self.steps[number]
        several_methods = len({each.method for each in self.steps}) > 1
        about = step.label or (step.method if several_methods else f"call {number + 1}")
        return f"step {number} ({about})"
