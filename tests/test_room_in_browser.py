"""The room that a report gives its content, and what moves or stays as it is used."""

import dataclasses
import re

import pytest
from browsing import LAPTOP, NARROW, click_centre, column, focused_row_is_covered, go
from playwright.sync_api import expect
from records import Lowered, event, in_modules

import explorer

SHOWN = """cells => cells.map(cell => {
    const copy = cell.cloneNode(true);
    copy.querySelectorAll(".etx-cut").forEach(cut => cut.replaceWith(cut.dataset.instead));
    const fits = cell.scrollWidth <= cell.clientWidth + 1;
    return fits ? copy.textContent : "cut again";
})"""


def long_model():
    return in_modules([f"layers.{n}.fc" for n in range(60)]).run()


@pytest.mark.parametrize("viewport", [NARROW, LAPTOP], ids=["900", "1280"])
def test_a_click_moves_nothing_and_the_pane_never_covers_the_row(show, viewport):
    page = show(long_model(), viewport=viewport | {"height": 600})
    go(page, "tag", "Ops")
    # Firefox goes on scrolling for a moment after the click that opened the tab.
    for _ in range(2):
        page.evaluate("scrollTo(0, 0)")
        page.wait_for_timeout(400)
    grid = page.get_by_role("grid")
    before = grid.bounding_box()
    assert before["width"] > 0.95 * viewport["width"]
    page.mouse.click(300, 530)
    assert not focused_row_is_covered(page)
    assert grid.bounding_box() == before
    expect(page.locator(".etx-detail h3")).to_be_in_viewport()
    for _ in range(12):
        page.keyboard.press("ArrowDown")
        assert not focused_row_is_covered(page)
    expect(page.locator(".etx-chosen")).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".etx-detail")).to_be_in_viewport(ratio=0.9)


def test_code_panes_have_room_and_a_kernel_keeps_its_main_line(show, saved):
    run = explorer.load(saved["aoti"])
    for viewport in (NARROW, LAPTOP):
        page = show(run, viewport=viewport)
        column(page, 2).first.click()
        assert all(e.bounding_box()["width"] > 600 for e in page.locator(".etx-panes > *").all())
        assert column(page, 4).evaluate_all(SHOWN)[:3] == [e[0] for e in run.kernels.lines[:3]]
        after_a_cut = page.locator('[data-instead="…"] + .etx-middle')
        assert after_a_cut.evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")


def test_long_names_keep_the_part_that_differs(show):
    modules = [
        f"classification_model.{side}.stages.{stage}.layers.0.layer.0.convolution"
        for side in ("encoder", "decoder")
        for stage in range(3)
    ]
    page = show(in_modules(modules).run(), viewport={"width": 700, "height": 800})
    go(page, "tag", "Ops")
    cells = page.locator(".etx-cell-path", has_text="convolution")
    shown = cells.evaluate_all(SHOWN)
    assert len(set(shown)) == len(modules)
    assert all("…" in each and each.endswith("convolution") for each in shown)
    assert cells.all_text_contents() == modules


@pytest.mark.chromium_only("Playwright gives Firefox two single clicks")
def test_a_double_click_opens_the_box_under_the_pointer(show):
    modules = [f"layers.{n}.{name}" for n in range(60) for name in ("fc1", "fc2")]
    page = show(in_modules(modules).run(), viewport={"width": 900, "height": 500})
    go(page, "tag", "Graph")
    box = page.locator(".etx-box", has_text="layers.1–59")
    place = box.locator(".etx-ground").bounding_box()
    page.evaluate("by => scrollBy(0, by)", place["y"] - 450)
    place = box.locator(".etx-ground").bounding_box()
    page.mouse.move(place["x"] + 20, place["y"] + 10)
    page.mouse.down()
    page.mouse.up()
    assert not focused_row_is_covered(page)
    assert box.locator(".etx-ground").bounding_box() == place
    page.mouse.dblclick(place["x"] + 40, place["y"] + 10)
    expect(box).to_have_count(0)
    expect(page.locator(".etx-detail")).to_contain_text("1 of 118 ops")


def test_the_graph_finds_an_op_by_the_name_of_its_call(show):
    lowered = in_modules(["a", "b", "b"], ops=["linear", "index", "add"])
    lowered.change("aten", 1, op="aten.upsample_bicubic2d.vec").change("ops", 2, origin=1)
    page = show(lowered.run())
    go(page, "tag", "Graph")
    expect(page.locator(".etx-box", has_text="upsample")).to_be_visible()
    page.get_by_label("Find an op or module").fill("upsample")
    page.keyboard.press("Enter")
    expect(page.locator(".etx-detail")).to_contain_text("1 of 2 ops")


def test_a_treemap_zooms_in_and_out_again(show, saved):
    page = show(explorer.load(saved["aoti"]), viewport={"width": 900, "height": 1400})
    go(page, "benchmark", "Breakdown")
    cells, out = page.locator(".slice"), page.get_by_role("button", name="Zoom out")
    expect(out).to_be_disabled()
    cells.first.wait_for()
    every = cells.count()
    for way_out in (page.get_by_role("button", name="Show all"), out):
        click_centre(page, cells.last)
        expect(cells).not_to_have_count(every)
        while way_out.is_enabled():
            way_out.click()
        expect(cells).to_have_count(every)


def test_a_treemaps_small_cells_come_with_the_zoom_and_until_then_colour_their_module(show):
    lowered = Lowered(ops=["linear", *["cumsum"] * 8], on_cpu=range(1, 9))
    for at in range(1, 9):
        site = dataclasses.replace(lowered.record.ops[at].site, module="small")
        lowered.change("ops", at, site=site)
    events = (event("delegate", 990, 0), *(event("op", 1.25, at) for at in range(1, 9)))
    page = show(lowered.profiled(1000, *events).run(), viewport={"width": 900, "height": 1400})
    go(page, "benchmark", "Breakdown")
    cells = page.locator(".slice path")
    expect(cells).to_have_count(3)
    expect(cells.last).to_have_css("fill", "rgb(230, 159, 0)")
    click_centre(page, cells.last)
    expect(page.locator(".slice", has_text="cumsum")).to_have_count(8)


def test_the_address_holds_the_search_the_filter_the_order_the_pass_and_the_inner_tab(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "tag", "Ops")
    page.get_by_label("Filter by backend").select_option("not delegated")
    page.get_by_role("button", name="time", exact=True).click()
    page.get_by_label("Search the table").fill("i")
    expect(page).to_have_url(re.compile("search=i"))
    rows = column(page, 1).all_text_contents()
    assert rows[0] == "7"
    page.reload()
    expect(column(page, 1)).to_have_text(rows)
    expect(page.get_by_label("Search the table")).to_have_value("i")
    go(page, "benchmark", "Breakdown")
    page.click('.etx-choice [data-name="File"]')
    page.reload()
    expect(page.locator('.etx-choice [aria-selected="true"]')).to_have_text("File")

    page = show(explorer.load(saved["vulkan"]))
    go(page, "preprocess")
    page.locator(".etx-pass", has_text="FuseClampPass").click()
    page.reload()
    expect(page.locator(".etx-passes h4")).to_have_text("FuseClampPass")
    page.evaluate("location.hash = 'stage=preprocess&pass=1e9&partition=x&sort=-x&step=x'")
    expect(page.locator('.etx-pass[aria-selected="true"]')).to_have_count(1)


def test_arrow_keys_and_typing_add_nothing_to_the_history(show):
    page = show(long_model())
    go(page, "tag", "Ops")
    column(page, 1).first.click()
    entries = page.evaluate("history.length")
    for _ in range(5):
        page.keyboard.press("ArrowDown")
    expect(page).to_have_url(re.compile("ops=5"))
    page.get_by_label("Search the table").press_sequentially("layers")
    expect(page).to_have_url(re.compile("search=layers"))
    assert page.evaluate("history.length") == entries
    page.go_back()
    expect(page.locator(".etx-detail h3")).to_have_count(0)
