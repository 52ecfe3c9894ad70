"""How quickly a report is written and responds, and how that grows with the record.

    python benchmarks/report.py RUN.etrun [--against CHECKOUT]

With no saved run there, SmolLM2-135M is lowered for XNNPACK and saved to it, which takes minutes.
With `--against`, the large report is timed in turn with the one that another checkout writes.
"""

import argparse
import dataclasses
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

import explorer
from explorer.record import etrun
from explorer.record.run import Record

WRITE = """
import explorer, resource, sys
explorer.load(sys.argv[1]).to_html(sys.argv[2])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
PROBE = Path(__file__).with_name("probe.js")
_PAIRS = 3
_OP_FIELDS = {"op_id", "cause_op_id", "op_ids", "inputs"}


def process(code: str, *args: Path) -> tuple[float, str]:
    """The best of three times, and the output."""
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", code, *args], capture_output=True, text=True, check=True
        )
        runs.append((time.perf_counter() - started, done.stdout))
    return min(runs)


def repeated(record: Record, times: int) -> Record:
    """The same model several times over, as that many methods."""

    def moved(value: Any, copy: int, by: int | None = None, text: bool = False) -> Any:
        if isinstance(value, tuple):
            return tuple(moved(item, copy, by, text) for item in value)
        if not dataclasses.is_dataclass(value):
            if text and value:
                return f"{value}.{copy}"
            return value + by if by and isinstance(value, int) else value
        ops, calls, kind = copy * len(record.ops), copy * len(record.aten), type(value).__name__
        shifts = dict.fromkeys(_OP_FIELDS, ops) | {
            "origin": calls,
            "ids": by if kind == "Line" else None,
        }
        shifts["id"] = {"Op": ops, "AtenCall": calls}.get(kind)
        inside = (calls if value.stage == "decompose" else ops) if kind == "PassHistory" else by
        names = {"method", "partition", *(["id"] if kind == "Partition" else [])}
        changes = {}
        for field in dataclasses.fields(value):
            carries = field.name in ("start", "passes", "changed") and kind != "Event"
            item = getattr(value, field.name)
            if field.name == "added":
                changes["added"] = tuple((at, moved(line, copy, inside)) for at, line in item)
            else:
                changes[field.name] = moved(
                    item, copy, inside if carries else shifts.get(field.name), field.name in names
                )
        return dataclasses.replace(value, **changes)

    def grown(holder: Any) -> Any:
        lists = {
            f.name: getattr(holder, f.name)
            for f in dataclasses.fields(holder)
            if f.name != "stages"
        }
        rows = {
            k: v
            for k, v in lists.items()
            if isinstance(v, tuple) and v and dataclasses.is_dataclass(v[0])
        }
        return dataclasses.replace(
            holder,
            **{
                k: tuple(item for n in range(times) for item in moved(v, n))
                for k, v in rows.items()
            },
        )

    return dataclasses.replace(grown(record), program=record.program and grown(record.program))


def in_browser(report: Path) -> dict[str, Any]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        page.add_init_script(path=PROBE)
        page.goto(report.as_uri())
        return page.evaluate("probe()")


def main(saved: Path) -> None:
    record = etrun.read(saved)
    baseline, _ = process("import executorch.exir")
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            grown = repeated(record, times) if times > 1 else record
            path, report = etrun.write(grown, Path(folder) / "r.etrun"), Path(folder) / "r.html"
            seconds, memory = process(WRITE, path, report)
            print(f"{len(grown.ops):,} ops, {len(etrun.encode_json(grown)) / 1e6:.1f} MB of JSON")
            print(
                f"  load and write: {seconds:.2f} s, {seconds / baseline:.2f}x `import "
                "executorch.exir`"
            )
            print(
                f"  peak memory: {float(memory):.0f} MiB; report: "
                f"{report.stat().st_size / 1e6:.2f} MB"
            )
            found = in_browser(report)
            for name, samples in found.pop("actions").items():
                print(
                    f"  {name}: median {statistics.median(samples):.0f} ms, worst "
                    f"{max(samples):.0f} ms"
                )
            print(f"  {json.dumps(found)}")


def against(saved: Path, checkout: Path) -> None:
    """The other checkout's front end must have been bundled, with its `hatch_build.py`."""
    with tempfile.TemporaryDirectory() as folder:
        path = etrun.write(repeated(etrun.read(saved), 10), Path(folder) / "r.etrun")
        reports = [Path(folder) / name for name in ("ours.html", "theirs.html")]
        for report, root in zip(reports, (Path(__file__).parents[1], checkout), strict=True):
            subprocess.run([sys.executable, "-c", WRITE, path, report], cwd=root, check=True)
        pairs = [list(map(in_browser, reports)) for _ in range(_PAIRS)]
    for figure in ("slowest", "freeze"):
        both = [(ours[figure]["ms"], theirs[figure]["ms"]) for ours, theirs in pairs]
        ratio = statistics.median(ours / theirs for ours, theirs in both)
        values = ", ".join(f"{ours:.0f} / {theirs:.0f} ms" for ours, theirs in both)
        print(f"{figure:<9}{ratio:.2f}x   {values}; ours is {pairs[-1][0][figure]['doing']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path)
    parser.add_argument("--against", type=Path)
    flags = parser.parse_args()
    if not flags.saved.exists():
        import models

        explorer.explore(*models.build("smollm2")).save(flags.saved)
    against(flags.saved, flags.against) if flags.against else main(flags.saved)
