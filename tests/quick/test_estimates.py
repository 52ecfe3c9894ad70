"""What `compare`, `check` and `optimize` make of a compiler's estimates."""

import pytest
from records import Lowered

import explorer
from explorer.cli import main
from explorer.optimizer import choices
from explorer.record.compiled import Estimate, EstimatedLayer


def estimated(cycles, on_cpu=(), clock_hz=5e8, sram=50_000):
    lowered = Lowered("emit", ops=("linear", "relu", "tanh"), on_cpu=on_cpu)
    layers = (EstimatedLayer("Conv2D", (0,), cycles, sram),)
    estimate = Estimate("Vela", "an NPU", clock_hz, sram, 1000, layers, partition="xnnpack-0")
    return lowered.set(estimates=(estimate,))


@pytest.mark.parametrize(
    ("a", "b", "outcome", "trial"),
    [
        (estimated(1000), estimated(500), "better", "kept"),
        (estimated(1000), estimated(1005), "same", "no gain"),
        (estimated(1000), estimated(2000), "worse", "slower"),
        (estimated(1000), estimated(500, on_cpu=(2,)), "worse", "no gain"),
        (estimated(500, on_cpu=(2,)), estimated(1000), "better", "kept"),
    ],
)
def test_fewer_cycles_count_only_if_no_work_left_the_npu(a, b, outcome, trial):
    assert explorer.compare(a.run(), b.run()).outcome == outcome
    assert choices.by_counts(a.record, b.record) == trial


def test_cycles_on_different_clocks_are_compared_as_times():
    compared = explorer.compare(estimated(1000).run(), estimated(1500, clock_hz=1e9).run())
    assert compared.outcome == "better"
    assert "2 µs → 1.5 µs" in compared.verdict


@pytest.mark.parametrize(
    ("lowered", "flags", "status", "words"),
    [
        (estimated(1000), "--max-cycles 1000", 0, "1,000, estimated"),
        (estimated(1001), "--max-cycles 1000", 1, "1,001"),
        (estimated(10, on_cpu=(2,)), "--max-cycles 1000", 1, "without the 1 op off the NPU"),
        (estimated(10, on_cpu=(2,)), "--max-cycles 1000 --max-cpu-ops 1", 0, "off the NPU"),
        (estimated(10), "--max-sram 32KiB", 1, "50,000"),
        (Lowered("emit"), "--max-cycles 1000", 1, "no backend estimated it"),
    ],
)
def test_limits_on_estimates(tmp_path, capsys, lowered, flags, status, words):
    assert main(["check", lowered.saved(tmp_path / "r.etrun"), *flags.split()]) == status
    assert words in capsys.readouterr().out


def test_more_cycles_than_the_baseline_fail(tmp_path, capsys):
    base, now = (estimated(n).saved(tmp_path / f"{n}.etrun") for n in (1000, 1100))
    assert main(["check", now, "--baseline", base]) == 1
    assert "cycles against baseline" in capsys.readouterr().out
    assert main(["check", base, "--baseline", now]) == 0
