"""Inductor's eager kernel cache."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from processes import python
from support import Apply, explore
from torch import nn
from torch._inductor import aoti_eager

import explorer

ADD, ARGS = torch.ops.aten.add.Tensor, (torch.ones(4), torch.ones(4))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        cache = explorer.eager_cache()
        assert cache.table.empty
        yield cache.compile(ADD, ARGS, {"alpha": 2})


@pytest.fixture
def index_file(compiled):
    path = aoti_eager.aoti_eager_cache_dir("aten", "cpu") / "add.Tensor.json"
    text = path.read_text()
    yield path
    path.write_text(text)


@pytest.mark.both_pairs
@pytest.mark.slow
def test_a_compiled_op_is_checked_timed_and_seen_by_upstream(compiled):
    assert (compiled.status, compiled.ok) == (
        "compiled",
        True,
    )
    assert compiled.kernel_ms > 0 < compiled.eager_ms
    (theirs,) = aoti_eager.load_aoti_eager_cache("aten", "add.Tensor", "cpu")
    (ours,) = explorer.eager_cache().table.itertuples()
    assert ours.library == theirs["kernel_path"]
    assert ours.library_bytes > 0
    assert "cpp_fused_add" in ours.source
    assert ours.arguments == ("float32[4] strides [1] on cpu",) * 2 + ("2",)


@pytest.mark.slow
def test_a_miss_names_the_field(compiled):
    cache = explorer.eager_cache()
    assert cache.lookup(ADD, ARGS, {"alpha": 2}).library == compiled.library
    assert (
        cache.lookup("aten.add.Tensor", (ARGS[0], torch.ones(5)), {"alpha": 2}).reason
        == "sizes of `other` is [5], cached [4]"
    )
    assert cache.lookup(ADD, ARGS, {"alpha": 3}).reason == "scalar_value of `alpha` is 3, cached 2"
    assert "no kernel" in cache.lookup("aten.mul.Tensor", ARGS).reason


@pytest.mark.parametrize("status", ["corrupt", "missing library", "dynamic shape"])
def test_a_bad_entry_is_shown_where_upstream_shows_nothing(index_file, status):
    (good,) = json.loads(index_file.read_text())
    bad = {
        "corrupt": {"kernel_path": good["kernel_path"]},
        "missing library": {**good, "kernel_path": "gone.so"},
        "dynamic shape": {**good, "meta_info": [{**good["meta_info"][0], "is_dynamic": True}]},
    }
    index_file.write_text(json.dumps([good, bad[status]]))
    cache = explorer.eager_cache()
    assert aoti_eager.load_aoti_eager_cache("aten", "add.Tensor", "cpu") == []
    assert list(cache.table.status) == ["ok", status]
    assert status in cache.lookup(ADD, ARGS, {"alpha": 2}).reason


def test_an_unreadable_index_is_not_overwritten(index_file):
    index_file.write_text("[{")
    assert explorer.eager_cache().compile(ADD, ARGS).status == "refused"
    assert index_file.read_text() == "[{"


@pytest.mark.slow
def test_hits_and_misses_are_those_of_the_real_dispatcher(compiled, tmp_path):
    library = tmp_path / "aoti_eager/aten/cpu/lib/one.so"
    library.parent.mkdir(parents=True)
    shutil.copy(compiled.library, library)
    script = Path(__file__).with_name("eager_dispatcher.py").read_text()
    answers = python(script, library, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert [call for call, ours, theirs in answers if ours != theirs] == []
    hits = {call for call, _, theirs in answers if theirs}
    assert {"aten.maximum.default 0", "aten.add.Tensor 1", "aten.add.Tensor 5"} <= hits
    assert len(answers) - len(hits) > 10


@pytest.mark.slow
def test_options_build_a_cached_kernel_again_and_it_can_be_removed(compiled, tmp_path, monkeypatch):
    shutil.copytree(aoti_eager.aoti_eager_cache_dir("", ""), tmp_path / "aoti_eager")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    cache, call = explorer.eager_cache(), (ADD, ARGS, {"alpha": 2})
    (before,) = cache.table.itertuples()
    scalar = cache.compile(*call, options={"cpp.simdlen": 1, "remove_runtime_assertions": True})
    assert (scalar.status, scalar.ok) == ("compiled", True)
    (theirs,) = aoti_eager.load_aoti_eager_cache("aten", "add.Tensor", "cpu")
    assert theirs["kernel_path"] == scalar.library != before.library
    assert ("at::vec" in before.source, "at::vec" in cache.table.source[0]) == (True, False)
    assert "simdlen" in cache.trials.options[0]
    assert (cache.remove(ADD, ARGS), cache.remove(*call), cache.remove(ADD)) == (0, 1, 0)
    assert not list(tmp_path.rglob("*.wrapper.so"))
    with pytest.raises(ValueError, match=r"cpp\.simdlen"):
        cache.compile(*call, options={"cpp.simd_len": 1})


def test_removing_a_bad_entry_brings_the_ops_other_kernels_back(index_file, tmp_path):
    (good,) = json.loads(index_file.read_text())
    (tmp_path / "mine.so").write_text("not the cache's")
    bad = {"meta_info": [{"is_dynamic": True}], "kernel_path": str(tmp_path / "mine.so")}
    index_file.write_text(json.dumps([good, bad]))
    assert explorer.eager_cache().remove(1) == 1
    assert len(aoti_eager.load_aoti_eager_cache("aten", "add.Tensor", "cpu")) == 1
    assert (tmp_path / "mine.so").exists()


def test_a_file_that_the_dispatcher_does_not_read_is_marked(index_file):
    shutil.copy(index_file, stale := index_file.with_name("sin.default.json"))
    cache = explorer.eager_cache()
    assert list(cache.table.status) == ["ok", "unused"]
    assert cache.remove("aten.sin.default") == 1
    assert not stale.exists()
    assert cache.lookup(ADD, ARGS, {"alpha": 2}).hit


@pytest.mark.slow
def test_reading_waits_for_upstreams_lock(compiled):
    reader = threading.Thread(target=lambda: explorer.eager_cache().table)
    with aoti_eager.aoti_eager_op_conf_lock("add.Tensor"):
        reader.start()
        reader.join(0.5)
        assert reader.is_alive()
    reader.join()


@pytest.mark.slow
def test_a_runs_op_is_compiled_or_refused_with_the_argument_at_fault(compiled, tmp_path):
    run = explore(
        Apply(
            lambda conv, x: torch.add(conv(x).flatten(), x.flatten(), alpha=2), nn.Conv1d(1, 1, 1)
        ),
        torch.ones(1, 1, 4),
        "decompose",
    )
    run, cache = explorer.load(run.save(tmp_path / "r.etrun")), explorer.eager_cache()
    refused, cached = cache.compile_op(run, 0), cache.compile_op(run, len(run.ops) - 1)
    assert refused.status == "refused"
    assert "`stride` is a list of numbers" in refused.detail
    assert (cached.status, cached.ok) == ("hit", True)
    assert "1 kernel for 1 op" in cache.to_html(tmp_path / "c.html").read_text()


@pytest.mark.slow
def test_a_registered_backend_is_asked_instead(compiled, monkeypatch):
    asked = []
    entry = {"meta_info": [{"string_value": "mine"}], "kernel_path": "theirs.bin"}
    monkeypatch.setattr(aoti_eager, "_aoti_compile_backends", {})
    aoti_eager.register_aoti_compile_backend(
        "toy", lambda *args, **_: asked.append(args[:3]) or "", lambda *_: [entry]
    )
    cache = explorer.eager_cache("toy", ops=[ADD])
    assert list(cache.table.arguments) == [("'mine'",)]
    assert cache.compile(ADD, ARGS).status == "failed"
    assert asked == [("aten", "add.Tensor", "toy")]
