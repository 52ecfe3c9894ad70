"""The CMake flags for a runtime with only the kernels that a program calls.

They follow ExecuTorch's top-level `CMakeLists.txt`. Its list selects only among the portable and
optimized kernels: each other library has an option, and registers every kernel that it has.
"""

import shlex
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.tables.program import operator_rows
from explorer.util import units

_OPTIMIZED, _LLM = "EXECUTORCH_BUILD_KERNELS_OPTIMIZED", "EXECUTORCH_BUILD_KERNELS_LLM"
# By a kernel's name, or else by its namespace. The LLM library requires the optimized one.
_OPTIONS = {
    "aten::linear.out": (_OPTIMIZED,),
    "aten::_fft_r2c.out": (_OPTIMIZED,),
    "aten::_fft_c2r.out": (_OPTIMIZED,),
    "aten": (),
    "dim_order_ops": (),
    "et_copy": (),
    "executorch_prim": (),
    "quantized_decomposed": ("EXECUTORCH_BUILD_KERNELS_QUANTIZED",),
    "llama": (_LLM, _OPTIMIZED),
    "preprocess": (_LLM, _OPTIMIZED),
    "torchao": ("EXECUTORCH_BUILD_KERNELS_TORCHAO",),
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


def selective_build(index: Index) -> SelectiveBuild:
    """The CMake flags and the notes for building a runtime for this program."""
    names = [row.name for row in operator_rows(index)]
    needs = {name: _OPTIONS.get(name, _OPTIONS.get(name.partition("::")[0])) for name in names}
    options = sorted({option for own in needs.values() for option in own or ()})
    custom = [name for name, own in needs.items() if own is None]
    notes = []
    if not names:
        notes.append(
            f"The program calls no kernel. An empty list would select them all, so the list names "
            f"{_NO_KERNEL}, which every runtime includes."
        )
    if _LLM in options:
        notes.append("Link the library custom_ops as a whole archive, for the LLM kernels.")
    if custom:
        notes.append(f"Link the library that registers {units.listing(custom)}.")
    if delegates := sorted({each.backend_class for each in index.record.partitions}):
        notes.append(f"Also build and link {units.listing(delegates)}.")
    return SelectiveBuild(
        ",".join(names) or _NO_KERNEL,
        (f"-DMAX_KERNEL_NUM={_REGISTRY_SLOTS + len(custom)}", *(f"-D{o}=ON" for o in options)),
        tuple(notes),
    )
