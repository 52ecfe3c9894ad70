"""Typed rows, as DataFrames, as JSON and as a page's tables."""

import dataclasses
import gzip
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from records import Lowered

import explorer
from explorer import plots
from explorer.analysis.tables import TABLES
from explorer.analysis.tables.rows import Private, as_frame, as_records, row_from
from explorer.record.run import Label
from explorer.views.blocks import Column, table

RELEASED = Path(__file__).parents[1] / "saved_runs" / "v1_tables.json.gz"
# The columns whose dtype the changelog says has changed, with the one that they have.
RETYPED = {
    ("inputs", "axis"): "Int64",
    ("inputs", "example"): "Int64",
    ("inputs", "bound"): "Int64",
    ("refusals", "op_id"): "int64",
    ("decompositions", "origin"): "int64",
}


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    count: int | None = None
    colour: Private[str] = "red"
    weight: float | None = None
    size: int = 3


def test_annotations_give_the_dtypes_even_of_columns_with_no_values():
    frame = as_frame(Row, [Row(name="a")])
    assert list(frame.columns) == ["name", "count", "weight", "size"]
    assert [str(dtype) for dtype in frame.dtypes[1:]] == ["Int64", "float64", "int64"]


def test_a_table_with_no_rows_still_has_its_columns():
    assert list(as_frame(Row, []).columns) == ["name", "count", "weight", "size"]


def test_json_records_leave_out_private_fields():
    records = as_records(Row, [Row(name="a", count=2)])
    assert records == [{"name": "a", "count": 2, "weight": None, "size": 3}]


def test_a_row_copies_from_its_source_each_field_that_is_not_given():
    source = Row(name="a", count=2, weight=0.5)
    assert row_from(Row, source, count=None) == Row(name="a", count=None, weight=0.5)


def test_a_record_finds_the_partition_of_a_delegated_op_and_of_no_other():
    record = Lowered(ops=["linear", "sort", "relu"], on_cpu=[1]).record
    (partition,) = record.partitions
    assert [record.partition_of(each) for each in (0, 1, None)] == [partition, None, None]
    assert record.partitions_by_op() == {0: partition, 2: partition}


def test_every_table_is_an_attribute_of_a_run():
    assert [name for name in TABLES if not hasattr(explorer.Run, name)] == []


@pytest.mark.expects_gaps
def test_numeric_columns_keep_the_dtypes_that_they_were_released_with(saved):
    for name, tables in json.loads(gzip.decompress(RELEASED.read_bytes())).items():
        run = explorer.load(saved[name])
        for table_name, released in tables.items():
            frame = getattr(run, table_name)
            for column, dtype in released["dtypes"].items():
                # The dtype of text depends on the version of pandas.
                if dtype in ("Int64", "int64", "float64", "bool"):
                    expected = RETYPED.get((table_name, column), dtype)
                    if expected == "int64" and frame.empty:
                        expected = "object"
                    assert str(frame.dtypes[column]) == expected, (name, table_name, column)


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
