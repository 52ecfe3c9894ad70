"""Makes upstream's pipeline quicker, with the same result, in the lowerings that we drive.

Each shortcut leans on upstream's private ways, so none is taken on a version that is not known.
"""

import contextlib
import gc
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import GraphModule

from explorer.capture.hooks import Hooks
from explorer.fx.deferred_code import recompile_later
from explorer.measure import machine
from explorer.recipe.recipe import Recipe
from explorer.record.bulk import may_freeze
from explorer.record.run import Record

# Each formats the whole graph, once for each partition, for a debug log.
_LOGS_THE_GRAPH = ("_partition_and_lower_one_graph_module", "_create_partitions_in_graph_module")
# Python's default is 700, or 2,000 from 3.13 on.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def are_safe() -> bool:
    return machine.pair_problem(machine.version("executorch"), machine.version("torch")) is None


@contextlib.contextmanager
def in_lowering(
    recipe: Recipe, kept: Mapping[str, dict[Any, Any]] | None = None, record: Record | None = None
) -> Iterator[None]:
    """`kept` has what each backend set up in earlier lowerings of this model."""
    with Hooks(record, "tag") as hooks:
        if are_safe():
            for backend in recipe.backends:
                backend.reuse_setup(hooks, {} if kept is None else kept[backend.name])
            # Such a pass may run a module that it has edited and not recompiled, and get old code.
            if not recipe.runs_users_code:
                _defer_code(hooks)
        yield


def _defer_code(hooks: Hooks) -> None:
    thread, recompile = threading.get_ident(), GraphModule.recompile

    def later(module: GraphModule) -> Any:
        is_ours = threading.get_ident() == thread
        return recompile_later(module, recompile) if is_ours else recompile(module)

    def formatted(module: GraphModule, spec: str) -> str:
        is_for_the_log = sys._getframe(1).f_code.co_name in _LOGS_THE_GRAPH
        if is_for_the_log and not logging.root.isEnabledFor(logging.DEBUG):
            return ""
        return object.__format__(module, spec)

    hooks.set(GraphModule, "recompile", later)
    hooks.set(GraphModule, "__format__", formatted)


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Python's full collections walk all that torch has loaded, and the others come too often."""
    with contextlib.ExitStack() as undo:
        if may_freeze():
            gc.freeze()
            undo.callback(gc.unfreeze)
            # The lowering's graphs are cyclic and hold weights: collect them while that is cheap.
            undo.callback(gc.collect)
        if 0 < (thresholds := gc.get_threshold())[0] < _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            undo.callback(gc.set_threshold, *thresholds)
        yield
