"""What each fix declares: that it is complete, true of its recipe, and what the manual says."""

import re
from pathlib import Path

import pytest
from records import Lowered

from explorer.analysis.findings.finding import rewrite_for
from explorer.analysis.index import Index
from explorer.backends import registry
from explorer.optimizer import choices
from explorer.recipe import fixes
from explorer.recipe.fixes.fix import RewriteFix
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.recipe import BackendChoice, Recipe
from explorer.record import etrun
from explorer.record.run import FixEffect

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/fixes.md").read_text()


def test_every_file_of_a_fix_is_registered():
    files = {path.stem for path in Path(fixes.__file__).parent.glob("*.py")} - {"__init__", "fix"}
    assert sorted(files) == sorted(k.__module__.rpartition(".")[2] for k in fixes.FIXES.values())


@pytest.mark.parametrize("kind", fixes.FIXES.values())
def test_every_fix_says_itself_whether_it_is_exact(kind):
    assert "exact" in vars(kind)
    assert isinstance(kind(kind.example).exact, bool)


def test_a_fix_that_does_not_say_cannot_be_made():
    class Silent(RewriteFix):
        name = "silent"

    with pytest.raises(TypeError, match="exact"):
        Silent()


def parts_of(recipe):
    return {
        "exported graph": recipe.rewrites,
        "quantisation": recipe.quantizing,
        "edge graph": recipe.extra_passes,
        "partitioning": [(each.backend.name, each.kept_on_cpu) for each in recipe.choices],
        "backend options": [each.options for each in recipe.choices if each.options],
        "emit": (recipe.emit_settings, recipe.emit_passes, recipe.emits_without_grad),
    }


@pytest.mark.parametrize("kind", fixes.FIXES.values())
def test_a_fix_changes_the_parts_of_a_recipe_that_it_declares(kind):
    backends = {"add_backend": "vulkan", "option": "vulkan", "inductor": "aoti"}
    choice = BackendChoice(registry.named(backends.get(kind.name, "xnnpack")))
    plain = Recipe((choice,), quantizing=Quantizing("own"))
    before, after = parts_of(plain), parts_of(kind(kind.example).apply(plain))
    changed = {part for part in before if before[part] != after[part]}
    assert changed == set(kind.changes) - {"outputs"}
    assert not (kind(kind.example).exact and {"outputs", "quantisation"} & set(kind.changes))


def test_the_manuals_table_gives_the_declarations():
    rows = re.findall(r"^\| `(\w+)[:A-Z=]*` \| (.+?) \| (.+?) \| .+ \|$", MANUAL, re.MULTILINE)
    words = {True: "yes", False: "no"}
    assert sorted(rows) == sorted(
        (name, words.get(kind.exact, "by argument"), ", ".join(kind.changes))
        for name, kind in fixes.FIXES.items()
    )


@pytest.mark.parametrize(
    ("spelling", "exact"),
    [
        ("add_backend:xnnpack", True),
        ("add_backend:vulkan", False),
        ("option:enable_bf16=true", True),
        ("option:force_non_static_weights_for_f32_linear=true", True),
        ("option:triton_kernel_mode=OFF", True),
        ("option:force_fp16=true", False),
        ("option:unheard_of=1", False),
        ("inductor:freezing=true", True),
        ("inductor:joint_graph_constant_folding=false", True),
        ("inductor:cpp.enable_unsafe_math_opt_flag=true", False),
    ],
)
def test_the_argument_decides_for_a_backend_or_an_option(spelling, exact):
    assert fixes.parsed(spelling).exact is exact


def test_folding_goes_last_and_the_others_stay_in_their_order():
    given = ("keep_dims", "fold_constants", "quantize:int8", "drop_no_ops")
    assert fixes.in_order(given) == ("keep_dims", "quantize:int8", "drop_no_ops", "fold_constants")


def offering(fix, effect):
    return Lowered("emit", on_cpu=[0]).set(cures={fix: effect}, scripts={"": "", fix: ""}).record


@pytest.mark.parametrize("exact", [True, False])
def test_optimize_tries_a_new_fix_only_if_it_declares_itself_exact(monkeypatch, exact):
    monkeypatch.setitem(fixes.FIXES, "new", type("New", (RewriteFix,), {"exact": exact}))
    assert choices.worth_trying(offering("new", FixEffect((0,), "Advice."))) == ["new"] * exact


@pytest.mark.parametrize("cuts", [True, False])
def test_a_fix_that_cuts_outputs_is_not_offered_as_a_plain_rewrite(cuts):
    record = offering("new", FixEffect((0,), "Advice.", cuts_outputs=cuts))
    assert (rewrite_for(Index(record), [0]) is None) == cuts


def test_a_run_saved_without_that_field_knows_that_last_logits_cuts_outputs(tmp_path):
    record = offering("last_logits", FixEffect((0,), "Advice."))
    reopened = etrun.read(etrun.write(record, tmp_path / "r.etrun"))
    assert reopened.cures["last_logits"].cuts_outputs
