"""The rules of the package's layout."""

import ast
from pathlib import Path

import pytest

from explorer.measure import machine

PACKAGE = Path(__file__).parents[1] / "explorer"
LAYERS = [
    "cli",
    "api",
    "panels",
    "report",
    "views",
    "plots",
    "analysis",
    "measure",
    "backends",
    "capture",
    "record",
    "samples",
]
MODULES = [path for layer in LAYERS for path in (PACKAGE / layer).rglob("*.py")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0]


def test_every_package_is_a_layer_and_imports_point_down():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    upward = [
        (path.name, name)
        for path in MODULES
        for name in imports(path)
        if name[0] == "explorer" and LAYERS.index(name[1]) < LAYERS.index(layer_of(path))
    ]
    assert upward == []


def test_only_three_layers_touch_private_upstream_names():
    private = [
        (path.name, name)
        for path in MODULES
        for name in imports(path)
        if name[0] in ("torch", "executorch")
        and any(part.startswith("_") for part in name)
        and layer_of(path) not in ("capture", "backends", "measure")
    ]
    assert private == []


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
