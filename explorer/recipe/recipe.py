"""How a model is to be lowered, as a list of ExecuTorch's own calls.

The same list is run by `lower/lowering.py` and written out by `recipe/script.py`.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from executorch.exir import ExecutorchBackendConfig
from torch.utils import _pytree as pytree

from explorer.backends.base import Backend
from explorer.backends.calls import Call, UserObject, evaluate
from explorer.backends.skipping import passes_skipped
from explorer.capture.pass_hooks import PassCall
from explorer.fx.programs import Programs
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.shared_state import DeclareSharedState, with_shared_state_marked

Entry = Literal["to_edge_transform_and_lower", "to_edge"]
# The kernels' library links against the runtime's, which must be loaded first.
QUANTIZED_KERNELS = ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized")
LLM_KERNELS = (QUANTIZED_KERNELS[0], "executorch.extension.llm.custom_ops.custom_ops")
# Marks a field of `Recipe` that cannot change the edge graph. `lower/reuse.py` compares the rest.
_KEEPS_EDGE_GRAPH = {"keeps_edge_graph": True}


@dataclass(frozen=True)
class BackendChoice:
    """One partitioner: a backend's own, made from options, or one that the user made.

    Attributes:
        given: The user's partitioner, in place of the backend's own.
        kept_on_cpu: The ops that the partitioner must not delegate.
        methods: The methods to partition; None for all.
    """

    backend: Backend
    options: dict[str, Any] = field(default_factory=dict)
    given: UserObject | Call | None = None
    kept_on_cpu: tuple[str, ...] = ()
    methods: tuple[str, ...] | None = None

    def partitioner(self, method: str) -> Call | UserObject | None:
        """The partitioner for a method, not yet made; None if the method gets none."""
        if self.methods is not None and method not in self.methods:
            return None
        made = self.given or self.backend.partitioner(self.options, method)
        for op in self.kept_on_cpu:
            made = self.backend.keep_on_cpu(made, op)
        return made


@dataclass(frozen=True)
class Transform:
    """A call of `transform` on the edge manager."""

    passes: Any
    compile_config: UserObject | None = None


@dataclass(frozen=True)
class ToBackend:
    """A call of `to_backend`, with the partitioners at these indices of `Recipe.choices`."""

    choices: tuple[int, ...]


@dataclass(frozen=True)
class ManagerCall:
    """A call of one of `EdgeProgramManager`'s methods, not yet evaluated."""

    name: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """Everything about a lowering but the model.

    Attributes:
        choices: The partitioners, in order. The entry call gets those that no later call does.
        entry, entry_extras, later_calls: The first call, its further keywords, and the calls on
            its result. Only a watched script has another entry than `to_edge_transform_and_lower`.
        skipped_passes: The names of passes that the backends are not to run.
        quantizing: How the model is quantised first, if it is.
        strict: The mode of every export; None for torch's default.
        shortcuts: Whether upstream may be patched to be quicker.
        fixes: The fixes applied, as they are spelled. The remaining fields are what they added.
        rewrites: Functions from an exported program to another. They may change the one given.
        extra_passes: Run on the edge graph, after the user's.
        emit_settings, emit_passes: Added to the `ExecutorchBackendConfig`.
        modules: Imported first, for the kernels that they register.
        folds: Whether a pass folds constants. State that methods share is then marked first.
        emits_without_grad: `to_executorch` is called under `no_grad`.
    """

    choices: tuple[BackendChoice, ...]
    compile_config: UserObject | None = None
    transform_passes: UserObject | None = None
    backend_config: UserObject | None = field(default=None, metadata=_KEEPS_EDGE_GRAPH)
    entry: Entry = "to_edge_transform_and_lower"
    entry_extras: tuple[UserObject, ...] = ()
    later_calls: tuple[Transform | ToBackend, ...] = ()
    skipped_passes: tuple[str, ...] = field(default=(), metadata=_KEEPS_EDGE_GRAPH)
    quantizing: Quantizing | None = None
    strict: bool | None = None
    shortcuts: bool = True
    fixes: tuple[str, ...] = field(default=(), metadata=_KEEPS_EDGE_GRAPH)
    rewrites: tuple[Any, ...] = ()
    extra_passes: tuple[Call, ...] = ()
    emit_settings: dict[str, Any] = field(default_factory=dict, metadata=_KEEPS_EDGE_GRAPH)
    emit_passes: tuple[Call, ...] = field(default=(), metadata=_KEEPS_EDGE_GRAPH)
    modules: tuple[str, ...] = ()
    emits_without_grad: bool = field(default=False, metadata=_KEEPS_EDGE_GRAPH)
    folds: bool = False

    def edge_graph_fields(self) -> dict[str, Any]:
        """The fields that may change the edge graph: all but those marked as keeping it."""
        fields = (each for each in dataclasses.fields(self) if each.metadata != _KEEPS_EDGE_GRAPH)
        return {each.name: getattr(self, each.name) for each in fields}

    @property
    def backends(self) -> list[Backend]:
        """The partitioners' backends, each once, in order."""
        return list({choice.backend.name: choice.backend for choice in self.choices}.values())

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the backends that delegate."""
        return tuple(backend.name for backend in self.backends if backend.name != "portable")

    @property
    def constant_methods(self) -> Mapping[str, Any]:
        """The program's constant methods, by name."""
        return next((e.value for e in self.entry_extras if e.name == "constant_methods"), {})

    @property
    def may_need_kernels(self) -> bool:
        """Whether the recipe itself may leave quantise ops not delegated, which need kernels."""
        return bool(self.quantizing) or any(choice.kept_on_cpu for choice in self.choices)

    @property
    def runs_users_code(self) -> bool:
        """Whether the recipe may hold a pass or partitioner that is neither upstream's nor ours."""
        own = (self.transform_passes, self.backend_config, self.later_calls)
        options = pytree.tree_leaves([choice.options for choice in self.choices])
        modules = (type(backend).__module__ for backend in self.backends)
        return (
            any((*own, *(choice.given for choice in self.choices)))
            or any(map(callable, options))
            or not all(module.startswith("explorer.") for module in modules)
        )

    def options_shown(self) -> dict[str, str]:
        """The options and configs that were given, as text for `Record.options`."""
        shown = {
            f"{choice.backend.name}.{name}": json.dumps(value, default=lambda _: "…", skipkeys=True)
            for choice in self.choices
            for name, value in choice.options.items()
        }
        if self.quantizing:
            shown["quantize"] = self.quantizing.name
        if self.strict is not None:
            shown["strict"] = str(self.strict)
        if self.skipped_passes:
            shown["skip_passes"] = ", ".join(self.skipped_passes)
        transforms = (call.passes for call in self.later_calls if isinstance(call, Transform))
        given = (self.compile_config, self.transform_passes, *transforms, self.backend_config)
        return shown | {each.name: _described(each.value) for each in given if each}

    def idle_options(self) -> dict[str, str]:
        """The given options that do not change the lowering, each with the reason."""
        return {
            f"{choice.backend.name}.{option.name}": option.no_effect
            for choice in self.choices
            if choice.options
            for option in choice.backend.options()
            if option.no_effect and option.name in choice.options
        }

    def quantized_by(self, scheme: Quantizing | None) -> "Recipe":
        """This recipe with that way to quantise, and the options that a named scheme needs."""
        choices = tuple(
            dataclasses.replace(each, options=each.backend.options_when_quantized | each.options)
            if scheme and scheme.name in each.backend.schemes and not each.given
            else each
            for each in self.choices
        )
        return dataclasses.replace(self, quantizing=scheme, choices=choices)

    def without_delegates(self) -> "Recipe":
        """This recipe with no partitioner, and with its passes kept."""
        transforms = tuple(call for call in self.later_calls if isinstance(call, Transform))
        return dataclasses.replace(self, choices=(), later_calls=transforms)

    def fusing_quantization(self) -> "Recipe":
        """This recipe with ExecuTorch's fusion of quantised ops, and with the fused kernels."""
        settings = {**self.emit_settings, "do_quant_fusion_and_const_prop": True}
        modules = (*self.modules, *QUANTIZED_KERNELS)
        return dataclasses.replace(self, emit_settings=settings, folds=True, modules=modules)

    def contexts(self, on_skip: Callable[[PassCall], None] | None = None) -> list[Call]:
        """The `with` blocks that the lowering runs in."""
        made = [each for c in self.choices if (each := c.backend.around_lowering(c.options))]
        if self.skipped_passes:
            listener = {"on_skip": on_skip} if on_skip else {}
            made.append(Call(passes_skipped, (list(self.skipped_passes),), listener))
        return made

    def entry_partitioners(self, methods: Sequence[str]) -> dict[str, list[Any]]:
        """The partitioners that the entry call gets for each method."""
        later = {at for c in self.later_calls if isinstance(c, ToBackend) for at in c.choices}
        own = [choice for at, choice in enumerate(self.choices) if at not in later]
        return {method: _partitioners(own, method) for method in methods}

    def entry_arguments(self, methods: Sequence[str]) -> dict[str, Any]:
        """The entry call's keyword arguments."""
        lists = self.entry_partitioners(methods)
        first = lists[methods[0]]
        passes: Any = self.transform_passes
        if self.extra_passes and self._entry_runs_extra_passes(methods):
            extra = list(self.extra_passes)
            both = Call(more_passes, (passes, extra, list(methods)), pasted=True)
            passes = both if passes else extra
        needed = (choice.backend.compile_config() for choice in self.choices if not choice.given)
        arguments = {
            "transform_passes": passes,
            "partitioner": first if all(each == first for each in lists.values()) else lists,
            "compile_config": self.compile_config or next(filter(None, needed), None),
            **{extra.name: extra for extra in self.entry_extras},
        }
        return {name: value for name, value in arguments.items() if value}

    def manager_calls(self, methods: Sequence[str]) -> list[ManagerCall]:
        """The calls between the entry and `to_executorch`."""
        calls = list(self.later_calls)
        if self.extra_passes and not self._entry_runs_extra_passes(methods):
            delegating = (at for at, call in enumerate(calls) if isinstance(call, ToBackend))
            calls.insert(next(delegating, len(calls)), Transform(list(self.extra_passes)))
        if self.folds and methods[1:] and self._folds_shared_state_in_emit():
            calls.append(Transform([Call(DeclareSharedState, pasted=True)]))
        return [self._manager_call(call, methods) for call in calls]

    def with_state_marked(self, programs: Programs) -> Programs:
        """The programs with their shared state marked, if the recipe folds constants."""
        return with_shared_state_marked(programs) if self.folds else programs

    def emit_config(self) -> Call | UserObject | None:
        """The argument of `to_executorch`."""
        settings = dict(self.emit_settings)
        if self.emit_passes:
            own = self.backend_config.value.passes if self.backend_config else ()
            earlier = [UserObject(f"emit_pass_{n}", each) for n, each in enumerate(own, 1)]
            settings["passes"] = [*earlier, *self.emit_passes]
        if not settings:
            return self.backend_config
        if self.backend_config:
            return Call(dataclasses.replace, (self.backend_config,), settings)
        return Call(ExecutorchBackendConfig, (), settings)

    def _folds_shared_state_in_emit(self) -> bool:
        """Whether `to_executorch` folds constants while methods share their buffers.

        Where they do not share them, a buffer that a method only reads is a constant anyway.
        """
        config = evaluate(self.emit_config())
        if not (config and config.do_quant_fusion_and_const_prop):
            return False
        planners = pytree.tree_leaves(config.memory_planning_pass)
        return any(getattr(each, "share_mutable_buffers", False) for each in planners)

    def _entry_runs_extra_passes(self, methods: Sequence[str]) -> bool:
        """Whether the entry call can run `extra_passes`: after the user's, before partitioning."""
        if self.entry == "to_edge":
            return False
        return not self.later_calls or any(self.entry_partitioners(methods).values())

    def _manager_call(self, call: Transform | ToBackend, methods: Sequence[str]) -> ManagerCall:
        if isinstance(call, Transform):
            config = (call.compile_config,) if call.compile_config else ()
            return ManagerCall("transform", (call.passes, *config))
        choices = [self.choices[at] for at in call.choices]
        made = {method: each for method in methods for each in _partitioners(choices, method)}
        first = made.get(methods[0])
        same_for_all = first and all(made.get(method) == first for method in methods)
        return ManagerCall("to_backend", (first if same_for_all else made,))


def _partitioners(choices: Sequence[BackendChoice], method: str) -> list[Any]:
    return [made for choice in choices if (made := choice.partitioner(method))]


def more_passes(passes: Any, extra: list[Any], methods: list[str]) -> Any:
    """Your transform passes, in whichever form you gave them, and then `extra`."""
    if isinstance(passes, dict):
        return {method: [*passes.get(method, ()), *extra] for method in methods}
    return [*passes, *extra] if isinstance(passes, list | tuple) else [passes, *extra]


def _described(value: Any) -> str:
    """A short text for a config (its fields that are not at their default) or for passes."""
    if value is None:
        return "defaults"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        plain = [f for f in dataclasses.fields(value) if isinstance(f.default, bool | int | str)]
        changed = (f.name for f in plain if getattr(value, f.name) != f.default)
        shown = ", ".join(f"{name}={_described(getattr(value, name))}" for name in changed)
        return shown or "defaults"
    if isinstance(value, list | tuple):
        return ", ".join(map(_described, value))
    if isinstance(value, bool | int | str):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
