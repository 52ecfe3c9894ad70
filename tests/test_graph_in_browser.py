"""The graph in a report."""

import pytest
from browsing import NARROW, go
from playwright.sync_api import expect
from records import in_modules

import explorer

BLOCK = ("attention.query", "attention.key", "attention", "mlp.fc1", "mlp", "mlp.fc2")
SELECTED = '.etx-box[aria-pressed="true"]'


@pytest.fixture
def page(show):
    modules = ["embed", *(f"layers.{n}.{name}" for n in range(40) for name in BLOCK), "head"]
    opened = show(in_modules(modules).run(), viewport=NARROW)
    go(opened, "tag", "Graph")
    return opened


def within_the_graph(page, box):
    inner, outer = box.bounding_box(), page.locator(".etx-graph").bounding_box()
    return outer["y"] <= inner["y"] <= outer["y"] + outer["height"] - inner["height"]


def test_it_opens_whole_and_readable_with_repeats_as_repeats(page):
    expect(page.locator(".etx-box", has_text="39 built like layers.0")).to_be_visible()
    boxes = page.locator(".etx-box").all()
    assert all(within_the_graph(page, box) and box.bounding_box()["height"] > 26 for box in boxes)
    expect(page.locator(".etx-edge path")).to_have_count(len(boxes) - 1)


def test_any_group_folds_again_and_the_focus_stays(page):
    page.locator(".etx-box", has_text="layers.0.mlp.fc1").click()
    fold, expand = (page.get_by_role("button", name=n, exact=True) for n in ("Fold", "Expand"))
    for holder in ("layers.0.mlp", "layers.0", "layers"):
        fold.click()
        expect(page.locator(f"{SELECTED} > title")).to_have_text(holder)
    expect(fold).to_be_focused()
    expand.click()
    expect(page.locator(f"{SELECTED} > title")).to_have_text("layers.0")
    expect(expand).to_be_focused()
    page.locator(".etx-graph").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator(SELECTED)).to_contain_text("layers.1–39")
    page.keyboard.press("Tab")
    expect(page.locator(".etx-graph:focus-within")).to_have_count(0)


def test_it_pans_to_the_selection_and_a_search_with_no_match_keeps_it(page):
    search = page.get_by_label("Find an op or module")
    search.fill("layers.38.mlp.fc2")
    search.press("Enter")
    expect(page.locator(SELECTED)).to_contain_text("layers.38.mlp.fc2")
    assert within_the_graph(page, page.locator(SELECTED))
    search.fill("no such thing")
    search.press("Enter")
    expect(page.get_by_text("No match")).to_be_visible()
    expect(page.locator(SELECTED)).to_contain_text("layers.38.mlp.fc2")
    first = page.locator(".etx-box", has_text="embed")
    assert not within_the_graph(page, first)
    page.evaluate("location.hash = 'stage=tag&tab=Graph&ops=0'")
    expect(first).to_have_attribute("aria-pressed", "true")
    assert within_the_graph(page, first)


def test_it_folds_by_partition_colours_by_time_and_shows_a_neighbourhood(show, saved):
    run = explorer.load(saved["xnnpack"])
    page = show(run)
    go(page, "tag", "Graph")
    page.get_by_label("Fold the graph").select_option("partition")
    expect(page.locator(".etx-box", has_text="xnnpack-")).to_have_count(len(run.partitions))
    page.get_by_label("Find an op or module").fill("tanh")
    page.keyboard.press("Enter")
    expect(page.locator(SELECTED)).to_contain_text(["tanh"])
    page.get_by_label("Colour the graph").select_option("time")
    expect(page.locator('.etx-box:has(.etx-heat[opacity="1"])')).to_contain_text("58.5 ms")
    page.get_by_label("Fold the graph").select_option("neighbourhood")
    expect(page.locator(".etx-box")).to_have_count(3)
