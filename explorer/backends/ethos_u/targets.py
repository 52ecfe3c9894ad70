"""The upstream functions that Ethos-U's hooks wrap."""

from explorer.backends import Target

_ARM = "executorch.backends.arm"
SERIALISE_NODE = Target(
    f"{_ARM}.operators.node_visitor",
    "NodeVisitor._serialize_operator",
    ("node", "tosa_graph", "tosa_op", "inputs", "outputs"),
)
PREPROCESS = Target(f"{_ARM}.ethosu.backend", "EthosUBackend.preprocess", ("edge_program",))
COMPILE = Target(
    f"{_ARM}.ethosu.backend",
    "EthosUBackend._compile_tosa_flatbuffer",
    ("tosa_flatbuffer", "compile_spec"),
)
REPORT = Target(
    "ethosu.vela.stats_writer",
    "print_regor_performance_metrics",
    ("arch", "report", "model_name", "csv_filename", "opt_database"),
)

ALL = (SERIALISE_NODE, PREPROCESS, COMPILE, REPORT)
