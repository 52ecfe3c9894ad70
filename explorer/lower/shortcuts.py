"""Makes upstream's pipeline quicker, with the same result, in the lowerings that we drive.

Each shortcut leans on upstream's private ways, so none is taken on a version that is not known.
"""

import contextlib
import gc
import logging
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import GraphModule

from explorer.capture.hooks import Hooks
from explorer.devices import machine
from explorer.fx.deferred_code import recompile_later
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.util.collector import may_freeze

# Each formats the whole graph, once for each partition, for a debug log.
_LOGS_THE_GRAPH = ("_partition_and_lower_one_graph_module", "_create_partitions_in_graph_module")
_WALKS_NAMESPACES = "_collect_all_valid_cia_ops"
_RELEASE = re.compile(r"[\d.]+(post\d+)?(\+\w+)?")


def are_safe() -> bool:
    """Whether these are releases of a supported pair, and not nightlies."""
    versions = machine.version("executorch"), machine.version("torch")
    are_releases = all(_RELEASE.fullmatch(version) for version in versions)
    return are_releases and machine.pair_problem(*versions) is None


@contextlib.contextmanager
def in_lowering(
    recipe: Recipe, kept: Mapping[str, dict[Any, Any]] | None = None, record: Record | None = None
) -> Iterator[None]:
    """`kept` has what each backend set up in earlier lowerings of this model."""
    with Hooks(record, "tag") as hooks:
        if are_safe():
            for backend in recipe.backends:
                backend.reuse_setup(hooks, {} if kept is None else kept[backend.name])
            _list_composite_ops_once(hooks)
            _share_provenance(hooks)
            # Such a pass may run a module that it has edited and not recompiled, and get old code.
            if not recipe.runs_users_code:
                _defer_code(hooks)
        yield


def _list_composite_ops_once(hooks: Hooks) -> None:
    """Each decomposition walks some fifty namespaces, and lists all composite ops anew for each."""
    from torch._export import utils as export_utils

    thread, materialize = threading.get_ident(), export_utils._materialize_cpp_cia_ops
    last_walk = None

    def once_for_each_walk() -> None:
        nonlocal last_walk
        walk = sys._getframe(2)
        if walk is not last_walk:
            materialize()
        if threading.get_ident() == thread and walk.f_code.co_name == _WALKS_NAMESPACES:
            last_walk = walk

    hooks.set(export_utils, "_materialize_cpp_cia_ops", once_for_each_walk)


def _share_provenance(hooks: Hooks) -> None:
    """Each retrace copies every node's whole history, which never changes. Torch 2.15 shares it."""
    from torch.fx.traceback import NodeSource

    hooks.set(NodeSource, "__deepcopy__", lambda source, memo: source)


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
def old_objects_set_aside() -> Iterator[None]:
    """Python's full collections walk all that torch has loaded."""
    if not may_freeze():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        # The lowering's graphs are cyclic and hold weights: collect them while that is cheap.
        gc.collect()
        gc.unfreeze()
