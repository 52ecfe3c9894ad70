"""The rules, and the advice that they give with and without a fix on offer."""

import json

import pytest
from records import Lowered, event

from explorer import plots
from explorer.analysis import findings
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Label

AN_OPTION = Suggestion("Set it yourself.", "option:wide=true", "The fix sets it.")


def constant_work():
    return Lowered("tag", on_cpu=[0]).change("ops", 0, constant=True)


def declined_for_an_option():
    return Lowered("tag", on_cpu=[0]).change("refusals", 0, obstacle="dtype", suggestion=AN_OPTION)


def wrong_in_a_delegate():
    return (
        Lowered()
        .wrong()
        .set(failure=Failure("verify", "", "Wrong.", op_id=1, kind="wrong_numbers"))
    )


def no_delegate():
    lowered = Lowered("tag", on_cpu=[0, 1])
    return lowered.set(backends=(), labels={"xnnpack": Label("XNNPACK", "#000000")})


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (constant_work, "fold_constants"),
        (declined_for_an_option, "option:wide=true"),
        (wrong_in_a_delegate, "keep_on_cpu:aten.relu.default"),
        (no_delegate, "add_backend:xnnpack"),
    ],
)
def test_advice_speaks_of_a_fix_only_where_it_is_offered(build, fix):
    offered = build().set(scripts={fix: "the code"}).run().findings.iloc[0]
    assert (offered.fix, offered.fix_code) == (fix, "the code")
    assert offered.advice.startswith("The fix")
    without = build().run().findings
    assert without.fix.isna().all()
    assert without.advice[0]
    assert "fix" not in without.advice[0]


def test_a_fix_that_is_on_and_did_not_help_is_reported_and_not_offered_again():
    found = constant_work().set(fixes=("fold_constants",)).run().findings
    assert found.fix.isna().all()
    assert found.advice[0] == "fold_constants is already applied, but did not solve this."


def test_findings_are_ranked_by_measured_cost_and_a_cheap_op_is_left_out():
    lowered = Lowered(ops=["sort", "cumsum", "flip", "relu"], on_cpu=[0, 1, 2])
    events = [event("op", 2, 0), event("op", 6, 1), event("op", 0.1, 2), event("delegate", 1, 3)]
    found = lowered.profiled(10, *events).run().findings
    assert list(found.line) == [2, 1]
    assert list(found.cost_share) == pytest.approx([0.6, 0.2])


def test_a_risk_to_the_results_comes_before_a_warning_that_costs_nearly_all_the_time():
    lowered = Lowered(on_cpu=[0]).profiled(10, event("op", 9, 0), event("delegate", 1, 1))
    found = lowered.set(passes_to_skip=("NoSuchPass",)).run().findings
    assert list(found.kind) == ["pass_not_found", "costly_cpu_op"]
    assert list(found.severity) == ["warning", "warning"]
    assert found.message[1] == "linear at net.py:1 is not delegated: xnnpack does not support it."


@pytest.mark.expects_gaps
def test_a_rule_that_raises_is_a_gap_and_loses_nothing_else(monkeypatch):
    def broken(index):
        raise KeyError("our own bug")

    monkeypatch.setattr(findings, "RULES", ((broken, "emit", "the arena"), *findings.RULES))
    run = constant_work().run()
    assert list(run.findings.kind) == ["constant_work"]
    assert list(run.gaps.detail) == ["KeyError: 'our own bug'"]


def test_a_later_failure_lends_nothing_to_the_first():
    record = Lowered().wrong().record
    first = record.failure
    record.fail(Failure("verify", "execute", "It crashed.", traceback="Traceback of the crash"))
    assert record.failure == first
    assert record.stage("verify").detail == first.message


@pytest.mark.parametrize(
    ("named", "lead"), [(("relu",), ""), (("linear",), "relu at "), ((), "relu at ")]
)
def test_a_failures_place_leaves_out_an_op_that_its_explanation_names(named, lead):
    lowered = Lowered(ops=["linear", "relu"]).failed(
        "verify", op="aten.relu.default", op_id=1, explanation="It cannot.", named_ops=named
    )
    (message,) = lowered.run().findings.query("kind == 'failure'").message
    assert message == f"It cannot ({lead}{lowered.record.ops[1].site.describe()})."


def timed():
    events = [event("delegate", 5, 0, 1), event("kernel", 4, 0, 1, parent=0), event("op", 3, 2)]
    return Lowered(ops=["linear", "relu", "sort"], on_cpu=[2]).profiled(10, *events).run()


def test_the_bars_share_a_fused_kernel_and_show_what_is_left_over():
    figure = plots.timings(timed(), "op")
    names = figure.layout.yaxis.ticktext
    bars = {names[y]: x for trace in figure.data for x, y in zip(trace.x, trace.y, strict=True)}
    assert bars == {
        "sort": 3,
        "linear": 2,
        "relu": 2,
        "delegate calls, outside kernels": 1,
        "unaccounted": 2,
    }


def test_the_chrome_trace_lays_events_end_to_end_in_microseconds(tmp_path):
    events = json.loads(timed().to_trace(tmp_path / "t.json").read_text())["traceEvents"]
    spans = [(each["tid"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"]
    assert spans == [(1, 0, 5000), (2, 0, 4000), (1, 5000, 3000)]
