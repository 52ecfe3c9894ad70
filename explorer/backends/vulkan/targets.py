"""The upstream functions that Vulkan's hooks wrap."""

from explorer.capture.targets import Target, targets_in

_PACKAGE = "executorch.backends.vulkan"
_BUILDER = f"{_PACKAGE}.serialization.vulkan_graph_builder"
LOG_SKIP = Target(
    f"{_PACKAGE}.partitioner.vulkan_partitioner",
    "VulkanSupportedOperators.log_skip",
    ("node", "reason"),
)
FILTER_REPRESENTATIONS = Target(
    f"{_PACKAGE}.utils", "filter_invalid_reprs", ("tensor_val", "tensor_repset")
)
PARSE_SPECS = Target(f"{_PACKAGE}.vulkan_preprocess", "parse_compile_spec")
APPLY_PASSES = Target(f"{_PACKAGE}.vulkan_preprocess", "apply_passes", ("program", "passes"))
SERIALISE = Target(f"{_PACKAGE}.vulkan_preprocess", "serialize_vulkan_graph")
BUILD_CALL = Target(_BUILDER, "VkGraphBuilder.process_call_function_node", ("node",))
BUILD_GRAPH = Target(_BUILDER, "VkGraphBuilder.build_graph")
# The function that stores a weight. Capture reads the weight's node from its frame.
STORE_WEIGHT = Target(_BUILDER, "VkGraphBuilder.maybe_add_constant_tensor", locals=("node",))

ALL = targets_in(vars())


# What the shortcut that exports its patterns once relies on. A change only turns that off.
PATTERN_TARGETS = (
    Target(f"{_PACKAGE}.patterns", "all_fusable_graph_patterns"),
    Target(f"{_PACKAGE}.patterns.pattern_registry", "PatternEntry", ("get_graphs_fn",)),
)
