"""How a run that was verified and timed on a device is read, compared and shared."""

import dataclasses
import json
import re

import pytest
from records import Lowered, event
from test_sharing import text_of

import explorer
from explorer.api.optimizing import Optimization
from explorer.cli import main
from explorer.optimizer.points import Point, PointResult
from explorer.record.calls import CalledStep, Calls
from explorer.record.generated import GeneratedInput
from explorer.record.measurements import OF_A_STEP, Check, DeviceInfo
from explorer.record.optimization import InTurn, Search, Trial
from explorer.record.run import Gap

BOARD = DeviceInfo("ssh://alice@garden-pi:2222", "Linux aarch64", "Cortex-A76", "4", "our runner")
CANNOT = "executor_runner cannot make this call"


def on(device=BOARD, until="benchmark", ms=1.0, **changes):
    lowered = Lowered(until, ms=ms).set(device=dataclasses.replace(device, **changes))
    if until == "benchmark":
        lowered.change("timings", 0, load_ms=7.0, peak_bytes=12_000_000, threads=0)
        lowered.set(timings=lowered.record.timings[:1])
        lowered.profiled(ms, event("op", ms / 2, 0), event("op", ms / 2, 1))
    return lowered


def unreachable(name=BOARD.name, why="it did not answer"):
    return on(DeviceInfo(name), "emit").then("verify", "unavailable", why)


def claim(lowered, name):
    return tuple(lowered.run().claims.set_index("claim").loc[name])


def summary(lowered):
    return lowered.run()._outline().summary


def search(before, after):
    timed = InTurn(before.record.timings[0], after.record.timings[0])
    after.set(fixes=("fold_constants",))
    trials = (
        Trial((), before.record, "baseline"),
        Trial(("fold_constants",), after.record, "kept", timed, timed),
    )
    return Optimization(Search(trials, 1, "finished", 1))


def swept(*results):
    point = Point("net", None, "xnnpack", None, None, {"device": BOARD.name})
    return explorer.Sweep([point] * len(results), list(results))


@pytest.fixture
def check(tmp_path, capsys):
    def run(now, *flags, baseline=None, source=True):
        if baseline:
            path = baseline.run().save(tmp_path / "baseline.etrun", source=source)
            flags += ("--baseline", str(path))
        status = main(["check", now.saved(tmp_path / "now.etrun"), *flags])
        return status, capsys.readouterr().out

    return run


def test_a_run_names_its_device(tmp_path):
    run = explorer.load(on().saved(tmp_path / "r.etrun"))
    for text in (repr(run), run.to_markdown()):
        assert BOARD.name in text
        assert "Cortex-A76" in text
    assert run.info["device"] == dataclasses.asdict(BOARD)
    assert run.benchmarks[["device", "load_ms", "peak_bytes"]].values.tolist() == [
        [BOARD.name, 7.0, 12_000_000]
    ]
    assert ["device cpu", "Cortex-A76"] in run._page().footer[0].blocks[0].rows


def test_a_run_in_the_python_runtime_has_no_device():
    run = Lowered().run()
    assert run.info["device"] is None
    assert run.benchmarks.device.isna().all()
    assert "device" not in repr(run)


def test_report_as_json_names_the_device(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["report", on().saved("r.etrun"), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["device"]["name"] == printed["benchmarks"][0]["device"] == BOARD.name


def test_a_sweep_and_a_search_name_their_device():
    assert swept(PointResult(on().record)).table.device.tolist() == [BOARD.name]
    assert BOARD.name in search(on(), on(ms=0.5)).verdict


@pytest.mark.parametrize(
    "make",
    [
        lambda: on().run(),
        lambda: unreachable().run(),
        lambda: swept(PointResult(on().record)),
        lambda: search(on(), on(ms=0.5)),
    ],
)
def test_nothing_of_a_device_is_said_to_be_the_hosts(tmp_path, make):
    shown = text_of(make().to_html(tmp_path / "r.html"))
    assert not re.search("(on|this|the) host|Host tim|this machine|on Some CPU|0 threads", shown)


def test_a_trace_names_the_device(tmp_path):
    assert f"forward on {BOARD.name}" in on().run().to_trace(tmp_path / "t.json").read_text()


@pytest.mark.parametrize(
    ("peak", "tile"),
    [(12_000_000, ("Peak memory", "12.0 MB", "loads in 7 ms")), (None, ("Load time", "7 ms"))],
)
def test_load_time_and_peak_memory_are_shown_where_known(peak, tile):
    last = summary(on().change("timings", 0, peak_bytes=peak)).stats[-1]
    assert (last.label, last.value, last.note)[: len(tile)] == tile


def test_speed_is_unchecked_on_a_device_and_spoils_nothing(check):
    status, why = claim(on(), "speed")
    assert (status, "eager is not timed on a device" in why) == ("unchecked", True)
    assert summary(on()).tone == "good"
    assert check(on())[0] == 0


def test_a_run_that_was_not_timed_on_its_device_is_not_green():
    lost = on(until="verify").then("benchmark", "unavailable", "the connection was lost")
    assert summary(lost).tone != "good"
    assert "the connection was lost" in claim(lost, "speed")[1]


def test_a_device_that_did_not_run_the_program_fails_the_gate(check):
    status, printed = check(unreachable())
    assert (status, "it did not answer" in printed) == (1, True)
    assert summary(unreachable()).verdict == f"It lowers; it was not run on {BOARD.name}."
    assert check(Lowered("emit").cannot_run_here())[0] == 0


def with_check(**fields):
    lowered = on()
    left_out = Check("forward", 1, "xnnpack", 0, None, detail=CANNOT, **fields)
    return lowered.set(checks=(*lowered.record.checks, left_out))


@pytest.mark.parametrize("ran", [False, True])
def test_a_size_that_the_runner_cannot_take_leaves_matches_unchecked(check, ran):
    other_size = GeneratedInput("forward", 1, 0, (), {"x.shape[0]": 2})
    lowered = with_check(generated=True, ran=ran).set(generated=(other_size,))
    why = f"it was not checked with x.shape[0] = 2: {CANNOT}"
    assert claim(lowered, "matches") == ("unchecked", why)
    assert claim(lowered, "runs")[0] == "yes"
    assert (summary(lowered).tone, why in summary(lowered).verdict) == ("plain", True)
    assert check(lowered)[0] == 1


def test_an_input_that_the_runner_cannot_take_is_not_counted_as_run():
    lowered = with_check(ran=False)
    assert claim(lowered, "runs") == ("yes", f"on 1 input, on {BOARD.name}")
    assert claim(lowered, "matches") == ("unchecked", f"1 of 2 outputs not compared: {CANNOT}")


def test_a_method_that_the_runner_cannot_call_is_neither_run_nor_failed():
    lowered = on(until="verify").change("checks", 0, ok=None, ran=False, detail=CANNOT)
    assert claim(lowered, "runs") == ("unchecked", f"forward was not run: {CANNOT}")
    assert summary(lowered).tone == "plain"


@pytest.mark.parametrize("ran", [False, True])
def test_a_sequence_that_the_runner_cannot_make_leaves_state_unchecked(ran):
    left_out = Check("forward", OF_A_STEP, "xnnpack", 0, None, detail=CANNOT, ran=ran, step=0)
    calls = Calls((CalledStep("forward", None, "x"),) * 3, (left_out,), given=False)
    lowered = on().with_state().set(calls=calls)
    status, why = claim(lowered, "state")
    assert (status, CANNOT in why) == ("unchecked", True)
    assert (claim(lowered, "runs")[0], summary(lowered).tone) == ("yes", "plain")


def test_findings_on_time_per_op_hold_on_a_device():
    lowered = Lowered(on_cpu=[1]).set(device=BOARD, timings=on().record.timings)
    findings = lowered.profiled(10, event("op", 9, 1)).run().findings
    assert findings[["kind", "cost_ms"]].values.tolist() == [["costly_cpu_op", 9]]


ELSEWHERE = {
    "name": lambda: on(ms=0.25, name="ssh://other"),
    "hardware": lambda: on(ms=0.25, cpu="Cortex-A53"),
    "runner": lambda: on(ms=0.25, runner="your executor_runner"),
    "python": lambda: Lowered(ms=0.25).profiled(0.25, event("op", 0.2, 0)),
}


@pytest.mark.parametrize("source", [True, False])
@pytest.mark.parametrize("other", ELSEWHERE)
def test_times_are_not_compared_across_devices(other, source):
    result = explorer.compare(on().run(), ELSEWHERE[other]().run())._for_sharing(source)
    assert result.outcome == "unknown"
    assert "the devices differ" in result.verdict
    assert not re.search("faster|slower|→", result.verdict)
    assert result.timings.speedup.isna().all()
    for table in (result.ops, result.kinds, result.partitions):
        assert table[["a_time_ms", "b_time_ms"]].isna().all(axis=None)
    tabs = {each.name: each.blocks for each in result._page().steps[0].tabs}
    assert [type(block).__name__ for block in tabs["Time"]] == ["TableBlock"]


def test_times_on_one_device_are_compared_whichever_machine_lowered():
    result = explorer.compare(on().run(), on(ms=0.25).on(cpu="Another CPU").run())
    assert (result.outcome, result.timings.speedup[0]) == ("better", 4)
    assert result.ops.b_time_ms.sum() == 0.25


def test_a_joined_dump_is_not_set_against_a_runs_own_profile():
    joined = on().change("profiles", 0, on_host=False).run()
    assert explorer.compare(on().run(), joined).ops.a_time_ms.isna().all()
    assert explorer.compare(joined, joined).ops.a_time_ms.notna().all()


@pytest.mark.parametrize("flags", [(), ("--no-source",)])
@pytest.mark.parametrize("other", ELSEWHERE)
def test_latency_against_a_baseline_from_another_device_fails(check, other, flags):
    status, printed = check(ELSEWHERE[other](), "--latency", *flags, baseline=on())
    assert (status, "the devices differ" in printed) == (1, True)
    assert not (flags and re.search("alice|garden", printed))


def test_a_baseline_with_no_address_goes_by_hardware_and_says_so(check):
    status, printed = check(on(), "--latency", baseline=on(), source=False)
    assert (status, "an address is not known" in printed) == (0, True)
    assert check(on(cpu="Cortex-A53"), "--latency", baseline=on(), source=False)[0] == 1


@pytest.mark.expects_gaps
@pytest.mark.parametrize(
    ("name", "message"),
    [
        (BOARD.name, f"{BOARD.name} did not answer"),
        (BOARD.name, "alice@garden-pi: Permission denied (publickey)."),
        (BOARD.name, "Garden-Pi has no room for alice in /home/alice/.cache"),
        ("ssh://pi", "ssh: connect to host garden.example port 2222: Connection refused"),
        ("ssh://pi", "ssh: Could not resolve hostname garden.example: Name or service not known"),
        ("ssh://pi", "Connection to garden.example closed by remote host."),
        ("ssh://pi", "Connection closed by 192.0.2.7 port 2222"),
        ("ssh://pi", "No ED25519 host key is known for garden.example and you have requested"),
        ("ssh://[2001:db8::7]:2222", "2001:db8::7 is not answering"),
        ("adb://GARDEN01", "GARDEN01 is offline"),
        ("adb://192.0.2.7:2222", "failed to connect to '192.0.2.7:2222'"),
        ("adb", "adb: device 'GARDEN01' not found"),
        ("local", "could not load alice/build/libmine.so or /opt/garden/libmine.so"),
    ],
)
def test_a_shared_run_holds_no_address(tmp_path, name, message):
    lowered = unreachable(name, message).failed("benchmark", message, explanation=message)
    lowered.set(
        device=DeviceInfo(name, runner="the executor_runner /home/alice/bin/executor_runner"),
        gaps=(Gap("verify", "A thing", message, message),),
        checks=(Check("forward", 0, "xnnpack", 0, None, detail=message),),
        libraries=("libmine.so",),
    )
    shared = explorer.load(lowered.run().save(tmp_path / "r.etrun", source=False))
    assert not re.search("(?i)alice|garden|2222|192.0|db8", repr(shared._index.record))
    assert shared.info["device"]["name"].startswith(name[:3])
    assert shared.info["libraries"] == ("libmine.so",)
    assert shared._for_sharing(False).info == shared.info


def test_a_name_of_the_model_that_is_also_the_hosts_is_kept():
    shared = on(name="ssh://verify@layer0").run()._for_sharing(False)
    assert shared.ops.module.tolist() == ["layer0", "layer1"]
    assert "verify" in shared.stages.stage.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: explorer.compare(Lowered().run(), on().run()),
        lambda: search(on(), on(ms=0.5)),
        lambda: swept(PointResult(on().record), PointResult(None, "garden-pi refused alice")),
    ],
)
def test_no_shared_result_shows_the_address(tmp_path, make):
    assert "garden" in text_of(make().to_html(tmp_path / "whole.html"))
    shared = text_of(make().to_html(tmp_path / "r.html", source=False))
    assert not re.search("alice|garden", shared + make().to_markdown(source=False))
