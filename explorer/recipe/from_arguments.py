"""Makes a recipe from `explore`'s arguments, with the checks that need ExecuTorch or a backend."""

from collections.abc import Mapping
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner

from explorer.arguments import Arguments
from explorer.backends import registry
from explorer.backends.calls import UserObject
from explorer.errors import WrongType, WrongValue, matching
from explorer.recipe import fixes as known_fixes
from explorer.recipe import quantizing
from explorer.recipe.recipe import BackendChoice, Recipe


def make_recipe(backend: Any, options: Any = None, **arguments: Any) -> Recipe:
    """Call `recipe_from` with arguments that are spelled as for `explore`."""
    return recipe_from(Arguments(None, backend=backend, options=options, **arguments))


def recipe_from(arguments: Arguments) -> Recipe:
    """The recipe that the lowering arguments describe, with their fixes applied."""
    _check_config("compile_config", arguments.compile_config, EdgeCompileConfig)
    _check_config("backend_config", arguments.backend_config, ExecutorchBackendConfig)
    constants = dict(arguments.constant_methods or {})
    recipe = Recipe(
        choices=_choices(arguments.backend, arguments.options),
        compile_config=_if_given("compile_config", arguments.compile_config),
        transform_passes=_if_given("transform_passes", arguments.transform_passes),
        backend_config=_if_given("backend_config", arguments.backend_config),
        skipped_passes=tuple(arguments.skip_passes),
        strict=arguments.strict,
        shortcuts=arguments.shortcuts,
        entry_extras=(UserObject("constant_methods", constants),) if constants else (),
    )
    scheme = quantizing.chosen(arguments.quantize, recipe.choices)
    return known_fixes.applied(recipe.quantized_by(scheme), arguments.fixes)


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
        what = "key in options, which for a list of backends is {backend: options}:"
        by_name = {matching(what, name, names): own for name, own in (options or {}).items()}
    return tuple(_choice(number, entry, by_name) for number, entry in enumerate(entries, 1))


def _choice(number: int, entry: Any, options: dict[str, Any]) -> BackendChoice:
    if isinstance(entry, str):
        backend = registry.named(entry)
        return BackendChoice(backend, backend.checked(options.get(backend.name)))
    given = UserObject(f"partitioner_{number}", entry)
    return BackendChoice(registry.for_partitioner(entry), given=given)
