"""What follows the selection in a report: the address, the detail pane and the kernel's pane."""

from browsing import NARROW, click_centre, column, every_view, go, key_columns_out_of_view
from playwright.sync_api import expect
from support import explore

import explorer
from explorer.util import units


def test_the_address_holds_the_stage_the_tab_and_the_selection(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "decompose", "Every call")
    page.locator(".etx-row", has_text="tanh").click()
    chosen = page.locator('[role="tab"][aria-selected="true"], .etx-detail h3')
    link = page.url
    go(page, "emit")
    page.go_back()
    expect(chosen).to_contain_text(["decompose", "Every call", "tanh"])
    page.reload()
    expect(chosen).to_contain_text(["decompose", "Every call", "tanh"])
    page.goto(f"{link.partition('#')[0]}#stage=gone&tab=gone&ops=10-99999999999,x&row=kernel:x")
    expect(chosen).to_contain_text(["tag", "Causes", "tanh"])


def test_a_finding_opens_on_the_op_that_it_names_in_view_at_900_px(show, saved):
    page = show(explorer.load(saved["xnnpack"]), viewport=NARROW)
    go(page, "tag", "Ops")
    expect(page.locator(".etx-finding").get_by_text("static param")).to_be_hidden()
    page.get_by_text("Evidence").click()
    expect(page.locator(".etx-finding").get_by_text("static param")).to_be_visible()
    page.get_by_role("button", name="Select 3 ops").click()
    expect(page.locator(".etx-detail h3")).to_contain_text("convolution")
    expect(page.locator(".etx-detail h3")).to_be_in_viewport()
    page.get_by_label("Search the table").press("Escape")
    expect(page.locator(".etx-detail h3")).to_contain_text("convolution")
    go(page, "emit", "File")
    page.locator(".etx-row", has_text="instructions and tables").click()
    expect(page.locator(".etx-detail h3")).to_have_count(0)


def test_the_kernels_pane_follows_the_timeline_and_steps_through_an_ops_kernels(show, saved):
    run = explorer.load(saved["aoti"])
    attention = run.kernels[run.kernels.op_ids.map(lambda ids: 10 in ids)]
    names, times = list(attention.name), list(attention.time_ms)
    page = show(run)
    go(page, "benchmark", "Timeline")
    page.get_by_label("Filter by kind").select_option("kernel")
    column(page, 1).first.click()
    go(page, "codegen")
    pane = page.locator(".etx-follow")
    expect(pane.locator("h4")).to_have_text(names[1])
    expect(pane).to_contain_text(f"2 of 2 kernels for the selection{units.duration(times[1])}")
    pane.get_by_label("Next kernel").click()
    expect(pane.locator("h4")).to_have_text(names[0])
    expect(page.locator(".etx-chosen")).to_contain_text(names[0])

    page.locator(".etx-code", has_text="Wrapper").get_by_text("Fill the page").click()
    filled = page.locator("dialog[open] .etx-scroller")
    assert filled.bounding_box()["height"] > 0.8 * page.viewport_size["height"]
    page.keyboard.press("Escape")
    expect(filled).to_have_count(0)
    expect(pane.locator("h4")).to_have_text(names[0])


def test_a_cell_of_the_breakdown_selects_its_op(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "benchmark", "Breakdown")
    click_centre(page, page.locator(".slice", has_text="convolution").first)
    expect(page.locator(".etx-detail h3")).to_contain_text("convolution #7")


def test_a_quantised_run_opens_on_its_layers_and_a_row_shows_its_range(show):
    page = show(explore(*explorer.samples.cnn(8), "tag", quantize="int8"), viewport=NARROW)
    page.locator(".etx-row", has_text="body").click()
    expect(page.locator(".etx-follow")).to_contain_text("in body")
    expect(page.locator(".etx-follow .shapelayer path")).to_have_count(2)
    expect(page.locator(".etx-detail")).to_contain_text("static, per channel; computes in int8")
    go(page, "tag", "Ops")
    expect(page.locator(".etx-panel .etx-row", has_text="quantize")).to_have_count(0)
    assert not any(key_columns_out_of_view(page) for _ in every_view(page))
