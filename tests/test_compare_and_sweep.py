"""Two runs side by side, and many in a table."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.exir.dialects._ops import ops as edge_ops
from processes import wait_until
from support import Apply, explore, prepare
from torch import nn

import explorer
from explorer import samples
from explorer.devices.host import pickling
from explorer.optimizer.points import Batch, Point
from explorer.optimizer.sweeping import file_name
from explorer.record.optimization import Search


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
    assert compared.outcome == "same"
    assert compared.options.empty
    assert compared.timings.within_noise.all()
    assert set(compared.ops.change) == set(compared.kernels.change) == {"same"}


def test_points_that_differ_only_deep_inside_their_arguments_get_files_of_their_own():
    def name(options=None, **arguments):
        return file_name(Point("net", None, "aoti", options, None, arguments))

    def table(op, function):
        return {"decomposition_table": {op: function}}

    def changed_in_the_middle(value):
        return [torch.zeros(5000).index_fill(0, torch.tensor([2500]), value)]

    tanh, sine = torch.ops.aten.tanh.default, torch.ops.aten.sin.default
    names = [
        name(),
        name(table(tanh, lambda x: x)),
        name(table(sine, lambda x: x)),
        name(table(tanh, lambda x: -x)),
        name(check_inputs=changed_in_the_middle(1)),
        name(check_inputs=changed_in_the_middle(2)),
        name({"operator_blocklist": [edge_ops.edge.aten.tanh.default]}),
        name({"operator_blocklist": [edge_ops.edge.aten.sin.default]}),
    ]
    assert len(set(names)) == len(names)
    assert name(check_inputs=changed_in_the_middle(1)) == names[4]


def test_a_sweep_lowers_with_each_decomposition_table_and_resumes_each(tmp_path):
    tanh = torch.ops.aten.tanh.default
    options = [{"decomposition_table": {tanh: each}} for each in (torch.sin, torch.cos)]
    for resumed in (False, True):
        swept = explorer.sweep(
            {"net": (nn.Tanh(), torch.ones(4))},
            "aoti",
            options,
            folder=tmp_path,
            until="preprocess",
        )
        assert list(swept.table.resumed) == [resumed] * 2
        into = [run.decompositions.backend_into[0] for run in swept.runs]
        assert into == [["aten.sin.default"], ["aten.cos.default"]]


@pytest.mark.slow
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
    assert list(first.status) == ["ok", "failed"]
    assert "no such size" in first.detail[1]
    second = run([2, 4])
    assert list(second.table.resumed) == [True, False]
    assert second.table.median_ms[0] == first.median_ms[0]
    assert list(second.plot("size").data[0].x) == [2, 4]
    assert len(second.plot("file_bytes").data) == 1
    assert "2 points" in second.to_html(tmp_path / "s.html").read_text()


@pytest.mark.slow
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
    assert list(table.status) == ["ok", "ok"]
    assert table.partitions[0] < table.partitions[1]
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


def test_candidates_on_an_executor_get_the_calibration_of_a_quantising_fix(monkeypatch):
    sent = []
    monkeypatch.setattr(
        "explorer.optimizer.search.Searcher.run",
        lambda searcher, pte: (
            sent.append(searcher._lowerer._point) or Search((), None, "budget", 0)
        ),
    )
    batches = [(torch.full((1, 4), float(value)),) for value in range(3)]
    with ThreadPoolExecutor(1) as pool:
        for calibration in (batches, (each for each in batches)):
            given = {"fixes": ["quantize:int8"], "calibration": calibration, "executor": pool}
            explorer.optimize(nn.Linear(4, 2), batches[0], **given)
    for point in map(pickle.loads, map(pickling.dumps, sent)):
        workload = prepare(*point.source, **point.arguments)[0].workload
        assert [batch[0].sum() for batch in workload.calibration["forward"]] == [0, 4, 8]
    assert len(sent) == 2


def test_ending_one_batch_of_points_leaves_anothers_running(tmp_path):
    def waiting(name):
        (tmp_path / name).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        raise RuntimeError("it went on")

    with ThreadPoolExecutor(2) as pool:
        batches = {name: Batch(pool) for name in "ab"}
        futures = [
            batch.submit(Point(name, waiting, "portable", None, name, {}))
            for name, batch in batches.items()
        ]
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
            batches["a"].kill()
            assert "SIGKILL" in futures[0].result(60).error
        finally:
            (tmp_path / "go").touch()
        assert "it went on" in futures[1].result(60).error
