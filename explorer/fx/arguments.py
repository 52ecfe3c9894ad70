"""An op's arguments as JSON, so that a call like it can be made later, from a saved run too."""

import json
from typing import Any

import torch
from torch.fx import Node

from explorer.fx import nodes

_NAMED = torch.dtype | torch.layout | torch.memory_format


def encode(node: Node) -> str:
    """A node's arguments as JSON. Of a tensor, only the dtype, sizes and strides are kept."""

    def plain(value: Any) -> Any:
        if isinstance(value, Node):
            return plain(value.meta.get("val"))
        if isinstance(value, torch.Tensor):
            sizes, strides = (
                [*map(nodes.example_size, each)] for each in (value.shape, value.stride())
            )
            return {"tensor": nodes.dtype_name(value.dtype), "sizes": sizes, "strides": strides}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, torch.SymInt):
            return nodes.example_size(value)
        if isinstance(value, _NAMED):
            return {"named": nodes.dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, bool | int | float | str | None):
            return value
        return {"other": type(value).__name__}

    return json.dumps(
        [plain(node.args), {name: plain(value) for name, value in node.kwargs.items()}]
    )


def decode(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments from `encode`'s JSON, with made-up tensors.

    Floats are random and positive; integers are zero, which is valid as any index.
    """
    generator = torch.Generator().manual_seed(0)

    def named(name: str) -> Any:
        if not isinstance(found := vars(torch).get(name), _NAMED):
            raise ValueError(f"torch has no dtype or layout {name!r}")
        return found

    def real(value: Any) -> Any:
        if isinstance(value, list):
            return [real(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            dtype = named(value["tensor"])
            span = 1 + sum(
                max(0, size - 1) * step
                for size, step in zip(value["sizes"], value["strides"], strict=True)
            )
            storage = (
                torch.rand(span, generator=generator) + 0.5
                if dtype.is_floating_point
                else torch.zeros(span)
            )
            return storage.to(dtype).as_strided(value["sizes"], value["strides"])
        if "other" in value:
            raise ValueError(f"one of its arguments is a {value['other']}")
        return named(value["named"]) if "named" in value else torch.device(value["device"])

    args, kwargs = json.loads(text)
    return tuple(real(args)), {name: real(value) for name, value in kwargs.items()}
