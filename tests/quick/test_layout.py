"""The rules of the package's layout."""

import ast
from pathlib import Path

import pytest

import explorer
from explorer.devices import machine

PACKAGE = Path(__file__).parents[2] / "explorer"
# Each tower's packages, from the top. Imports point down a tower, or to the ground.
RUNS_TORCH = [
    "kernel_cache", "optimizer", "pipeline", "diagnose", "measure", "quantize", "lower", "sources",
    "devices", "recipe", "backends", "capture", "fx",
]  # fmt: skip
ONLY_READS = ["notebook", "report", "views", "plots", "analysis"]
GROUND = ["arguments", "record", "util", "errors"]
ABOVE_BOTH = ["cli", "panels", "api"]
MODULES = [path for path in PACKAGE.glob("*/**/*.py") if "node_modules" not in path.parts]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def package_of(path):
    return path.relative_to(PACKAGE).parts[0]


def may_import(package):
    for tower in (RUNS_TORCH, ONLY_READS):
        if package in tower:
            return {*tower[tower.index(package) :], *GROUND}
    if package in ABOVE_BOTH:
        below = ABOVE_BOTH[ABOVE_BOTH.index(package) :]
        return {*below, *RUNS_TORCH, *ONLY_READS, *GROUND, "samples"}
    return set(GROUND[GROUND.index(package) :]) if package in GROUND else {package}


def test_every_package_has_its_place():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages == {*RUNS_TORCH, *ONLY_READS, *ABOVE_BOTH, *GROUND, "samples"} - {"errors"}


def test_no_module_hides_a_public_function_once_it_is_imported():
    modules = {path.stem for path in PACKAGE.iterdir()}
    assert modules & set(explorer.__all__) == {"panels", "plots", "samples"}


def test_imports_point_down_and_neither_tower_imports_the_other():
    wrong = [
        (str(path.relative_to(PACKAGE)), ".".join(name))
        for path in MODULES
        for name in imports(path)
        if name[0] == "explorer" and name[1] not in may_import(package_of(path))
        # These searches choose what to try from the findings.
        if name[1:2] != ["analysis"] or {"optimizer", "costly_ops.py"}.isdisjoint(path.parts[-2:])
    ]
    assert wrong == []


def test_measuring_and_diagnosis_reach_a_program_only_through_their_interfaces():
    def importers(*name):
        return {
            str(path.relative_to(PACKAGE))
            for path in MODULES
            if any(each[1 : len(name) + 1] == list(name) for each in imports(path))
        }

    assert not [each for each in importers("measure", "harness") if each.startswith("diagnose/")]
    on_the_host = {each for each in importers("devices", "host") if each.startswith("measure/")}
    # A backend's reference model is no program, and runs on the host whatever the device.
    assert on_the_host == {"measure/replay.py"}


@pytest.mark.parametrize("package", ["coreml", "ethos_u"])
def test_a_backend_can_be_written_with_the_public_names_alone(package):
    from explorer import backends

    ours = {
        tuple(name[1:3])
        for path in (PACKAGE / "backends" / package).glob("*.py")
        for name in imports(path)
        if name[0] == "explorer"
    }
    assert ours <= {("backends", name) for name in (*backends.__all__, package)}


def upstream_names(path):
    """Each name that a module imports from torch or ExecuTorch, or reaches through one."""
    tree, bound = ast.parse(path.read_text()), set()
    for name in imports(path):
        if name[0] in ("torch", "executorch"):
            bound |= {name[0], name[-1]}
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (name := ast.unparse(node).split("."))[0] in bound:
            yield name


def test_only_the_tower_that_runs_torch_touches_it():
    touching = {package_of(path) for path in MODULES if any(upstream_names(path))}
    assert touching <= {*RUNS_TORCH, "samples"}
    private = [
        name
        for path in MODULES
        for name in upstream_names(path)
        if package_of(path) == "samples" and any(part.startswith("_") for part in name)
    ]
    assert private == []


def test_no_module_that_every_run_loads_imports_a_private_upstream_name_at_its_top():
    """Inside a function, a renamed one is a gap in the work that needs it."""
    # Upstream's own guides tell users to import these.
    usual = {"torch.utils._pytree", "executorch.exir.dialects._ops.ops"}
    on_demand = ("backends/aoti", "backends/cuda/", "backends/inductor/", "kernel_cache/")
    found = [
        (str(path.relative_to(PACKAGE)), name)
        for path in MODULES
        if not str(path.relative_to(PACKAGE)).startswith(on_demand) and path.stem != "simulator"
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "executorch"))
        for alias in node.names
        if "._" in (name := f"{node.module}.{alias.name}") and name not in usual
    ]
    assert found == []


def test_no_code_outside_a_backends_package_tests_for_its_name():
    names = {"xnnpack", "vulkan", "aoti", "cuda", "metal", "coreml", "ethos-u"}
    outside = (path for path in MODULES if package_of(path) not in ("backends", "record"))
    found = {
        (path.name, node.value)
        for path in outside
        for comparison in ast.walk(ast.parse(path.read_text()))
        if isinstance(comparison, ast.Compare)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in names
    }
    # These two mean torch's device, not the backend.
    assert found == {("benchmark.py", "cuda"), ("trials.py", "cuda")}


@pytest.mark.parametrize(
    ("executorch", "torch", "words"),
    [
        ("1.5.1", "2.14.1+cpu", None),
        ("1.6.0", "2.15.0", None),
        ("1.5.1", "2.15.0", "built for torch 2.14"),
        ("1.4.1", "2.13.0", "untested"),
    ],
)
def test_a_mismatched_pair_gets_one_warning(monkeypatch, recwarn, executorch, torch, words):
    monkeypatch.setattr(machine, "version", {"executorch": executorch, "torch": torch}.get)
    machine.warn_about_pair()
    machine.warn_about_pair()
    assert [words in str(warning.message) for warning in recwarn] == ([True] if words else [])
