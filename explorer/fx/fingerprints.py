"""Digests of tensors' values, by which a sample or a weight is recognised elsewhere."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from explorer.fx import nodes

# A matrix's shape, and the sum of its elements.
WeightFingerprint = tuple[tuple[int, ...], int]


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's raw bytes. Unlike its values, they equal themselves even where it holds a NaN."""
    return tensor.detach().contiguous().flatten().view(torch.uint8)


def of_integer_weights(tensors: Iterable[Any]) -> Iterator[WeightFingerprint]:
    """A fingerprint of each 8-bit matrix, by which a quantised model is recognised after export.

    Other tensors are left out: positions and zero points are alike in many models.
    """
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            parts = itertools.islice(tensor.__tensor_flatten__()[0], 1)
            yield from of_integer_weights(getattr(tensor, name) for name in parts)
        elif getattr(tensor, "dtype", None) in (torch.int8, torch.uint8) and tensor.dim() > 1:
            yield tuple(tensor.shape), int(tensor.sum())


def of_samples(inputs: Any) -> Iterator[bytes]:
    """A digest of each sample in a batch: each row of the largest and most varied input tensor."""
    # A tokenizer's batch is a mapping that torch does not look into.
    leaves = nodes.tensors(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    tensors = [each for each in leaves if type(each) is torch.Tensor and each.numel()]
    if not tensors:
        return
    largest = max(each.numel() for each in tensors)
    # Tokens and their mask have one size.
    data = max((each for each in tensors if each.numel() == largest), key=_variety).detach().cpu()
    for sample in data if data.dim() > 1 else [data]:
        yield hashlib.blake2b(bytes_of(sample).numpy().data, digest_size=12).digest()


def _variety(tensor: torch.Tensor) -> tuple[int, float]:
    """A score that ranks data above masks and positions, whatever the order of the keywords."""
    head = tensor.detach().flatten()[:256].to(torch.complex128).abs()
    return min(3, head.unique().numel()), float(head.diff().abs().nan_to_num().sum())
