"""The report in Chromium and Firefox, with the network off."""

import msgspec
import pytest
import torch
from browsing import (
    NARROW,
    click_centre,
    column,
    every_view,
    go,
    key_columns_out_of_view,
    widest_bar,
)
from playwright.sync_api import expect
from records import Lowered
from support import explore
from torch import nn

import explorer

pytestmark = pytest.mark.usefixtures("shared_children")

NASTY = "</script><img src=x onerror=window.owned=1><b>$x$"


def renamed(record, *pairs):
    text = explorer.record.etrun.encode_json(record)
    for old, new in pairs:
        text = text.replace(old.encode(), new.encode())
    return explorer.Run(msgspec.json.decode(text, type=type(record)))


def with_long_names(path):
    """As long as those of real models."""
    return renamed(
        explorer.load(path)._index.record,
        ('"module":"', '"module":"model.encoder.layer.11.attention.'),
        ("models.py", "modeling_xlm_roberta.py"),
    )


@pytest.mark.parametrize("name", ["xnnpack", "vulkan", "aoti", "wrong", "crash"])
def test_every_view_draws_offline_and_fits_900_px(show, saved, name):
    page = show(with_long_names(saved[name]), viewport=NARROW)
    for _ in every_view(page):
        assert page.inner_text(".etx-panel").strip()
        assert page.evaluate("document.documentElement.scrollWidth") <= 900
        assert key_columns_out_of_view(page) == []


def test_a_column_can_be_widened_even_until_the_key_column_is_out_of_view(show, saved):
    page = show(explorer.load(saved["aoti"]), viewport=NARROW)
    head = page.get_by_role("columnheader", name="kernel")
    head.locator(".etx-grip").hover()
    page.mouse.down()
    page.mouse.move(850, 0)
    page.mouse.up()
    assert head.bounding_box()["width"] > 700
    assert "time" in key_columns_out_of_view(page)
    head.locator(".etx-grip").dblclick()
    assert column(page, 2).evaluate_all(
        "cells => cells.every(c => [...c.children].every(s => s.scrollWidth <= s.clientWidth))"
    )
    expect(column(page, 2).locator(".etx-cut")).to_have_count(0)


def test_a_table_sorts_filters_and_searches(show, saved):
    run = explorer.load(saved["xnnpack"])
    page = show(run)
    go(page, "tag", "Ops")
    page.get_by_role("button", name="#").click()
    page.get_by_role("button", name="#").click()
    expect(column(page, 1).first).to_have_text(str(len(run.ops) - 1))
    page.get_by_label("Filter by backend").select_option("not delegated")
    expect(column(page, 1)).to_have_text(
        [str(each) for each in run.ops[run.ops.backend.isna()].id][::-1]
    )
    page.get_by_label("Search the table").fill("static param")
    expect(column(page, 2)).to_have_text(["convolution"])
    go(page, "tag", "Constants")
    go(page, "tag", "Ops")
    expect(column(page, 2)).to_have_text(["convolution"])
    page.get_by_label("Search the table").fill("")
    expect(column(page, 1)).to_have_text(["7", "5", "4"])


def test_search_matches_what_is_shown_and_a_filter_finds_ops_that_are_split(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "tag", "Ops")
    for typed, ids in {"project": ["9"], "58.5 ms": ["7"], "58.5 µs": []}.items():
        page.get_by_label("Search the table").fill(typed)
        expect(column(page, 1)).to_have_text(ids)
    go(page, "decompose", "Every call")
    page.get_by_label("Filter by backend").select_option("not delegated")
    split = page.locator(".etx-panel .etx-row", has_text="xnnpack ×1, not delegated ×2")
    expect(split).to_be_visible()


def test_one_selection_follows_an_op_through_the_panels(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
    go(page, "benchmark", "By op")
    click_centre(page, widest_bar(page))
    expect(page.locator(".etx-detail")).to_contain_text("functional.conv1d(hidden, weight")
    expect(page.locator(".etx-detail")).to_contain_text("Expected weight to be a static param")
    go(page, "export")
    expect(page.locator('.etx-row[aria-selected="true"]')).to_contain_text(["conv1d"])
    page.get_by_text("Go to the cause").click()
    expect(page.locator('.etx-row[aria-selected="true"]')).to_contain_text(["div"])
    expect(page.locator(".etx-detail")).to_be_focused()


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


@pytest.mark.chromium_only("Playwright cannot set Firefox's colour scheme")
def test_it_follows_the_dark_theme(show, saved):
    page = show(explorer.load(saved["xnnpack"]), color_scheme="dark")
    expect(page.locator(".etx")).to_have_attribute("data-theme", "dark")


def test_it_works_by_keyboard(show, saved):
    page = show(explorer.load(saved["xnnpack"]))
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
    page = show(renamed(run._index.record, ('"layer', f'"{NASTY}')))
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
    page = show(run, viewport=NARROW)
    claims = page.get_by_role("group", name="What was checked").get_by_role("button")
    expect(claims).to_have_text(
        ["✓lowers", "✓runs", "✓matches", "?state: not checked", "✕speed", "!1 gap"]
    )
    assert len({claim.bounding_box()["y"] for claim in claims.all()}) == 1
    page.get_by_role("button", name="speed: no").click()
    expect(page.locator(".etx-evidence")).to_have_text("3x slower than eager")
    page.get_by_role("button", name="1 gap").click()
    expect(page.locator(".etx-evidence")).to_contain_text("Something is unavailable")


def test_code_in_a_finding_is_set_as_code_and_stays_text(show):
    run = Lowered(until="export").failed("decompose", message="No `<b>x</b>` after 5`").run()
    finding = show(run).locator(".etx-finding")
    expect(finding.locator("code")).to_have_text(["<b>x</b>"])
    expect(finding).to_contain_text("No <b>x</b> after 5`")


def test_a_comparison_is_a_report_too(show, saved):
    runs = with_long_names(saved["xnnpack"]), with_long_names(saved["aoti"])
    page = show(explorer.compare(*runs), viewport=NARROW)
    assert [key_columns_out_of_view(page) for _ in every_view(page)] == [[]] * 9
