"""What AOTInductor generated for one partition."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Buffer:
    """A tensor that a kernel reads or writes."""

    name: str
    role: Literal["read", "write"]
    dtype: str
    shape: str
    strides: str
    bytes: int


@dataclass(frozen=True)
class Kernel:
    """One launch of a generated or fallback kernel in the wrapper code.

    Attributes:
        op_ids: The ops that it computes, starting with the one that does most of the work.
        bytes_moved, flops: Estimates.
        metadata: What Inductor's `get_kernel_metadata` says of it.
    """

    name: str
    kind: Literal["generated", "fallback"]
    language: str
    op_ids: tuple[int, ...]
    nodes: tuple[str, ...]
    code: str
    supported: bool | None = None
    buffers: tuple[Buffer, ...] = ()
    bytes_moved: int | None = None
    flops: int | None = None
    vectorised: bool | None = None
    threaded: bool | None = None
    wrapper_line: int | None = None
    cudagraph_unsafe: bool | None = None
    event: str | None = None
    metadata: str = ""


@dataclass(frozen=True)
class InductorNode:
    """A node of a graph inside the AOTI backend, with the edge ops that it came from."""

    name: str
    op: str
    text: str
    op_ids: tuple[int, ...]
    cudagraph_unsafe: bool = False


@dataclass(frozen=True)
class Step:
    """One step of the AOTI compilation, and how long it took."""

    name: str
    seconds: float


@dataclass(frozen=True)
class Blob:
    """A file that the backend stores with the program, such as the library or the weights."""

    key: str
    kind: str
    bytes: int
    file: str


@dataclass(frozen=True)
class Weight:
    """A constant of the generated code. `source` is its name in the model."""

    name: str
    source: str
    value: str
    bytes: int


@dataclass(frozen=True)
class Codegen:
    """The graphs, kernels and files that AOTInductor made for one partition.

    `preview` names the GPU that the code was written for, when none was present.
    """

    partition: str
    device: str
    supported_fallbacks: tuple[str, ...] = ()
    options: tuple[tuple[str, str], ...] = ()
    steps: tuple[Step, ...] = ()
    backend_graph: tuple[InductorNode, ...] = ()
    post_grad: tuple[InductorNode, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    wrapper: str = ""
    weights: tuple[Weight, ...] = ()
    blobs: tuple[Blob, ...] = ()
    built: bool = False
    preview: str | None = None
    preview_changes: tuple[tuple[str, str], ...] = ()
