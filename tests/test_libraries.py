"""`libraries=`, with a stub that registers a kernel and stands in for Vulkan's runtime."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import executorch.exir
import pytest
import torch
from support import QUICK, Apply, explore, statuses

import explorer
from explorer.backends.vulkan import rules

WHEEL = Path(executorch.exir.__file__).parents[1]
X = torch.arange(-4.0, 4.0).view(2, 4)
NEGATE = Apply(torch.neg)
SOFTWARE = "llvmpipe (LLVM 15.0.6, 256 bits)"

_OPS = torch.library.Library("stub", "DEF")
_OPS.define("twice(Tensor x) -> Tensor")
_OPS.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
_OPS.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")


def compiled(path, source, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return compiled(
        tmp_path_factory.mktemp("stub") / "libstub.so",
        Path(__file__).with_name("stub_library.cpp").read_text(),
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        f"-I{WHEEL}/include",
        f"-I{WHEEL}/include/executorch/runtime/core/portable_type/c10",
        f"-L{WHEEL}/lib",
        "-lexecutorch",
    )


def claim(run, name):
    return run.claims.set_index("claim").loc[name]


@pytest.mark.both_pairs
def test_a_library_serves_a_custom_op_and_stays_out_of_this_process(stub):
    model = Apply(lambda x: torch.ops.stub.twice(x))
    run = explore(model, X, "verify", backend="portable", libraries=stub)
    assert claim(run, "matches").status == "yes"
    assert run._index.record.libraries == ("libstub.so",)
    assert "libstub.so" not in Path("/proc/self/maps").read_text()
    without = explore(model, X, "verify", backend="portable", search_seconds=0)
    assert "missing_kernel" in set(without.findings.kind)


def test_a_library_that_does_not_load_says_why_and_is_not_the_models_fault(stub, tmp_path):
    (text := tmp_path / "text.so").write_text("no library" * 20)
    foreign = bytearray(stub.read_bytes())
    foreign[18:20] = (243).to_bytes(2, "little")
    (other := tmp_path / "other.so").write_bytes(foreign)
    lacking = compiled(tmp_path / "lacking.so", "extern int absent; int* uses = &absent;")
    gone = compiled(tmp_path / "libgone.so", "int absent;")
    needing = compiled(tmp_path / "needing.so", "", f"-L{tmp_path}", "-Wl,--no-as-needed", "-lgone")
    gone.unlink()
    explore(NEGATE, X, backend="portable", pte=(pte := tmp_path / "m.pte"))
    for libraries, words in (
        ([text], "text.so does not load: it is not a shared library"),
        ([other], "other.so does not load: it was built for riscv64"),
        ([lacking], "lacking.so does not load: it needs the symbol absent"),
        ([needing], "needing.so does not load: it needs libgone.so, which was not found"),
        # The runtime aborts where a kernel is registered twice.
        ([stub, shutil.copy(stub, tmp_path / "again.so")], "again.so does not load: it stopped"),
    ):
        run = explore(pte, until=None, libraries=libraries)
        assert run.failure is None
        assert statuses(run)["verify"] == "unavailable"
        assert words in claim(run, "runs").detail


@pytest.mark.parametrize("device", [None, "local"])
def test_a_missing_driver_is_told_from_a_missing_backend(stub, device):
    runs = [
        explore(NEGATE, X, "verify", backend="vulkan", libraries=each, device=device)
        for each in ([stub], [])
    ]
    assert [run.failure for run in runs] == [None, None]
    assert "has VulkanBackend, but it found no Vulkan driver" in claim(runs[0], "runs").detail
    assert "was built without VulkanBackend" in claim(runs[1], "runs").detail


@pytest.mark.parametrize("device", [None, "local"])
def test_a_software_driver_is_named_and_nothing_is_timed_on_it(stub, device, monkeypatch, tmp_path):
    monkeypatch.setenv("STUB_DRIVER", SOFTWARE)
    run = explore(NEGATE, X, None, backend="vulkan", libraries=stub, device=device)
    run = explorer.load(run.save(tmp_path / "r.etrun"))
    assert claim(run, "matches").status == "yes"
    assert claim(run, "speed").status == "unchecked"
    for name in ("runs", "speed"):
        assert f"the software driver {SOFTWARE}" in claim(run, name).detail
    assert run.benchmarks.empty


def test_optimize_says_that_it_timed_nothing_on_a_software_driver(stub, monkeypatch):
    monkeypatch.setenv("STUB_DRIVER", SOFTWARE)
    result = explorer.optimize(NEGATE, X, backend="vulkan", libraries=stub, **QUICK)
    assert f"Nothing was timed on the software driver {SOFTWARE}" in result.verdict


@pytest.fixture
def negation_is_a_known_fault(monkeypatch):
    rule = dataclasses.replace(rules.RULES[0], calls=("aten.neg.default",), releases=("1.5", "1.6"))
    monkeypatch.setattr(rules, "RULES", (rule,))
    monkeypatch.setenv("STUB_DRIVER", "Mali-G76")


@pytest.mark.usefixtures("negation_is_a_known_fault")
def test_a_known_fault_steps_aside_where_the_program_runs_and_a_gpu_is_timed(stub):
    assert claim(explore(NEGATE, X, backend="vulkan"), "runs").status == "no"
    run = explore(NEGATE, X, None, backend="vulkan", libraries=stub)
    assert claim(run, "runs").status == "yes"
    assert "with the driver Mali-G76" in claim(run, "runs").detail
    assert "missing_delegate_op" not in set(run.findings.kind)
    assert "vulkan" in set(run.benchmarks.contender)


@pytest.mark.usefixtures("negation_is_a_known_fault")
def test_an_abort_on_load_is_one_finding_in_plain_words(stub, monkeypatch, tmp_path):
    monkeypatch.setenv("STUB_ABORTS_WITH", "Missing operator: aten.neg.default")
    how = {"until": "verify", "libraries": stub}
    run = explore(NEGATE, X, backend="vulkan", search_seconds=0, pte=tmp_path / "m.pte", **how)
    for each in (run, explore(tmp_path / "m.pte", **how)):
        assert (each.failure.step, each.failure.op) == ("load", "aten.neg.default")
        [message] = each.findings[each.findings.severity == "error"].message
        assert message.startswith("The program does not load: Vulkan's runtime does not have aten")
    assert run.findings.fix[0] == "keep_on_cpu:aten.neg.default"


def test_a_reproducer_loads_the_library_and_holds_no_path(stub, monkeypatch):
    monkeypatch.setenv("STUB_DRIVER", "Mali-G76")
    # The stub negates, whatever it is given.
    result = explorer.reduce(Apply(torch.sin), X, backend="vulkan", libraries=stub)
    assert result.confirmed, result.verdict
    assert "libstub.so" in result.script
    assert str(stub.parent) not in result.script
