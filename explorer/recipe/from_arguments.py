"""A recipe from `explore`'s arguments, which are checked on the way."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner

from explorer.backends import registry
from explorer.backends.calls import UserObject
from explorer.errors import WrongType, WrongValue, matching
from explorer.recipe import fixes as known_fixes
from explorer.recipe import quantizing
from explorer.recipe.recipe import BackendChoice, Recipe


def make_recipe(
    backend: Any,
    options: Any = None,
    fixes: Any = (),
    *,
    compile_config: Any = None,
    transform_passes: Any = None,
    backend_config: Any = None,
    skip_passes: Any = (),
    quantize: Any = None,
    strict: Any = None,
    constant_methods: Any = None,
) -> Recipe:
    _check_config("compile_config", compile_config, EdgeCompileConfig)
    _check_config("backend_config", backend_config, ExecutorchBackendConfig)
    is_manager = hasattr(transform_passes, "passes")
    if not (is_manager or isinstance(transform_passes, list | tuple | dict | None)):
        raise WrongType(
            "transform_passes must be a list of passes, a dict of lists or a pass manager, not "
            f"{type(transform_passes).__name__}"
        )
    if not isinstance(strict, bool | None):
        raise WrongType(f"strict must be True, False or None, not {strict!r}")
    recipe = Recipe(
        choices=_choices(backend, options),
        compile_config=_if_given("compile_config", compile_config),
        transform_passes=_if_given("transform_passes", transform_passes),
        backend_config=_if_given("backend_config", backend_config),
        skipped_passes=_pass_names(skip_passes),
        strict=strict,
        entry_extras=_constant_methods(constant_methods),
    )
    recipe = dataclasses.replace(recipe, quantizing=quantizing.chosen(quantize, recipe.backends))
    if fixes is None:
        return recipe
    return known_fixes.applied(recipe, [fixes] if isinstance(fixes, str) else fixes)


def _constant_methods(given: Any) -> tuple[UserObject, ...]:
    if given is None:
        return ()
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise WrongType(f"constant_methods must be a dict of values by name, not {given!r}")
    return (UserObject("constant_methods", dict(given)),) if given else ()


def _pass_names(given: Any) -> tuple[str, ...]:
    """From names, or from the passes' classes or functions."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names: list[Any] = [getattr(each, "__name__", each) for each in listed if each is not None]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise WrongType(f"skip_passes must be names from `run.passes`, not {given!r}")
    return tuple(dict.fromkeys(name.strip() for name in names))


def _check_config(name: str, config: Any, kind: type) -> None:
    if config is not None and not isinstance(config, kind):
        raise WrongType(f"{name} must be an {kind.__name__}, not {type(config).__name__}")


def _if_given(name: str, value: Any) -> UserObject | None:
    return None if value is None else UserObject(name, value)


def _choices(backend: Any, options: Any) -> tuple[BackendChoice, ...]:
    listed = isinstance(backend, list | tuple)
    entries = list(backend) if listed else [backend]
    for entry in entries:
        if not isinstance(entry, str | Partitioner):
            hint = " (pass an instance, not the class)" if isinstance(entry, type) else ""
            raise WrongType(
                f"backend must be a Partitioner{hint} or one of {', '.join(registry.installed())}, "
                f"or a list of these; not {entry!r}"
            )
    if not entries:
        raise WrongValue("backend is an empty list; use 'portable' for no delegate")
    if not isinstance(options, Mapping | None):
        raise WrongType(f"options must be a dict, not {type(options).__name__}")
    names = [registry.named(entry).name for entry in entries if isinstance(entry, str)]
    if options and not names:
        raise WrongValue(
            "options apply to a backend given by name; set a Partitioner's own when you make it"
        )
    by_name = dict.fromkeys(names, options)
    if listed:
        what = "key in options, which for a list is {backend: options}:"
        by_name = {matching(what, name, names): own for name, own in (options or {}).items()}
    return tuple(_choice(number, entry, by_name) for number, entry in enumerate(entries, 1))


def _choice(number: int, entry: Any, options: dict[str, Any]) -> BackendChoice:
    if isinstance(entry, str):
        backend = registry.named(entry)
        return BackendChoice(backend, backend.checked(options.get(backend.name)))
    given = UserObject(f"partitioner_{number}", entry)
    return BackendChoice(registry.for_partitioner(entry), given=given)
