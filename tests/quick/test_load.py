"""The measure of what other programs use, on made-up readings of the system's counters."""

from types import SimpleNamespace

import pytest

from explorer.devices import machine


@pytest.mark.parametrize(("ours", "steal", "share"), [(8, 0, 0.0), (2, 0, 0.75), (8, 2, 0.25)])
def test_only_others_work_counts(monkeypatch, ours, steal, share):
    seconds = 0

    def process(weight):
        def times():
            used = seconds * weight * ours / 2
            return SimpleNamespace(user=used, system=0, children_user=0, children_system=0)

        return SimpleNamespace(cpu_times=times, children=lambda recursive: [process(0.75)])

    def cpu_times():
        return SimpleNamespace(user=3 * seconds, nice=0, system=seconds, steal=seconds * steal / 2)

    monkeypatch.setattr(machine, "time", SimpleNamespace(monotonic=lambda: seconds))
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda: 4)
    monkeypatch.setattr(machine.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(machine.psutil, "Process", lambda: process(0.25))
    meter = machine.OtherLoad()
    seconds = 2
    assert meter.share() == share
