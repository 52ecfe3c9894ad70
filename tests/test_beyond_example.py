"""`matches` looks beyond the example: other values, other sizes, and a second call."""

import sys
import time

import numpy
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult
from executorch.runtime import Runtime
from support import Apply, case, explore, line_of
from torch import nn
from torch.export import Dim

import explorer
from explorer.measure import generated_inputs

pytestmark = pytest.mark.usefixtures("shared_children")
EDGE, HERE = ops.edge.aten, sys.modules[__name__]


def claim(run, name):
    return run.claims.set_index("claim").loc[name]


def in_runtime(path, *inputs):
    program = Runtime.get().load_program(path)
    return program.load_method("forward").execute(list(inputs))[0].clone()


class Swap(ExportPass):
    """A faulty pass, which calls `new` with the first `count` arguments of each `old`."""

    def __init__(self, old, new, count=1):
        super().__init__()
        self.old, self.new, self.count = old, new, count

    def call_operator(self, op, args, kwargs, meta):
        if op == self.old:
            return super().call_operator(self.new, args[: self.count], {}, meta)
        return super().call_operator(op, args, kwargs, meta)


def faulty(model, args, swap, **more):
    return explore(model, args, "verify", backend="portable", transform_passes=[swap], **more)


@pytest.mark.both_pairs
def test_a_fault_that_the_example_hides_is_found_and_its_input_can_be_had(tmp_path):
    model, no_cap = nn.ReLU6(), Swap(EDGE.hardtanh.default, EDGE.relu.default)
    x = torch.linspace(-1, 1, 64)
    run = faulty(model, x, no_cap, pte=tmp_path / "m.pte")
    assert in_runtime(tmp_path / "m.pte", x).equal(model(x))
    assert claim(run, "matches").status == "no"
    assert "made up" in run.failure.message
    assert "an input that the explorer made up" in repr(run).splitlines()[0]
    assert run.failure.op == "aten.relu.default"
    for each in (run, explorer.load(run.save(tmp_path / "r.etrun"))):
        (given,) = each.generated_input().values()
        assert not in_runtime(tmp_path / "m.pte", given).equal(model(given))
    with pytest.raises(ValueError, match="has no generated input 99"):
        run.generated_input(99)


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_outputs_of_zero_or_nan_prove_nothing(fill):
    x, swap = torch.full((2, 8), fill), Swap(EDGE.tanh.default, EDGE.relu.default)
    alone = faulty(nn.Tanh(), x, swap, generated_inputs=0)
    assert claim(alone, "matches").status == "unchecked"
    assert "proves nothing" in claim(alone, "matches").detail
    assert alone.generated_inputs.empty
    assert claim(faulty(nn.Tanh(), x, swap, search_seconds=0), "matches").status == "no"


def test_a_mask_that_hides_nothing_in_the_example_is_given_padding():
    model = Apply(lambda x, mask: x * mask)
    ignores_it = Swap(EDGE.mul.Tensor, EDGE.alias_copy.default)
    run = faulty(model, (torch.randn(2, 6), torch.ones(2, 6).long()), ignores_it, search_seconds=0)
    mask = run.generated_input()["inputs_1"]
    assert (mask.min(), mask.max()) == (0, 1)
    assert mask.equal(mask.sort(descending=True).values)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9])
def test_rows_that_are_masked_whole_excuse_no_fault(fill):
    def attend(x, mask):
        x = torch.where(mask[..., None], x, -x)
        scores = torch.where(mask[:, None] & mask[..., None], 0, fill)
        return nn.functional.scaled_dot_product_attention(x, x, x, scores)

    class IgnoresTheFirstMask(ExportPass):
        is_done = False

        def call_operator(self, op, args, kwargs, meta):
            if op == EDGE.where.self and not self.is_done:
                self.is_done = True
                return args[1]
            return super().call_operator(op, args, kwargs, meta)

    args = (torch.randn(3, 5, 8), torch.ones(3, 5, dtype=torch.bool))
    run = faulty(Apply(attend), args, IgnoresTheFirstMask(), search_seconds=0)
    assert run.numerics.ok.tolist() == [True, False]


def test_an_input_that_eager_refuses_or_turns_into_nan_is_not_held_against_the_program():
    class Checked(nn.Module):
        def forward(self, x, ids):
            return x.log() + torch.eye(1)[ids, 0]

    run = explore(Checked(), (torch.rand(4) + 1, torch.zeros(4).long()), "verify")
    assert claim(run, "matches").status == "yes"
    assert run.generated_inputs.ok.tolist() == [True] * 3
    assert all(run.generated_input(number)["x"].min() > 0 for number in (1, 2, 3))


def test_a_dynamic_axis_is_tried_at_its_ends_and_between():
    model, shapes = nn.Conv1d(2, 2, 5), ({2: Dim.AUTO(max=40)},)
    run = explore(model, torch.randn(1, 2, 12), "verify", dynamic_shapes=shapes)
    results = run.generated_inputs.set_index("purpose").ok
    lengths = {int(name.split()[-1]): ok for name, ok in results.items() if "shape" in name}
    assert (lengths[1], lengths[5], lengths[40]) == (None, True, True)
    assert any(ok for length, ok in lengths.items() if 12 < length < 40)
    assert claim(run, "matches").status == "yes"
    assert "input.shape[2] also at 5," in claim(run, "matches").detail
    assert "size_guard" not in set(run.findings.kind)


def test_a_size_with_no_room_is_left_out_and_the_claim_says_so(monkeypatch):
    monkeypatch.setattr(generated_inputs, "_BYTES_AN_ELEMENT", 2**40 // 500)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("", (), {"available": 2**40}))
    run = explore(nn.Tanh(), torch.randn(4), "verify", dynamic_shapes=({0: Dim("n", max=4096)},))
    assert "input.shape[0] also at 1 and 256" in claim(run, "matches").detail
    assert "input.shape[0] = 4096" in claim(run, "matches").detail


class Branching(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.test, self.linear = test, nn.Linear(3, 3)

    def forward(self, x):
        x = self.linear(x)
        return x.relu() if self.test(x.shape[0]) else -x


class Short(nn.Module):
    def forward(self, x):
        return x.relu() if x.shape[0] > 8 else -x  # the branch


@pytest.mark.parametrize(
    ("test", "more", "served"),
    [
        (lambda n: n > 8, {}, "9 to 32"),
        (lambda n: n < 20, {"strict": True}, "2 to 19"),
        (lambda n: n % 4 == 0, {"backend": "vulkan"}, "4, 8, 12, 16 and 4 more"),
        (lambda n: n > 8, {"quantize": "int8_dynamic"}, "9 to 32"),
    ],
)
def test_a_branch_on_the_length_is_found_from_its_guard(test, more, served):
    shapes = ({0: Dim.DYNAMIC(min=2, max=32)},)
    run = explore(Branching(test), torch.randn(12, 3), "verify", dynamic_shapes=shapes, **more)
    assert (run.failure.cause, run.failure.line) == ("size_guard", line_of(HERE, "self.test(x"))
    assert f"only for these sizes of `x.shape[0]`: {served}." in run.findings.message[0]
    assert not test(len(run.generated_input()["x"]))


@pytest.mark.both_pairs
def test_int_of_a_size_is_wrong_with_no_check_input_and_its_cure_is_right(tmp_path):
    module = case("int_of_size")
    model, args, shapes = module.build()
    run = explore(model, args, "verify", dynamic_shapes=shapes, pte=tmp_path / "m.pte")
    assert run.failure.line == line_of(module, "else int(")
    assert ": 16 and 17." in run.failure.explanation
    assert "size // 2" in run.findings.advice[0]
    assert "Outputs: wrong (shape [1, 2, 4, 8] where" in repr(run)
    for width in (15, 16, 17, 18):
        x = torch.randn(1, 2, 4, width)
        assert (in_runtime(tmp_path / "m.pte", x).shape == model(x).shape) == (width in (16, 17))
    model, args, shapes = module.build_fixed()
    cured = explore(model, args, "verify", dynamic_shapes=shapes)
    assert claim(cured, "matches").status == "yes"


def test_with_no_model_to_try_a_guard_is_a_warning_and_matches_is_unchecked(tmp_path):
    module = case("int_of_size")
    model, args, shapes = module.build()
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    for given, line in ((program, line_of(module, "else int(")), (tmp_path / "m.pt2", None)):
        run = explore(given, until="verify")
        found = run.findings.query("kind == 'size_guard'").iloc[0]
        assert "`x.shape[3]`: 16 and 17" in found.message
        assert line is None or found.line == line
        assert claim(run, "matches").status == "unchecked"


def test_a_guard_that_no_declared_size_breaks_is_no_finding():
    shapes = ({0: Dim.DYNAMIC(min=9, max=32)},)
    run = explore(Short(), torch.randn(12, 3), "verify", dynamic_shapes=shapes)
    assert claim(run, "matches").status == "yes"
    assert "size_guard" not in set(run.findings.kind)


def test_a_guard_and_a_missing_maximum_are_findings_before_anything_runs():
    run = explore(Short(), torch.randn(12, 3), "emit", dynamic_shapes=({0: Dim.AUTO},))
    found = run.findings.set_index("kind")
    assert found.line["size_guard"] == line_of(HERE, "# the branch")
    assert ": 9 to 12" in found.message["size_guard"]
    assert "`x.shape[0]` over 12" in found.message["axis_capped"]


def test_state_in_a_closure_shows_on_a_second_call():
    calls = []

    def warms_up(x):
        if not torch.compiler.is_exporting():
            calls.append(x)
        return x.sin() * (2 if len(calls) > 1 else 1)

    run = explore(Apply(warms_up), torch.randn(4), "verify")
    assert claim(run, "state").status == "no"
    assert "such as a global" in run.failure.message
    steady = explore(nn.Tanh(), torch.randn(4), "verify")
    assert "a second call" in claim(steady, "matches").detail
    assert "state" not in set(steady.claims.claim)


def test_a_bare_file_is_called_twice_too(tmp_path):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    explore(Counting(), torch.randn(4), pte=tmp_path / "m.pte")
    run = explore(tmp_path / "m.pte", torch.randn(4), "verify", reference=Counting())
    assert claim(run, "state").status == "no"


def test_a_nan_that_the_model_discards_excuses_no_fault():
    model = Apply(lambda x: torch.where(x > 0, x.log(), 0) + nn.functional.relu6(x))
    no_cap = Swap(EDGE.hardtanh.default, EDGE.relu.default)
    run = faulty(model, torch.linspace(-1, 1, 64), no_cap, search_seconds=0)
    assert claim(run, "matches").status == "no"


def test_a_failure_on_a_generated_input_is_reduced_with_that_input():
    model, no_cap = nn.Sequential(nn.ReLU6(), nn.Softplus()), CapIsLost()
    x = torch.linspace(-1, 1, 64)
    found = explorer.reduce(model, x, backend="portable", transform_passes=[no_cap], progress=False)
    assert list(found.original.reduction.op) == ["aten.hardtanh.default"]
    assert found.confirmed


class CapIsLost(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        if op == ops.edge.aten.hardtanh.default:
            op, args = ops.edge.aten.relu.default, args[:1]
        return super().call_operator(op, args, kwargs, meta)


class Pairs(nn.Module):
    def forward(self, x):
        x = nn.functional.normalize(x, dim=-1)
        scores = (x @ x.T).flatten()
        best = scores.topk(20)[1]
        return best, torch.arange(36.0)[best]


class OneBitOff(ExportPass):
    """A kernel that is as right as any: it differs in the last bits."""

    def call_operator(self, op, args, kwargs, meta):
        result = super().call_operator(op, args, kwargs, meta)
        if op != EDGE.sigmoid.default:
            return result
        return super().call_operator(EDGE.mul.Scalar, (result, 1 + 1e-6), {}, meta)


def pixels(x):
    scaled = x.sigmoid() * 255
    return scaled.to(torch.uint8), scaled.round() / 255


def test_rounding_edges_and_ties_are_not_wrong_with_the_model_or_as_a_file(tmp_path):
    torch.manual_seed(0)
    pte = tmp_path / "m.pte"
    for model, x in ((Apply(pixels), torch.randn(256, 256)), (Pairs(), torch.randn(6, 32))):
        run = explore(model, x, "verify", transform_passes=[OneBitOff()], pte=pte)
        assert not in_runtime(pte, x).equal(model(x)[0])
        for each in (run, explore(pte, x, "verify", reference=model)):
            assert each.failure is None
            assert each.numerics.detail.str.contains("a rounding edge|a tie").any()


def test_an_integer_that_is_off_away_from_any_edge_is_wrong():
    model = Apply(lambda x: (x.sigmoid() * 255).round().long())
    run = faulty(model, torch.randn(64), Swap(EDGE.round.default, EDGE.floor.default))
    assert (run.failure.kind, run.failure.op) == ("wrong_numbers", "aten.floor.default")


def test_a_uint16_input_runs():
    x = torch.tensor([[1, 60000], [2, 3]], dtype=torch.uint16)
    run = explore(Apply(lambda x: x[:1]), x, "verify", backend="portable")
    assert run.claims.status[:3].tolist() == ["yes"] * 3


def test_a_numpy_input_is_a_wrong_call(tmp_path):
    array, pte = numpy.ones((2, 8), "f"), tmp_path / "m.pte"
    explore(nn.Tanh(), torch.ones(2, 8), pte=pte)
    for model, args, checks in ((nn.Tanh(), torch.ones(2, 8), [(array,)]), (pte, (array,), [])):
        with pytest.raises(TypeError, match=r"NumPy array; convert it with torch\.from_numpy"):
            explore(model, args, "verify", check_inputs=checks)


def test_a_file_that_cannot_load_is_not_blamed_on_its_inputs(tmp_path):
    config = ExecutorchBackendConfig(external_constants=True)
    for width in (8, 2):
        (folder := tmp_path / str(width)).mkdir()
        linear, pte = nn.Linear(8, width), folder / "m.pte"
        explore(linear, torch.ones(1, 8), backend="portable", backend_config=config, pte=pte)
    (other,) = (tmp_path / "2").glob("*.ptd")
    run = explore(tmp_path / "8/m.pte", until="verify", data=other)
    assert (claim(run, "runs").status, run.failure.step) == ("no", "load")
    assert other.name in run.findings.message[0]


def test_a_watched_program_gets_the_kernels_that_its_script_did_not_import():
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, quantize_

    model = nn.Sequential(nn.Embedding(100, 64)).eval()
    with explorer.watch(until="verify", progress=False) as watched:
        quantize_(model, IntxWeightOnlyConfig(torch.int8, PerAxis(0)), lambda m, _: m is model[0])
        edge = to_edge_transform_and_lower(torch.export.export(model, (torch.tensor([[1, 7]]),)))
        edge.to_executorch(ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))
    assert watched.run.claims.status[:3].tolist() == ["yes"] * 3


def test_an_output_that_last_logits_cuts_is_named_in_the_claim_and_the_comparison():
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000))
    before, after = (
        explore(model, torch.arange(8)[None], "verify", fixes=each)
        for each in ([], ["last_logits"])
    )
    verdict = explorer.compare(before, after).verdict
    for text in (repr(after).splitlines()[0], claim(after, "matches").detail, verdict):
        assert "only the last position of output 0: [1, 1, 1000], not [1, 8, 1000]" in text


class Encoding(nn.Module):
    """Writes a cache, or reads all but the first row of it."""

    def __init__(self, shared, writes):
        super().__init__()
        self.shared, self.writes = shared, writes

    def forward(self, x):
        if not self.writes:
            return self.shared.head(x + self.shared.cache[1:])
        self.shared.cache.copy_(self.shared.project(x))
        return x.sum()


def test_quantised_methods_that_share_state_keep_their_own_weights_and_row_scales():
    torch.manual_seed(0)
    shared = nn.ModuleDict({"project": nn.Linear(32, 32), "head": nn.Linear(32, 32)})
    shared.requires_grad_(False).register_buffer("cache", torch.zeros(8, 32))
    x, query = torch.randn(8, 32), torch.randn(7, 32) / 10
    x[0] *= 1000
    programs = {
        name: torch.export.export(Encoding(shared, name == "encode"), (given,))
        for name, given in (("encode", x), ("decode", query))
    }
    steps = [explorer.Step((x,), method="encode"), explorer.Step((query,), method="decode")]
    run = explore(
        programs, until="verify", quantize="int8_dynamic", fixes=["share_state"], calls=steps
    )
    assert claim(run, "state").status == "yes"
    assert run.numerics.query("step == 1").sqnr_db.min() > 30


def test_methods_are_loaded_as_an_app_loads_them():
    class Total(nn.Module):
        def __init__(self, total, adds):
            super().__init__()
            self.adds = adds
            self.register_buffer("total", total)

        def forward(self, x):
            if self.adds:
                self.total.add_(x)
                return x * 1.5
            return torch.where(x > 0, self.total.abs(), x)

    total = torch.full((4,), 5.0)
    programs = {
        name: torch.export.export(Total(total, name == "add"), (torch.ones(4),))
        for name in ("add", "read")
    }
    fixes = ["share_state", "init_buffers"]
    run = explore(programs, until="verify", backend="portable", fixes=fixes)
    assert (claim(run, "state").status, run.failure.cause) == ("no", "state_reset")
    assert "Load every method before" in run.findings.advice[0]


def test_the_search_for_a_wrong_op_stops_when_its_time_is_up():
    def fuse(graph_module):
        for node in graph_module.graph.nodes:
            if node.target == EDGE.sin.default and len(node.users) == 1:
                node.target = EDGE.cos.default
        if len(graph_module.graph.output_node().all_input_nodes) > 1:
            time.sleep(3)
        return PassResult(graph_module, True)

    config = ExecutorchBackendConfig(passes=[fuse])
    model = Apply(lambda x: x.sin().neg().exp())
    run = explore(
        model, torch.rand(5), "verify", backend="portable", backend_config=config, search_seconds=3
    )
    assert "ran out of time" in run.failure.message
    assert run.failure.op is None
