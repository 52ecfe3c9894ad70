"""Short digests of a call's data, by which a sample is known again in another batch."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from explorer.fx import nodes


def of_samples(inputs: Any) -> Iterator[bytes]:
    """One for each sample in the batch: a row of the tensor that is largest and most varied."""
    # A tokenizer's batch is a mapping that torch does not look into.
    leaves = nodes.tensors(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    tensors = [each for each in leaves if type(each) is torch.Tensor and each.numel()]
    if not tensors:
        return
    largest = max(each.numel() for each in tensors)
    # Tokens and their mask have one size.
    data = max((each for each in tensors if each.numel() == largest), key=_variety).detach().cpu()
    for sample in data if data.dim() > 1 else [data]:
        raw = sample.flatten().contiguous().view(torch.uint8).numpy()
        yield hashlib.blake2b(raw.data, digest_size=12).digest()


def _variety(tensor: torch.Tensor) -> tuple[int, float]:
    """Ranks data above masks and positions, whatever the order of the keywords."""
    head = tensor.detach().flatten()[:256].to(torch.complex128).abs()
    return min(3, head.unique().numel()), float(head.diff().abs().nan_to_num().sum())
