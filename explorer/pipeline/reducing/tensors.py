"""Tensors as source: a random one like a given one, or that very one."""

import base64

import torch

from explorer.fx.tensor_copies import bytes_of

_MOST_WRITTEN_OUT = 32


def random_like(tensor: torch.Tensor) -> str:
    """It keeps what an op may need: the layout, the sign, and the range of indices."""
    shape = list(tensor.shape)
    dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    if not tensor.any():
        made = f"torch.zeros({shape}{dtype})"
    elif (tensor == 1).all():
        made = f"torch.ones({shape}{dtype})"
    elif tensor.dtype == torch.bool:
        made = f"(torch.rand({shape}) > 0.5)"
    elif not (tensor.is_floating_point() or tensor.is_complex()):
        low, high = min(int(tensor.min()), 0), min(int(tensor.max()) + 1, 2**63 - 1)
        made = f"torch.randint({low}, {high}, {shape}{dtype})"
    else:
        is_positive = not tensor.is_complex() and (tensor >= 0).all()
        made = f"torch.{'rand' if is_positive else 'randn'}({shape}{dtype})"
    return _laid_out(made, tensor)


def exactly(tensor: torch.Tensor) -> str:
    if not tensor.numel():
        return random_like(tensor)
    if tensor.numel() <= _MOST_WRITTEN_OUT and tensor.isfinite().all():
        return _laid_out(f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})", tensor)
    text = base64.b64encode(bytes_of(tensor).numpy().tobytes()).decode()
    flat = f'torch.frombuffer(bytearray(base64.b64decode("{text}")), dtype={tensor.dtype})'
    return _laid_out(f"{flat}.view({list(tensor.shape)})", tensor)


def _laid_out(made: str, tensor: torch.Tensor) -> str:
    return made if tensor.is_contiguous() else f"{made}.to(memory_format=torch.channels_last)"
