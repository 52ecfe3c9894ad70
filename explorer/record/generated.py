"""The inputs that verify made up, and the guards that export put on dynamic sizes."""

from dataclasses import dataclass, field
from typing import Literal

from explorer.util import units

# What `first` and `second` of a `MadeUpValue` mean for each:
#   normal: the mean and the standard deviation.  uniform, integers, distinct: the range.
#   counting: where each row starts.  padded: each row's head and its tail.  constant: the value.
Pattern = Literal["normal", "uniform", "integers", "distinct", "counting", "padded", "constant"]
GuardOutcome = Literal["untried", "harmless", "wrong"]


@dataclass(frozen=True)
class MadeUpValue:
    """The rule that generates one argument, so that a saved run need not hold the tensor.

    Attributes:
        position: Its place among the method's flat inputs.
        shape: None for a Python integer.
        dim_order: Its axes, from the outermost in memory.
        first, second: The pattern's parameters. None stands for minus infinity, which JSON lacks.
    """

    name: str
    position: int
    dtype: str
    shape: tuple[int, ...] | None
    dim_order: tuple[int, ...]
    pattern: Pattern
    first: float | None
    second: float | None = None

    def __str__(self) -> str:
        first, second = (
            "-inf" if e is None else units.number(e) for e in (self.first, self.second)
        )
        if self.shape is None:
            return f"{self.name} = {first}"
        words = {
            "normal": f"normal with mean {first} and deviation {second}",
            "uniform": f"uniform from {first} to {second}",
            "integers": f"integers from {first} to {second}",
            "distinct": f"distinct integers from {first} to {second}",
            "counting": f"counting from {first}",
            "padded": f"rows of {first}, padded with {second}",
            "constant": f"all {first}",
        }
        return f"{self.name} {units.tensor(self.dtype, self.shape)}, {words[self.pattern]}"


@dataclass(frozen=True)
class GeneratedInput:
    """One call that verify made up. Any argument not among its `values` is the example's.

    Attributes:
        number: The `input` of its checks.
        sizes: The dynamic axes that differ from the example's, such as `{"x.shape[0]": 32}`.
        refusal: Why eager gave no result to compare with, if it gave none.
        is_too_large: Whether there was too little time or memory to run it.
    """

    method: str
    number: int
    seed: int
    values: tuple[MadeUpValue, ...]
    sizes: dict[str, int] = field(default_factory=dict)
    refusal: str = ""
    is_too_large: bool = False

    @property
    def purpose(self) -> str:
        """What this input varies: the sizes of dynamic axes, or else `other values`."""
        sizes = [f"{axis} = {size}" for axis, size in self.sizes.items()]
        return units.listing(sizes) or "other values"


@dataclass(frozen=True)
class SizeGuard:
    """A condition on dynamic sizes that export assumed, and that ExecuTorch does not check.

    Attributes:
        condition: As Python, such as `x.shape[0] > 8`.
        served: The sizes of `axis` at which the program can be right, such as `9 to 32`.
        is_within_range: Whether it fails at a size in the declared range, and not only below it.
        outcome: The result of trying the model at a size that breaks the condition.
    """

    method: str
    condition: str
    axis: str
    served: str
    file: str | None
    line: int | None
    is_within_range: bool = True
    outcome: GuardOutcome = "untried"

    def __str__(self) -> str:
        return (
            f"Export assumed `{self.condition}`, which ExecuTorch does not check. The program "
            f"is valid only for these sizes of `{self.axis}`: {self.served}."
        )
