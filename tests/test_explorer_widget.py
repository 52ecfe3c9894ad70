"""`Explorer` and the panels, driven from Python."""

import gzip
import json

import pytest
import torch
import traitlets
from executorch.exir import ExecutorchBackendConfig
from support import case, explore, find, placement, statuses
from torch import nn

import explorer
from explorer import panels, samples

pytestmark = pytest.mark.usefixtures("shared_children")


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} ran again"))


def test_the_controls_run_it_and_the_export_is_reused(monkeypatch):
    live = explorer.Explorer(*samples.cnn(8), until="tag")
    assert live.run is None
    find(live, "Run").click()
    forbid(monkeypatch, nn.Conv2d, "forward")
    find(live, "Backend").value, find(live, "Run to").value = "portable", "emit"
    find(live, "Run").click()
    assert [run.info["backends"] for run in live.runs] == [("xnnpack",), ()]
    assert statuses(live.run)["emit"] == "ok"
    assert "reused" in live.run.stages.detail[0]


def test_stages_are_sent_to_the_page_as_they_finish():
    live, seen = explorer.Explorer(*samples.cnn(8)), []
    live._stepper.observe(
        lambda change: seen.append(
            [s["status"] for s in json.loads(gzip.decompress(change.new))["steps"]]
        ),
        "_page",
    )
    live.start("emit")
    assert ["ok", "ok", "ok", "running"] in [each[:4] for each in seen]
    assert seen[-1][5] == "ok"


def test_a_tagging_option_retags_without_decomposing_and_shows_what_moved(monkeypatch, tmp_path):
    model, args, _ = case("vulkan_texture_limit").build()
    expected = explore(
        model,
        args,
        backend="vulkan",
        options={"texture_limits": (32768, 16384, 2048)},
        pte=tmp_path / "fresh.pte",
    )
    live = explorer.Explorer(model, args, backend="vulkan", pte=tmp_path / "reused.pte")
    live.start("emit")
    forbid(monkeypatch, torch.export.ExportedProgram, "run_decompositions")
    find(live, "texture_limits").value = "(32768, 16384, 2048)"
    assert placement(live.run) == placement(expected)
    assert list(live.comparison.ops.change) == ["moved", "same", "moved", "same", "same"]
    monkeypatch.undo()  # Vulkan's passes decompose small graphs of their own.
    assert "reused" in live.start("emit").stages.detail[1]
    assert (tmp_path / "reused.pte").read_bytes() == (tmp_path / "fresh.pte").read_bytes()


def test_an_option_that_changes_what_is_kept_whole_decomposes_again():
    model, args = nn.Linear(4, 4), (torch.ones(1, 4),)
    live = explorer.Explorer(model, args)
    live.start("tag")
    find(live, "operator_blocklist").value = "aten.linear.default"
    assert list(live.run.ops.op) == ["aten.permute_copy.default", "aten.addmm.default"]


def test_a_bad_option_is_reported_in_the_widget_as_text():
    live = explorer.Explorer(nn.ReLU(), torch.ones(1), backend="vulkan")
    find(live, "texture_limits").value = "<b>big"
    assert "three positive integers" in live._status.value
    assert "&lt;b&gt;" in live._status.value


def test_try_it_lowers_again_and_compares():
    live = explorer.Explorer(
        *case("conv_softmax_wrong_axis").build()[:2], benchmark_seconds=0.2, profile=False
    )
    live.start()
    live._stepper._heard({"fix": live.run.findings.fix[0]})
    assert live.comparison.outcome == "better"
    assert "wrong numbers → correct" in live.comparison.verdict
    assert {"median_ms", "partitions", "file_bytes", "max_abs_error"} <= set(
        live.comparison.summary.figure
    )
    assert live.start("tag").info["fixes"] == ("keep_on_cpu:aten._softmax.default",)
    undo = find(live, "Undo: keep_on_cpu:aten._softmax.default")
    find(live, "Backend").value = "portable"
    assert undo.layout.display == "none"
    assert "without keep_on_cpu" in live._status.value


def test_a_fix_that_makes_things_worse_is_reported_and_dropped():
    live = explorer.Explorer(nn.Linear(4, 4), torch.ones(1, 4), backend="vulkan")
    assert live.try_fix("keep_on_cpu:aten.addmm.default").outcome == "worse"
    assert "worse" in live._status.value
    assert live.start("tag").info["fixes"] == ()


def test_the_selection_is_one_for_the_explorer_its_run_and_its_panels():
    live = explorer.Explorer(*samples.cnn(8))
    run = live.start("tag")
    tagging, export = panels.Tagging(run), panels.Export(run)
    live.selection = run.ops[run.ops.op.str.contains("conv")].id
    assert tagging.selection == export.selection == run.selection == [0, 3]
    export.selection = 1
    assert live.selection == [1]
    with pytest.raises(traitlets.TraitError, match="no op 99"):
        live.selection = [99]


def test_it_takes_explores_arguments_in_their_places():
    live = explorer.Explorer(nn.ReLU(), torch.ones(2), None, "portable", progress=False)
    pages = []
    live._stepper.observe(pages.append, "_page")
    assert live.start("emit").info["backends"] == ()
    assert len(pages) == 1


def test_ticking_an_option_after_wrong_numbers_is_not_called_better():
    live = explorer.Explorer(*case("conv_softmax_wrong_axis").build()[:2], until="verify")
    live.start()
    find(live, "enable_bf16").value = True
    assert live.comparison.outcome == "unknown"
    assert "wrong numbers → stopped after tag" in live.comparison.verdict


@pytest.mark.parametrize("lowerings_before_ctrl_c", [0, 1])
def test_an_interrupted_try_it_stops_at_once_and_leaves_the_fix_off(lowerings_before_ctrl_c):
    emitted = []

    def fail_or_interrupt(graph_module):
        emitted.append(graph_module)
        if len(emitted) > lowerings_before_ctrl_c:
            raise KeyboardInterrupt
        raise RuntimeError("a failure for the fix to cure")

    config = ExecutorchBackendConfig(passes=[fail_or_interrupt])
    live = explorer.Explorer(nn.ReLU(), torch.ones(2), backend_config=config)
    assert live.try_fix("fold_constants").outcome == "unknown"
    assert len(emitted) == lowerings_before_ctrl_c + 1
    assert "nterrupted" in live._status.value
    assert live.start("tag").info["fixes"] == ()
