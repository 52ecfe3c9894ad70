"""Rebuilds the recipe that a watched script followed, from the ExecuTorch calls that it made."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir.backend.canonical_partitioners.all_node_partitioner import AllNodePartitioner

from explorer.backends import registry
from explorer.backends.calls import Call, UserObject
from explorer.capture.observation import DELEGATE_WHOLE, SeenCall
from explorer.recipe.recipe import BackendChoice, Recipe, ToBackend, Transform

_PART_OF_A_RECIPE = ("partitioner", "transform_passes", "compile_config")


class _Parameters:
    """Names each of the script's own objects once, as a parameter of the code in `run.script()`."""

    def __init__(self) -> None:
        self._by_kind: dict[str, dict[int, UserObject]] = {}

    def named(self, kind: str, value: Any) -> UserObject:
        known = self._by_kind.setdefault(kind, {})
        if id(value) not in known:
            numbered = known or kind == "partitioner"
            known[id(value)] = UserObject(f"{kind}_{len(known) + 1}" if numbered else kind, value)
        return known[id(value)]

    def if_given(self, kind: str, value: Any) -> UserObject | None:
        return None if value is None else self.named(kind, value)


def recipe_followed(calls: Sequence[SeenCall], methods: Sequence[str]) -> Recipe:
    """The recipe that repeats these calls, of which the first made the edge program."""
    entry, parameters = calls[0].arguments, _Parameters()
    compile_config = parameters.named("compile_config", entry.get("compile_config"))
    transform_passes = parameters.if_given("transform_passes", entry.get("transform_passes"))
    choices = []
    for chosen in _rounds(entry.get("partitioner") or [], methods):
        choices += _choices(chosen, methods, parameters)
    later: list[Transform | ToBackend] = []
    backend_config = None
    for call in calls[1:]:
        if call.name == "transform":
            passes = parameters.named("transform_passes", call.arguments["passes"])
            config = parameters.if_given("compile_config", call.arguments.get("compile_config"))
            later.append(Transform(passes, config))
        elif call.name == "to_backend":
            added = _choices(
                _by_method(call.arguments["partitioner"], methods), methods, parameters
            )
            later.append(ToBackend(tuple(range(len(choices), len(choices) + len(added)))))
            choices += added
        elif call.name == DELEGATE_WHOLE:
            later.append(ToBackend((len(choices),)))
            choices.append(_whole_program(call.arguments, methods, parameters))
        elif call.name == "to_executorch":
            backend_config = parameters.if_given("backend_config", call.arguments.get("config"))
    extras = (item for item in entry.items() if item[0] not in _PART_OF_A_RECIPE)
    return Recipe(
        choices=tuple(choices),
        compile_config=compile_config,
        transform_passes=transform_passes,
        backend_config=backend_config,
        entry="to_edge" if calls[0].name == "to_edge" else "to_edge_transform_and_lower",
        entry_extras=tuple(UserObject(name, value) for name, value in extras if value),
        later_calls=tuple(later),
    )


def _whole_program(
    arguments: Mapping[str, Any], methods: Sequence[str], parameters: _Parameters
) -> BackendChoice:
    """A partitioner that delegates every op, for a script that called `to_backend` with none."""
    backend_id, specs = arguments["backend_id"], arguments["compile_specs"]
    return BackendChoice(
        backend=registry.for_backend_class(backend_id),
        given=Call(AllNodePartitioner, (backend_id, parameters.named("compile_specs", specs))),
        methods=(arguments["method"],) if len(methods) > 1 else None,
    )


def _by_method(given: Any, methods: Sequence[str]) -> Mapping[str, Any]:
    return given if isinstance(given, dict) else dict.fromkeys(methods, given)


def _rounds(given: Any, methods: Sequence[str]) -> list[dict[str, Any]]:
    """Regroup each method's list of partitioners by round: every method's first, and so on."""
    lists = _by_method(given, methods)
    return [
        {method: each for method, each in zip(lists, turn, strict=True) if each is not None}
        for turn in itertools.zip_longest(*lists.values())
    ]


def _choices(
    chosen: Mapping[str, Any], methods: Sequence[str], parameters: _Parameters
) -> list[BackendChoice]:
    """One choice for each distinct partitioner in a round, with the methods that it serves."""
    choices = []
    for partitioner in {id(each): each for each in chosen.values()}.values():
        served = tuple(method for method, each in chosen.items() if each is partitioner)
        choices.append(
            BackendChoice(
                backend=registry.for_partitioner(partitioner),
                given=parameters.named("partitioner", partitioner),
                methods=None if set(served) >= set(methods) else served,
            )
        )
    return choices
