"""Ethos-U's quantiser for the scheme `int8`."""

from executorch.backends.arm.ethosu import EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config


# `run.script()` holds this word for word.
def ethos_u_quantizer(partitioner: EthosUPartitioner) -> EthosUQuantizer:
    """Arm's PT2E quantiser for int8, for the same NPU as the partitioner."""
    quantizer = EthosUQuantizer(partitioner.compile_spec)
    quantizer.set_global(get_symmetric_quantization_config())
    return quantizer
