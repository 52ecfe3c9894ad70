"""Runs saved by released versions, against the tables that those versions gave for them."""

import gzip
import json
import zipfile
from pathlib import Path

import pytest
from records import Lowered

import explorer
from explorer.record import etrun

SAVED = Path(__file__).parents[1] / "saved_runs"
RELEASED = json.loads(gzip.decompress((SAVED / "v1_tables.json.gz").read_bytes()))
LATER_KINDS = ("costly_kernel", "costly_delegated_op", "large_weight", "large_tensor")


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
            rows = as_released(getattr(run, table), expected["dtypes"])
            if table == "findings":
                # They are worked out on opening, and later releases have more rules.
                rows = [row for row in rows if row[0] not in LATER_KINDS]
            assert facts(table, expected, rows) == facts(table, expected, expected["rows"]), table


def facts(table, expected, rows):
    """Findings and causes are put into words on opening, and the words may get better."""
    worded = ("message", "advice") if table in ("findings", "causes") else ()
    return [
        [
            bool(cell) if name in worded else cell
            for name, cell in zip(expected["dtypes"], row, strict=True)
        ]
        for row in rows
    ]


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["xnnpack", "vulkan", "aoti", "wrong", "crash"])
def test_a_format_2_run_opens_whole(name):
    with zipfile.ZipFile(SAVED / f"v2_{name}.etrun") as file:
        stored = json.loads(file.read("record.json"))
    run = explorer.load(SAVED / f"v2_{name}.etrun")
    assert holds(json.loads(etrun.encode_json(run._index.record)), stored)
    assert run._page().steps


def test_a_format_1_axis_with_a_bound_beyond_64_bits_has_none(saved, tmp_path):
    with zipfile.ZipFile(saved["refused_input"]) as file:
        members = {name: json.loads(file.read(name)) for name in file.namelist()}
    members["record.json"]["inputs"][0]["axes"][0].update(declared_upper=2**64, bound=2**64)
    with zipfile.ZipFile(tmp_path / "r.etrun", "w") as file:
        for name, member in members.items():
            file.writestr(name, json.dumps(member))
    assert explorer.load(tmp_path / "r.etrun").inputs.bound.isna().all()


@pytest.mark.parametrize("message", ["It is fixed.\nGuardError: s0", "GuardError: s0"])
def test_a_saved_failure_opens_with_its_explanation_apart_from_its_message(tmp_path, message):
    lowered = Lowered("export").failed("export", message, explanation="It is fixed.")
    failure = explorer.load(lowered.saved(tmp_path / "r.etrun")).failure
    assert (failure.explanation, failure.message) == ("It is fixed.", "GuardError: s0")


def test_every_saved_run_has_its_released_tables(saved):
    assert set(saved) == set(RELEASED)
