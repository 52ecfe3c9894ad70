"""Makes upstream's pipeline quicker, with the same result, in the lowerings that we drive.

Each shortcut leans on upstream's private code. None is taken on a version that is not known, or
where a function that it patches has changed.
"""

import contextlib
import functools
import gc
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from explorer.backends.base import Backend
from explorer.capture import targets
from explorer.capture.hooks import Hooks
from explorer.capture.targets import Target
from explorer.devices import machine
from explorer.fx.deferred_code import recompile_later
from explorer.lower import cutting, retracing
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record
from explorer.util.collector import may_freeze

_EXPORT_UTILS, _BACKEND_API = "torch._export.utils", "executorch.exir.backend.backend_api"
_WALK_NAMESPACES = Target(_EXPORT_UTILS, "_collect_all_valid_cia_ops")
# Each formats the whole graph, once for each partition, for a debug log.
_LOG_THE_GRAPH = (
    Target(_BACKEND_API, "_partition_and_lower_one_graph_module"),
    Target(_BACKEND_API, "_create_partitions_in_graph_module"),
)
# What each backend set up in earlier lowerings of one model, by its name.
Kept = Mapping[str, dict[Any, Any]]
# Tracing makes many objects that die soon. Collected every 700, they would survive into old age.
_YOUNG_OBJECTS = 20_000
_RELEASE = re.compile(r"[\d.]+(post\d+)?(\+\w+)?")


@dataclass(frozen=True)
class Shortcut:
    """One way to make a lowering quicker.

    Attributes:
        install: Patches upstream until the hooks end.
        targets: The upstream functions that it patches or relies on.
        suits_users_code: Whether it is safe beside a pass, partitioner or backend of the user's.
    """

    name: str
    install: Callable[[Hooks], None]
    targets: tuple[Target, ...]
    suits_users_code: bool = True

    def problem(self) -> str | None:
        """How the installed upstream differs from what this assumes, if it does."""
        return next(filter(None, (target.problem() for target in self.targets)), None)


def versions_are_known() -> bool:
    """Whether ExecuTorch and torch are releases of a supported pair, and not nightlies."""
    versions = machine.version("executorch"), machine.version("torch")
    are_releases = all(_RELEASE.fullmatch(version) for version in versions)
    return are_releases and machine.pair_problem(*versions) is None


def may_reuse_partitions(recipe: Recipe) -> bool:
    """Whether a lowering may take partitions from an earlier one. That is a shortcut too."""
    return recipe.shortcuts and versions_are_known() and not recipe.runs_users_code


def cores_for_partitions(recipe: Recipe) -> int:
    """How many processes may preprocess partitions. Only on Linux can forks use torch safely."""
    can_fork = sys.platform == "linux" and may_reuse_partitions(recipe)
    return torch.get_num_threads() if can_fork else 1


def for_backends(backends: Iterable[Backend], kept: Kept | None = None) -> list[Shortcut]:
    """Every shortcut for a lowering with these backends: theirs, and then the general ones."""

    def own(backend: Backend) -> Shortcut:
        earlier = {} if kept is None else kept[backend.name]
        return Shortcut(
            f"{backend.name}_setup",
            lambda hooks: backend.reuse_setup(hooks, earlier),
            backend.shortcut_targets,
        )

    backends = list(backends)
    with_one = (each for each in backends if type(each).reuse_setup is not Backend.reuse_setup)
    pure = {each.backend_id for each in backends if each.preprocess_is_pure}
    settled = Shortcut(
        "settled_graphs",
        functools.partial(retracing.skip_settled_graphs, backend_ids=pure),
        (retracing.RETRACE, retracing.FAKE_TENSOR, targets.PREPROCESS_ALL),
    )
    return [*map(own, with_one), *([settled] if pure else []), *_GENERAL]


@contextlib.contextmanager
def in_lowering(
    recipe: Recipe, kept: Kept | None = None, record: Record | None = None
) -> Iterator[None]:
    """Take the shortcuts that suit this recipe inside the block, and name them in `record`."""
    wanted = (
        for_backends(recipe.backends, kept) if recipe.shortcuts and versions_are_known() else []
    )
    suited = [each for each in wanted if each.suits_users_code or not recipe.runs_users_code]
    with taking(suited, record):
        yield


@contextlib.contextmanager
def taking(shortcuts: Iterable[Shortcut], record: Record | None = None) -> Iterator[None]:
    """Take each of these shortcuts that fits the installed upstream, inside the block."""
    taken = [each for each in shortcuts if each.problem() is None]
    with Hooks(record, "tag") as hooks:
        for each in taken:
            each.install(hooks)
        if record:
            record.shortcuts = tuple(each.name for each in taken)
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
        if threading.get_ident() == thread and walk.f_code.co_name == _WALK_NAMESPACES.name:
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

    hooks.set(GraphModule, "recompile", later)


def _skip_graph_log(hooks: Hooks) -> None:
    loggers = {target.name for target in _LOG_THE_GRAPH}

    def formatted(module: GraphModule, spec: str) -> str:
        is_for_the_log = sys._getframe(1).f_code.co_name in loggers
        if is_for_the_log and not logging.root.isEnabledFor(logging.DEBUG):
            return ""
        return object.__format__(module, spec)

    hooks.set(GraphModule, "__format__", formatted)


_GENERAL = (
    Shortcut(
        "composite_ops_once",
        _list_composite_ops_once,
        (Target(_EXPORT_UTILS, "_materialize_cpp_cia_ops"), _WALK_NAMESPACES),
    ),
    Shortcut("shared_history", _share_provenance, (Target("torch.fx.traceback", "NodeSource"),)),
    # A user's pass may run a module that it has edited and not recompiled, and get the old code.
    Shortcut(
        "deferred_code",
        _defer_code,
        (
            Target("torch.fx", "GraphModule.recompile"),
            Target("torch.fx", "GraphModule._recompile_submodules"),
        ),
        suits_users_code=False,
    ),
    # A user's pass may edit a fake tensor in place, which the graphs before it would then share.
    Shortcut(
        "known_results",
        retracing.keep_known_results,
        (*retracing.RUN_OPS, retracing.INTERPRET_OP, retracing.VALIDATE_OP, retracing.FAKE_TENSOR),
        suits_users_code=False,
    ),
    Shortcut("cached_custom_ops", retracing.cache_custom_ops, (retracing.CHECK_CACHE_KEY,)),
    Shortcut("sorted_in_place", cutting.sort_in_place, (targets.CUT_PARTITION, cutting.SORT)),
    Shortcut("cycles_by_sets", cutting.find_cycles_by_sets, (cutting.CAN_MERGE,)),
    Shortcut("no_graph_log", _skip_graph_log, _LOG_THE_GRAPH, suits_users_code=False),
)


@contextlib.contextmanager
def old_objects_set_aside(recipe: Recipe) -> Iterator[None]:
    """Hide existing objects from the garbage collector, which would walk all that torch loaded."""
    if not (recipe.shortcuts and may_freeze()):
        yield
        return
    gc.freeze()
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _YOUNG_OBJECTS) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        # The lowering's graphs are cyclic and hold weights: collect them while that is cheap.
        gc.collect()
        gc.unfreeze()
