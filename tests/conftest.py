import contextlib
import copy
import functools
import gc
import logging
import os
import shutil
import types
from pathlib import Path

# Two workers share the cores, and a thread that spins while it waits takes the other's.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from hypothesis import settings
from processes import forks, wait_until

import explorer
from explorer.analysis.gaps import gaps
from explorer.capture.log_capture import root_logger_restored
from explorer.devices import machine
from explorer.devices.host import launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A lowering makes millions of objects, and collecting as often as by default takes a tenth longer.
gc.set_threshold(50_000)

SAVED = Path(__file__).parent / "saved_runs"
ENGINES = {
    "chromium": (
        ("chromium", "chromium-browser", "google-chrome"),
        {"args": ["--disable-background-networking"]},
    ),
    "firefox": (("firefox", "firefox-esr"), {"channel": "moz-firefox"}),
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Take pytest's handlers off torch's trace log, or torch describes each graph that it makes."""
    logging.getLogger("torch.__trace").handlers.clear()


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session")
def saved():
    """Runs of format 1, by name."""
    return {path.stem.removeprefix("v1_"): path for path in SAVED.glob("v1_*.etrun")}


@pytest.fixture(scope="session", autouse=True)
def runs_made():
    """Each run made in this process since the list was last emptied, by fixtures too."""
    made, original = [], explorer.Run.__init__

    def noting(run, record):
        original(run, record)
        made.append(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(explorer.Run, "__init__", noting)
        yield made


@pytest.fixture(autouse=True)
def no_unexpected_gap(request, runs_made):
    """A fault in the explorer's own code is only a gap, which a test would otherwise not see."""
    yield
    runs, runs_made[:] = list(runs_made), []
    if not request.node.get_closest_marker("expects_gaps"):
        found = [gap.traceback or str(gap) for run in runs for gap in gaps(run._index)]
        assert not found, "\n".join(found)


@pytest.fixture(scope="session", autouse=True)
def launcher_outlives_each_test():
    """pytest puts each test's name in the environment, and a new environment gets a new one."""
    inherited = launcher._inherited

    def without_the_name():
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("PYTEST_CURRENT_TEST", raising=False)
            return inherited()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "_inherited", without_the_name)
        yield


@pytest.fixture(scope="session")
def host_devices():
    from explorer.devices.host.device import HostDevice

    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda *key: stack.enter_context(contextlib.closing(HostDevice(*key)))
        )


@pytest.fixture(scope="module")
def shared_children(host_devices):
    """Runs use the same children, as those of a search do. A new one imports the tests in 4 s."""
    from explorer.pipeline import results

    open_device = results.open_device

    def shared(settings):
        if settings.device or settings.libraries:
            return open_device(settings)
        return contextlib.nullcontext(host_devices(settings.timeout, settings.threads))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "open_device", shared)
        yield


_traced = functools.cache(lambda get_graphs: get_graphs())


def _as_if_just_traced(get_graphs):
    """Each caller gets its own copy, so the plain pipeline shares no pattern with the explorer."""
    return copy.deepcopy(_traced(get_graphs))


@pytest.fixture(autouse=True)
def upstreams_patterns_traced_sparingly(request, monkeypatch):
    """Vulkan traces its own for each partition, and XNNPACK's quantiser for each model.

    That would double the suite's time.
    """
    if request.path.parent.name == "quick" or request.node.get_closest_marker("wholly_plain"):
        return
    with root_logger_restored():
        from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
    for entry in fusable_patterns.values():
        if entry.get_graphs_fn:
            traced = functools.partial(_as_if_just_traced, entry.get_graphs_fn)
            monkeypatch.setattr(entry, "get_graphs_fn", traced)
    annotate = xnnpack_quantizer_utils._do_annotate_conv_bn

    def if_it_has_a_batch_norm(graph_module, *args, **kwargs):
        has_one = any("batch_norm" in str(node.target) for node in graph_module.graph.nodes)
        return annotate(graph_module, *args, **kwargs) if has_one else []

    monkeypatch.setattr(xnnpack_quantizer_utils, "_do_annotate_conv_bn", if_it_has_a_batch_norm)


@pytest.fixture(autouse=True)
def quick_tests_lower_nothing(request, monkeypatch):
    if request.path.parent.name == "quick":
        monkeypatch.setattr(machine, "new_record", lambda _: pytest.fail("a quick test lowered"))


@pytest.fixture(scope="module")
def browsers():
    """Launches `chromium` or `firefox` from `PATH`, once."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, contextlib.ExitStack() as stack:

        @functools.cache
        def launched(engine):
            commands, options = ENGINES[engine]
            if (found := next(filter(None, map(shutil.which, commands)), None)) is None:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {engine} on PATH")
            browser = getattr(playwright, engine).launch(executable_path=found, **options)
            return stack.enter_context(contextlib.closing(browser))

        yield launched


@pytest.fixture
def browser(browsers):
    return browsers("chromium")


def pytest_generate_tests(metafunc):
    """The page's own tests run in each browser. Others that open a report use only Chromium."""
    if "show" in metafunc.fixturenames and metafunc.module.__name__.endswith("_in_browser"):
        is_limited = metafunc.definition.get_closest_marker("chromium_only")
        metafunc.parametrize("show", ["chromium"] if is_limited else ENGINES, indirect=True)


@pytest.fixture
def show(request, browsers, tmp_path):
    """Opens a result as a report, with the network off.

    An error on the page fails the test. So does a covered row, or a cost larger than its whole.
    """
    from browsing import costs_over_their_whole, focused_row_is_covered

    browser = browsers(getattr(request, "param", "chromium"))
    contexts, problems = [], []

    def opened(result, **settings):
        contexts.append(browser.new_context(offline=True, **settings))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("file:", "blob:", "data:")) or problems.append(request.url)
            ),
        )
        page.goto(result.to_html(tmp_path / "r.html").as_uri())
        page.wait_for_selector(".etx")
        return page

    yield opened
    for context in contexts:
        for page in context.pages:
            problems += costs_over_their_whole(page)
            problems += ["the focused row is covered"] * focused_row_is_covered(page)
        context.close()
    assert problems == []


@pytest.fixture
def on_three_cores(monkeypatch):
    """Forks lower every partition that they can, and not only those that they reach first.

    The list says, of each partition that they were given, whether its result was theirs.
    """
    from explorer.capture import backend_work
    from explorer.lower import shortcuts
    from explorer.util.work_ahead import WorkAhead

    take, taken = WorkAhead.take, []

    def once_the_forks_have_ended(ahead, item):
        wait_until(lambda: not forks())
        taken.append((result := take(ahead, item)) is not None)
        return result

    monkeypatch.setattr(WorkAhead, "take", once_the_forks_have_ended)
    monkeypatch.setattr(backend_work, "_NODES_A_FORK", 1)
    monkeypatch.setattr(shortcuts, "torch", types.SimpleNamespace(get_num_threads=lambda: 3))
    return taken
