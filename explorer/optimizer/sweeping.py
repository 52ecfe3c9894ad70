"""Runs a sweep's points on an executor, and keeps the finished ones in a folder."""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from explorer.arguments import checks
from explorer.devices import machine
from explorer.devices.host import pickling
from explorer.optimizer.points import Batch, Point, PointResult, unfinished_stage
from explorer.record import etrun
from explorer.util.files import digest

# Called with the point that has just finished, how many have, and how many are to run.
OnFinished = Callable[[Point, int, int], None]


def run_points(
    points: Sequence[Point],
    folder: Path | None,
    executor: concurrent.futures.Executor | None,
    on_finished: OnFinished,
) -> list[PointResult | None]:
    """Run the points that `folder` does not hold. A point that Ctrl-C cut short gives None."""
    files = [folder and folder / file_name(point) for point in points]
    results = [_resumed(file) if file else None for file in files]
    # A lowering takes about a gigabyte, and an AOTI build a core or two.
    workers = min(4, max(1, (os.cpu_count() or 2) // 2))
    pool = executor or concurrent.futures.ThreadPoolExecutor(workers)
    batch, futures = Batch(pool), {}
    try:
        for at, point in enumerate(points):
            if results[at] is None:
                futures[batch.submit(point)] = at
        for done, future in enumerate(concurrent.futures.as_completed(futures), 1):
            at = futures[future]
            results[at] = _saved(_result_of(future), files[at])
            on_finished(points[at], done, len(futures))
    except KeyboardInterrupt:
        pass
    finally:
        for future in futures:
            future.cancel()
        batch.kill()
        if executor is None:
            pool.shutdown(cancel_futures=True)
    return results


def _result_of(future: concurrent.futures.Future[PointResult]) -> PointResult:
    if error := future.exception():
        return PointResult(None, f"{type(error).__name__}: {error}")
    return future.result()


def _resumed(file: Path) -> PointResult | None:
    try:
        record = etrun.read(file)
    except (FileNotFoundError, etrun.RunFileError):
        return None
    # Earlier releases saved unfinished points too.
    return None if unfinished_stage(record) else PointResult(record, resumed=True)


def _saved(result: PointResult, file: Path | None) -> PointResult:
    try:
        if file and result.record and not unfinished_stage(result.record):
            etrun.write(result.record, file)
    except etrun.RunFileError as error:
        return dataclasses.replace(result, error=str(error))
    except OSError as error:
        return dataclasses.replace(result, error=f"the run could not be saved: {error}")
    return result


def file_name(point: Point) -> str:
    """The name of a point's saved run, which only a point with the same settings shares."""
    parts = [point.name, point.backend, point.options, point.size, point.arguments]
    # A runner or a library that has been rebuilt keeps its path.
    for name in ("runner", "libraries"):
        parts += map(digest, checks.files(name, point.arguments.get(name)))
    identity = json.dumps(_as_data([*parts, machine.versions()]))
    stem = re.sub(r"[^\w+]+", "-", f"{point.name} {point.backend_name}")[:60]
    return f"{stem}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.etrun"


def _as_data(value: Any) -> Any:
    """The whole value in JSON's types, for hashing. A `repr` shortens tensors and hides state."""
    import torch

    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    if isinstance(value, Mapping):
        return {str(_as_data(key)): _as_data(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        # A tensor's pickle holds its address.
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return [str(value.dtype), value.shape, value.stride(), hashlib.sha256(data).hexdigest()]
    return hashlib.sha256(pickling.dumps(value)).hexdigest()
