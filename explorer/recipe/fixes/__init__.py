"""The registry of fixes, one to a file. Each is spelled `name` or `name:argument`."""

import dataclasses
from collections.abc import Iterable, Iterator

from explorer.errors import WrongType, WrongValue, unknown
from explorer.fx import marks, nodes
from explorer.fx.programs import Programs
from explorer.recipe.fixes.add_backend import AddBackend
from explorer.recipe.fixes.contiguous import Contiguous
from explorer.recipe.fixes.conv1d_as_product import Conv1dAsProductFix
from explorer.recipe.fixes.decompose import Decompose
from explorer.recipe.fixes.drop_no_ops import DropNoOpsFix
from explorer.recipe.fixes.expand_powers import ExpandPowersFix
from explorer.recipe.fixes.external_weights import ExternalWeights
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.fixes.fuse_quantization import FuseQuantization
from explorer.recipe.fixes.init_buffers import InitBuffers
from explorer.recipe.fixes.keep_dims import KeepDimsFix
from explorer.recipe.fixes.keep_float import KeepFloat
from explorer.recipe.fixes.keep_on_cpu import KeepOnCpu
from explorer.recipe.fixes.last_logits import LastLogitsFix
from explorer.recipe.fixes.llm_attention import LlmAttention
from explorer.recipe.fixes.no_grad import NoGrad
from explorer.recipe.fixes.plain_dtypes import PlainDtypes
from explorer.recipe.fixes.plain_outputs import PlainOutputs
from explorer.recipe.fixes.products_as_linear import ProductsAsLinear
from explorer.recipe.fixes.quantize_embeddings import QuantizeEmbeddings
from explorer.recipe.fixes.set_inductor_option import SetInductorOption
from explorer.recipe.fixes.set_option import SetOption
from explorer.recipe.fixes.set_scheme import SetScheme
from explorer.recipe.fixes.share_state import ShareState
from explorer.recipe.fixes.simplify_attention import SimplifyAttention
from explorer.recipe.fixes.slice_for_padding import SliceForPaddingFix
from explorer.recipe.fixes.store_once import StoreOnce
from explorer.recipe.fixes.write_in_place import WriteInPlace
from explorer.recipe.recipe import Recipe
from explorer.record.run import FixEffect, Record

# A new fix is registered here and nowhere else. Of two that gain alike, findings offer the first.
FIXES: dict[str, type[Fix]] = {
    kind.name: kind
    for kind in (
        FoldConstantsFix,
        SimplifyAttention,
        DropNoOpsFix,
        ExpandPowersFix,
        SliceForPaddingFix,
        KeepDimsFix,
        Conv1dAsProductFix,
        ProductsAsLinear,
        FuseQuantization,
        InitBuffers,
        NoGrad,
        ShareState,
        WriteInPlace,
        LlmAttention,
        LastLogitsFix,
        StoreOnce,
        ExternalWeights,
        QuantizeEmbeddings,
        Contiguous,
        PlainDtypes,
        PlainOutputs,
        Decompose,
        KeepOnCpu,
        KeepFloat,
        SetScheme,
        AddBackend,
        SetOption,
        SetInductorOption,
    )
}


def parsed(spelling: object) -> Fix:
    """The fix that `name` or `name:argument` spells. Raises for any other value."""
    if not isinstance(spelling, str):
        raise WrongType(
            f"fixes must be strings from the `fix` column of findings, not {spelling!r}"
        )
    name, _, argument = spelling.partition(":")
    if name not in FIXES:
        raise unknown("fix", name, FIXES)
    kind = FIXES[name]
    if kind.example and not argument:
        raise WrongValue(f"the fix {name} needs an argument, as in '{name}:{kind.example}'")
    if argument and not kind.example:
        raise WrongValue(f"the fix {name} takes no argument")
    return kind(argument)


def applied(recipe: Recipe, spellings: Iterable[str]) -> Recipe:
    """The recipe with each of these fixes, once and in turn. Raises for one that it cannot take."""
    for spelling in spellings:
        fix = parsed(spelling)
        if spelling not in recipe.fixes:
            recipe = dataclasses.replace(fix.apply(recipe), fixes=(*recipe.fixes, spelling))
    return recipe


def in_order(spellings: Iterable[str]) -> tuple[str, ...]:
    """These fixes, sorted by their declared `order`. Equal ones stay as they were given."""
    return tuple(sorted(spellings, key=lambda spelling: parsed(spelling).order))


def cutting_outputs(spellings: Iterable[str]) -> Fix | None:
    """The one of these fixes that makes a program return only a part of an output, if any."""
    return next((fix for fix in map(parsed, spellings) if fix.cuts_outputs), None)


def on_offer(recipe: Recipe, record: Record) -> Iterator[Fix]:
    """Every fix that would change this lowering, or was seen to help. Findings offer no other."""
    for name, kind in FIXES.items():
        tried = record.tried(name).items()
        helped = [parsed(fix) for fix, outcome in tried if outcome != "fails alike"]
        advised = (each.change for each in record.delegation_tries if each.suggestion)
        helped += (parsed(fix) for fix in advised if fix.partition(":")[0] == name)
        found = dict.fromkeys((*kind.candidates(recipe, record), *helped))
        yield from (fix for fix in found if str(fix) not in recipe.fixes)


def effect_of(fix: Fix, record: Record, edge: Programs) -> FixEffect:
    """The ops of these edge programs that a fix would rewrite, with its advice."""
    wanted = fix.works_on(record)
    calls = (node for each in edge.values() for _, node in nodes.walk(each.graph_module))
    found = [
        n for n in calls if nodes.is_op(n) and marks.op_id(n) in wanted and fix.fits(n, record)
    ]
    op_ids = marks.unique(op_id for node in found for op_id in marks.op_ids(node))
    advice = fix.advice_for(found[0]) if found else fix.advice
    return FixEffect(op_ids, advice, fix.cuts_outputs)
