"""ExecuTorch's `custom_sdpa` in plain ops, for running a graph in eager.

In eager the op calls the very kernel that a program does, and so could not show that one wrong.
The kernel also writes a line to the terminal on each such call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def causal_attention(
    query: Tensor, keys: Tensor, values: Tensor, start: int, scale: float | None
) -> Tensor:
    """Attention from position `start` on. Each tensor is `[batch, positions, heads, size]`."""
    end = start + query.size(1)
    seen = torch.arange(end) <= torch.arange(start, end)[:, None]
    by_head = (each.transpose(1, 2) for each in (query, keys[:, :end], values[:, :end]))
    attend: Any = torch.nn.functional.scaled_dot_product_attention
    result: Tensor = attend(*by_head, seen, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).contiguous()


@contextlib.contextmanager
def attention_in_plain_ops() -> Iterator[None]:
    """Have eager compute a causal `custom_sdpa` with `causal_attention`, if that op is loaded."""
    if not hasattr(torch.ops.llama, "custom_sdpa"):
        yield
        return
    kernel = torch.library.get_kernel("llama::custom_sdpa", "CPU")

    def attend(
        keyset: Any, query: Tensor, keys: Tensor, values: Tensor, start: int, *given: Any
    ) -> Any:
        mask, dropout, is_causal, scale = [*given, *[None] * 4][:4]
        if mask is None and is_causal and not dropout:
            return causal_attention(query, keys, values, start, scale)
        return kernel.call_boxed(keyset, query, keys, values, start, *given)

    with torch.library._scoped_library("llama", "IMPL") as library:
        library.impl("custom_sdpa", attend, "CPU", with_keyset=True, allow_override=True)
        yield
