"""Ethos-U's partitioner and quantiser. `run.script()` holds these word for word."""

from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config


def ethos_u_partitioner(accelerator: str, **settings: Any) -> EthosUPartitioner:
    """Arm's partitioner, with its passes' defaults in the spec, as a shared quantiser leaves it."""
    spec = EthosUCompileSpec(accelerator, **settings)
    spec._get_pass_pipeline_config()
    return EthosUPartitioner(spec)


def ethos_u_quantizer(partitioner: EthosUPartitioner) -> EthosUQuantizer:
    """Arm's PT2E quantiser for int8, for the same NPU as the partitioner."""
    quantizer = EthosUQuantizer(partitioner.compile_spec)
    quantizer.set_global(get_symmetric_quantization_config())
    return quantizer
