"""What an app must link, load and pass in order to run a program, and which fix is the cause."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from explorer.analysis import input_rules, state
from explorer.analysis import selective_build as build
from explorer.analysis.index import Index
from explorer.record.graph import Constant
from explorer.record.program import PTE, Instruction, Program
from explorer.record.run import Record
from explorer.util import units

Kind = Literal["backend", "kernels", "library", "data", "load", "state", "input", "output"]
# By backend id: its library, and the option that builds it, in ExecuTorch's `CMakeLists.txt`.
_BACKENDS = {
    "XnnpackBackend": ("xnnpack_backend", "XNNPACK"),
    "VulkanBackend": ("vulkan_backend", "VULKAN"),
    "CudaBackend": ("aoti_cuda_backend", "CUDA"),
    "MetalBackend": ("metal_backend", "METAL"),
    "CoreMLBackend": ("coremldelegate", "COREML"),
    "EthosUBackend": ("executorch_delegate_ethos_u", "ARM_BAREMETAL"),
    "MPSBackend": ("mpsdelegate", "MPS"),
    "QnnBackend": ("qnn_executorch_backend", "QNN"),
    "OpenvinoBackend": ("openvino_backend", "OPENVINO"),
    "NeuropilotBackend": ("neuron_backend", "NEURON"),
    "NeutronBackend": ("executorch_delegate_neutron", "NXP_NEUTRON"),
    "EnnBackend": ("enn_backend", "ENN"),
    "VgfBackend": ("vgf_backend", "VGF"),
}
_OWN_BACKEND = "AotiCpuBackend"
_SHARED_ARENA = 2
_SHARING = (
    "It is an argument of the C++ Module; Android's Java API appears to have no way to set it. "
    "Without it, each method has its own state. With it, a call may overwrite another method's "
    "outputs, so copy them first."
)
# The name, the need and the detail of a row about state. The need takes the buffers' names.
_UNPLANNED = (
    "memory for its state",
    "Give memory to {}, and set the starting value",
    "The memory plan leaves it out.",
)
_NOT_RECORDED = (
    "perhaps a starting state",
    "Set the starting value of {}, unless the file stores it",
    "This run was saved before that was recorded. Explore the file again.",
)
# By whether the buffer starts at zero in the model.
_BY_START = {
    True: (
        "zeroed memory",
        "Zero the planned memory, which holds {}",
        "The file stores no starting value. Module zeroes its own memory, but not an app's arena.",
    ),
    False: (
        "a starting state",
        "Set the starting value of {}, which is not zero in the model",
        "The file does not store it, so it starts uninitialised: at zero, with Module. "
        "InitializedMutableBufferPass, or the fix init_buffers, stores it.",
    ),
    None: (
        "zeroed memory or a starting state",
        "Set the starting value of {}, unless zero is right",
        "The file does not store it, so it starts uninitialised: at zero, with Module.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """A row of `run.requirements`.

    Attributes:
        need: What the app must do, in a sentence with no full stop.
        cmake: The flags that build its library, where it is one of ExecuTorch's.
        fix: The fix that added it, if one did.
        position: An input's or an output's place in its method.
    """

    kind: Kind
    name: str
    need: str
    detail: str = ""
    cmake: str = ""
    fix: str | None = None
    method: str | None = None
    position: int | None = None
    op_ids: list[int]


def requirements(index: Index, but_kernels: Collection[str] = ()) -> Iterator[Requirement]:
    """All that the run's program needs, apart from `but_kernels`. Nothing if none was emitted."""
    if (program := index.record.program) is None:
        return
    yield from _backends(index)
    yield from _delegate_needs(index.record)
    yield from _kernels(index, but_kernels)
    yield from _libraries(index.record)
    yield from _data_files(index.record, program)
    yield from _loading(index, program)
    yield from _unstored_state(index, program)
    yield from _inputs(index)
    yield from _outputs(index.record, program)


def _last_fix(record: Record, *starts: str) -> str | None:
    """The last of the run's fixes whose spelling starts in one of these ways."""
    return next((fix for fix in reversed(record.fixes) if fix.startswith(starts)), None)


def _backends(index: Index) -> Iterator[Requirement]:
    record = index.record
    readable = {node.partition for node in record.delegate_nodes}
    for name in dict.fromkeys(each.backend_class for each in record.partitions):
        own = [each for each in record.partitions if each.backend_class == name]
        op_ids = [op_id for each in own for op_id in each.op_ids]
        library, option = _BACKENDS.get(name, (f"the library that registers {name}", ""))
        need, detail = f"Link {library}", ""
        if name == _OWN_BACKEND:
            need = "Lower for another backend"
            detail = "ExecuTorch has no runtime for this one. The explorer runs it on libtorch."
        elif record.is_bare and not readable.issuperset(each.id for each in own):
            detail = "Its blob could not be read, so it may need a .ptd that is not listed."
        yield Requirement(
            kind="backend",
            name=name,
            need=need,
            detail=detail,
            cmake=option and f"-DEXECUTORCH_BUILD_{option}=ON",
            fix=next(
                (e for e in record.fixes if e.lower() == f"add_backend:{own[0].backend}"), None
            ),
            op_ids=op_ids,
        )
        if name == "VulkanBackend" and any(each.precision == "float16" for each in own):
            yield Requirement(
                kind="backend",
                name="float16 on the GPU",
                need="Run on a Vulkan driver that supports float16",
                detail="A driver without it may give wrong numbers and no error.",
                fix=_last_fix(record, "option:force_fp16="),
                op_ids=op_ids,
            )


def _delegate_needs(record: Record) -> Iterator[Requirement]:
    ops = {each.id: each.op_ids for each in record.partitions}
    by_subject = defaultdict(list)
    for each in record.delegate_needs:
        by_subject[each.subject or each.name].append(each)
    for most in (max(own, key=lambda each: each.amount) for own in by_subject.values()):
        op_ids = list(ops[most.partition])
        yield Requirement(
            kind="backend", name=most.name, need=most.need, detail=most.detail, op_ids=op_ids
        )


def _kernels(index: Index, left_out: Collection[str]) -> Iterator[Requirement]:
    """A row for each kernel library, and a further one for the kernels that each fix adds."""
    calls = build.kernel_calls(index)
    libraries = {name: _library_of(index.record, name, own) for name, own in calls.items()}
    if build.OPTIMIZED in libraries.values():
        # That library has the portable kernels too, and a kernel cannot be registered twice.
        libraries |= {n: build.OPTIMIZED for n, each in libraries.items() if each == build.PORTABLE}
    groups = defaultdict(list)
    for name, library in libraries.items():
        if library != build.BUILT_IN and name not in left_out:
            groups[library, _fix_for_kernel(index, name, calls[name])].append(name)
    has_run = any(check.ran for check in index.own_checks)
    for (library, fix), names in groups.items():
        is_unchecked = library and not has_run
        shown = units.listing([name.removeprefix("aten::") for name in names])
        yield Requirement(
            kind="kernels",
            name=library.title if library else "other kernels",
            need=f"Link {library.target if library else 'a library of your own'}, for {shown}",
            detail="No run has shown that the library has them." if is_unchecked else "",
            cmake=" ".join(library.flags) if library else "",
            fix=fix,
            op_ids=[op_id for name in names for row in calls[name] for op_id in row.op_ids],
        )


def _library_of(record: Record, kernel: str, calls: list[Instruction]) -> build.Library | None:
    """A kernel's library, unless the run showed that the portable kernels lack it."""
    library, failure = build.library_of(kernel), record.failure
    if library == build.PORTABLE and failure and failure.kind == "missing_kernel":
        return None if any(failure.op_id in row.op_ids for row in calls) else library
    return library


def _fix_for_kernel(index: Index, kernel: str, calls: list[Instruction]) -> str | None:
    record = index.record
    for fix in (each for each in record.fixes if each.startswith("keep_on_cpu:")):
        kept = {each.strip().partition("#")[0] for each in fix.partition(":")[2].split(",")}
        ops = ([record.ops[op_id] for op_id in row.op_ids] for row in calls)
        if all(any(kept & {op.op, index.origin_op(op)} for op in own) for own in ops):
            return fix
    if kernel == "aten::index_put_.out":
        return _last_fix(record, "write_in_place")
    if build.library_of(kernel) not in (build.QUANTIZED, build.TORCHAO):
        return None
    if "embedding" in kernel and (own := _last_fix(record, "quantize_embeddings")):
        return own
    return _last_fix(record, "fuse_quantization", "quantize_embeddings", "quantize:")


def _libraries(record: Record) -> Iterator[Requirement]:
    for name in record.libraries:
        yield Requirement(
            kind="library",
            name=name,
            need=f"Link or load {name}, if the program uses what it registers",
            detail="This run loaded it into the runtime.",
            op_ids=[],
        )


def _data_files(record: Record, program: Program) -> Iterator[Requirement]:
    for file in dict.fromkeys(part.file for part in program.parts if part.file != PTE):
        parts = [part for part in program.parts if part.file == file]
        op_ids = list(dict.fromkeys(op_id for part in parts for op_id in part.op_ids))
        detail = f"It is {units.size(sum(part.bytes for part in parts))}."
        if record.is_bare and not op_ids:
            detail += " It was given with the .pte, which does not show that it reads it."
        yield Requirement(
            kind="data",
            name=file,
            need=f"Ship {file}, and give it to Module as a data file",
            detail=detail,
            fix=_last_fix(record, "option:external_"),
            op_ids=op_ids,
        )
    if program.lacks_weights:
        yield Requirement(
            kind="data",
            name="a .ptd that was not found",
            need="Ship the .ptd that was written with this file, and give it to Module",
            detail="A .pte names its weights, but not the file that holds them.",
            op_ids=[],
        )


def _loading(index: Index, program: Program) -> Iterator[Requirement]:
    """The flag that shares state between methods, and the order in which to load them."""
    record = index.record
    arenas = [each for each in program.arenas if each.arena == _SHARED_ARENA]
    if len(arenas) < 2:
        return
    name, need = "share_memory_arenas", "Load the program with share_memory_arenas"
    if program.shares_state:
        fix = _last_fix(record, "share_state")
        yield Requirement(kind="load", name=name, need=need, detail=_SHARING, fix=fix, op_ids=[])
    elif not record.is_bare and any(e.holders[0].state is None for e in state.buffers(index)):
        need += ", if it was planned with share_mutable_buffers"
        detail = "This run was saved before that was recorded."
        yield Requirement(kind="load", name=name, need=need, detail=detail, op_ids=[])
    reset = [
        each
        for each in state.buffers(index)
        if any(e.method != each.writers[0].method for e in each.holders)
        and any(_is_stored(record, program, holder) for holder in each.holders)
    ]
    if reset and program.shares_state:
        names = units.listing([each.name for each in reset], 3)
        yield Requirement(
            kind="load",
            name="an order of loading",
            need="Load every method before calling any",
            detail=f"Use Module::load_method. Each load resets {names} to the starting value.",
            fix=_last_fix(record, "share_state", "init_buffers"),
            op_ids=[op_id for each in reset for op_id in each.op_ids],
        )


def _is_stored(record: Record, program: Program, buffer: Constant) -> bool | None:
    """Whether the files hold a mutated buffer's starting value. None if that is not known."""
    if program.stored_state is not None:
        return (buffer.method, buffer.name) in program.stored_state
    if any(buffer.name in part.names for part in program.parts if part.section == "constants"):
        return True
    # A bare file's constants are seldom named.
    return None if record.is_bare else False


def _unstored_state(index: Index, program: Program) -> Iterator[Requirement]:
    """The mutated buffers that the runtime does not initialise, by what the app must do."""
    record, groups = index.record, defaultdict(list)
    unplanned = {name for name, _ in program.unplanned}
    for buffer in state.buffers(index):
        held = [each for each in buffer.writers if not each.partition]
        stored = [_is_stored(record, program, each) for each in held]
        if held and buffer.name in unplanned:
            groups[_UNPLANNED].append(buffer)
        elif None in stored:
            groups[_NOT_RECORDED].append(buffer)
        elif False in stored:
            groups[_BY_START[held[0].all_zero]].append(buffer)
    for (name, need, detail), own in groups.items():
        yield Requirement(
            kind="state",
            name=name,
            need=need.format(units.listing(list(dict.fromkeys(each.name for each in own)), 3)),
            detail=detail,
            op_ids=[op_id for each in own for op_id in each.op_ids],
        )


def _inputs(index: Index) -> Iterator[Requirement]:
    for each in index.record.inputs:
        need, detail = input_rules.described(index, each)
        yield Requirement(
            kind="input",
            name=each.name,
            need=need,
            detail=detail,
            method=each.method,
            position=each.position,
            op_ids=[],
        )
    updates = [e.id for e in index.record.ops if index.origin_op(e) == "llama.custom_sdpa.default"]
    if updates and (fix := _last_fix(index.record, "llm_attention")):
        yield Requirement(
            kind="input",
            name="the positions",
            need="Pass positions that follow one another, and are not negative",
            detail="ExecuTorch's cache and attention ops take only a call's first position.",
            fix=fix,
            op_ids=updates,
        )


def _outputs(record: Record, program: Program) -> Iterator[Requirement]:
    """The outputs that an app cannot read as it would the model's."""
    for cut in record.cut_outputs:
        shape, whole = (list(each) for each in (cut.shape, cut.model_shape))
        yield Requirement(
            kind="output",
            name=f"output {cut.output}",
            need=f"Expect only the last position of output {cut.output}",
            detail=f"On the example its shape is {shape}, and the model's is {whole}.",
            fix=cut.fix,
            method=cut.method,
            position=cut.output,
            op_ids=[],
        )
    for method, position in program.unplanned_outputs:
        yield Requirement(
            kind="output",
            name=f"memory for output {position}",
            need=f"Give output {position} memory before a call, with Module::set_output",
            detail="The memory plan leaves it out.",
            method=method,
            position=position,
            op_ids=[],
        )
