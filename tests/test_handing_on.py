"""Results as Markdown and as CSV, in which names stay text."""

import csv
import dataclasses
import html
import io
import re

import pytest
from conftest import SAVED
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import explorer
from explorer.cli import main
from explorer.views import markdown

NAMES = ["=1+1", "@all", "0.10", 'a,"b"', "-x", "größe"]
RENDER = MarkdownIt().enable(["table", "strikethrough"]).render
RUN = SAVED / "v2_xnnpack.etrun"


def tags(rendered):
    return set(re.findall(r"<(\w+)", rendered))


PIECES = [
    *"ab `*_~\\<>[]()|&@#$!:-\n",
    "<b>",
    "&amp;",
    "www.a.org",
    "http://a.org",
    ":smile:",
    "``",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_name_stays_text_in_markdown(name):
    rendered = RENDER(markdown.table([["name", "next"], [f"x {name}", "kept"]]))
    assert tags(rendered) <= {"table", "thead", "tbody", "tr", "th", "td", "code"}
    cell, after = re.findall(r"<td>(.*?)</td>", rendered, re.DOTALL)
    assert after == "kept"
    assert not re.search(r"[@#$]|://|www\.|:smile:", re.sub(r"<code>.*?</code>", "", cell))
    shown = html.unescape(re.sub(r"</?code>", "", cell))
    assert re.sub(r"[\s`]", "", shown) == re.sub(r"[\s`]", "", f"x{name}")


def test_a_run_and_a_comparison_are_summed_up():
    run, wrong = explorer.load(RUN), explorer.load(SAVED / "v2_wrong.etrun")
    rendered = RENDER(wrong.to_markdown())
    assert {"h3", "table", "ol"} <= tags(rendered)
    assert "gives wrong numbers" in rendered
    assert wrong.findings.fix[0] in rendered
    compared = explorer.compare(run, wrong).to_markdown()
    assert "**Verdict:** Worse" in compared
    assert "<td>file size</td>" in RENDER(compared)
    assert max(len(each.splitlines()) for each in (compared, run.to_markdown())) < 40


def test_the_commands_print_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["report", str(RUN), "--markdown"]) == 0
    assert capsys.readouterr().out.strip() == explorer.load(RUN).to_markdown().strip()
    assert main(["check", str(RUN), "--max-size", "1", "--markdown"]) == 1
    assert "<td>FAILED</td>" in RENDER(capsys.readouterr().out)
    assert main(["compare", str(RUN), str(RUN), "--markdown"]) == 0
    assert capsys.readouterr().out.startswith("### Comparison")
    with pytest.raises(SystemExit):
        main(["report", str(RUN), "--markdown", "--json"])


def test_a_table_is_copied_and_downloaded_as_it_is_shown(show):
    record = explorer.load(RUN)._index.record
    record.ops = tuple(
        dataclasses.replace(op, site=dataclasses.replace(op.site, module=NAMES[op.id % len(NAMES)]))
        for op in record.ops
    )
    run = explorer.Run(record)
    page = show(run, permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("tab", name="Ops", exact=True).click()

    def downloaded():
        with page.expect_download() as caught:
            page.get_by_label("Download CSV").first.click()
        return caught.value.path().read_text(encoding="utf-8-sig")

    text = downloaded()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["module"] for row in rows[:6]] == [
        "'=1+1",
        "'@all",
        "'0.10",
        'a,"b"',
        "'-x",
        "größe",
    ]
    times = [float(row["time (ms)"] or "nan") for row in rows]
    assert times == pytest.approx(list(run.ops.time_ms), nan_ok=True)
    page.get_by_label("CSV to the clipboard").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == text
    page.get_by_label("Search the table").fill("größe")
    assert {row["module"] for row in csv.DictReader(io.StringIO(downloaded()))} == {"größe"}
