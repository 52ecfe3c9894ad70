"""The upstream functions that XNNPACK's hooks wrap."""

from explorer.capture.targets import Target, targets_in

_PACKAGE = "executorch.backends.xnnpack"
CHECK_DTYPES = Target(
    f"{_PACKAGE}.partition.config.xnnpack_config",
    "XNNPartitionerConfig._check_inputs_are_valid_dtypes",
    ("node", "valid_dtypes"),
)
TRANSFORM = Target(f"{_PACKAGE}._passes", "_transform")
NODE_VISITORS = Target(f"{_PACKAGE}.xnnpack_preprocess", "get_node_visitors")
DEFINE_NODE = Target(
    f"{_PACKAGE}.operators.node_visitor", "NodeVisitor.define_node", ("node", "xnn_graph")
)
SERIALISE = Target(f"{_PACKAGE}.xnnpack_preprocess", "serialize_xnnpack_binary", ("xnnpack_graph",))

ALL = targets_in(vars())
