"""Flags reach the arguments of the same names, and `operators` prints CMake's."""

import dataclasses
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import get_args

import pytest
from records import Lowered

from explorer.arguments.declared import flags_of
from explorer.arguments.schema import Command
from explorer.cli import main
from explorer.errors import WrongValue
from explorer.record.program import Instruction

MODEL = "def build(): return object(), ()\ndef own(*_): return 7\n"
LINES = {
    "demo": "demo {}",
    "report": "report {} m.pt2",
    "compare": "compare {} m.pt2 m.pt2",
    "check": "check {} m.pt2",
    "optimize": "optimize {} m.pt2",
    "reduce": "reduce {} m.pt2",
    "operators": "operators {} m.pt2",
    "watch": "watch {} m.py",
}
# Words to type after a flag, and the value that they stand for: by name, or else by placeholder.
SAMPLES = {
    "NATS": ("0.5", 0.5),
    "backend": ("vulkan+xnnpack", ["vulkan", "xnnpack"]),
    "contenders": ("portable", ("portable",)),
    "data": ("w.ptd", ("w.ptd",)),
    "until": ("Tag", "tag"),
    "DEVICE": ("SSH://pi@board", "ssh://pi@board"),
    "runner": (__file__, Path(__file__)),
    "libraries": (__file__, (Path(__file__),)),
    "SECONDS": ("900", 900),
    "N": ("2", 2),
    "X": ("-0.5", -0.5),
    "DB": ("12dB", 12),
    "F": ("m.py:own", 7),
    "FIX": ("no_grad", ("no_grad",)),
    "NAME": ("SomePass", ("SomePass",)),
    "SCHEME": ("int8", "int8"),
    "TEXT": ("mine", "mine"),
    ("RTOL", "ATOL"): ("1e-2 0", (0.01, 0)),
}


@pytest.fixture
def given(tmp_path, monkeypatch):
    """Returns the keywords that a command line gives to the function behind it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "m.py").write_text(MODEL)
    # The real sample would import torch.
    monkeypatch.setitem(sys.modules, "explorer.samples", ModuleType("explorer.samples"))
    sys.modules["explorer.samples"].slow_vocoder = lambda: (object(), ())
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


def sample(argument, folder):
    if argument.flag.form == "switch":
        return "", True
    if argument.flag.form == "assignments":
        return "size=4", {"size": 4}
    if argument.name == "text":
        (folder / "own.txt").write_text("My own words.")
        return "own.txt", "My own words."
    if argument.name == "pte":
        return "out.pte", folder / "out.pte"
    return SAMPLES.get(argument.name) or SAMPLES[argument.flag.metavar]


@pytest.mark.parametrize("command", LINES)
def test_each_flag_reaches_its_argument(given, tmp_path, command):
    assert flags_of(command)
    for argument in flags_of(command):
        words, expected = sample(argument, tmp_path)
        line = LINES[command]
        if argument.name in ("args", "data"):
            line = line.replace(".pt2", ".pte")
        for flag in argument.flag_names:
            found = given(line.format(f"{flag} {words}"))[argument.name]
            assert (found() if argument.name == "metric" else found) == expected, flag


@pytest.mark.parametrize("command", LINES)
def test_a_flag_that_is_not_typed_leaves_the_functions_default(given, command):
    own = {"check": {"until": "verify"}, "operators": {"until": "emit"}}
    own["demo"] = {"dynamic_shapes": None}
    assert given(LINES[command].format("")) == own.get(command, {})


@pytest.mark.parametrize(
    ("flag", "name"),
    [("--fix no_grad", "fixes"), ("--option a=1", "options"), ("--skip-pass P", "skip_passes"),
     ("--min-sqnr 9", "min_sqnr_db"), ("--constant-method a=1", "constant_methods"),
     ("--budget 5", "budget_seconds"), ("--no-profile", "profile")],
)  # fmt: skip
def test_the_short_names_of_flags_work(given, flag, name):
    assert list(given(f"optimize m.pt2 {flag}")) == [name]


@pytest.mark.parametrize(
    "line",
    ["reduce m.pt2 --no-profile", "operators m.pt2 --timeout 5", "optimize m.pt2 --until tag",
     "demo --layers=2", "compare a.pt2 b.pt2 --pte m.pte", "watch --backend vulkan m.py"],
)  # fmt: skip
def test_a_command_lacks_the_flags_that_it_has_no_use_for(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "unrecognized arguments" in capsys.readouterr().err


@pytest.mark.parametrize("command", get_args(Command))
def test_each_command_has_its_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    printed = capsys.readouterr().out
    assert all(each.flag_names[0] in printed for each in flags_of(command))
    assert "`" not in printed
    assert "](" not in printed


def test_a_wrong_value_is_refused_before_the_target_is_run(given, tmp_path, capsys):
    (tmp_path / "m.py").write_text("open('ran', 'w')")
    assert main(["report", "m.py", "--timeout", "-1"]) == 2
    assert "timeout must be a positive number" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_options_are_sorted_by_backend_where_there_are_several(given):
    found = given("report m.pt2 --backend vulkan+xnnpack --option vulkan.a=1 --option xnnpack.b=x")
    assert found["options"] == {"vulkan": {"a": 1}, "xnnpack": {"b": "x"}}


def test_each_side_of_a_comparison_gets_the_flags_that_apply_to_it(given):
    flags = "--quantize int8 --calibration own --data w.ptd --threads 2"
    assert given(f"compare m.pte m.py {flags}") == {"data": ("w.ptd",), "threads": 2}
    assert given(f"compare m.py m.pte {flags}") == {
        "quantize": "int8", "calibration": 7, "threads": 2, "dynamic_shapes": None,
    }  # fmt: skip


def test_a_pte_is_run_on_its_references_example_unless_it_has_inputs(given):
    assert given("report m.pte --reference m.py:build")["args"] == ()
    assert given("report m.pte --reference m.py:build --inputs m.py:own")["args"] == 7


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
