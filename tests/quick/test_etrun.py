"""The saved run: what opens, and what is refused."""

import json
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from processes import python
from records import Lowered

import explorer
from explorer.analysis.tables import TABLES
from explorer.record import etrun

MANIFEST = json.dumps({"format": "etrun", "version": 1})
fuzz = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def archive(path, **members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(f"{name}.json", data)
    return path


def stored(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("record.json"))


def use(run):
    for name in TABLES:
        getattr(run, name)
    return run._page(), repr(run), explorer.compare(run, run)._page()


def test_a_saved_run_opens_and_shows_without_torch(saved, tmp_path):
    code = """
import json, sys, explorer
run = explorer.load(sys.argv[1])
run.ops, run.findings, run.claims, run.to_html("r.html")
explorer.plots.memory(run), explorer.panels.Tagging(run)
print(json.dumps([name for name in ("torch", "executorch") if name in sys.modules]))
"""
    assert python(code, saved["xnnpack"], cwd=tmp_path) == []


def test_a_stage_that_a_saved_run_lacks_was_not_reached(tmp_path):
    record = stored(Lowered().run().save(tmp_path / "r.etrun"))
    record["stages"] = {name: record["stages"][name] for name in ("emit", "export")}
    manifest = MANIFEST.replace("1", str(etrun.VERSION))
    run = explorer.load(archive(tmp_path / "r.etrun", manifest=manifest, record=json.dumps(record)))
    assert list(run.stages.stage[run.stages.status == "ok"]) == ["export", "emit"]
    assert list(run.stages.detail).count("not reached") == 6


def test_a_run_too_large_to_open_is_not_saved(tmp_path, monkeypatch):
    run, path = Lowered().run(), tmp_path / "r.etrun"
    with zipfile.ZipFile(run.save(path)) as file:
        size = sum(member.file_size for member in file.infolist())
    monkeypatch.setattr(etrun, "MAX_UNPACKED_BYTES", size)
    assert explorer.load(run.save(path)).ops.equals(run.ops)
    monkeypatch.setattr(etrun, "MAX_UNPACKED_BYTES", size - 1)
    with pytest.raises(explorer.RunFileError, match="too large to save"):
        run.save(tmp_path / "other.etrun")
    assert list(tmp_path.iterdir()) == [path]


def understating_its_size(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("manifest.json", MANIFEST)
        file.writestr("record.json", b"{}" + b" " * 2**20)
        file.getinfo("record.json").file_size = 2


def test_source_text_can_be_left_out(saved, tmp_path):
    run = explorer.load(saved["xnnpack"])
    shared = run.save(tmp_path / "r.etrun", source=False)
    assert "self.direction.norm" in json.dumps(stored(saved["xnnpack"]))
    assert "self.direction.norm" not in json.dumps(stored(shared))
    assert list(explorer.load(shared).ops.line) == list(run.ops.line)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path, good: path.write_bytes(good[: len(good) // 2]), "truncated"),
        (lambda path, good: path.write_bytes(b""), "empty"),
        (lambda path, good: path.write_text("hello"), "not a zip"),
        (lambda path, good: archive(path, other="{}"), "no manifest"),
        (lambda path, good: archive(path, manifest=MANIFEST.replace("1", "99")), "newer release"),
        (lambda path, good: archive(path, manifest=MANIFEST), "record.json is missing"),
        (
            lambda path, good: archive(path, manifest=MANIFEST, record="[" * 100_000),
            "nested too deeply",
        ),
        (
            lambda path, good: archive(
                path, manifest=MANIFEST, record=b" " * (etrun.MAX_UNPACKED_BYTES + 1)
            ),
            "too large",
        ),
        (lambda path, good: archive(path, manifest=MANIFEST + " " * 2**16), "too large"),
        (lambda path, good: understating_its_size(path), "damaged"),
        (lambda path, good: archive(path, manifest=MANIFEST, record='{"ops": 3}'), "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, tmp_path, make, words):
    make(tmp_path / "r.etrun", saved["xnnpack"].read_bytes())
    with pytest.raises(explorer.RunFileError, match=words):
        explorer.load(tmp_path / "r.etrun")


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    target = tmp_path / "r.etrun"
    target.write_text("old")
    monkeypatch.setattr(type(target), "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        explorer.load(saved["crash"]).save(target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def opens_or_is_refused(path):
    try:
        run = explorer.load(path)
    except explorer.RunFileError as error:
        assert path.name in str(error)
    else:
        assert use(run)[0].steps


@fuzz
@given(
    st.lists(
        st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=4
    )
)
def test_damaged_bytes_open_or_are_refused(saved, tmp_path, edits):
    data = bytearray(saved["crash"].read_bytes())
    for where, byte in edits:
        data[int(where * len(data))] = byte
    (tmp_path / "r.etrun").write_bytes(data)
    opens_or_is_refused(tmp_path / "r.etrun")


ODD_VALUES = [
    None,
    -1,
    0,
    1,
    99,
    2**62,
    10**400,
    1e308,
    -1e308,
    1e-320,
    "",
    "x",
    "</script>",
    [],
    [99],
    [-1],
    [[]],
    {},
    True,
]


@pytest.mark.expects_gaps
@fuzz
@given(
    st.sampled_from(["xnnpack", "wrong", "aoti"]),
    st.sampled_from([1, etrun.VERSION]),
    st.randoms(use_true_random=False),
    st.sampled_from(ODD_VALUES),
)
def test_a_record_with_any_one_value_changed_opens_or_is_refused(
    saved, tmp_path, name, version, chance, value
):
    path = saved[name] if version == 1 else explorer.load(saved[name]).save(tmp_path / "new.etrun")
    holder = record = stored(path)
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key]) or chance.random() < 0.1:
            break
        holder = holder[key]
    holder[key] = value
    manifest = MANIFEST.replace("1", str(version))
    opens_or_is_refused(archive(tmp_path / "r.etrun", manifest=manifest, record=json.dumps(record)))
