"""Tensors as the raw bytes that a standalone runner takes and gives."""

from collections.abc import Sequence

import torch


def bytes_in_memory(tensor: torch.Tensor) -> tuple[tuple[int, ...], bytes]:
    """The memory order that an app would declare for a tensor, and its bytes as they lie.

    Only contiguous and channels-last can be declared. The runtime reads any other as contiguous.
    """
    dense = tensor.detach().resolve_conj().clone()
    is_channels_last = dense.dim() == 4 and dense.is_contiguous(memory_format=torch.channels_last)
    order = (0, 2, 3, 1) if is_channels_last and not dense.is_contiguous() else range(dense.dim())
    flat = dense.as_strided((dense.numel(),), (1,))
    return tuple(order), flat.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def tensor_from(
    dtype: torch.dtype, shape: Sequence[int], order: Sequence[int], data: bytes
) -> torch.Tensor:
    """The tensor whose elements lie in `data` in this memory order."""
    tensor = torch.empty_permuted(tuple(shape), tuple(order), dtype=dtype)
    if tensor.numel():
        flat = tensor.as_strided((tensor.numel(),), (1,))
        flat.view(torch.uint8).copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return tensor
