"""The figures of a report agree with each other, and lead to their tables and fixes."""

import csv
import io

from browsing import LAPTOP, costs, go
from playwright.sync_api import expect
from records import Lowered, event, in_two_steps

import explorer


def downloaded(page):
    """The name and the rows of the first table's file."""
    page.evaluate("""() => {
        const create = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            if (blob.type === "text/csv") window.blob = blob;
            return create(blob);
        };
        HTMLAnchorElement.prototype.click = function () { window.named = this.download; };
    }""")
    page.get_by_label("Download CSV").first.click()
    name, text = page.evaluate("async () => [window.named, await window.blob.text()]")
    return name, list(csv.DictReader(io.StringIO(text)))


def test_a_cost_names_its_whole_where_that_is_not_the_latency(show):
    events = (event("delegate", 41.0, 0), event("op", 84.0, 1))
    page = show(Lowered(on_cpu=(1,), ms=79.2, eager_ms=90).profiled(125.0, *events).run())
    assert [each[1:] for each in costs(page)] == [(84, 125)]
    expect(page.locator("header")).to_contain_text("profiled calls, which took 125 ms")


def test_one_step_is_chosen_for_the_whole_page_and_times_are_never_added(show):
    page = show(in_two_steps().run(), viewport=LAPTOP)
    step = page.get_by_role("tablist", name="Step")
    for label, time in (("prefill", "28.9 ms"), ("decode", "1.49 ms")):
        step.get_by_text(label).click()
        for view in (("tag", "Causes"), ("tag", "Ops"), ("benchmark", "Timeline")):
            go(page, *view)
            expect(page.locator(".etx-panel .etx-row", has_text=time)).to_have_count(1)
        go(page, "benchmark", "Breakdown")
        expect(page.locator(".slice", has_text="cumsum")).to_contain_text(time)
    page.reload()
    expect(step.get_by_text("decode")).to_have_attribute("aria-selected", "true")
    step.get_by_text("prefill").click()
    page.get_by_role("button", name="Select 1 op").first.click()
    expect(step.get_by_text("decode")).to_have_attribute("aria-selected", "true")
    expect(page.locator(".etx-detail")).to_contain_text("decode: 1.49 ms (measured)")
    expect(page.locator(".etx")).not_to_contain_text("30.4")


def test_an_op_that_was_optimised_away_leads_to_its_line_in_the_earlier_run(show):
    before, after = (Lowered("tag", ops=("linear", "clone")) for _ in range(2))
    after.set(ops=after.record.ops[:1]).change("partitions", 0, op_ids=(0,))
    page = show(explorer.compare(before.run(), after.run()))
    page.click('[data-name="Changed ops (1)"]')
    page.locator(".etx-row", has_text="optimised away").click()
    for _ in range(2):
        expect(page.locator(".etx-detail h3")).to_contain_text("clone only in run a")
        expect(page.locator(".etx-detail")).to_contain_text("secret_sauce_1")
        page.reload()


def test_a_comparisons_filter_keeps_an_op_that_is_split_between_backends(show):
    before, after = (Lowered("tag", ops=["add"] * 12, on_cpu=each) for each in ((), (1, 5)))
    after.change("ops", 1, origin=0)
    page = show(explorer.compare(before.run(), after.run()))
    page.click('[data-name="All ops"]')
    page.get_by_label("Filter by backend (b)").select_option("not delegated")
    expect(page.locator(".etx-row:not(.etx-head)")).to_have_count(2)


def test_a_tile_leads_to_its_table_and_an_op_to_its_fix(show, saved):
    run = explorer.load(saved["xnnpack"])
    page = show(run, viewport=LAPTOP)
    chosen = page.locator('[role="tab"][aria-selected="true"]')
    tiles = {"File size": ["emit", "File"], "Largest error": ["verify"]}
    for tile, view in {**tiles, "Delegated": ["tag", "Ops"]}.items():
        page.locator(".etx-stats > div", has=page.get_by_text(tile, exact=True)).click()
        expect(chosen).to_contain_text(view)
    expect(page.locator(".etx-stats button")).to_have_count(page.locator(".etx-stats dt").count())
    page.locator(".etx-row", has_text="static param").click()
    pane = page.locator(".etx-detail")
    pane.get_by_text("Fix: fold_constants").click()
    page.evaluate("() => { navigator.clipboard.writeText = async (text) => window.copied = text }")
    pane.get_by_role("button", name="Copy").first.click()
    assert page.evaluate("window.copied") == "fixes=['fold_constants']\n"


def test_a_csv_file_is_named_after_its_table_and_holds_whole_numbers(show):
    before, after = Lowered(ms=1.23456).file(123_456), Lowered(ms=0.98765).file(7_654_321)
    page = show(after.run())
    go(page, "benchmark")
    name, rows = downloaded(page)
    assert name == "net-benchmark-end-to-end.csv"
    assert float(rows[0]["against eager"]) == 2 / 0.98765
    assert float(rows[0]["10th percentile (ms)"]) == 0.98765 * 0.99
    name, rows = downloaded(show(explorer.compare(before.run(), after.run())))
    figures = {row["figure"]: (row["a"], row["b"]) for row in rows}
    assert name == "comparison-summary.csv"
    assert figures["median_ms"] == ("1.23456", "0.98765")
    assert figures["file_bytes"] == ("123456", "7654321")
