"""Runs saved by released versions, against the tables that those versions gave for them."""

import gzip
import json
from pathlib import Path

import pytest

import explorer

SAVED = Path(__file__).parents[1] / "saved_runs"
RELEASED = json.loads(gzip.decompress((SAVED / "v1_tables.json.gz").read_bytes()))


def as_released(table, columns):
    """A later release may add columns, after those that there were."""
    assert list(table.columns[: len(columns)]) == list(columns)
    return json.loads(table[list(columns)].to_json(orient="values", double_precision=15))


@pytest.mark.expects_gaps
@pytest.mark.parametrize("name", RELEASED)
def test_every_table_of_a_format_1_run_is_as_its_release_gave_it(saved, tmp_path, name):
    opened = explorer.load(saved[name])
    for run in (opened, explorer.load(opened.save(tmp_path / "again.etrun"))):
        for table, expected in RELEASED[name].items():
            assert as_released(getattr(run, table), expected["dtypes"]) == expected["rows"], table


def test_every_saved_run_has_its_released_tables(saved):
    assert set(saved) == set(RELEASED)
