"""The upstream functions that capture hooks or reads from. A backend has its own `hook_targets`.

`et-explorer doctor` checks them all against the versions installed.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any


@dataclass(frozen=True)
class Target:
    """An upstream function, and what the explorer assumes of it.

    Attributes:
        name: The function's name within `module`, such as `Partitioner.__call__`.
        parameters: Its leading parameters, after `self` or `cls`. The hook is given these alone,
            so upstream may add others.
        decorated: The function is wrapped in ExecuTorch's `et_logger`. Swapping that decorator's
            closure reaches callers that imported the name long before.
        overload: For a `singledispatch` function, the name of the type that the hooked
            implementation is registered for.
        locals: The parameters and local variables that the explorer reads by name from the
            function's stack frame. Such a function need not be hooked at all.
    """

    module: str
    name: str
    parameters: tuple[str, ...] = ()
    decorated: bool = False
    overload: str = ""
    locals: tuple[str, ...] = ()

    @property
    def attribute(self) -> str:
        """The function's own name, without its class."""
        return self.name.rpartition(".")[2]

    def owner(self) -> Any:
        """The module or class that holds the function. Imports the module."""
        module = importlib.import_module(self.module)
        return functools.reduce(getattr, self.name.split(".")[:-1], module)

    def closure_cell(self) -> CellType:
        """The closure cell in which `et_logger` keeps a `decorated` target."""
        wrapper = getattr(self.owner(), self.attribute)
        if "func" not in wrapper.__code__.co_freevars:
            raise AttributeError(f"{self.name} is no longer inside et_logger")
        cell: CellType = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
        return cell

    def registration(self) -> tuple[type, Callable[..., Any]]:
        """The type that an `overload` is registered for, and its implementation."""
        registry = getattr(self.owner(), self.attribute).registry
        for kind, implementation in registry.items():
            if kind.__name__ == self.overload:
                return kind, implementation
        raise AttributeError(f"{self.name} no longer takes a {self.overload}")

    def function(self) -> Callable[..., Any]:
        """The function itself, from inside `et_logger` or `singledispatch` if need be."""
        if self.overload:
            return self.registration()[1]
        holder = self.closure_cell().cell_contents if self.decorated else None
        found: Callable[..., Any] = holder or getattr(self.owner(), self.attribute)
        return found

    def problem(self) -> str | None:
        """How the installed function differs from what is assumed of it, if it does."""
        try:
            function = self.function()
            names = list(inspect.signature(function).parameters)
            variables = _variables(function) if self.locals else ()
        except (ImportError, AttributeError) as error:
            return f"{self.name} is gone ({error})"
        own = names[1:] if names[:1] == ["self"] else names
        if tuple(own[: len(self.parameters)]) != self.parameters:
            return f"{self.name} takes ({', '.join(own)}), not ({', '.join(self.parameters)})"
        if missing := [f"`{name}`" for name in self.locals if name not in variables]:
            return f"{self.name} has no local variable {' or '.join(missing)}"
        return None


def _variables(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of a function's parameters and local variables, seen through any decorators."""
    code = inspect.unwrap(function).__code__
    return (*code.co_varnames, *code.co_cellvars)


def targets_in(namespace: dict[str, Any]) -> tuple[Target, ...]:
    """The targets that a module defines, given its `vars`."""
    return tuple(value for value in namespace.values() if isinstance(value, Target))


LOG_RECORD = Target("logging", "Logger.callHandlers", ("record",))

SPECIALISE_SYMBOL = Target(
    "torch.fx.experimental.symbolic_shapes", "ShapeEnv._set_replacement", ("a", "tgt")
)
ADD_GUARD = Target("torch.fx.experimental.symbolic_shapes", "ShapeEnv._log_guard", ("prefix", "g"))
MAKE_SYMBOL = Target(
    "torch.fx.experimental.symbolic_shapes",
    "ShapeEnv._log_create_unbacked_symbol",
    ("prefix", "symbol"),
)
CHECK_BRANCH = Target(
    "torch._dynamo.variables.higher_order_ops",
    "check_aliasing_and_input_mutation",
    ("subtracer", "graph"),
)
TRACE_FUNCTION = Target(
    "torch._dynamo.symbolic_convert", "InliningInstructionTranslator.inline_call_"
)
FILTER_FRAMES = Target(
    "torch.fx.proxy", "TracerBase._filter_traceback_frames", ("user_stack_summary",)
)
CREATE_NODE = Target("torch.fx.proxy", "TracerBase.create_node")

PROGRAM_MODULE = "executorch.exir.program._program"
TO_EDGE_AND_LOWER = Target(
    PROGRAM_MODULE, "to_edge_transform_and_lower", ("programs",), decorated=True
)
TO_EDGE = Target(PROGRAM_MODULE, "to_edge", ("programs",), decorated=True)
TRANSFORM = Target(PROGRAM_MODULE, "EdgeProgramManager.transform", ("passes",), decorated=True)
TO_BACKEND = Target(
    PROGRAM_MODULE, "EdgeProgramManager.to_backend", ("partitioner",), decorated=True
)
TO_EXECUTORCH = Target(
    PROGRAM_MODULE, "EdgeProgramManager.to_executorch", ("config",), decorated=True
)
DECOMPOSE_FOR_PARTITIONERS = Target(PROGRAM_MODULE, "_gen_edge_manager_for_partitioners")
TO_EDGE_DIALECT = Target(PROGRAM_MODULE, "_generate_edge_program", ("config", "program"))

GRAPH_PASS = Target("torch.fx.passes.infra.pass_base", "PassBase.__call__", ("graph_module",))
PROGRAM_PASS = Target(
    "executorch.exir.pass_base", "ExportedProgramPassBase.__call__", ("exported_program",)
)
MEMORY_PLANNING = Target(
    "executorch.exir.passes.memory_planning_pass", "MemoryPlanningPass.run", ("graph_module",)
)
REPLACE_USES = Target("torch.fx", "Node.replace_all_uses_with", ("replace_with",))
REPLACE_INPUT = Target("torch.fx", "Node.replace_input_with", ("old_input", "new_input"))
MANAGED_PASS = Target("executorch.exir.pass_manager", "pass_result_wrapper", ("fn",))

_BACKEND = "executorch.exir.backend"
OPS_TO_KEEP = Target(f"{_BACKEND}.partitioner", "Partitioner.ops_to_not_decompose", ("ep",))
PARTITION = Target(f"{_BACKEND}.partitioner", "Partitioner.__call__", ("exported_program",))
WHY_NO_PARTITION = Target(f"{_BACKEND}.utils", "WhyNoPartition.__call__", ("node", "reason"))
REPORT_REJECT = Target(
    f"{_BACKEND}.utils", "WhyNoPartitionReporter.report_reject", ("node", "reason")
)
NODE_SUPPORTED = Target(
    "torch.fx.passes.infra.partitioner", "CapabilityBasedPartitioner._is_node_supported", ("node",)
)
CHECK_CONSTRAINTS = Target(
    f"{_BACKEND}.canonical_partitioners.config_partitioner",
    "PartitionerConfig.check_constraints",
    ("node",),
)

_API = f"{_BACKEND}.backend_api"
DELEGATE_WHOLE = Target(
    _API, "to_backend", ("backend_id", "edge_program", "compile_specs"), overload="str"
)
DELEGATE_PROGRAM = Target(
    _API, "to_backend", ("edge_program", "partitioner_instance"), overload="ExportedProgram"
)
DELEGATE_METHODS = Target(
    _API,
    "to_backend",
    ("method_edge_program_partitioners",),
    overload="MethodProgramsPartitionerSpec",
)
CUT_PARTITION = Target(_API, "create_submodule_from_nodes")
LOWER_PARTITIONS = Target(_API, "lower_all_submodules_to_backend", ("backend_id",))
PREPROCESS_ALL = Target(
    f"{_BACKEND}.backend_details",
    "BackendDetails.preprocess_multimethod",
    ("edge_programs", "compile_specs"),
)
PREPROCESS = Target(f"{_BACKEND}.backend_details", "BackendDetails.preprocess", ("edge_program",))
ADD_NAMED_DATA = Target(
    "executorch.exir._serialize._named_data_store", "NamedDataStore.add_named_data", ("key",)
)

_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
BEGIN_PREPARE = Target(_PT2E, "_get_node_name_to_scope", ("model",))
INSERT_OBSERVERS = Target(_PT2E, "prepare")
CONVERT = Target(_PT2E, "_convert_to_reference_decomposed_fx", ("graph_module",))
FOLD_QUANTIZED = Target(_PT2E, "constant_fold", ("gm",))
CALL_GRAPH_MODULE = Target("torch.fx.graph_module", "_WrappedCall.__call__", ("obj",))
_TORCHAO = "torchao.quantization.quant_api"
SWAP_WEIGHTS = Target(_TORCHAO, "_replace_with_custom_fn_if_matches_filter")
SWAP_NAMED_WEIGHTS = Target(_TORCHAO, "_fqn_to_config_handler")
# The callers of those, whose arguments the hooks read from the stack.
PREPARE_PT2E = Target(_PT2E, "prepare_pt2e", locals=("quantizer",))
PREPARE_QAT_PT2E = Target(_PT2E, "prepare_qat_pt2e", locals=("quantizer",))
QUANTIZE = Target(_TORCHAO, "quantize_", locals=("model", "config"))

REINPLACE = Target(PROGRAM_MODULE, "reinplace_pass", ("ep",))

_EMITTER = "executorch.exir.emit._emitter"
BEGIN_METHOD = Target(_EMITTER, "_TopLevelEmitter.__init__", ("name", "exported_program"))
EMIT_INSTRUCTION = Target(
    _EMITTER, "_Emitter._add_debug_handle", ("emitter_id", "target", "lowered_module")
)
EMIT_TENSOR = Target(_EMITTER, "_Emitter._tensor_spec_to_evalue", ("spec",))

# Loops over a graph, whose frames in an error's traceback say which node it is about.
# `ExportPass`, the emitter and Inductor's lowering are all interpreters.
INTERPRET = Target("torch.fx.interpreter", "Interpreter.run", locals=("node",))
INTERPRET_NODE = Target("torch.fx.interpreter", "Interpreter.run_node", locals=("n",))
VERIFY_GRAPH = Target("torch._export.verifier", "Verifier._check_graph_module", locals=("node",))

ALL = targets_in(vars())
