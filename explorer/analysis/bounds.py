"""What limits a timed kernel, going by this machine's measured peaks."""

from dataclasses import dataclass
from typing import Literal

from explorer.record.codegen import Kernel
from explorer.record.measurements import Peaks

Limit = Literal["arithmetic", "memory", "neither"]
# The peaks are those of a large product and a large copy, which few kernels come close to.
_NEAR_PEAK = 0.3


@dataclass(frozen=True)
class Bound:
    """A kernel's estimated rates, each as a share of the machine's peak."""

    arithmetic: float
    memory: float

    @property
    def limit(self) -> Limit:
        if max(self.arithmetic, self.memory) < _NEAR_PEAK:
            return "neither"
        return "arithmetic" if self.arithmetic >= self.memory else "memory"

    def __str__(self) -> str:
        if self.limit == "arithmetic":
            return f"Arithmetic bounds it, at about {self.arithmetic:.0%} of this machine's peak."
        if self.limit == "neither":
            return (
                f"It reaches about {self.arithmetic:.0%} of this machine's peak arithmetic and "
                f"{self.memory:.0%} of its bandwidth, so neither bounds it."
            )
        if self.memory > 1:
            return "Moving data bounds it, and that data is in the cache."
        return f"Memory bounds it, at about {self.memory:.0%} of this machine's bandwidth."


def bound(kernel: Kernel, ms: float | None, peaks: Peaks | None) -> Bound | None:
    if not ms or not peaks or min(peaks.gflops, peaks.gbytes_per_second) <= 0:
        return None
    return Bound(
        arithmetic=(kernel.flops or 0) / ms / 1e6 / peaks.gflops,
        memory=(kernel.bytes_moved or 0) / ms / 1e6 / peaks.gbytes_per_second,
    )
