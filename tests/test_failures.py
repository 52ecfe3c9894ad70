"""A failure's first finding has its cause, its line and a cure, and the cures work."""

import cProfile
import math
from pathlib import Path

import pytest
import torch
from faults import FAULTS, LENGTH, floats, ints
from support import Apply, case, explore, explore_case, line_of

import explorer

pytestmark = pytest.mark.usefixtures("shared_children")


def first(run):
    return run.findings.iloc[0]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_answered(name):
    fault = FAULTS[name]
    model, args, shapes = fault.build()
    run = explore(model, args, "verify", dynamic_shapes=shapes, **fault.arguments)
    found = first(run)
    assert fault.cause in found.message
    assert fault.cure in found.advice
    if fault.line:
        assert (found.file, found.line) == (fault.function.__code__.co_filename, fault.line)
    assert run.failure.file != __file__
    if run.failure.kind == "error":
        assert run.failure.explanation.rstrip(".") in found.message
        assert run.failure.message in found.evidence


@pytest.mark.parametrize(
    ("name", "cause", "cure", "code"),
    [
        ("dynamic_example_of_one", "example has length 1", "Tried with 2: the model exports", None),
        ("branch_on_value", "depends on the values", "torch.where", "if hint."),
        ("cat_mixed_ints", "`cat` has int32 and int64", "example inputs", "torch.cat"),
        ("dynamic_upsample", "with a dynamic size", "fixed size", "interpolate"),
        ("negative_pad", "non-negative", "slice", ".pad("),
        ("rank7_permute", "XNNPACK holds at most 6", "two steps", "x.view(3, 2, 2"),
        ("linear_batchnorm_rank3", "wrong axis", "a multiply and an add", "self.norm(x)"),
        ("vulkan_div_by_batch", "holds only `sym_size`", "as a tensor", "x / x.shape[0]"),
    ],
)
def test_a_case_is_answered_and_its_cure_works(name, cause, cure, code):
    found = first(explore_case(name, "verify"))
    assert cause in found.message
    assert cure in found.advice
    if code:
        assert found.line == line_of(case(name), code)
    cured = explore_case(name, "verify", build="build_fixed")
    assert cured.failure is None
    assert cured.numerics.ok.all()
    assert not cured.findings.message.str.contains(cause, regex=False).any()


def test_a_runtime_that_does_not_check_its_input_has_the_input_blamed():
    run = explore_case("aoti_other_batch", "verify")
    assert "`x` is float32[5, 8], and was exported as float32[2, 8]" in first(run).message
    assert (run.failure.kind, run.failure.op) == ("input", None)


def test_a_fix_is_offered_only_in_a_form_that_was_seen_to_cure():
    run = explore_case("rank7_permute", "verify")
    fix = first(run).fix
    assert explore_case("rank7_permute", "verify", (fix,)).numerics.ok.all()
    alone = explore_case("rank7_permute", "verify", (fix.partition(",")[0],))
    assert "at most 6" in alone.failure.explanation


def test_a_library_model_is_given_no_line_of_the_script_that_explores_it():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    for strict in (False, True):
        failure = explore(model, (floats(2, 5),), strict=strict).failure
        assert (failure.cause, failure.file) == ("fails_in_eager", None)


def root_as_a_tensor(x):
    return x / torch.full((), x.shape[0], dtype=torch.float32).sqrt()


def bounded(x, count):
    size = count.item()
    torch._check(size >= 0)
    torch._check(size <= 1024)
    return torch.zeros(size) + x.sum()


def checked_selection(x):
    kept = x[x > 0]
    torch._check(kept.shape[0] > 2)
    return kept[:2] if kept.shape[0] > 2 else kept


@pytest.mark.parametrize(
    ("function", "args", "shapes"),
    [
        (root_as_a_tensor, (floats(6),), (LENGTH,)),
        (lambda x: x.new_ones(x.shape[0] * x.shape[0]), (floats(6),), (LENGTH,)),
        (bounded, (floats(8), ints(3)), None),
        (checked_selection, (floats(8).abs(),), None),
        (lambda x, at: x.index_put((at,), x.new_zeros(1)), (floats(4), ints(2)), None),
    ],
)
def test_advice_that_is_not_tried_on_each_model_works(function, args, shapes):
    run = explore(Apply(function), args, "verify", dynamic_shapes=shapes)
    assert run.failure is None


def test_an_example_of_one_is_not_blamed_where_the_model_needs_one():
    model = Apply(lambda x: x.view(3) + 1)
    run = explore(model, (floats(1, 3),), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    assert run.failure.cause == "specialised_axis"


def refuses(message):
    def refuse(graph_module):
        raise RuntimeError(message)

    return explore(Apply(torch.relu), (floats(2),), transform_passes=[refuse], search_seconds=0)


def test_a_message_is_not_cut_before_its_substance():
    assert refuses("These are wrong:\n  a and b\nmore").failure.headline.endswith(": a and b")
    assert "the point" in refuses(f"{'graph ' * 2000}\nthe point").failure.message


def test_upstreams_text_is_one_click_away_and_is_saved(show, tmp_path):
    run = explorer.load(explore_case("cat_mixed_ints", "verify").save(tmp_path / "r.etrun"))
    page = show(run)
    assert "mismatched dtypes" not in page.locator(".etx").inner_text()
    page.get_by_text("The error as it was raised").click()
    page.get_by_text("mismatched dtypes").filter(visible=True).first.wait_for()


@pytest.mark.both_pairs
@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (lambda x: x + 1 if x.sum().item() > 2 else x, "torch.where"),
        (lambda x: x + 1 if x.sum().item() == 2 else x, "torch.where"),
        (lambda x: x * math.exp(2 * x.sum().item()), "Keep it a tensor"),
    ],
)
def test_a_branch_on_a_float_is_told_from_a_use_of_it(function, cure):
    run = explore(Apply(function), (floats(3),), "export", search_seconds=0)
    assert cure in run.failure.suggestion.by_hand


def test_a_bad_index_is_quoted_without_the_runtimes_condition():
    model, x = Apply(lambda x, at: x.gather(0, at)), floats(3)
    given = {"backend": "portable", "search_seconds": 0, "check_inputs": [(x, torch.tensor([7]))]}
    failure = explore(model, (x, torch.tensor([1])), "verify", **given).failure
    assert "“Index is out of bounds" in failure.explanation


def test_an_output_that_cannot_be_flattened_is_explained_under_a_profiler():
    profiler = cProfile.Profile()
    run = profiler.runcall(explore, Apply(lambda x: Path(str(x.shape))), (floats(3),), "export")
    assert run.failure.cause == "not_flattened"
    assert run.gaps.empty
