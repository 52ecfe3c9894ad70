"""XNNPACK's options, and the partitioner that they make."""

import copy
from typing import Any

from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

from explorer.backends.calls import Call, UserObject
from explorer.backends.options import Option

_PRECISIONS = tuple(precision.name for precision in ConfigPrecisionType)
OPTIONS = (
    Option(
        "config_precisions", "choices", None, "Precisions to delegate; all by default", _PRECISIONS
    ),
    Option("per_op_mode", "bool", False, "Give each op a partition of its own"),
    Option(
        "force_non_static_weights_for_f32_linear",
        "bool",
        False,
        "Take a linear's weight as an input",
    ),
    Option("enable_bf16", "bool", False, "Delegate bfloat16 ops"),
    Option("operator_blocklist", "ops", None, "Ops not to delegate"),
    Option("configs", "object", None, "The partitioner's config classes"),
)


def partitioner_call(options: dict[str, Any]) -> Call:
    """The call that makes an `XnnpackPartitioner` with these options."""
    arguments = {name: value for name, value in options.items() if value is not None}
    blocked = arguments.pop("operator_blocklist", None)
    if precisions := arguments.get("config_precisions"):
        arguments["config_precisions"] = [ConfigPrecisionType[name] for name in precisions]
    if "configs" in arguments:
        arguments["configs"] = UserObject("configs", arguments["configs"])
    made = Call(XnnpackPartitioner, (), arguments)
    return Call(keep_off_xnnpack, (made, blocked), pasted=True) if blocked else made


# `run.script()` holds this word for word.
def keep_off_xnnpack(partitioner: XnnpackPartitioner, ops: list[str]) -> XnnpackPartitioner:
    """A copy of the partitioner without its configs for these ops."""
    names = {op.partition(".")[2] for op in ops}
    configs = partitioner.target_partitioner_configs
    narrowed = copy.copy(partitioner)
    narrowed.target_partitioner_configs = {k: v for k, v in configs.items() if k not in names}
    return narrowed
