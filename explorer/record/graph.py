"""The model as ExecuTorch sees it: inputs, ATen calls, edge ops, and where each op was sent."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from explorer.util import units

ReasonKind = Literal["reported", "derived", "unknown"]
# What a refusal is about, so that analysis need not parse a partitioner's wording.
# "whole" is for a part of a call that was declined whole, and so was decomposed.
Obstacle = Literal[
    "no_support", "weight", "dtype", "argument", "limit", "option", "group", "whole", "other"
]
Decision = Literal["kept", "core", "decomposed", "unchanged", "removed"]
# A fused op computes on quantised values itself.
QuantisationRole = Literal["quantize", "dequantize", "qparams", "fused"]
_QUANTISATION_NAMESPACES = ("quantized_decomposed", "torchao", "pt2e_quant", "quantized")
Shape = tuple[int | str, ...]
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input")


@dataclass(frozen=True)
class Axis:
    """A dynamic axis. `bound` is what memory is planned for, and the most the runtime accepts."""

    index: int
    symbol: str
    example: int | None
    lower: int | None
    declared_upper: int | None
    bound: int | None


@dataclass(frozen=True)
class Input:
    """One input of a method. `same_as` names an earlier input given the same example tensor."""

    method: str
    position: int
    name: str
    shape: Shape | None
    dtype: str
    dim_order: tuple[int, ...] | None = None
    axes: tuple[Axis, ...] = ()
    same_as: str | None = None

    @property
    def has_unusual_order(self) -> bool:
        """Whether it is neither contiguous nor channels-last, the orders that most kernels take."""
        order = list(self.dim_order or ())
        channels_last = [axis for axis in (0, 2, 3, 1) if axis in order]
        return order != sorted(order) and (len(self.shape or ()) != 4 or order != channels_last)


class Frame(Struct, frozen=True):
    """One frame of the Python stack from which an op was called."""

    file: str
    line: int
    function: str

    def describe(self) -> str:
        """The place as messages give it: `model.py:42`."""
        return f"{short_path(self.file)}:{self.line}"


@functools.lru_cache(maxsize=4096)
def _shared(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Intern a stack, since a large run repeats a few stacks many times."""
    return frames


@dataclass(frozen=True, slots=True)
class Site:
    """The module and the source line that a call came from.

    `frames` run from the outermost to the innermost outside torch.

    An op that was read from a `.pte` has only the number of its `instruction`.
    """

    module: str = ""
    module_type: str = ""
    frames: tuple[Frame, ...] = ()
    instruction: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", _shared(self.frames))

    @property
    def file(self) -> str | None:
        """The file of the innermost frame, if there is one."""
        return self.frames[-1].file if self.frames else None

    @property
    def line(self) -> int | None:
        """The line of the innermost frame, if there is one."""
        return self.frames[-1].line if self.frames else None

    def describe(self) -> str:
        """The place as messages give it: `model.py:42`, or the module where there is no line."""
        if self.frames:
            return self.frames[-1].describe()
        if self.instruction is not None:
            return f"instruction {self.instruction}"
        kind = f" ({self.module_type})" if self.module_type else ""
        return f"module {self.module}{kind}" if self.module else f"the top module{kind}"


@functools.lru_cache(maxsize=1024)
def short_path(file: str) -> str:
    """A file's name without its folders, or `cell` for a notebook's cell."""
    if _NOTEBOOK_CELL.search(file):
        return "cell"
    return file.replace("\\", "/").rsplit("/", 1)[-1]


@dataclass(frozen=True)
class Decline:
    """Why a partitioner that keeps an op whole did not keep one call, in a refusal's fields."""

    partitioner: str
    words: str = ""
    detail: str = ""
    values: str = ""


@dataclass(frozen=True, slots=True)
class AtenCall:
    """A call in the exported graph. `writes` names the buffer or input that it changes in place."""

    id: int
    method: str
    op: str
    site: Site
    out_shape: Shape | None
    out_dtype: str | None
    core: bool = False
    decomposable: bool = False
    training: bool = False
    kept_by: tuple[str, ...] = ()
    not_kept_because: str | None = None
    writes: str | None = None
    declines: tuple[Decline, ...] = ()


@dataclass(frozen=True, slots=True)
class Op:
    """An operator call in the edge graph.

    Attributes:
        id: Its position in `Record.ops`, and its identity in every later stage.
        name: Its node's name.
        op: Spelled like `aten.mm.default`.
        origin: The id of the ATen call that it came from.
        call: Its arguments, as text.
        inputs: The ids of the ops whose results it reads.
        out_bytes, in_bytes, flops: Estimates, at the example's sizes.
        constant: Whether it depends on no input.
        moves_data: Whether it only rearranges values.
        branch: The path of the control-flow body that holds it.
        parent: The id of the op that runs that body.
        arguments: Its arguments at the example's sizes, as JSON.
    """

    id: int
    method: str
    name: str
    op: str
    origin: int | None
    site: Site
    call: str
    inputs: tuple[int, ...]
    out_shape: Shape | None
    out_dtype: str | None
    out_bytes: int = 0
    in_bytes: int = 0
    flops: int = 0
    constant: bool = False
    moves_data: bool = False
    branch: str | None = None
    parent: int | None = None
    arguments: str = ""

    def describe(self) -> str:
        """The op as messages name it, such as `mm at model.py:42`."""
        return f"{units.short_op(self.op)} at {self.site.describe()}"

    @property
    def quantisation(self) -> QuantisationRole | None:
        """The op's role in quantisation, if it has one."""
        return quantisation_role(self.op)

    @property
    def converts(self) -> bool:
        """Whether the op only quantises, dequantises or chooses a scale."""
        return self.quantisation not in (None, "fused")

    @property
    def is_constant_work(self) -> bool:
        """Whether the op computes the same value on every call, other than to convert a weight."""
        return self.constant and not self.converts


@functools.lru_cache(maxsize=4096)
def quantisation_role(op: str) -> QuantisationRole | None:
    """What part an op such as `torchao.quantize_affine.default` plays in quantisation, if any."""
    namespace, _, name = op.partition(".")
    if namespace not in (*_QUANTISATION_NAMESPACES, "aten"):
        return None
    if name.startswith(("quantize_", "fake_quant")):
        return "quantize"
    if name.startswith("dequantize"):
        return "dequantize"
    if name.startswith("choose_qparams"):
        return "qparams"
    return None if namespace == "aten" else "fused"


@dataclass(frozen=True)
class Suggestion:
    """Advice on a refusal or a failure, in two forms: by hand, and by a fix.

    Attributes:
        by_hand: What the user can do themselves. It is shown where the fix cannot be offered.
        fix: The fix that does it for them, if there is one.
        advice: What that fix does. It is shown where the fix is offered.
        tried: Whether the advice was tried on this model. A finding says so where it was not.
    """

    by_hand: str
    fix: str | None = None
    advice: str = ""
    tried: bool = False


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why one partitioner declined one op.

    Attributes:
        words: The partitioner's own message.
        detail: What the explorer established besides.
        cause_op_id: Another op that the reason points to.
        values: The plain values that the failed check looked at, such as `keepdim = False`.
        quotes_code: Whether `detail` quotes the source of a partitioner that may be the user's.
    """

    op_id: int
    partitioner: str
    kind: ReasonKind
    obstacle: Obstacle = "other"
    words: str = ""
    detail: str = ""
    cause_op_id: int | None = None
    suggestion: Suggestion | None = None
    quotes_code: bool = False
    values: str = ""

    @property
    def reason(self) -> str:
        """The partitioner's message in quotes, followed by what the explorer established."""
        quoted = f"“{self.words}”" if self.words else ""
        return ": ".join(part for part in (quoted, self.detail) if part)


@dataclass(frozen=True)
class Partition:
    """The ops of one delegate.

    Attributes:
        precision: Set where it computes floats in a narrower dtype.
        in_float32: The ops that it keeps out of that dtype.
    """

    id: str
    method: str
    backend: str
    backend_class: str
    tag: str
    op_ids: tuple[int, ...]
    input_bytes: int
    output_bytes: int
    constant_bytes: int
    precision: str | None = None
    in_float32: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Constant:
    """A parameter, buffer or constant tensor, and the partition that was given it.

    Attributes:
        state: For a buffer that some method writes to, an id that is the same in every method.
        written_by: The op that gives its new value, if this method writes to it.
        updates: The ops that copy the whole buffer in order to change a slice.
        in_integers: For a bare `.pte`, whether it is stored as integers, and so is quantised.
    """

    method: str
    name: str
    kind: str
    bytes: int
    op_ids: tuple[int, ...]
    partition: str | None = None
    all_zero: bool | None = None
    state: int | None = None
    written_by: int | None = None
    updates: tuple[int, ...] = ()
    in_integers: bool = False
