"""Typed rows, as DataFrames, as JSON and as a page's tables."""

import dataclasses
import gzip
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import explorer
from explorer import plots
from explorer.analysis.tables import TABLES
from explorer.analysis.tables.rows import Inferred, Private, as_frame, as_records
from explorer.record.run import Label
from explorer.views.blocks import Column, table

RELEASED = Path(__file__).parents[1] / "saved_runs" / "v1_tables.json.gz"


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    count: int | None = None
    colour: Private[str] = "red"
    weight: float | None = None
    size: Inferred[int | None] = 3


def test_annotations_give_the_dtypes_even_of_columns_with_no_values():
    frame = as_frame(Row, [Row(name="a")])
    assert list(frame.columns) == ["name", "count", "weight", "size"]
    assert [str(dtype) for dtype in frame.dtypes[1:]] == ["Int64", "float64", "int64"]


def test_a_table_with_no_rows_still_has_its_columns():
    assert list(as_frame(Row, []).columns) == ["name", "count", "weight", "size"]


def test_json_records_leave_out_private_fields():
    records = as_records(Row, [Row(name="a", count=2)])
    assert records == [{"name": "a", "count": 2, "weight": None, "size": 3}]


def test_every_table_is_an_attribute_of_a_run():
    assert [name for name in TABLES if not hasattr(explorer.Run, name)] == []


@pytest.mark.expects_gaps
def test_numeric_columns_keep_the_dtypes_that_they_were_released_with(saved):
    for name, tables in json.loads(gzip.decompress(RELEASED.read_bytes())).items():
        run = explorer.load(saved[name])
        for table_name, released in tables.items():
            dtypes = getattr(run, table_name).dtypes
            for column, dtype in released["dtypes"].items():
                # The dtype of text depends on the version of pandas.
                if dtype in ("Int64", "int64", "float64", "bool"):
                    assert str(dtypes[column]) == dtype, (name, table_name, column)


def test_a_pages_table_leaves_out_columns_that_are_empty_or_not_shown():
    columns = [
        Column("name", "text", lambda row: row.name),
        Column("weight", "number", lambda row: row.weight),
        Column("colour", "text", lambda row: row.colour, shown=False),
        Column("count", "int", lambda row: row.count),
    ]
    block = table([Row(name="a", count=0), Row(name="b")], columns)
    assert [column.name for column in block.columns] == ["name", "count"]
    assert block.rows == [["a", 0], ["b", None]]


def test_a_backend_has_the_colour_of_its_label_on_the_page_and_in_plots(saved):
    plain = explorer.load(saved["xnnpack"])
    record = explorer.load(saved["aoti"])._index.record
    run = explorer.Run(dataclasses.replace(record, labels={"aoti": Label("Mine", "#123456")}))
    assert run._page().colours["aoti"] == "#123456"
    assert explorer.compare(plain, run)._page().colours["aoti"] == "#123456"
    assert plots.roofline(run).data[1].marker.color == "#123456"


def test_a_report_is_written_without_importing_the_slow_libraries(saved, tmp_path):
    code = """
import sys, explorer
explorer.load(sys.argv[1]).to_html(sys.argv[2])
print(*(name for name in ("torch", "executorch", "pandas", "plotly") if name in sys.modules))
"""
    command = [sys.executable, "-c", code, saved["aoti"], tmp_path / "report.html"]
    assert subprocess.check_output(command, text=True).split() == []
