"""The kinds of call that Vulkan's partitioner takes and its runtime fails on, as data.

Each was seen on the runtime that `SEEN_ON` names, and each fix was run there. `docs/vulkan.md` has
the counts, and `tests/test_vulkan_faults.py` a model for each rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from explorer.record.delegates import FaultEffect
from explorer.record.graph import Suggestion

SEEN_ON = "ExecuTorch's main branch of 2026-08-22 (1.5.0, cff6f4d), with the lavapipe driver"


@dataclass(frozen=True)
class Tensor:
    """A tensor of the serialised graph.

    Attributes:
        dtype: The one that the shaders see, in lower case.
        layout: The name of its `VkMemoryLayout`.
    """

    dtype: str
    shape: tuple[int, ...]
    is_buffer: bool
    is_constant: bool
    layout: str


@dataclass(frozen=True)
class Rule:
    """One kind of fault.

    Attributes:
        calls: The names of the serialised calls that can have it.
        reason: Why the call fails, as a clause. `CALL` in it, and in `error`, is the call's name.
        by_hand: What to do without a fix.
        error: A regular expression for the runtime's error.
        applies: Takes the call's arguments in the order of its schema, and then its result.
        releases: The release series whose own runtime is taken to have the fault. A program that
            any other lowered gets a warning in place of an error.
        fix: The fix, where that is not `keep_on_cpu`. Empty if there is none.
    """

    name: str
    effect: FaultEffect
    calls: tuple[str, ...]
    reason: str
    by_hand: str
    error: str = ""
    applies: Callable[..., object] = lambda *_: True
    releases: tuple[str, ...] = ("1.5",)
    fix: str | None = None


SKIP_IT = "Put the op on the partitioner's `operator_blocklist`."
# The variants of the shader `view_convert`, from one dtype to another. A bool is stored as uint8.
_CASTS = {
    ("int32", "float32"), ("int32", "float16"), ("uint8", "float32"), ("uint8", "float16"),
    ("uint8", "int32"), ("float32", "int32"), ("float32", "float16"), ("float16", "float32"),
    ("float16", "int32"),
}  # fmt: skip
_CONVOLUTIONS = ("aten.convolution.default", "et_vk.conv_with_clamp.default")
# The edge op behind each call that only Vulkan's passes make.
EDGE_OPS = {"et_vk.conv_with_clamp.default": "aten.convolution.default"}
_REDUCTIONS = ("aten.sum.dim_IntList", "aten.mean.dim", "aten.amax.default", "aten.amin.default")


def _lacks_cast(given: Tensor, *others: Any) -> bool:
    pair = tuple(each.dtype.replace("bool", "uint8") for each in (given, others[-1]))
    return pair[0] != pair[1] and pair not in _CASTS


def _has_short_list(_: Tensor, *others: Any) -> bool:
    # The last is the result, which is a list for a pool with indices.
    return any(isinstance(each, list) and len(each) != 2 for each in others[:-1])


def _reduces_all(given: Tensor, axes: list[int] | None, *_: Any) -> bool:
    return len(given.shape) != 1 if axes is None else not axes


def _reduces_channels(given: Tensor, axes: list[int] | None, *_: Any) -> bool:
    return len(given.shape) == 4 and given.shape[0] > 1 and any(a % 4 == 1 for a in axes or ())


def _reduces_batch(given: Tensor, axes: list[int] | None, *_: Any) -> bool:
    return len(given.shape) == 4 and any(a % 4 == 0 for a in axes or ())


def _has_short_work_group(given: Tensor, axis: int, *_: Any) -> bool:
    """Whether half or more of the last work group returns before the shader's barrier.

    A group takes four lines along the longer of the texture's other two axes.
    """
    if given.is_buffer or not 0 < len(given.shape) <= 4:
        return False
    width, height, channels, batch = (*reversed(given.shape), 1, 1, 1)[:4]
    sides = {"WIDTH": width, "HEIGHT": height, "CHANNELS": channels}
    extents = [
        math.ceil(size / 4) if side in given.layout else size for side, size in sides.items()
    ]
    extents[2] *= batch
    reduced = (-1 - axis) % len(given.shape)
    grouped = max((reduced + 2) % 3, (reduced + 1) % 3, key=extents.__getitem__)
    return grouped > reduced and extents[grouped] % 4 in (1, 2)


def _is_not_by_row(given: Tensor, axis: int | None, *_: Any) -> bool:
    return not given.is_buffer or (axis or 0) not in (-1, len(given.shape) - 1)


def _is_unfit_norm(given: Tensor, *others: Any) -> bool:
    return len(given.shape) != 4 or not _are_constants(*others[:4])


def _has_misplaced_channels(given: Tensor, *others: Any) -> bool:
    # One group of one sample is the whole tensor, wherever its channels are.
    groups = others[5]
    return len(given.shape) < 4 and given.shape[0] * groups > 1


def _are_constants(*tensors: Tensor | None) -> bool:
    return all(each and each.is_constant for each in tensors)


def _has_computed_weight(_: Tensor, weight: Tensor, bias: Tensor | None, *__: Any) -> bool:
    return not _are_constants(weight, bias or weight)


def _is_dilated_transpose(given: Tensor, *others: Any) -> bool:
    dilation, is_transposed = others[4:6]
    return len(given.shape) == 4 and is_transposed and any(each != 1 for each in dilation)


COMPUTED_WEIGHT = Rule(
    "computed_weight",
    "load",
    _CONVOLUTIONS,
    "Vulkan's runtime needs a convolution's weight and bias to be constants",
    "Compute the weight once, before exporting, as `remove_parametrizations` does.",
    error="val_is_tref|to have type TensorRef",
    applies=_has_computed_weight,
)
FOLD_THE_WEIGHT = Suggestion(
    COMPUTED_WEIGHT.by_hand, "fold_constants", "The fix computes the weight once, at export time."
)
RULES = (
    Rule(
        "missing_op",
        "missing_op",
        ("aten.logical_not.default",),
        "Vulkan's runtime does not have CALL",
        SKIP_IT,
        error="Missing operator: CALL",
    ),
    Rule(
        "missing_quantized_op",
        "missing_op",
        (
            "quantized_decomposed.choose_qparams.tensor",
            "quantized_decomposed.choose_qparams_per_token_asymmetric.default",
            "quantized_decomposed.dequantize_per_channel.default",
            "quantized_decomposed.dequantize_per_tensor.tensor",
            "quantized_decomposed.dequantize_per_token.default",
            "quantized_decomposed.embedding_4bit.dtype",
            "quantized_decomposed.quantize_per_channel.default",
            "quantized_decomposed.quantize_per_tensor.tensor",
            "quantized_decomposed.quantize_per_token.default",
            "torchao.dequantize_affine.default",
            "torchao.quantize_affine.default",
        ),
        "Vulkan's runtime does not have CALL",
        "This op remains where Vulkan cannot fuse a quantised layer, as with dynamic int8. "
        "Quantise with `int8` or `8da4w`, leave that layer in float, or lower it to XNNPACK.",
        error="Missing operator: CALL",
        releases=("1.5", "1.6"),
        fix="",
    ),
    Rule(
        "missing_cast",
        "missing_op",
        ("dim_order_ops._to_dim_order_copy.default", "aten._to_copy.default"),
        "Vulkan's runtime has no shader for a cast between these dtypes",
        SKIP_IT,
        error="view_convert_",
        applies=_lacks_cast,
    ),
    Rule(
        "integer_equality",
        "missing_op",
        ("aten.eq.Tensor",),
        "Vulkan's runtime finds no shader for the equality of two integer tensors",
        SKIP_IT,
        error=r"binary_eq_\w+_int32",
        applies=lambda given, *_: given.dtype == "int32",
    ),
    Rule(
        "integer_index",
        "missing_op",
        ("aten.index.Tensor",),
        "Vulkan's runtime has no shader for indexing a tensor of integers",
        SKIP_IT,
        error=r"index_tensor_\w+_int32",
        applies=lambda given, *_: given.dtype == "int32",
    ),
    Rule(
        "pool_arguments",
        "load",
        (
            "aten.max_pool2d.default",
            "aten.max_pool2d_with_indices.default",
            "aten.avg_pool2d.default",
        ),
        "Vulkan's runtime needs two values for each of a pool's sizes, and has no default stride",
        "Give the stride, and give each size as a pair.",
        error="make_ivec2",
        applies=_has_short_list,
    ),
    Rule(
        "reduction_of_all",
        "load",
        _REDUCTIONS,
        "Vulkan's runtime reduces only over one or two named axes",
        "Flatten the tensor, and reduce over `dim=0`.",
        error="Only 1 or 2 dimensions supported|dims_list=None",
        applies=_reduces_all,
    ),
    Rule(
        "reduction_of_channels",
        "load",
        _REDUCTIONS,
        "Vulkan's runtime cannot reduce axis 1 of a 4-D tensor whose batch is over 1",
        SKIP_IT,
        error="concat_dim_of",
        applies=_reduces_channels,
    ),
    Rule(
        "reduction_of_batch",
        "load",
        _REDUCTIONS,
        "Vulkan's runtime cannot reduce axis 0 of a 4-D tensor",
        SKIP_IT,
        error="Index out of bounds",
        applies=_reduces_batch,
    ),
    Rule(
        "arg_reduction",
        "load",
        ("aten.argmax.default", "aten.argmin.default"),
        "Vulkan's runtime computes it only over the last axis of a buffer, and not on a texture",
        "Reduce over the last axis, without `keepdim`.",
        error="arg_reduce_impl",
        applies=_is_not_by_row,
    ),
    Rule(
        "batch_norm",
        "load",
        ("aten._native_batch_norm_legit_no_training.default",),
        "Vulkan's runtime takes only a 4-D batch norm with a constant weight and bias",
        SKIP_IT,
        error="BatchNorm only support 4d|native_batch_norm requires",
        applies=_is_unfit_norm,
    ),
    Rule(
        "layer_norm",
        "load",
        ("aten.native_layer_norm.default",),
        "Vulkan's runtime takes only a layer norm over one axis, with a weight and a bias",
        SKIP_IT,
        error="native_layer_norm (only supports|requires)",
        applies=lambda _, shape, weight, bias, *__: len(shape) != 1 or not (weight and bias),
    ),
    Rule(
        "group_norm",
        "load",
        ("aten.native_group_norm.default",),
        "Vulkan's runtime takes only a group norm with a constant weight and bias",
        SKIP_IT,
        error=r"val_is_tref\((weight|bias)_data",
        applies=lambda _, weight, bias, *__: not _are_constants(weight, bias),
    ),
    COMPUTED_WEIGHT,
    Rule(
        "dilated_transpose",
        "load",
        _CONVOLUTIONS,
        "Vulkan's runtime has no transposed convolution with a dilation",
        SKIP_IT,
        error="transposed = true, dilation",
        applies=_is_dilated_transpose,
    ),
    Rule(
        "division_without_mode",
        "load",
        ("aten.div.Tensor_mode",),
        "Vulkan's runtime cannot read `rounding_mode=None`",
        "Leave the argument out.",
        error="Cannot extract scalar from Value with type NONE",
        applies=lambda _, __, mode, *___: mode is None,
    ),
    Rule(
        "index_axis",
        "load",
        ("aten.index.Tensor",),
        "a Vulkan runtime that is older than the partitioner of 1.5.1 indexes only axis 0",
        "Build the runtime from the release that lowers the model.",
        error="only one index tensor",
        applies=lambda _, indices, *__: len(indices) != 1,
        releases=(),
    ),
    Rule(
        "truncating_division",
        "wrong_numbers",
        ("aten.div.Tensor_mode",),
        "Vulkan's runtime rounds a negative quotient down, and ignores `rounding_mode='trunc'`",
        SKIP_IT,
        applies=lambda given, _, mode, *__: mode == "trunc" and given.dtype != "int32",
    ),
    Rule(
        "integer_floor_division",
        "wrong_numbers",
        ("aten.div.Tensor_mode",),
        "Vulkan's runtime rounds a negative quotient of integers towards zero, and not down",
        SKIP_IT,
        applies=lambda given, _, mode, *__: mode == "floor" and given.dtype == "int32",
    ),
    Rule(
        "group_norm_rank",
        "wrong_numbers",
        ("aten.native_group_norm.default",),
        "Vulkan's runtime finds a group norm's channels only in a 4-D tensor",
        "Add an axis of size 1 before the norm, and remove it afterwards.",
        applies=_has_misplaced_channels,
    ),
    Rule(
        "short_work_group",
        "wrong_numbers",
        ("aten._softmax.default", "aten._log_softmax.default"),
        "with this number of rows, some of the shader's threads skip a barrier, which leaves the "
        "last rows to the driver; a GPU's may get them right",
        SKIP_IT,
        applies=_has_short_work_group,
    ),
    Rule(
        "exact_gelu",
        "approximation",
        ("aten.gelu.default",),
        "Vulkan's runtime always computes GELU by its tanh approximation, which is off by up to "
        "0.0005",
        "Accept that error with `tolerance`, or use `approximate='tanh'` in the model too.",
        applies=lambda _, approximate, *__: approximate != "tanh",
    ),
)

# These two are about a whole graph, which declares fewer inputs and outputs than its call passes.
_MISCOUNT = "Vulkan graph declares"
MUTATED_BUFFER = Rule(
    "mutated_buffer",
    "execute",
    (),
    "the graph returns a buffer's new value, for which the delegate's call has no argument",
    "Set the compile option `alias_buffer_mutations`.",
    error=_MISCOUNT,
    fix="option:alias_buffer_mutations=true",
)
LOST_ARGUMENT = Rule(
    "lost_argument",
    "execute",
    (),
    "the graph leaves out an input or an output that became unused or repeated in Vulkan's passes",
    SKIP_IT,
    error=_MISCOUNT,
)
