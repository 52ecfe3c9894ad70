"""The upstream functions that the hooks on an AOTI build wrap."""

from explorer.capture.targets import Target, targets_in

_AOTI = "executorch.backends.aoti.aoti_backend"
PREPROCESS = Target(_AOTI, "AotiBackend.preprocess")
REPLACE_VIEWS = Target(_AOTI, "ReplaceViewCopyWithViewPass.__call__")
MOVE_TO_DEVICE = Target(_AOTI, "AotiBackend.move_program_to_device", ("edge_program", "device"))
CUSTOM_PASSES = Target(_AOTI, "AotiBackend.get_custom_passes")
COMPILE_OPTIONS = Target(_AOTI, "AotiBackend.get_aoti_compile_options")
WRITE_WEIGHTS = Target(_AOTI, "AotiBackend.materialize_weights_blob")
SIGN = Target(_AOTI, "AotiBackend.codesign_so")
READ_WEIGHTS = Target(_AOTI, "AotiBackend.load_weights_blob")
COLLECT_MISSING = Target(
    _AOTI, "AotiBackend.collect_unsupported_fallback_kernels", ("missing_fallback_kernels",)
)
DECOMPOSE = Target("torch.export", "ExportedProgram.run_decompositions")

_INDUCTOR = "torch._inductor"
AOT_COMPILE = Target(_INDUCTOR, "aot_compile", ("gm",))
PRE_GRAD_PASSES = Target(f"{_INDUCTOR}.compile_fx", "_recursive_pre_grad_passes")
JOINT_PASSES = Target(f"{_INDUCTOR}.compile_fx", "_recursive_joint_graph_passes")
POST_GRAD_PASSES = Target(f"{_INDUCTOR}.compile_fx", "_recursive_post_grad_passes")
LOWER_TO_IR = Target(f"{_INDUCTOR}.graph", "GraphLowering.run")
GENERATE = Target(f"{_INDUCTOR}.graph", "GraphLowering.codegen_with_cpp_wrapper")
SAME_TENSOR = Target(f"{_INDUCTOR}.graph", "is_same_tensor", ("data", "value"))
SCHEDULE = Target(f"{_INDUCTOR}.scheduler", "Scheduler.__init__")
BUILD = Target(f"{_INDUCTOR}.codecache", "AotCodeCompiler.compile")

# Each scheduling writes one comment for a launch of a generated kernel.
_LAUNCH = ("node_schedule", "kernel_name")
CPP_LAUNCH = Target(f"{_INDUCTOR}.codegen.cpp", "CppScheduling.codegen_comment", _LAUNCH)
TRITON_LAUNCH = Target(f"{_INDUCTOR}.codegen.triton", "TritonScheduling.codegen_comment", _LAUNCH)
OTHER_LAUNCH = Target(f"{_INDUCTOR}.scheduler", "BaseScheduling.codegen_comment", _LAUNCH)
FALLBACK_LAUNCH = Target(
    f"{_INDUCTOR}.scheduler", "Scheduler.codegen_extern_call", ("scheduler_node",)
)
DEFINE_KERNEL = Target(
    f"{_INDUCTOR}.codegen.wrapper",
    "PythonWrapperCodegen.define_kernel",
    ("kernel_name", "kernel_body"),
)
DEFINE_TRITON_KERNEL = Target(
    f"{_INDUCTOR}.codegen.wrapper", "PythonWrapperCodegen.define_user_defined_triton_kernel"
)
CALL_SHIM = Target(
    f"{_INDUCTOR}.codegen.cpp_wrapper_cpu",
    "CppWrapperCpu.generate_c_shim_extern_kernel_call",
    ("kernel", "args", "device"),
)

ALL = targets_in(vars())
