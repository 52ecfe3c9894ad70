"""Core ML's partitioner for a set of options, and its quantiser."""

from typing import Any

import coremltools
import torch
from coremltools.optimize.torch.quantization import LinearQuantizerConfig
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

from explorer.backends import Call

_ENUMS = {
    "minimum_deployment_target": coremltools.target,
    "compute_unit": coremltools.ComputeUnit,
    "compute_precision": coremltools.precision,
}


def partitioner_call(options: dict[str, Any]) -> Call:
    """The call that makes a `CoreMLPartitioner` with these options."""
    arguments = {name: value for name, value in options.items() if name not in _ENUMS}
    if specs := {name: kind[options[name]] for name, kind in _ENUMS.items() if options.get(name)}:
        arguments["compile_specs"] = Call(CoreMLBackend.generate_compile_specs, (), specs)
    return Call(CoreMLPartitioner, (), arguments)


# `run.script()` holds this word for word.
def coreml_quantizer(scheme: str) -> CoreMLQuantizer:
    """Core ML's PT2E quantiser for 8 bits, `symmetric` or `affine`, with per-channel weights."""
    config = {
        "quantization_scheme": scheme,
        "activation_dtype": torch.quint8,
        "weight_dtype": torch.qint8,
        "weight_per_channel": True,
    }
    return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": config}))
