"""The upstream functions that Core ML's hooks wrap."""

from explorer.backends import Target

_PARTITIONER = "executorch.backends.apple.coreml.partition.coreml_partitioner"
_CHECKS = "_OperatorsSupportedForCoreMLBackend"
_MIL = "coremltools.converters.mil"
OVERRIDE_SUPPORT = Target(_PARTITIONER, f"{_CHECKS}.should_override_support", ("node",))
LOG_REASON = Target(_PARTITIONER, f"{_CHECKS}.log_once", ("msg",))
CONVERT = Target(
    "executorch.backends.apple.coreml.compiler.coreml_preprocess",
    "CoreMLBackend._convert_to_mlmodel",
    ("edge_program",),
)
CONVERT_NODE = Target(f"{_MIL}.frontend.torch.ops", "convert_single_node", ("context", "node"))
RUN_PIPELINE = Target(
    f"{_MIL}.mil.passes.pass_pipeline", "PassPipelineManager.apply_pipeline", ("prog",)
)
RUN_PASS = Target(f"{_MIL}.mil.passes.graph_pass", "AbstractGraphPass.__call__", ("prog",))
REPLACE_USES = Target(
    f"{_MIL}.mil.block", "Block.replace_uses_of_var_after_op", ("anchor_op", "old_var", "new_var")
)

ALL = (OVERRIDE_SUPPORT, LOG_REASON, CONVERT, CONVERT_NODE, RUN_PIPELINE, RUN_PASS, REPLACE_USES)
