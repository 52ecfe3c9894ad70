"""Two runs side by side, and many in a table."""

import dataclasses

import pytest
import torch
from support import Apply, explore
from torch import nn

import explorer
from explorer import samples


def retimed(path, factor, **machine):
    record = explorer.load(path)._index.record
    record.timings = tuple(
        dataclasses.replace(t, samples_ms=tuple(ms * factor for ms in t.samples_ms))
        for t in record.timings
    )
    record.machine |= machine
    return explorer.Run(record)


def test_ops_are_matched_by_origin_across_an_edit_and_a_backend():
    def model(*middle):
        return nn.ModuleDict({"first": nn.Linear(4, 4), **dict(middle), "last": nn.Linear(4, 2)})

    def chain(layers, x):
        for layer in layers.values():
            x = layer(x)
        return x

    before = explore(Apply(chain, model()), torch.ones(1, 4), "tag")
    after = explore(
        Apply(chain, model(("extra", nn.Linear(4, 4)))), torch.ones(1, 4), "tag", backend="vulkan"
    )
    compared = explorer.compare(before, after)
    rows = compared.ops.set_index("module")
    assert rows.change.to_dict() == {
        "layers.0.first": "moved",
        "layers.0.extra": "added",
        "layers.0.last": "moved",
    }
    assert (rows.a_placement["layers.0.last"], rows.b_placement["layers.0.last"]) == (
        "xnnpack",
        "vulkan",
    )
    assert compared.options.set_index("option").b["backend"] == "vulkan"
    assert sorted(compared.partitions.change) == ["added", "removed"]


def test_a_run_is_the_same_as_itself(saved):
    compared = explorer.compare(saved["aoti"], saved["aoti"])
    assert (
        compared.outcome == "same"
        and compared.options.empty
        and compared.timings.within_noise.all()
    )
    assert set(compared.ops.change) == set(compared.kernels.change) == {"same"}


@pytest.mark.parametrize(
    ("factor", "machine", "outcome", "words"),
    [
        (3, {}, "worse", "3x slower"),
        (0.2, {}, "better", "5x faster"),
        (1.03, {}, "same", "within noise"),
        (3, {"id": "other"}, "same", "different machines"),
    ],
)
def test_a_timing_counts_only_beyond_noise_and_on_one_machine(
    saved, factor, machine, outcome, words
):
    compared = explorer.compare(saved["xnnpack"], retimed(saved["xnnpack"], factor, **machine))
    assert compared.outcome == outcome and words in compared.verdict


def test_wrong_numbers_are_worse_however_fast(saved):
    assert explorer.compare(saved["xnnpack"], saved["wrong"]).outcome == "worse"


def test_a_sweep_survives_bad_points_and_resumes_the_finished_ones(tmp_path):
    def build(size):
        if size == 3:
            raise RuntimeError("no such size")
        return nn.Linear(size, 2), (torch.ones(1, size),)

    def run(sizes):
        return explorer.sweep(
            {"linear": build}, sizes=sizes, folder=tmp_path, benchmark_seconds=0.2, profile=False
        )

    first = run([2, 3]).table
    assert list(first.status) == ["ok", "failed"] and "no such size" in first.detail[1]
    second = run([2, 4])
    assert (
        list(second.table.resumed) == [True, False]
        and second.table.median_ms[0] == first.median_ms[0]
    )
    assert (
        list(second.plot("size").data[0].x) == [2, 4] and len(second.plot("file_bytes").data) == 1
    )
    assert "2 points" in second.to_html(tmp_path / "s.html").read_text()


def test_timed_runs_on_a_dask_cluster_do_not_overlap():
    distributed = pytest.importorskip("distributed")
    options = [{"per_op_mode": False}, {"per_op_mode": True}]
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        table = explorer.sweep(
            {"cnn": samples.cnn(8)},
            options=options,
            executor=client.get_executor(),
            benchmark_seconds=1,
        ).table
    assert list(table.status) == ["ok", "ok"] and table.partitions[0] < table.partitions[1]
    assert table.timed_to.min() <= table.timed_from.max()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backends": ["nope"]}, "xnnpack"),
        ({"options": [{"nope": 1}]}, "per_op_mode"),
        ({"untill": "tag"}, "until"),
        ({"sizes": [1]}, "function of the size"),
    ],
)
def test_a_wrong_sweep_raises_before_any_point_runs(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        explorer.sweep({"cnn": samples.cnn(8)}, **arguments)
