"""Each fix as a change to a recipe."""

import dataclasses
import json
from collections.abc import Callable, Iterable

from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from explorer import backends
from explorer.backends.calls import Call
from explorer.backends.cures.fold_constants import FoldConstants
from explorer.backends.cures.simplify_attention import simplify_attention
from explorer.backends.options import edge_op
from explorer.backends.recipe import Choice, Recipe

_replace = dataclasses.replace


def _fold_constants(recipe: Recipe, _: str) -> Recipe:
    return _replace(recipe, extra_passes=(*recipe.extra_passes, Call(FoldConstants)))


def _simplify_attention(recipe: Recipe, _: str) -> Recipe:
    return _replace(recipe, rewrites=(*recipe.rewrites, simplify_attention))


def _fuse_quantization(recipe: Recipe, _: str) -> Recipe:
    settings = {**recipe.emit_settings, "do_quant_fusion_and_const_prop": True}
    # The kernels' library links against the runtime's, which must be loaded first.
    modules = ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized")
    return _replace(recipe, emit_settings=settings, modules=modules)


def _init_buffers(recipe: Recipe, _: str) -> Recipe:
    every_buffer = Call(InitializedMutableBufferPass, (["b_"],))
    return _replace(recipe, emit_passes=(*recipe.emit_passes, every_buffer))


def _keep_on_cpu(recipe: Recipe, op: str) -> Recipe:
    edge_op(op)
    able = [choice for choice in recipe.choices if choice.backend.keep_on_cpu(None, op)]
    if not able:
        raise ValueError("the fix keep_on_cpu needs the xnnpack or vulkan backend")
    choices = (
        _replace(c, kept_on_cpu=(*c.kept_on_cpu, op)) if c in able else c for c in recipe.choices
    )
    return _replace(recipe, choices=tuple(choices))


def _add_backend(recipe: Recipe, name: str) -> Recipe:
    backend = backends.named(name)
    if name in recipe.names:
        return recipe
    return _replace(recipe, choices=(*recipe.choices, Choice(backend)))


def _option(recipe: Recipe, assignment: str) -> Recipe:
    name, _, text = assignment.partition("=")
    named = [choice for choice in recipe.choices if not choice.given]
    owners = {
        option.name: choice for choice in reversed(named) for option in choice.backend.options
    }
    if name not in owners:
        raise backends.unknown("option in a fix:", name, sorted(owners))
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    owner = owners[name]
    changed = _replace(owner, options=owner.options | owner.backend.checked({name: value}))
    return _replace(recipe, choices=tuple(changed if c is owner else c for c in recipe.choices))


# Each fix, with how its argument is written if it takes one.
FIXES: dict[str, tuple[Callable[[Recipe, str], Recipe], str]] = {
    "fold_constants": (_fold_constants, ""),
    "simplify_attention": (_simplify_attention, ""),
    "fuse_quantization": (_fuse_quantization, ""),
    "init_buffers": (_init_buffers, ""),
    "keep_on_cpu": (_keep_on_cpu, "aten.relu.default"),
    "add_backend": (_add_backend, "xnnpack"),
    "option": (_option, "force_fp16=true"),
}


def applied(recipe: Recipe, fixes: Iterable[str]) -> Recipe:
    for fix in fixes:
        if not isinstance(fix, str):
            raise TypeError(f"fixes must be strings from the `fix` column of findings, not {fix!r}")
        name, _, argument = fix.partition(":")
        if name not in FIXES:
            raise backends.unknown("fix", name, list(FIXES))
        change, example = FIXES[name]
        if bool(argument) != bool(example):
            usage = (
                f"needs an argument, as in '{name}:{example}'" if example else "takes no argument"
            )
            raise ValueError(f"the fix {name} {usage}")
        if fix not in recipe.fixes:
            recipe = _replace(change(recipe, argument), fixes=(*recipe.fixes, fix))
    return recipe
