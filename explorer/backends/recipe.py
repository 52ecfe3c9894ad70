"""How a model is to be lowered: the backends, their options and any fixes.

A recipe can be run, and written out as plain ExecuTorch code that gives the same `.pte`.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner

from explorer import backends
from explorer.backends.base import Backend
from explorer.backends.calls import Call, Given, Writer
from explorer.backends.cures.more_passes import more_passes


@dataclass(frozen=True)
class Choice:
    """One entry in the list of backends: ours by name, or a partitioner that the user made."""

    backend: Backend
    options: dict[str, Any] = field(default_factory=dict)
    given: Given | None = None
    kept_on_cpu: tuple[str, ...] = ()

    def partitioner(self, method: str) -> Call | Given | None:
        made: Any = self.given or self.backend.partitioner(self.options, method)
        for op in self.kept_on_cpu:
            made = self.backend.keep_on_cpu(made, op)
        return made  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Recipe:
    choices: tuple[Choice, ...]
    compile_config: Given | None = None
    transform_passes: Given | None = None
    backend_config: Given | None = None
    fixes: tuple[str, ...] = ()
    # What the fixes added.
    rewrites: tuple[Any, ...] = ()
    extra_passes: tuple[Call, ...] = ()
    emit_settings: dict[str, Any] = field(default_factory=dict)
    emit_passes: tuple[Call, ...] = ()
    modules: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(c.backend.name for c in self.choices if c.backend.name != "portable")
        )

    def options_shown(self) -> dict[str, str]:
        shown = {
            f"{choice.backend.name}.{name}": json.dumps(value, default=lambda _: "…", skipkeys=True)
            for choice in self.choices
            for name, value in choice.options.items()
        }
        given = (self.compile_config, self.transform_passes, self.backend_config)
        return shown | {each.name: _described(each.value) for each in given if each}

    def lowering_arguments(self, methods: Sequence[str]) -> dict[str, Any]:
        """For `to_edge_transform_and_lower`."""
        made = {m: [p for c in self.choices if (p := c.partitioner(m))] for m in methods}
        first = made[methods[0]]
        needed = (choice.backend.compile_config() for choice in self.choices if not choice.given)
        passes: Any = self.transform_passes
        if self.extra_passes:
            extra = list(self.extra_passes)
            passes = Call(more_passes, (passes, extra, list(methods))) if passes else extra
        arguments = {
            "transform_passes": passes,
            "partitioner": first if all(each == first for each in made.values()) else made,
            "compile_config": self.compile_config or next(filter(None, needed), None),
        }
        return {name: value for name, value in arguments.items() if value}

    def emit_config(self) -> Call | Given | None:
        settings = dict(self.emit_settings)
        if self.emit_passes:
            own = self.backend_config and self.backend_config.value.passes
            earlier = [Given(f"emit_pass_{n}", each) for n, each in enumerate(own or (), 1)]
            settings["passes"] = [*earlier, *self.emit_passes]
        if not settings:
            return self.backend_config
        if self.backend_config:
            return Call(dataclasses.replace, (self.backend_config,), settings)
        return Call(ExecutorchBackendConfig, (), settings)

    def script(self, methods: Sequence[str]) -> str:
        writer = Writer()
        writer.imports["from executorch.exir import to_edge_transform_and_lower"] = None
        one = list(methods) == ["forward"]
        program = "program" if one else "programs"
        body = []
        for rewrite in map(writer.name, self.rewrites):
            each = f"{{name: {rewrite}(each) for name, each in programs.items()}}"
            body.append(f"{program} = {f'{rewrite}(program)' if one else each}")
        arguments = [f"{k}={writer.source(v)}" for k, v in self.lowering_arguments(methods).items()]
        body += [
            "edge = to_edge_transform_and_lower(",
            *(f"    {a}," for a in (program, *arguments)),
            ")",
        ]
        config = self.emit_config()
        body.append(f"return edge.to_executorch({writer.source(config) if config else ''})")
        function = "\n    ".join((f"def lower({', '.join((program, *writer.parameters))}):", *body))
        imports = sorted(writer.imports, key=lambda line: (line.startswith("from"), line))
        imports += [f"import {module}  # registers kernels" for module in self.modules]
        return "\n\n\n".join(("\n".join(imports), *writer.definitions, function)) + "\n"


def _described(value: Any) -> str:
    """A config's fields that are not at their default; a pass's name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        plain = [f for f in dataclasses.fields(value) if isinstance(f.default, bool | int | str)]
        changed = (f.name for f in plain if getattr(value, f.name) != f.default)
        return (
            ", ".join(f"{name}={_described(getattr(value, name))}" for name in changed)
            or "defaults"
        )
    if isinstance(value, list | tuple):
        return ", ".join(map(_described, value))
    return (
        repr(value)
        if isinstance(value, bool | int | str)
        else getattr(value, "__name__", type(value).__name__)
    )


def choices(backend: Any, options: Any) -> tuple[Choice, ...]:
    """From `explore`'s `backend` and `options`."""
    listed = isinstance(backend, list | tuple)
    entries = list(backend) if listed else [backend]
    for entry in entries:
        if not isinstance(entry, str | Partitioner):
            hint = " (pass an instance, not the class)" if isinstance(entry, type) else ""
            raise TypeError(
                f"backend must be a Partitioner{hint} or one of {', '.join(backends.KNOWN)}, "
                f"or a list of these; not {entry!r}"
            )
    if not entries:
        raise ValueError("backend is an empty list; use 'portable' for no delegate")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    names = [entry for entry in entries if isinstance(entry, str)]
    if options and not names:
        raise ValueError(
            "options apply to a backend given by name; set a Partitioner's own when you make it"
        )
    by_name = dict(options or {}) if listed else dict.fromkeys(names, options)
    for name in by_name:
        if name not in names:
            raise backends.unknown(
                "key in options, which for a list is {backend: options}:", name, names
            )
    return tuple(
        Choice(each := backends.named(entry), each.checked(by_name.get(entry)))
        if isinstance(entry, str)
        else Choice(backends.for_partitioner(entry), given=Given(f"partitioner_{number}", entry))
        for number, entry in enumerate(entries, 1)
    )
