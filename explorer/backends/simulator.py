"""What a backend provides so that its graphs can be run in eager after each of its passes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target

if TYPE_CHECKING:
    from torch.fx import Node

    from explorer.capture.pass_hooks import OnPass


class Simulator:
    """Gives each node of a backend's graphs the meaning that its runtime does.

    Attributes:
        after_passes: The first thing that its `preprocess` calls once the passes have run.
        by_design: The passes that are meant to change the numbers, each with how.
        meta_keys: Those of a node's `meta` that `call` reads.
    """

    after_passes: Target
    by_design: ClassVar[Mapping[str, str]] = {}
    meta_keys: tuple[str, ...] = ()

    def catch_passes(self, hooks: Hooks, on_pass: "OnPass") -> None:
        """Hand over each pass, as one that is given a program and returns one."""
        raise NotImplementedError

    def call(self, node: "Node", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = node.target
        return function(*args, **kwargs)

    def trusts(self, op: str) -> bool:
        """Whether `call` is known to compute what the runtime does, for an op that a pass made."""
        return op.partition(".")[0] in (
            "aten", "dim_order_ops", "operator", "quantized_decomposed", "torchao",
        )  # fmt: skip
