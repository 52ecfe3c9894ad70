"""The widgets in a real JupyterLab, Notebook 7 and Voila."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect

SLOW = 120_000
TOKEN = secrets.token_hex()
SETTINGS = {
    "@jupyter-widgets/jupyterlab-manager/plugin": {"saveState": True},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}

CUT = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(folder, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for name, values in SETTINGS.items():
        path = folder / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    own = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    environment = (
        os.environ
        | {name: str(folder / part) for name, part in own.items()}
        | {"JUPYTER_TOKEN": TOKEN}
    )
    server = subprocess.Popen(
        [sys.executable, "-m", *command, "--no-browser", f"--port={port}"],
        cwd=folder,
        env=environment,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with serving(
        folder,
        "jupyterlab",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
    ) as address:
        yield folder, address


@pytest.fixture
def page(browser, tmp_path):
    context = browser.new_context(viewport={"width": 1300, "height": 2400})
    context.route(
        lambda url: url.startswith("http") and "//127.0.0.1:" not in url,
        lambda route: route.abort(),
    )
    opened = context.new_page()
    yield opened
    opened.screenshot(path=tmp_path / "last.png")
    context.close()


def write(path, *cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(c) for c in cells], metadata=kernel
        ),
        path,
    )


def open_notebook(page, lab, name, *cells, route="lab/workspaces/{0}/tree"):
    write(lab[0] / f"{name}.ipynb", *cells)
    page.goto(f"{lab[1]}/{route.format(name)}/{name}.ipynb?token={TOKEN}")
    # A cell run before the kernel has answered is dropped.
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'", timeout=SLOW)
    page.evaluate(f"{kernel}.info.then(() => window.jupyterapp.restored).then(() => null)")
    page.wait_for_function(f"{kernel}.status === 'idle'", timeout=SLOW)


def run_cell(page, number):
    page.locator(".jp-Cell .cm-content").nth(number).click()
    page.keyboard.press("Control+Enter")


def execute(page, command, **arguments):
    page.evaluate(
        "([command, args]) => window.jupyterapp.commands.execute(command, args).then(() => null)",
        [command, arguments],
    )


def shows_a_plot(root):
    root.locator('.etx-steps [data-name="benchmark"]').click(timeout=SLOW)
    expect(root.locator(".etx-plot .main-svg").first).to_be_visible(timeout=SLOW)


def test_a_run_shows_twice_with_one_selection_and_survives_a_reload(page, lab, saved):
    cells = (
        f"import explorer\nrun = explorer.load({str(saved['xnnpack'])!r})\nrun",
        "explorer.panels.Export(run)",
        "print('selected', run.selection)",
    )
    open_notebook(page, lab, "twice", *cells)
    run_cell(page, 0)
    run_cell(page, 1)
    first, second = page.locator(".etx").nth(0), page.locator(".etx").nth(1)
    shows_a_plot(first)
    second.locator(".etx-row", has_text="tanh").last.click()
    expect(first.locator(".etx-detail h3")).to_contain_text("tanh")
    run_cell(page, 2)
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("selected [10]")
    second.locator(".etx-row", has_text="tanh").last.click()
    page.keyboard.type("dd")
    expect(page.locator(".jp-Cell")).to_have_count(3)

    sizes = []
    for _ in range(2):
        execute(page, "docmanager:save")
        sizes.append((lab[0] / "twice.ipynb").stat().st_size)
        run_cell(page, 0)
        expect(first.locator('.etx-steps [aria-selected="true"]')).to_contain_text("tag")
        shows_a_plot(first)
    assert "widget-state" in (lab[0] / "twice.ipynb").read_text()
    # Most of it is plotly, which is saved once.
    assert sizes[0] < 3_000_000
    assert sizes[1] < sizes[0] + 2000

    execute(page, "docmanager:save")
    page.reload()
    shows_a_plot(first)
    execute(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(first).to_have_attribute("data-theme", "dark")
    execute(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(page.get_by_text("A saved summary").first).to_be_hidden()

    reopen_with_a_new_kernel(page)
    shows_a_plot(first)


def reopen_with_a_new_kernel(page):
    execute(page, "docmanager:save")
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()


def test_a_widget_comes_back_after_a_reload_on_a_busy_machine(page, lab, saved):
    """JupyterLab polls for a model every 100 ms, and gives up for good if a poll is 2 s late."""
    cell = f"import explorer\nexplorer.load({str(saved['xnnpack'])!r})"
    open_notebook(page, lab, "busy", cell)
    run_cell(page, 0)
    expect(page.locator(".etx")).to_be_visible(timeout=SLOW)
    execute(page, "docmanager:save")
    page.add_init_script("""const later = setTimeout;
        window.setTimeout = (work, ms, ...rest) => later(work, ms === 100 ? 5000 : ms, ...rest);""")
    with page.expect_console_message(lambda each: "model not found" in each.text, timeout=SLOW):
        page.reload()
    shows_a_plot(page.locator(".etx"))


def test_a_page_that_starts_late_still_hears_the_kernel(page, lab, saved):
    """anywidget gives a module 2 s, and then ignores the kernel."""
    cell = f"""import explorer
run = explorer.load({str(saved["xnnpack"])!r})
class Late(explorer.panels.Stepper):
    _esm = "await new Promise((done) => setTimeout(done, 2500));" + str(run._widget()._esm)
Late(run)"""
    open_notebook(page, lab, "late", cell, "run.selection = [10]")
    run_cell(page, 0)
    shows_a_plot(page.locator(".etx"))
    run_cell(page, 1)
    expect(page.locator(".etx-detail h3")).to_contain_text("tanh")


def test_the_explorer_can_be_browsed_while_it_works_and_interrupted(page, lab):
    cell = """import time, torch, explorer
from executorch.exir import ExecutorchBackendConfig
class Net(torch.nn.Module):
    def forward(self, x):
        return x.sin().cumsum(0)
slow = ExecutorchBackendConfig(passes=[lambda graph: time.sleep(600)])
live = explorer.Explorer(Net(), torch.ones(4), backend_config=slow)
live"""
    open_notebook(page, lab, "live", cell, "print(live.run.stages.status[5], live.selection)")
    run_cell(page, 0)
    page.get_by_role("button", name="Run", exact=True).click(timeout=SLOW)
    expect(page.locator('.etx-steps [data-name="emit"]')).to_contain_text("running", timeout=SLOW)
    page.locator(".etx-row", has_text="cumsum").click()
    expect(page.locator(".etx-detail")).to_contain_text("return x.sin().cumsum(0)")
    page.click('.etx-steps [data-name="preprocess"]')
    page.click('.etx-tabs [data-name="Time by pass"]')
    expect(page.locator(".etx-plot .main-svg").first).to_be_visible(timeout=SLOW)
    execute(page, "notebook:interrupt-kernel")
    expect(page.locator(".etx-verdict")).to_have_text("Interrupted during emit.", timeout=SLOW)
    run_cell(page, 1)
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("interrupted [1]", timeout=SLOW)


def test_a_long_explore_shows_its_finished_stages_and_then_only_its_run(page, lab):
    cell = """import os, time, torch, explorer, explorer.api.progress
from executorch.exir import ExecutorchBackendConfig
explorer.api.progress._WORTH_A_PAGE = 0
def wait(graph):
    while not os.path.exists("go on"):
        time.sleep(0.1)
    return torch.fx.passes.infra.pass_base.PassResult(graph, False)
slow = ExecutorchBackendConfig(passes=[wait])
explorer.explore(torch.nn.Linear(4, 4), torch.ones(1, 4), until="emit", backend_config=slow)"""
    open_notebook(page, lab, "unfinished", cell)
    run_cell(page, 0)
    emit = page.locator('.etx-steps [data-name="emit"]')
    expect(emit).to_contain_text("running", timeout=SLOW)
    page.locator('.etx-steps [data-name="export"]').click()
    page.locator(".etx-linked", has_text="linear").first.click()
    expect(page.locator(".etx-detail h3")).to_contain_text("linear")
    (lab[0] / "go on").touch()
    expect(emit.locator("[data-status=ok]")).to_be_visible(timeout=SLOW)
    expect(page.locator(".etx")).to_have_count(1)
    execute(page, "docmanager:save")
    outputs = nbformat.read(lab[0] / "unfinished.ipynb", 4).cells[0].outputs
    assert sum("widget-view" in kind for each in outputs for kind in each.get("data", ())) == 1


def test_the_explorer_lowers_once_for_each_wish_and_its_last_run_outlives_the_kernel(page, lab):
    cell = """import torch, explorer
class Net(torch.nn.Module):
    def forward(self, x):
        return (x + torch.arange(400.0).cumsum(0).cos()).relu()
live = explorer.Explorer(Net(), torch.ones(400), until="tag", benchmark_seconds=0.1, profile=False)
live"""
    open_notebook(page, lab, "once", cell, "print('runs', len(live.runs))")
    run_cell(page, 0)
    run = page.get_by_role("button", name="Run", exact=True)
    expect(run).to_be_visible(timeout=SLOW)
    expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    run.dblclick()
    try_it = page.get_by_role("button", name="Try it: fold_constants")
    expect(try_it).to_be_enabled(timeout=SLOW)
    page.get_by_text("Options", exact=True).click()
    for backend, check in (("vulkan", "to_be_disabled"), ("xnnpack", "to_be_enabled")):
        page.get_by_label("Backend").select_option(backend)
        getattr(expect(try_it), check)(timeout=SLOW)
        assert page.locator(".etx-options label, .etx-options span").evaluate_all(CUT) == []
    page.get_by_label("operator_blocklist").fill("aten.relu.default")
    run.click()
    beside = page.locator(".etx-beside")
    expect(beside.locator(".etx-row", has_text="moved")).to_contain_text("relu", timeout=SLOW)
    run_cell(page, 1)
    expect(page.locator(".jp-OutputArea-output").last).to_have_text("runs 2", timeout=SLOW)
    beside.get_by_role("button", name="Close").click()
    expect(beside).to_be_hidden()
    execute(page, "docmanager:save")
    page.reload()
    try_it.click(timeout=SLOW)
    expect(beside.locator("h2")).to_have_text("With fold_constants", timeout=SLOW)
    verdict = page.locator(".etx-verdict").last.inner_text()
    assert "It lowers" in verdict

    execute(page, "docmanager:save")
    saved = nbformat.read(lab[0] / "once.ipynb", 4)
    saved.metadata.pop("widgets", None)
    nbformat.write(saved, lab[0] / "reopened.ipynb")
    page.goto(f"{lab[1]}/lab/workspaces/reopened/tree/reopened.ipynb?token={TOKEN}")
    expect(page.get_by_text(verdict)).to_be_visible(timeout=SLOW)
    expect(page.get_by_text("model not found")).to_be_hidden()


def test_try_it_says_so_when_there_is_no_kernel(page, lab, saved):
    cell = f"""import explorer
panel = explorer.panels.Stepper(explorer.load({str(saved["xnnpack"])!r}))
panel.set_tries("allowed")
panel"""
    open_notebook(page, lab, "dead", cell)
    run_cell(page, 0)
    try_it = page.get_by_role("button", name="Try it")
    expect(try_it).to_be_enabled(timeout=SLOW)
    reopen_with_a_new_kernel(page)
    expect(try_it).to_be_disabled(timeout=SLOW)
    expect(page.get_by_text("There is no kernel")).to_be_visible()


def test_a_sweep_leaves_no_widget_but_its_page(page, lab):
    cell = """import torch, explorer
explorer.sweep({"relu": (torch.nn.ReLU(), torch.ones(2))}, until="export")"""
    open_notebook(page, lab, "sweep", cell)
    run_cell(page, 0)
    expect(page.locator(".etx-verdict")).to_have_text("1 point finished.", timeout=SLOW)
    execute(page, "docmanager:save")
    [saved] = nbformat.read(lab[0] / "sweep.ipynb", 4).cells
    assert sum("widget-view" in str(list(each.get("data", ()))) for each in saved.outputs) == 1


def test_it_shows_in_notebook_7(page, lab, saved):
    open_notebook(
        page,
        lab,
        "seven",
        f"import explorer\nexplorer.load({str(saved['xnnpack'])!r})",
        route="notebooks",
    )
    run_cell(page, 0)
    shows_a_plot(page.locator(".etx"))


def test_it_shows_in_voila(page, tmp_path, saved):
    write(tmp_path / "app.ipynb", f"import explorer\nexplorer.load({str(saved['xnnpack'])!r})")
    with serving(tmp_path, "voila", "app.ipynb", "--Voila.ip=127.0.0.1") as address:
        page.goto(address, timeout=SLOW)
        shows_a_plot(page.locator(".etx"))
