"""Turns inputs into `executor_runner`'s files of raw bytes, and its files into outputs.

The files hold no dtype or memory order, so those come from the `.pte`.
"""

import itertools
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from explorer.backends.runtime import CannotRun
from explorer.capture.program_files import byte_count, value_text
from explorer.devices.device import (
    RunFailed,
)
from explorer.devices.standalone.executor_runner.launcher import RUNNER
from explorer.devices.standalone.tensors import bytes_in_memory, tensor_from
from explorer.fx import nodes
from explorer.util import units

_SCALARS = {schema.Int: (int, "<q"), schema.Double: (float, "<d"), schema.Bool: (bool, "?")}
_PRINTED = re.compile(r"^OutputX? (\d+): (?:tensor\(sizes=\[([^\]]*)\]|(.*))", re.M)


class Signature:
    """One method's signature, which gives raw bytes their meaning."""

    def __init__(self, plan: Any) -> None:
        self.name: str = plan.name
        self.inputs = [plan.values[at].val for at in plan.inputs]
        self.outputs = [plan.values[at].val for at in plan.outputs]
        self.tensors = {at: e for at, e in enumerate(self.outputs) if isinstance(e, schema.Tensor)}
        self.output_bytes = sum(map(byte_count, self.tensors.values()))

    @property
    def needs_printing(self) -> bool:
        """Whether some output is not settled by its bytes: a scalar, or a dynamic tensor."""
        return not all(_is_static(e) or isinstance(e, schema.Null) for e in self.outputs)

    def check_outputs(self) -> None:
        """Raise `CannotRun` if the runner has no way to hand over an output."""
        for at, each in enumerate(self.outputs):
            if isinstance(each, schema.Tensor):
                is_constant = each.data_buffer_idx or each.extra_tensor_info
                if byte_count(each) and not (each.allocation_info or is_constant):
                    raise CannotRun(
                        f"output {at} of {self.name} is not in the memory plan, and "
                        f"{RUNNER} gives it no buffer"
                    )
            elif not isinstance(each, schema.Null | schema.Int | schema.Bool | schema.String):
                raise CannotRun(
                    f"output {at} of {self.name} is a {type(each).__name__}, which {RUNNER} does "
                    "not give in full"
                )

    def encoded(self, values: Sequence[Any]) -> list[bytes]:
        """Each input's file. Raises `RunFailed` for what the runtime would refuse from an app."""
        if len(values) != len(self.inputs):
            takes = units.count(len(self.inputs), "input")
            raise RunFailed(f"{self.name} takes {takes}, and was given {len(values)}.", "")
        return list(map(self._encoded, itertools.count(), self.inputs, values))

    def _encoded(self, at: int, spec: Any, value: Any) -> bytes:
        if isinstance(spec, schema.Null):
            return b"\0"  # It needs a file, which is not read.
        if isinstance(spec, schema.Tensor):
            if isinstance(value, torch.Tensor) and _fits(spec, value):
                # A dynamic input's file has its bound's size, whatever its shape.
                return bytes_in_memory(value)[1].ljust(byte_count(spec), b"\0")
        elif type(spec) not in _SCALARS:
            raise CannotRun(f"{RUNNER} cannot pass a {type(spec).__name__}, as input {at} is")
        elif type(value) is _SCALARS[type(spec)][0]:
            return struct.pack(_SCALARS[type(spec)][1], value)
        given = nodes.value_text(value)
        raise RunFailed(f"Input {at} of {self.name} is {given}; it takes {value_text(spec)}.", "")

    def shapes(self, values: Sequence[Any]) -> str:
        """These inputs' `--input_shapes`; empty if all have their bounds, and so need none."""
        shapes = [list(getattr(each, "shape", ())) for each in values]
        if shapes == [list(getattr(each, "sizes", ())) for each in self.inputs]:
            return ""
        return ",".join("x".join(map(str, each)) for each in shapes)

    def decoded(self, files: dict[str, bytes], printed: str) -> list[Any] | None:
        """The outputs, from their files and the runner's summary. None if a file is not whole."""
        shown = {int(each[1]): each for each in _PRINTED.finditer(printed)}
        outputs: list[Any] = []
        for at, spec in enumerate(self.outputs):
            if isinstance(spec, schema.Null | schema.String):
                outputs.append(getattr(spec, "string_val", None))
            elif not _is_static(spec) and at not in shown:
                raise CannotRun(f"this {RUNNER} does not print output {at}'s shape or value")
            elif isinstance(spec, schema.Tensor):
                shape = spec.sizes if _is_static(spec) else re.findall(r"\d+", shown[at][2])
                sizes, dtype = list(map(int, shape)), get_scalar_type(spec.scalar_type)
                data = files.get(f"{at}.bin")
                if data is None or len(data) != math.prod(sizes) * dtype.itemsize:
                    return None
                outputs.append(tensor_from(dtype, sizes, list(spec.dim_order), data))
            else:
                text = shown[at][3].strip()
                outputs.append(text == "True" if isinstance(spec, schema.Bool) else int(text))
        return outputs


def _is_static(spec: Any) -> bool:
    return bool(getattr(spec, "shape_dynamism", None) == schema.TensorShapeDynamism.STATIC)


def _fits(spec: Any, tensor: torch.Tensor) -> bool:
    if tensor.dtype != get_scalar_type(spec.scalar_type) or tensor.dim() != len(spec.sizes):
        return False
    if _is_static(spec):
        return list(tensor.shape) == list(spec.sizes)
    return tensor.numel() <= math.prod(spec.sizes)
