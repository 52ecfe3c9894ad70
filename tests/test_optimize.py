"""`optimize` keeps what proves a gain. Programs really run, and a model gives their times."""

import concurrent.futures
import dataclasses
import json
import sys

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.schema import KernelCall
from support import QUICK, Apply, case, find, pasted
from torch import nn

import explorer
from explorer.cli import main
from explorer.devices.host.device import HostDevice
from explorer.measure import etdump
from explorer.pipeline.experiment import Experiment
from explorer.recipe.fixes.expand_powers import ExpandPowers
from explorer.recipe.fixes.fold_constants import FoldConstants

pytestmark = pytest.mark.usefixtures("shared_children", "modelled_times")


@pytest.fixture(scope="module")
def modelled_times():
    """Each kernel outside a delegate takes a millisecond, and so does each megabyte of the file."""
    time_in_turn, host_profiles = HostDevice.time_in_turn, etdump.host_profiles

    def ms(program):
        data = program.files.path.read_bytes()
        plans = deserialize_pte_binary(data).program.execution_plan
        calls = (each.instr_args for plan in plans for each in plan.chains[0].instructions)
        return 1 + sum(isinstance(each, KernelCall) for each in calls) + len(data) / 1e6

    def timed(device, programs, calls, seconds):
        measured = time_in_turn(device, programs, calls, 0)
        assert all(each > 0 for rounds in measured for one in rounds for each in one)
        return [
            [[ms(program)] * len(calls)] * len(rounds)
            for program, rounds in zip(programs, measured, strict=True)
        ]

    def profiled(*arguments):
        for profile in host_profiles(*arguments):
            events = tuple(
                dataclasses.replace(each, ms=1.0 if each.kind == "op" else 0.01)
                for each in profile.events
            )
            total = sum(each.ms for each in events)
            yield dataclasses.replace(profile, events=events, total_ms=total)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostDevice, "time_in_turn", timed)
        patch.setattr(etdump, "host_profiles", profiled)
        yield


def wasteful():
    """Each call works on a constant, and takes a cube."""
    torch.manual_seed(0)
    model = Apply(lambda held, x: (x + held.weight.sinh().erf()) ** 3.0, nn.Embedding(200, 200))
    return model, (torch.randn(200, 200),)


def cube():
    return Apply(lambda x: x.sigmoid() ** 3.0), (torch.randn(400, 400),)


def outcomes(result):
    return [(", ".join(row.added), row.outcome) for row in result.trials.itertuples()]


@pytest.fixture(scope="module")
def optimized(shared_children, modelled_times, tmp_path_factory):
    pte = tmp_path_factory.mktemp("optimized") / "m.pte"
    return explorer.optimize(*wasteful(), pte=pte, threads=1, **QUICK), pte


@pytest.mark.both_pairs
def test_it_keeps_each_fix_that_gains_and_its_code_makes_the_same_file(optimized):
    result, pte = optimized
    assert outcomes(result)[:3] == [
        ("", "baseline"),
        ("expand_powers, fold_constants", "kept"),
        ("", "slower"),
    ]
    assert result.trials.dropped[2] == ["expand_powers"]
    assert "without expand_powers" in repr(result)
    assert result.best.numerics.ok.all()
    assert result.best.ops.backend.notna().all()
    assert "faster" in result.verdict
    assert pasted(result.script(), torch.export.export(*wasteful())) == pte.read_bytes()


def test_the_report_gives_the_verdict_and_the_fixes(optimized, show):
    result, _ = optimized
    text = show(result).inner_text(".etx")
    assert result.verdict in text
    assert "without expand_powers" in text


def test_a_rewrite_that_costs_time_is_dropped_from_those_tried_together(monkeypatch):
    replacement = ExpandPowers.replacement

    def with_two_kernels(self, node):
        flipped = self.add(node, exir_ops.edge.aten.flip.default, replacement(self, node), [0])
        return self.add(node, exir_ops.edge.aten.flip.default, flipped, [0])

    monkeypatch.setattr(ExpandPowers, "replacement", with_two_kernels)
    result = explorer.optimize(*wasteful(), **QUICK)
    assert [each for _, each in outcomes(result)[:3]] == ["baseline", "kept", "kept"]
    assert result.best.info["fixes"] == ("fold_constants",)


def test_a_fix_that_makes_it_wrong_is_dropped(monkeypatch):
    monkeypatch.setattr(ExpandPowers, "replacement", lambda _, node: node.args[0])
    result = explorer.optimize(*cube(), **QUICK)
    assert outcomes(result) == [("", "baseline"), ("expand_powers", "wrong")]
    assert result.best is result.baseline
    assert result.verdict.startswith("Nothing helped")


def test_a_fix_that_failed_is_tried_again_after_another_is_kept(monkeypatch):
    fold, calls = FoldConstants.call, []

    def unless_there_is_a_power(self, program):
        calls.append(1)
        assert len(calls) > 1
        assert "pow" not in str(program.graph)
        return fold(self, program)

    monkeypatch.setattr(FoldConstants, "call", unless_there_is_a_power)
    assert outcomes(explorer.optimize(*wasteful(), **QUICK))[1:] == [
        ("expand_powers, fold_constants", "failed"),
        ("fold_constants", "failed"),
        ("expand_powers", "kept"),
        ("fold_constants", "kept"),
    ]


def test_it_cures_a_model_that_is_wrong_as_it_comes():
    result = explorer.optimize(*case("conv_softmax_wrong_axis").build()[:2], **QUICK)
    assert result.baseline.failure.kind == "wrong_numbers"
    assert result.best.failure is None
    assert "no longer fails" in result.verdict


def test_with_no_right_program_there_is_no_best_and_no_file(tmp_path):
    model, args, shapes = case("lstm_dynamic_length").build()
    result = explorer.optimize(model, args, dynamic_shapes=shapes, pte=tmp_path / "m.pte", **QUICK)
    assert result.best is None
    assert not (tmp_path / "m.pte").exists()
    with pytest.raises(ValueError, match="no program"):
        result.script()


def test_ctrl_c_keeps_the_best_so_far(monkeypatch, tmp_path):
    fold = FoldConstants.call

    def interrupt(self, program):
        if "pow" in str(program.graph):
            raise KeyboardInterrupt
        return fold(self, program)

    monkeypatch.setattr(FoldConstants, "call", interrupt)
    model, args = wasteful()
    result = explorer.optimize(model, args, pte=tmp_path / "m.pte", **QUICK)
    assert result.best.info["fixes"] == ("expand_powers", "fold_constants")
    assert result.verdict.endswith("The search was interrupted.")
    program = torch.export.export(model, args)
    assert pasted(result.script(), program) == (tmp_path / "m.pte").read_bytes()


def test_on_vulkan_it_goes_by_ops_and_says_so():
    result = explorer.optimize(*case("weight_norm_conv").build()[:2], backend="vulkan", **QUICK)
    assert result.best.info["fixes"] == ("fold_constants",)
    assert result.trials.median_ms.isna().all()
    assert "nothing was verified or timed" in result.verdict


def test_with_a_least_sqnr_it_quantises_a_product_with_a_stored_matrix():
    torch.manual_seed(0)
    model = Apply(lambda held, x: torch.addmm(held.bias, x, held.weight), nn.Linear(1024, 1024))
    result = explorer.optimize(model, (torch.randn(16, 1024),), min_sqnr_db=30, threads=1, **QUICK)
    assert {"products_as_linear", "quantize:int8_dynamic"} <= set(result.best.info["fixes"])
    best = result.trials.iloc[result.runs.index(result.best)]
    assert best.sqnr_db >= 30
    assert best.file_bytes < result.trials.file_bytes[0] / 3
    assert best.file_bytes in [x for trace in result.plot().data for x in trace.x]
    assert best.sqnr_db in [x for trace in result.plot("sqnr_db").data for x in trace.x]


@pytest.mark.slow
def test_candidates_can_be_lowered_on_an_executor(monkeypatch, tmp_path):
    lowered_here, run = [], Experiment.run

    def noting(experiment, recipe, *rest):
        lowered_here.append(recipe.fixes)
        return run(experiment, recipe, *rest)

    monkeypatch.setattr(Experiment, "run", noting)
    model, args = cube()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = explorer.optimize(model, args, executor=pool, pte=tmp_path / "m.pte", **QUICK)
    assert outcomes(result)[1] == ("expand_powers", "kept")
    assert lowered_here == [()]
    program = torch.export.export(model, args)
    assert pasted(result.script(), program) == (tmp_path / "m.pte").read_bytes()


def test_the_button_leaves_the_best_fixes_on():
    live = explorer.Explorer(*cube(), **QUICK)
    find(live, "Optimise").click()
    assert live.run.info["fixes"] == ("expand_powers",)
    assert live.start("tag").ops.backend.notna().all()


def test_the_command_stops_at_its_budget_and_writes_what_it_has(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--budget", "0", "--pte", "m.pte", "--script", "lower.py", "--json"]
    assert main(["optimize", f"{case('weight_norm_conv').__file__}:build", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["verdict"] == "No fix was tried. The time budget ran out first."
    program = torch.export.export(*case("weight_norm_conv").build()[:2])
    assert pasted((tmp_path / "lower.py").read_text(), program) == (tmp_path / "m.pte").read_bytes()
    assert (tmp_path / "optimized.html").exists()


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"budget_seconds": "1m"}, "seconds"),
        ({"budget_seconds": -1}, "seconds"),
        ({"until": "tag"}, "until"),
    ],
)
def test_a_wrong_argument_is_refused(wrong, words):
    with pytest.raises(ValueError, match=words):
        explorer.optimize(*cube(), **wrong)
