import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SAVED = Path(__file__).parent / "saved_runs"


@pytest.fixture(scope="session")
def saved():
    """Runs of format 1, by name."""
    return {path.stem.removeprefix("v1_"): path for path in SAVED.glob("v1_*.etrun")}


@pytest.fixture(autouse=True)
def vulkan_traces_its_patterns_once():
    """Upstream's own cache misses them, and tracing them for every partition doubles the suite."""
    if registry := sys.modules.get("executorch.backends.vulkan.patterns.pattern_registry"):
        for entry in registry.fusable_patterns.values():
            if entry.get_graphs_fn and not hasattr(entry.get_graphs_fn, "cache_info"):
                entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)


@pytest.fixture(scope="module")
def browser():
    found = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=found, args=["--disable-background-networking"]
        )
        yield launched
        launched.close()
