"""Flags reach the arguments of the same names, and `operators` prints CMake's."""

import dataclasses
import shlex
import sys

import pytest
from records import Lowered

import explorer
from explorer.cli import main
from explorer.errors import WrongValue
from explorer.record.program import Instruction

FLAGS = "--timeout 900 --threads 2 --tolerance 1e-2 0 --generated-inputs 0 --min-metric -0.5"
ARGUMENTS = {
    "timeout": 900,
    "threads": 2,
    "tolerance": (0.01, 0),
    "generated_inputs": 0,
    "min_metric": -0.5,
}
MODEL = "def build(): return object(), ()\ndef own(a, b): return 7\n"


@pytest.fixture
def given(tmp_path, monkeypatch):
    """Returns the keywords that a command line gives to the function behind it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "m.py").write_text(MODEL)
    found = []

    def noting(*_, **keywords):
        found.append(keywords)
        raise WrongValue("far enough")

    for name in ("cli.targets.explore", "api.optimizing.optimize", "api.reducing.reduce"):
        monkeypatch.setattr(f"explorer.{name}", noting)
    monkeypatch.setattr("explorer.api.watching.watch", noting)

    def of(line):
        assert main(line.split()) == 2
        return found.pop()

    return of


@pytest.mark.parametrize(
    "line",
    ["report {} m.pt2", "report {} m.pte", "check {} m.pt2", "compare {} m.pt2 m.pt2",
     "optimize {} m.pt2", "reduce {} m.pt2", "watch {} m.py"],
)  # fmt: skip
def test_a_setting_is_passed_on_only_when_it_is_given(given, line):
    assert given(line.format(FLAGS)).items() >= ARGUMENTS.items()
    assert not given(line.format("")).keys() & ARGUMENTS.keys()


def test_report_takes_the_programs_path_and_how_to_time_it(given, tmp_path):
    found = given("report m.pt2 --pte m.pte --no-profile --contenders portable")
    assert found["pte"] == tmp_path / "m.pte"
    assert (found["profile"], found["contenders"]) == (False, ("portable",))


def test_a_metric_is_a_function_of_the_targets_or_else_a_name(given, tmp_path):
    for line in ("report {} m.py", "report {} m.pt2", "watch {} m.py"):
        assert given(line.format("--metric top1"))["metric"] == "top1"
        assert given(line.format("--metric m.py:own"))["metric"](0, 0) == 7
    (tmp_path / "m.py").write_text(f"{MODEL}top1 = own")
    assert given("report m.py --metric top1")["metric"](0, 0) == 7


@pytest.mark.parametrize(
    "flag", ["--timeout 5", "--generated-inputs 0", "--pte m", "--min-metric 0"]
)
def test_a_flag_that_cannot_change_a_saved_run_is_refused(tmp_path, monkeypatch, capsys, flag):
    monkeypatch.chdir(tmp_path)
    assert main(["report", Lowered().saved("r.etrun"), *flag.split()]) == 2
    assert f"{flag.split()[0]} cannot change a saved run" in capsys.readouterr().err


def test_watch_names_an_argument_that_it_does_not_take():
    with pytest.raises(ValueError, match="Did you mean 'threads'"):
        explorer.watch(threds=1)
    with pytest.raises(ValueError, match="unknown argument of watch: 'always_ranks'"):
        explorer.watch(always_ranks=False)


@pytest.mark.parametrize(
    ("kernels", "libraries", "words"),
    [
        (["aten::add.out", "executorch_prim::add.Scalar"], [], "XnnpackBackend"),
        (["aten::linear.out"], ["OPTIMIZED"], ""),
        (["quantized_decomposed::embedding_4bit.out"], ["QUANTIZED"], ""),
        (["llama::custom_sdpa.out"], ["LLM", "OPTIMIZED"], "custom_ops"),
        (["mine::blur.out"], [], "registers mine::blur.out"),
        ([], [], "calls no kernel"),
    ],
)
def test_a_selective_build_gets_its_libraries_and_room_for_them(
    tmp_path, capsys, kernels, libraries, words
):
    lowered = Lowered("emit")
    calls = (
        Instruction("forward", at, name, (0,), kind="kernel") for at, name in enumerate(kernels)
    )
    lowered.set(program=dataclasses.replace(lowered.record.program, instructions=tuple(calls)))
    path = lowered.saved(tmp_path / "r.etrun")
    assert main(["operators", path, "--cmake"]) == 0
    printed = capsys.readouterr()
    flags = dict(each.removeprefix("-D").split("=") for each in shlex.split(printed.out))
    listed = flags.pop("EXECUTORCH_SELECT_OPS_LIST")
    assert listed == (",".join(kernels) or "aten::sym_size.int")
    assert int(flags.pop("MAX_KERNEL_NUM")) > 300
    assert flags == {f"EXECUTORCH_BUILD_KERNELS_{name}": "ON" for name in libraries}
    assert words in printed.err
    assert main(["operators", path]) == 0
    printed = capsys.readouterr()
    assert (printed.out, "-DMAX_KERNEL_NUM" in printed.err) == (f"{listed}\n", True)
