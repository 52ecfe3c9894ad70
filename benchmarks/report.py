"""How quickly a report is written and responds, and how that grows with the record.

    python benchmarks/report.py RUN.etrun

With no saved run there, SmolLM2-135M is lowered for XNNPACK and saved to it, which takes minutes.
"""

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
    if not saved.exists():
        import models

        explorer.explore(*models.build("smollm2")).save(saved)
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


if __name__ == "__main__":
    main(Path(sys.argv[1]))
