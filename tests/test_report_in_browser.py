"""The report in Chromium, with the network off."""

import msgspec
import pytest
import torch
from playwright.sync_api import expect
from records import Lowered
from support import explore
from torch import nn

import explorer

NASTY = "</script><img src=x onerror=window.owned=1><b>$x$"


@pytest.fixture
def show(browser, tmp_path):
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
        context.close()
    assert problems == []


def go(page, step, tab=None):
    page.click(f'.etx-steps [data-name="{step}"]')
    if tab:
        page.click(f'.etx-tabs [data-name="{tab}"]')


def every_view(page):
    for step in page.locator(".etx-steps button").all() or [None]:
        if step:
            step.click()
        for tab in page.locator(".etx-tabs button").all() or [None]:
            if tab:
                tab.click()
            for plot in page.locator(".etx-plot").all():
                expect(plot.locator(".main-svg").first).to_be_visible()
            yield


def column(page, at):
    return page.locator(f".etx-panel .etx-row:not(.etx-head) > :nth-child({at})")


@pytest.mark.parametrize("name", ["xnnpack", "vulkan", "aoti", "wrong", "crash"])
def test_every_view_draws_offline_and_fits_900_px(show, saved, name):
    page = show(explorer.load(saved[name]), viewport={"width": 900, "height": 800})
    for _ in every_view(page):
        assert page.inner_text(".etx-panel").strip()
        assert page.evaluate("document.documentElement.scrollWidth") <= 900


def test_a_table_sorts_filters_and_searches(show, saved):
    run = explorer.load(saved["xnnpack"])
    page = show(run)
    go(page, "tag", "Ops")
    page.get_by_role("button", name="#").click()
    page.get_by_role("button", name="#").click()
    expect(column(page, 1).first).to_have_text(str(len(run.ops) - 1))
    page.get_by_label("Filter by runs on").select_option("cpu")
    expect(column(page, 1)).to_have_text(
        [str(each) for each in run.ops[run.ops.backend.isna()].id][::-1]
    )
    page.get_by_label("Search the table").fill("static param")
    expect(column(page, 2)).to_have_text(["convolution"])


def test_one_selection_follows_an_op_through_the_panels(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "benchmark", "By op")
    page.locator(".etx-plot .point").first.wait_for(state="attached")
    widest = max(
        (bar.bounding_box() for bar in page.locator(".etx-plot .point").all()),
        key=lambda box: box["width"],
    )
    page.mouse.click(widest["x"] + widest["width"] / 2, widest["y"] + widest["height"] / 2)
    expect(page.locator(".etx-detail")).to_contain_text("functional.conv1d(hidden, weight")
    expect(page.locator(".etx-detail")).to_contain_text("Expected weight to be a static param")
    go(page, "export")
    expect(page.locator('.etx-row[aria-selected="true"]')).to_contain_text(["conv1d"])
    page.get_by_text("Go to the cause").click()
    expect(page.locator('.etx-row[aria-selected="true"]')).to_contain_text(["div"])


def test_a_kernel_marks_the_source_the_graphs_and_the_wrapper(show, saved):
    page = show(explorer.load(saved["aoti"]), viewport={"width": 1400, "height": 1200})
    page.get_by_label("Search the table").fill("gelu")
    column(page, 2).first.click()
    for pane, text in {
        "Model source": "functional.gelu",
        "Edge graph": "aten.gelu",
        "Post-grad graph": "aten.erf",
        "Wrapper": "cpp_fused_gelu",
    }.items():
        expect(
            page.get_by_label(pane).locator('[aria-selected="true"]', has_text=text).first
        ).to_be_visible()
    page.get_by_label("Edge graph").get_by_text("aten_linear_default_5:").click()
    expect(page.locator(".etx-panes h4", has_text="aoti_torch_cpu_addmm_out")).to_be_visible()


def test_passes_hide_the_unchanged_and_show_a_diff_both_ways(show, saved):
    run = explorer.load(saved["vulkan"])
    ran = run.passes[run.passes.partition == "vulkan-0"]
    page = show(run)
    go(page, "preprocess")
    expect(page.locator(".etx-pass")).to_have_count(
        1 + len(ran.query("added + removed + changed > 0"))
    )
    page.get_by_label("Filter passes").fill("clamp")
    page.locator(".etx-pass", has_text="FuseClampPass").click()
    expect(page.locator('[data-sign="+"]', has_text="conv_with_clamp").first).to_be_visible()
    page.get_by_label("split view").check()
    expect(page.locator('.etx-split [data-sign="-"]', has_text="aten.relu").first).to_be_visible()


def test_the_graph_folds_expands_and_searches(show, saved):
    run = explorer.load(saved["xnnpack"])
    page = show(run)
    go(page, "tag", "Graph")
    page.get_by_label("Fold the graph").select_option("partition")
    expect(page.locator(".etx-box", has_text="xnnpack-")).to_have_count(len(run.partitions))
    page.get_by_label("Find an op or module").fill("tanh")
    page.keyboard.press("Enter")
    expect(page.locator('.etx-box[aria-pressed="true"]')).to_contain_text(["tanh"])
    page.get_by_label("Fold the graph").select_option("neighbourhood")
    expect(page.locator(".etx-box")).to_have_count(3)


def test_it_works_by_keyboard_and_follows_the_dark_theme(show, saved):
    page = show(explorer.load(saved["xnnpack"]), color_scheme="dark")
    expect(page.locator(".etx")).to_have_attribute("data-theme", "dark")
    page.focus('.etx-steps [aria-selected="true"]')
    page.keyboard.press("Home")
    page.get_by_role("grid").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".etx-detail h3")).to_contain_text("relu")
    page.keyboard.press("Escape")
    expect(page.locator(".etx-detail")).to_contain_text("Select a row")


def test_a_users_text_stays_text(show):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(x).cumsum(0)  # </script><img src=x onerror=window.owned=1>

    Net.__name__ = NASTY
    run = explore(Net(), torch.ones(2, 2), "benchmark")
    text = explorer.record.etrun.encode_json(run._index.record).replace(
        b'"layer', b'"' + NASTY.encode()
    )
    page = show(explorer.Run(msgspec.json.decode(text, type=type(run._index.record))))
    seen = ""
    for _ in every_view(page):
        seen += page.text_content(".etx")
        assert page.locator("img").count() == 0
    assert page.evaluate("window.owned") is None
    assert NASTY in page.title()
    assert "# </script><img" in seen
    assert "<b>$x$" in seen


@pytest.mark.expects_gaps
def test_the_claims_are_one_row_and_each_opens_on_its_evidence(show):
    run = Lowered(ms=6).with_state().gap("emit").run()
    page = show(run, viewport={"width": 900, "height": 800})
    claims = page.get_by_role("group", name="What was checked").get_by_role("button")
    expect(claims).to_have_text(
        ["✓lowers", "✓runs", "✓matches", "?state: not checked", "✕speed", "!1 gap"]
    )
    assert len({claim.bounding_box()["y"] for claim in claims.all()}) == 1
    page.get_by_role("button", name="speed: no").click()
    expect(page.locator(".etx-evidence")).to_have_text("3x slower than eager")
    page.get_by_role("button", name="1 gap").click()
    expect(page.locator(".etx-evidence")).to_contain_text("Something is unavailable")


def test_a_comparison_is_a_report_too(show, saved):
    page = show(explorer.compare(saved["xnnpack"], saved["aoti"]))
    assert len(list(every_view(page))) >= 5
