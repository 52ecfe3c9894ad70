"""Runs a recipe through ExecuTorch's own entry points. Every lowering of ours goes through here.

Nothing here records anything: a `Watcher` around these calls does that.
"""

import contextlib
import copy
import dataclasses
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from executorch import exir
from torch.utils import _pytree as pytree

from explorer.backends.calls import evaluate
from explorer.capture import targets
from explorer.capture.hooks import Hooks
from explorer.capture.observation import Edge
from explorer.capture.pass_hooks import PassCall
from explorer.fx.nodes import walk
from explorer.fx.programs import Programs, all_detached
from explorer.fx.quantized import is_quantized
from explorer.recipe.recipe import QUANTIZED_KERNELS, ManagerCall, Recipe


def prepared(recipe: Recipe, programs: Programs, idle: set[Any]) -> Programs:
    """Import the recipe's modules, and apply its rewrites unless torchao must come first."""
    for module in recipe.modules:
        importlib.import_module(module)
    # torchao quantises the model itself, which is then exported again.
    comes_later = recipe.quantizing and recipe.quantizing.config
    return programs if comes_later else rewritten(recipe, programs, idle)


def rewritten(recipe: Recipe, programs: Programs, idle: set[Any]) -> Programs:
    """Copies of the programs, with the recipe's rewrites applied and their shared state marked.

    A rewrite that changes no call, output or weight's memory order, is added to `idle`.
    """

    def calls() -> list[Any]:
        targets = [node.target for each in programs.values() for _, node in walk(each.graph_module)]
        weights = (weight for each in programs.values() for weight in each.parameters())
        outputs = (each.call_spec.out_spec for each in programs.values())
        return [*targets, *outputs, *(weight.is_contiguous() for weight in weights)]

    for rewrite in recipe.rewrites:
        before = calls()
        programs = {name: rewrite(own) for name, own in all_detached(programs, graph=True).items()}
        if calls() == before:
            idle.add(rewrite)
    return recipe.with_state_marked(programs)


def entry_arguments(recipe: Recipe, methods: Sequence[str]) -> dict[str, Any]:
    """Keyword arguments for the entry point, with new partitioners, passes and configs."""
    arguments: dict[str, Any] = evaluate(recipe.entry_arguments(methods))
    return arguments


@contextlib.contextmanager
def in_contexts(
    recipe: Recipe, on_skip: Callable[[PassCall], None] | None = None
) -> Iterator[None]:
    """Enter the recipe's contexts, such as pass skipping. Call `lower` inside this block."""
    with contextlib.ExitStack() as stack:
        for context in evaluate(recipe.contexts(on_skip)):
            stack.enter_context(context)
        yield


def lower(recipe: Recipe, programs: Programs, arguments: dict[str, Any]) -> Any:
    """Lower prepared programs to an `EdgeProgramManager` that is ready to emit."""
    manager = getattr(exir, recipe.entry)(all_detached(programs), **arguments)
    return _continued(manager, recipe.manager_calls(list(programs)))


def lower_from_edge(recipe: Recipe, edge: Edge, arguments: dict[str, Any]) -> Any:
    """Lower edge programs that are already decomposed and transformed, as `lower` would."""
    manager = _manager_of(edge, all_detached(edge.programs))
    calls = recipe.manager_calls(list(edge.programs))
    if not arguments.get("partitioner"):
        delegating = (at for at, call in enumerate(calls) if call.name == "to_backend")
        return _continued(manager, calls[next(delegating, len(calls)) :])
    return _continued(_entered_with(manager, edge, arguments["partitioner"]), calls)


def lower_untransformed(recipe: Recipe, edge: Edge, arguments: dict[str, Any]) -> Any:
    """Transform and lower edge programs that are already decomposed, as `lower` would."""
    manager = _manager_of(edge, all_detached(edge.programs, graph=True))
    passes = arguments.get("transform_passes")
    lowered = _entered_with(manager, edge, arguments["partitioner"], passes)
    return _continued(lowered, recipe.manager_calls(list(edge.programs)))


def _manager_of(edge: Edge, programs: Programs) -> Any:
    # The graph was verified when it was made, and the constructor would do that again.
    unchecked = dataclasses.replace(edge.compile_config, _check_ir_validity=False)
    manager = exir.EdgeProgramManager(programs, edge.constant_methods, unchecked)
    manager.compile_config = edge.compile_config
    return manager


def _entered_with(manager: Any, edge: Edge, partitioner: Any, passes: Any = None) -> Any:
    """Call upstream's entry point, with `manager` in place of the result of its decomposition.

    So whatever it does around the passes and the partitioners is done here too.
    """
    if problem := targets.DECOMPOSE_FOR_PARTITIONERS.problem():
        raise RuntimeError(f"an edge graph cannot be lowered again: {problem}")
    # Partitioners lower small graphs of their own, which must still be decomposed.
    waiting = [manager]
    with Hooks() as hooks:
        hooks.wrap(
            targets.DECOMPOSE_FOR_PARTITIONERS, lambda call: waiting.pop() if waiting else call()
        )
        return exir.to_edge_transform_and_lower(
            dict(edge.programs),
            transform_passes=passes,
            partitioner=partitioner,
            compile_config=edge.compile_config,
        )


def emit(recipe: Recipe, manager: Any) -> Any:
    """Call `to_executorch` as the recipe asks, after loading any quantised kernels needed."""
    graphs = (manager.exported_program(method).graph_module for method in manager.methods)
    # Kernels cannot be unloaded and would hide their absence from later runs, so load them last.
    if recipe.may_need_kernels and any(map(is_quantized, graphs)):
        for module in QUANTIZED_KERNELS:
            importlib.import_module(module)
    with torch.no_grad() if recipe.emits_without_grad else contextlib.nullcontext():
        return manager.to_executorch(_with_fresh_planners(evaluate(recipe.emit_config())))


def _with_fresh_planners(config: Any) -> Any:
    """Copy each memory planner that shares state, since one refuses a graph that it has seen."""
    if config is None:
        return None
    # By id, since methods share state through one planner.
    fresh: dict[int, Any] = {}

    def renewed(planner: Any) -> Any:
        if getattr(planner, "share_mutable_buffers", False) and id(planner) not in fresh:
            fresh[id(planner)] = duplicate = copy.copy(planner)
            duplicate.state = type(planner.state)()
        return fresh.get(id(planner), planner)

    planners = pytree.tree_map(renewed, config.memory_planning_pass)
    return dataclasses.replace(config, memory_planning_pass=planners) if fresh else config


def _continued(manager: Any, calls: list[ManagerCall]) -> Any:
    for call in calls:
        manager = getattr(manager, call.name)(*evaluate(call.args))
    return manager
