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
# The functions that store a weight. Capture reads the weight's node from their frames.
DEFINE_TENSOR = Target(DEFINE_NODE.module, "NodeVisitor.define_tensor", locals=("tensor",))
STORE_WEIGHT = Target(
    DEFINE_NODE.module, "NodeVisitor.get_serialized_buffer_index", locals=("tensor",)
)

ALL = targets_in(vars())


# What the shortcut in `patterns.py` relies on. A change in one only turns that off.
PATTERN_TARGETS = (
    Target(f"{_PACKAGE}.partition.graphs.bilinear_2d", "get_graphs_dict"),
    Target(f"{_PACKAGE}.partition.graphs.sdpa", "get_graphs"),
    Target(
        f"{_PACKAGE}._passes.convert_to_upsample_bilinear2d",
        "ConvertToUpsampleBilinear2d.call",
        locals=("graph_module",),
    ),
    Target(
        f"{_PACKAGE}._passes.convert_to_sdpa", "ConvertToSDPAPass.call", locals=("graph_module",)
    ),
)
