"""The CMake flags for a runtime with only the kernels that a program calls.

They follow ExecuTorch's top-level `CMakeLists.txt`. Its list selects only among the portable and
optimized kernels: each other library has an option, and registers every kernel that it has.
"""

import shlex
from collections import defaultdict
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.record.program import Instruction
from explorer.util import units


@dataclass(frozen=True)
class Library:
    """One of ExecuTorch's kernel libraries: its CMake target, and the options that build it."""

    title: str
    target: str
    options: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        """The CMake flags that turn its options on."""
        return [f"-DEXECUTORCH_BUILD_KERNELS_{option}=ON" for option in self.options]


BUILT_IN = Library("prim ops", "executorch")
PORTABLE = Library("portable kernels", "portable_ops_lib")
OPTIMIZED = Library("optimized kernels", "optimized_native_cpu_ops_lib", ("OPTIMIZED",))
QUANTIZED = Library("quantised kernels", "quantized_ops_lib", ("QUANTIZED",))
# Its build requires the optimized kernels.
LLM = Library("LLM kernels", "custom_ops", ("LLM", "OPTIMIZED"))
TORCHAO = Library("torchao kernels", "torchao_ops_executorch", ("TORCHAO",))
# By a kernel's name, or else by its namespace.
_LIBRARIES = {
    "aten::linear.out": OPTIMIZED,
    "aten::_fft_r2c.out": OPTIMIZED,
    "aten::_fft_c2r.out": OPTIMIZED,
    "aten::sym_size.int": BUILT_IN,
    "aten::sym_numel": BUILT_IN,
    "aten::_local_scalar_dense": BUILT_IN,
    "aten": PORTABLE,
    "dim_order_ops": PORTABLE,
    "et_copy": PORTABLE,
    "executorch_prim": BUILT_IN,
    "quantized_decomposed": QUANTIZED,
    "llama": LLM,
    "preprocess": LLM,
    "torchao": TORCHAO,
}
# CMake reads an empty list as all kernels. Every runtime has this one, so listing it adds none.
_NO_KERNEL = "aten::sym_size.int"
# By default the kernel registry shrinks to the list, and overflows at start if a preset links any
# other library. This size holds all of upstream's kernels, about 300, and takes 12 kB.
_REGISTRY_SLOTS = 512


@dataclass(frozen=True)
class SelectiveBuild:
    """What to configure ExecuTorch with.

    Attributes:
        operator_list: The value of `EXECUTORCH_SELECT_OPS_LIST`.
        other_flags: The registry's size, and the options of the libraries that are needed.
        notes: What the flags cannot do.
    """

    operator_list: str
    other_flags: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def flags(self) -> str:
        """All the CMake flags, quoted for a shell."""
        listed = f"-DEXECUTORCH_SELECT_OPS_LIST={self.operator_list}"
        return shlex.join((listed, *self.other_flags))


def library_of(kernel: str) -> Library | None:
    """The library that has a kernel such as `aten::mm.out`. None if it is not ExecuTorch's."""
    by_name = _LIBRARIES.get(kernel.removesuffix(".default"))
    return by_name or _LIBRARIES.get(kernel.partition("::")[0])


def kernel_calls(index: Index) -> dict[str, list[Instruction]]:
    """The program's calls of each kernel, sorted by the kernel's name."""
    calls = defaultdict(list)
    for row in index.record.program.instructions if index.record.program else ():
        if row.kind == "kernel":
            calls[row.name].append(row)
    return dict(sorted(calls.items()))


def selective_build(index: Index) -> SelectiveBuild:
    """The CMake flags and the notes for building a runtime for this program."""
    names = list(kernel_calls(index))
    libraries = set(filter(None, map(library_of, names)))
    flags = sorted({flag for each in libraries for flag in each.flags})
    custom = [name for name in names if library_of(name) is None]
    notes = []
    if not names:
        notes.append(
            f"The program calls no kernel. An empty list would select them all, so the list names "
            f"{_NO_KERNEL}, which every runtime includes."
        )
    if LLM in libraries:
        notes.append("Link the library custom_ops as a whole archive, for the LLM kernels.")
    if custom:
        notes.append(f"Link the library that registers {units.listing(custom)}.")
    if delegates := sorted({each.backend_class for each in index.record.partitions}):
        notes.append(f"Also build and link {units.listing(delegates)}.")
    return SelectiveBuild(
        ",".join(names) or _NO_KERNEL,
        (f"-DMAX_KERNEL_NUM={_REGISTRY_SLOTS + len(custom)}", *flags),
        tuple(notes),
    )
