"""What AOTInductor generated for one partition."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Buffer:
    name: str
    role: Literal["read", "write"]
    dtype: str
    shape: str
    strides: str
    bytes: int


@dataclass(frozen=True)
class Kernel:
    """One launch site.

    Attributes:
        op_ids: Led by the op that does most of the work.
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
    name: str
    op: str
    text: str
    op_ids: tuple[int, ...]
    cudagraph_unsafe: bool = False


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float


@dataclass(frozen=True)
class Blob:
    key: str
    kind: str
    bytes: int
    file: str


@dataclass(frozen=True)
class Weight:
    name: str
    source: str
    value: str
    bytes: int


@dataclass(frozen=True)
class Codegen:
    """`preview` names the GPU that the code was written for, when none was present."""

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
