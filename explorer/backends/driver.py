"""Runs a recipe through ExecuTorch's real pipeline, under the same hooks as `watch()`."""

import contextlib
import importlib
from typing import Any

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower

from explorer import backends
from explorer.backends.calls import evaluate
from explorer.backends.recipe import Recipe
from explorer.capture import exporting
from explorer.capture.exported import Programs, detached
from explorer.capture.hooks import Stop
from explorer.capture.keeping import would_decompose_alike
from explorer.capture.lowering import Lowering
from explorer.capture.watcher import ONE_AT_A_TIME, Watcher
from explorer.record.run import STAGES


def lower(lowering: Lowering, programs: Programs, recipe: Recipe, how: str = "") -> None:
    """From exported programs as far as `lowering.until`. Upstream's errors pass through."""
    with lowering.attempting("export", "preparing the program"):
        for module in recipe.modules:
            importlib.import_module(module)
        for rewrite in recipe.rewrites:
            programs = {name: rewrite(detached(program)) for name, program in programs.items()}
        exporting.accept(lowering, programs, how)
    if not lowering.wants("decompose"):
        return
    if reason := next(
        filter(None, (choice.backend.cannot_lower() for choice in recipe.choices)), None
    ):
        _mark_rest_unavailable(lowering, reason)
        return
    with lowering.attempting("decompose", "making the partitioners"):
        arguments = evaluate(recipe.lowering_arguments(list(programs)))
    with ONE_AT_A_TIME, Watcher(lambda: lowering, backends), contextlib.suppress(Stop):
        edge = to_edge_transform_and_lower(
            {n: detached(p) for n, p in programs.items()}, **arguments
        )
        _emit(lowering, edge, recipe)
    _carry_unavailable_forward(lowering)


def can_retag(earlier: Lowering, earlier_recipe: Recipe, recipe: Recipe) -> bool:
    """Whether `earlier`'s edge graph is the one that `recipe` would give."""

    def front(each: Recipe) -> Any:
        return each.names, each.rewrites, each.extra_passes, len(each.choices)

    if front(earlier_recipe) != front(recipe) or not earlier.requests:
        return False
    with earlier.fork().attempting("decompose", "asking the partitioners", watch_passes=False):
        chosen = _partitioners(recipe, list(earlier.edge))
        return all(
            would_decompose_alike([r for r in earlier.requests if r.turn == turn], partitioner)
            for each in chosen.values()
            for turn, partitioner in enumerate(each)
        )


def retag(lowering: Lowering, recipe: Recipe) -> None:
    """Carry on from an earlier run's edge graph, with other partitioners."""
    chosen, lowering.retagging = _partitioners(recipe, list(lowering.edge)), True
    lowering.rounds_planned = rounds = max(map(len, chosen.values()))
    with ONE_AT_A_TIME, Watcher(lambda: lowering, backends) as watcher, contextlib.suppress(Stop):
        with lowering.attempting("tag", "reusing the edge graph"):
            edge = _manager(lowering)
        watcher.adopt(edge, lowering)
        for turn in range(rounds):
            edge = edge.to_backend({method: each[turn] for method, each in chosen.items()})
        _emit(lowering, edge, recipe)
    _carry_unavailable_forward(lowering)


def _manager(lowering: Lowering) -> Any:
    # The graph was verified when it was made, and the constructor would do that again.
    config = type(lowering.compile_config)(_check_ir_validity=False)
    programs = {name: detached(program) for name, program in lowering.edge.items()}
    return EdgeProgramManager(programs, lowering.constant_methods, config)


def _partitioners(recipe: Recipe, methods: list[str]) -> dict[str, list[Any]]:
    made = evaluate(recipe.lowering_arguments(methods).get("partitioner", []))
    return made if isinstance(made, dict) else dict.fromkeys(methods, made)


def _emit(lowering: Lowering, edge: Any, recipe: Recipe) -> None:
    if lowering.wants("emit"):
        edge.to_executorch(evaluate(recipe.emit_config()))


def _carry_unavailable_forward(lowering: Lowering) -> None:
    if lowering.record.stage("codegen").status == "unavailable":
        _mark_rest_unavailable(lowering, "it needs the compiled code")


def _mark_rest_unavailable(lowering: Lowering, reason: str) -> None:
    for stage in filter(lowering.wants, STAGES):
        if not lowering.record.stage(stage).reached:
            lowering.end(stage, reason, "unavailable")
