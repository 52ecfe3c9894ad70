"""What an app needs, from records that are built by hand and from saved runs."""

import dataclasses
import json

import pytest
from conftest import SAVED
from records import Lowered

import explorer
from explorer.api.optimizing import Optimization
from explorer.cli import main
from explorer.record.generated import SizeGuard
from explorer.record.graph import Axis, Constant, Input
from explorer.record.measurements import CutOutput
from explorer.record.optimization import Search, Trial
from explorer.record.program import PTE, Arena, FilePart, Instruction
from explorer.record.run import Gap


def with_program(lowered=None, **fields):
    lowered = lowered or Lowered()
    return lowered.set(program=dataclasses.replace(lowered.record.program, **fields))


def calling(*kernels):
    calls = (Instruction("forward", 0, name, (1,), kind="kernel") for name in kernels)
    return with_program(instructions=tuple(calls))


def sharing(stored=()):
    methods = ("forward", "reset")
    buffers = tuple(Constant(m, "cache", "mutated buffer", 8, (), None, True, 0) for m in methods)
    arenas = tuple(Arena(method, 2, 8, shared=True) for method in methods)
    return with_program(arenas=arenas, stored_state=stored).set(constants=buffers)


def in_a_ptd():
    parts = (FilePart(PTE, "program", ("all",), 9), FilePart("w.ptd", "constants", ("w",), 9))
    return with_program(parts=parts)


def rows(lowered, kind):
    table = lowered.run().requirements
    return table[table.kind == kind]


def test_a_run_with_no_program_has_no_requirements():
    assert Lowered("tag").run().requirements.empty


@pytest.mark.parametrize(
    ("kernels", "libraries"),
    [
        (["aten::add.out", "dim_order_ops::_to_dim_order_copy.out"], ["portable_ops_lib"]),
        (["executorch_prim::et_view.default", "aten::sym_size.int", "aten::sym_numel"], []),
        (["aten::add.out", "aten::linear.out"], ["optimized_native_cpu_ops_lib"]),
        (["quantized_decomposed::embedding_byte.out"], ["quantized_ops_lib"]),
        (["llama::custom_sdpa.out", "mine::op.out"], ["custom_ops", "a library of your own"]),
    ],
)
def test_each_kernel_library_has_one_row(kernels, libraries):
    needs = rows(calling(*kernels), "kernels").need
    assert [need.removeprefix("Link ").partition(",")[0] for need in needs] == libraries


def test_a_kernel_that_the_runtime_lacked_is_not_called_portable():
    lowered = calling("aten::sort.values").failed("verify", kind="missing_kernel", op_id=1)
    assert rows(lowered, "kernels").name.tolist() == ["other kernels"]


def test_the_users_libraries_are_listed():
    assert rows(Lowered().set(libraries=("libmine.so",)), "library").name.tolist() == ["libmine.so"]


CUT = CutOutput("last_logits", "forward", 0, (1, 8, 50), (1, 1, 50))
ADDED = {
    "share_state": (sharing, "share_memory_arenas"),
    "init_buffers": (lambda: sharing((("forward", "cache"),)), "Load every method before"),
    "fuse_quantization": (lambda: calling("quantized_decomposed::add.out"), "quantized_ops_lib"),
    "quantize_embeddings": (
        lambda: calling("quantized_decomposed::embedding_byte.dtype_out"),
        "quantized_ops_lib",
    ),
    "keep_on_cpu:aten.relu.default": (lambda: calling("aten::relu.out"), "relu.out"),
    "write_in_place": (lambda: calling("aten::index_put_.out"), "index_put_.out"),
    "add_backend:xnnpack": (Lowered, "xnnpack_backend"),
    "option:external_weights=true": (in_a_ptd, "Ship w.ptd"),
    "option:force_fp16=true": (
        lambda: Lowered().change(
            "partitions", 0, backend_class="VulkanBackend", precision="float16"
        ),
        "supports float16",
    ),
    "last_logits": (lambda: Lowered().set(cut_outputs=(CUT,)), "Expect only the last position"),
}


@pytest.mark.parametrize("fix", ADDED)
def test_what_a_fix_adds_is_on_the_first_screen(fix):
    make, words = ADDED[fix]
    run = make().set(fixes=("fold_constants", fix)).run()
    (row,) = run.requirements.dropna(subset="fix").itertuples()
    assert (row.fix, words in row.need) == (fix, True)
    assert [words in fact.text for fact in run._page().summary.facts if fact.stressed] == [True]
    assert "Nothing needs attention" not in repr(run)
    assert f"because of {fix}: {row.need}." in repr(run)
    assert words in run.to_markdown().replace("`", "")


@pytest.mark.parametrize("fix", sorted(ADDED.keys() - {"last_logits"}))
def test_a_fix_that_was_not_applied_is_not_blamed(fix):
    assert ADDED[fix][0]().set(fixes=("fold_constants",)).run().requirements.fix.isna().all()


def test_state_with_no_stored_start_needs_no_order_of_loading():
    assert rows(sharing(), "load").name.tolist() == ["share_memory_arenas"]
    assert rows(sharing(), "state").name.tolist() == ["zeroed memory"]


def test_a_size_guard_narrows_an_axis_unless_it_is_harmless():
    given = Input("forward", 0, "x", ("s0", 4), "float32", (0, 1), (Axis(0, "s0", 9, 3, 32, 32),))
    guard = SizeGuard("forward", "x.shape[0] > 8", "x.shape[0]", "9 to 32", None, None)
    lowered = Lowered().set(inputs=(given,), size_guards=(guard,))
    (row,) = rows(lowered, "input").itertuples()
    assert row.need == "Pass float32[?, 4]; contiguous; axis 0 is 9 to 32"
    assert "x.shape[0] > 8" in row.detail
    lowered.change("size_guards", 0, outcome="harmless")
    assert rows(lowered, "input").need.item().endswith("3 to 32")


def test_a_comparison_shows_the_requirements_that_changed():
    before = calling("aten::add.out", "aten::pow.out")
    after = with_program(
        sharing(), instructions=calling("aten::add.out").record.program.instructions
    )
    result = explorer.compare(before.run(), after.set(fixes=("share_state",)).run())
    assert result.requirements[["change", "name"]].values.tolist() == [
        ["removed", "portable kernels"],
        ["added", "share_memory_arenas"],
        ["added", "zeroed memory"],
    ]
    assert result.requirements.a[0] == "Link portable_ops_lib, for pow.out"
    assert "share_memory_arenas" in repr(result)
    assert "share_memory_arenas" in result._brief_page().summary.facts[0].text
    assert explorer.compare(after.run(), after.run()).requirements.empty


def test_against_a_run_with_no_program_only_what_a_fix_adds_has_changed():
    fixed = calling("quantized_decomposed::add.out").set(fixes=("fuse_quantization",))
    result = explorer.compare(Lowered("preprocess").failed("emit").run(), fixed.run())
    assert result.requirements.name.tolist() == ["quantised kernels"]


def test_a_search_says_what_its_best_program_adds():
    best = calling("aten::mul.out").set(fixes=("expand_powers",)).record
    trials = (Trial((), Lowered().record, "baseline"), Trial(best.fixes, best, "kept"))
    printed = repr(Optimization(Search(trials, 1, "finished", 1)))
    assert "new for the app: Link portable_ops_lib, for mul.out." in printed


def test_report_as_json_has_the_requirements(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["report", Lowered().saved("r.etrun"), "--json"])
    (row,) = json.loads(capsys.readouterr().out)["requirements"]
    assert (row["name"], row["cmake"]) == ("XnnpackBackend", "-DEXECUTORCH_BUILD_XNNPACK=ON")


@pytest.mark.expects_gaps
@pytest.mark.parametrize("path", sorted(SAVED.glob("*.etrun")), ids=lambda path: path.stem)
def test_a_saved_run_lists_its_backends_and_inputs(path):
    run = explorer.load(path)
    record, table = run._index.record, run.requirements
    if record.program is None:
        assert table.empty
        return
    assert {each.backend_class for each in record.partitions} <= set(table.name)
    assert table[table.kind == "input"].name.tolist() == [each.name for each in record.inputs]


@pytest.mark.expects_gaps
def test_an_older_run_of_a_bare_file_says_what_it_does_not_know(tmp_path):
    lowered = Lowered("emit").with_state().set(is_bare=True)
    lowered.set(gaps=(Gap("emit", "The size of the weights", "a .ptd is missing"),))
    table = explorer.load(lowered.saved(tmp_path / "r.etrun")).requirements.set_index("kind")
    assert table.name["data"] == "a .ptd that was not found"
    assert "saved before that was recorded" in table.detail["state"]
