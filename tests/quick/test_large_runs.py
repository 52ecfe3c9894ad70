"""Saved runs that are within the limit on bytes, and costly in some other way."""

import dataclasses
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import python
from records import Lowered

import explorer
from explorer.record import etrun
from explorer.record.run import Gap, Record

# Either limit kills the process, where a timer would depend on the machine's load.
UNDER_A_CAP = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import explorer
try:
    run = explorer.load(sys.argv[1])
except explorer.RunFileError as error:
    print(json.dumps(str(error)))
else:
    run.to_html(sys.argv[1] + ".html")
    print(json.dumps("opened"))
"""


def history(changing):
    lines = [
        {"key": str(n), "target": "", "args": "", "value": "", "meta": ""} for n in range(10_000)
    ]
    run = {"name": "p", "status": "ok", "seconds": 0, "changed": lines[:changing]}
    start = {"stage": "emit", "method": "", "partition": None, "start": lines}
    return json.dumps({"histories": [start | {"passes": [run] * 10_000}]}).encode()


def log_of(line, size):
    return b'{"log":[' + (line + b",") * (size // (len(line) + 1) - 20) + line + b"]}"


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (lambda: b'{"log":["' + b"\\n" * 2**24 + b'"]}', "opened"),
        (lambda: history(changing=0), "opened"),
        (lambda: history(changing=1), "more often than any lowering"),
        (lambda: log_of(b'"ab"', etrun.MAX_UNPACKED_BYTES), "more than 16,777,216 values"),
    ],
    ids=["escapes", "idle passes", "busy passes", "short lines"],
)
def test_a_costly_run_opens_or_is_refused_within_2_gib(tmp_path, make, outcome):
    with zipfile.ZipFile(tmp_path / "r.etrun", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("manifest.json", '{"format": "etrun", "version": 1}')
        file.writestr("record.json", make())
    assert outcome in python(UNDER_A_CAP, tmp_path / "r.etrun", env={"OPENBLAS_NUM_THREADS": "1"})


def with_flops(flops):
    lowered = Lowered()
    first, second = lowered.record.ops
    return lowered.set(ops=(dataclasses.replace(first, flops=flops), second))


def test_the_largest_integer_is_shown(tmp_path):
    run = explorer.load(with_flops(2**63 - 1).saved(tmp_path / "r.etrun"))
    assert run.to_html(tmp_path / "r.html").exists()


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_flops(2**63),
        lambda: with_flops(10**400),
        lambda: Lowered(ms=float("nan")),
        lambda: Lowered(ms=1e308),
        lambda: Lowered().set(ops=()),
    ],
)
def test_save_writes_nothing_that_load_would_refuse(tmp_path, make):
    with pytest.raises(explorer.RunFileError, match="would not open"):
        etrun.write(make().record, tmp_path / "r.etrun")
    assert list(tmp_path.iterdir()) == []


def test_one_fault_at_every_op_does_not_give_a_gap_for_each():
    record = Record()
    for number in range(5000):
        record.note_gap(Gap("tag", f"The reason for op {number}", "it broke"))
    record.note_gap(Gap("emit", "The file", "it broke"))
    assert [gap.stage for gap in record.gaps] == ["tag"] * 101 + ["emit"]
    assert "only its first gaps" in record.gaps[-2].detail


TEXTS = st.text('"\\[]{},9n', max_size=30)
VALUES = st.recursive(
    TEXTS | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
)


def is_within(value, levels):
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(is_within(item, levels - 1) for item in items)
    return not isinstance(value, int) or abs(value) < 2**63


@given(VALUES, st.integers(1, 9), st.sampled_from([None, 1]))
def test_the_scan_agrees_with_a_decoder_wherever_its_chunks_end(value, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(etrun, "_CHUNK_BYTES", chunk)
        patch.setattr(etrun, "MAX_NESTING", 3)
        problem = etrun.exceeded(json.dumps([value], indent=indent).encode())
    assert (problem is None) == is_within([value], 3)
