"""What `verify` and `benchmark` share: the settings, the program on disk and its child."""

import contextlib
import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower

from explorer.capture.exported import Programs, detached
from explorer.capture.lowering import Lowering
from explorer.capture.watcher import Watcher
from explorer.measure import bundle
from explorer.measure.bundle import Bundle
from explorer.measure.reference import Inputs, Reference
from explorer.measure.settings import Settings
from explorer.measure.worker import Worker


@dataclass
class Session(contextlib.ExitStack):
    lowering: Lowering
    reference: Reference
    # For each method, the example and then the further inputs to check.
    inputs: Mapping[str, list[Inputs]]
    settings: Settings
    # The methods whose example ran, rightly or not.
    ran: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__()
        self.record = self.lowering.record
        self.threads = self.settings.threads or torch.get_num_threads()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="explorer-")))
        self._workers: dict[str, Worker] = {}
        self._held: dict[str, Bundle] = {}
        self._program: Bundle | None = None
        self._undelegated: Bundle | None = None

    def worker(self, role: str) -> Worker:
        """The child for this role. Asking early lets it import torch while other work goes on."""
        if role not in self._workers or not self._workers[role].alive:
            self._workers[role] = self.enter_context(Worker(self.settings.timeout))
            self._held.pop(role, None)
        return self._workers[role]

    def holding(self, role: str, program: Bundle) -> Worker:
        worker = self.worker(role)
        if self._held.get(role) is not program:
            program.open_in(worker, self.threads)
            self._held[role] = program
        return worker

    def run(self, program: Bundle, method: str, values: list[Any]) -> list[Any]:
        return program.run(self.holding("program", program), method, values)

    @property
    def program(self) -> Bundle:
        self._program = self._program or bundle.write(self.lowering.emitted, self.folder)
        return self._program

    @property
    def undelegated(self) -> Bundle:
        """The same model and passes, lowered with no partitioner."""
        if self._undelegated is None:
            lowering = self.lowering
            programs = {name: detached(program) for name, program in lowering.programs.items()}
            skip = lowering.compile_config._skip_dim_order
            config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=skip)
            with Watcher.unobserved():
                edge = to_edge_transform_and_lower(programs, compile_config=config)
                for passes in lowering.transform_passes:
                    edge = edge.transform(passes)
                self._undelegated = self._emit(edge)
        return self._undelegated

    def relowered(self, programs: Programs) -> Bundle:
        """These edge programs, through the run's own partitioners."""
        config = copy.copy(self.lowering.compile_config)
        config._check_ir_validity = False
        with Watcher.unobserved():
            edge = EdgeProgramManager(dict(programs), None, config)
            for chosen in self.lowering.rounds:
                edge = edge.to_backend({m: p for m, p in chosen.items() if m in programs})
            return self._emit(edge)

    def _emit(self, edge: Any) -> Bundle:
        return bundle.write(edge.to_executorch(self.lowering.backend_config), self.folder)
