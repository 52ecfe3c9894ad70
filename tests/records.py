"""Builds small records by hand, so that analysis and views can be tested with no lowering."""

import dataclasses

import explorer
from explorer.record.graph import AtenCall, Constant, Frame, Op, Partition, Refusal, Site
from explorer.record.measurements import Check, Event, Profile, Timing
from explorer.record.program import PTE, Arena, FilePart, Program
from explorer.record.quantization import Accuracy, Layer, Quantization
from explorer.record.run import STAGES, Failure, Gap, Record

MACHINE = {"system": "Linux x86_64", "cpu": "Some CPU", "cores": "4", "id": "0000"}


class Lowered:
    """A chain of ops on XNNPACK that got as far as `until`, with nothing wrong until it is told.

    Each method changes the record and returns the builder; `run` gives the result.
    """

    def __init__(self, until="benchmark", ops=("linear", "relu"), on_cpu=(), ms=1.0, eager_ms=2.0):
        self.record = record = Record(title="Net", machine=dict(MACHINE), backends=("xnnpack",))
        record.scripts = {"": "def lower(program): ..."}
        reached = STAGES[: STAGES.index(until) + 1]
        for stage in reached:
            record.set_stage(stage, "skipped" if stage == "codegen" else "ok")
        self._add_graph(ops, with_ops="decompose" in reached)
        if "tag" in reached:
            self._tag(on_cpu)
        if "emit" in reached:
            self.file(100_000)
        if "verify" in reached:
            record.checks = (Check("forward", 0, "xnnpack", 0, True, 1e-6, tolerance="some"),)
        if "benchmark" in reached:
            record.timings = (_timing("xnnpack", ms), _timing("eager", eager_ms))

    def _add_graph(self, names, with_ops):
        record = self.record
        for at, name in enumerate(names):
            op = name if "." in name else f"aten.{name}.default"
            site = Site(f"layer{at}", "Layer", (Frame("net.py", at + 1, "forward"),))
            record.sources.setdefault("net.py", {})[at + 1] = f"x = secret_sauce_{at}(x)"
            record.aten += (AtenCall(at, "forward", op, site, (8,), "float32"),)
            inputs = (at - 1,) if at else ()
            edge = Op(
                at, "forward", f"n{at}", op, at, site, "x", inputs, (8,), "float32", flops=9999
            )
            record.ops += (edge,) if with_ops else ()

    def _tag(self, on_cpu):
        record = self.record
        taken = tuple(op.id for op in record.ops if op.id not in on_cpu)
        if taken:
            record.partitions = (
                Partition("xnnpack-0", "forward", "xnnpack", "XnnpackBackend", "t", taken, 0, 0, 0),
            )
        record.refusals = tuple(
            Refusal(op_id, "xnnpack", "derived", "no_support", detail="no config")
            for op_id in on_cpu
        )

    def run(self):
        return explorer.Run(self.record)

    def saved(self, path):
        return str(self.run().save(path))

    def set(self, **fields):
        vars(self.record).update(fields)
        return self

    def change(self, table, at, **fields):
        """Change one row of one of the record's tuples."""
        rows = list(getattr(self.record, table))
        rows[at] = dataclasses.replace(rows[at], **fields)
        return self.set(**{table: tuple(rows)})

    def file(self, size):
        parts = (FilePart(PTE, "program", ("all",), size),)
        return self.set(program=Program(parts, (), (Arena("forward", 1, 64),), ()))

    def then(self, stage, status, detail=""):
        self.record.set_stage(stage, status, detail)
        return self

    def failed(self, stage, message="It broke.", **fields):
        self.record.fail(Failure(stage, "a step", message, **fields))
        return self

    def wrong(self):
        self.change("checks", 0, ok=False, max_abs_error=0.5)
        return self.failed("verify", kind="wrong_numbers")

    def cannot_run_here(self):
        return self.then("verify", "unavailable", "no such runtime")

    def gap(self, stage):
        self.record.note_gap(Gap(stage, "Something", "KeyError: 1"))
        return self

    def busy(self):
        return self.change("timings", 0, other_load=0.9).change("timings", 1, other_load=0.9)

    def on(self, **machine):
        return self.set(machine=MACHINE | machine)

    def with_state(self):
        cache = Constant("forward", "cache", "mutated buffer", 32, (0,), all_zero=True)
        return self.set(constants=(cache,))

    def quantised(self, measured=None, in_eager=None, **layer):
        """Its first op is a quantised layer. The SQNRs are against its float form."""
        measured, in_eager = (
            () if db is None else (Accuracy("forward", 0, 1, db),) for db in (measured, in_eager)
        )
        layers = (Layer((0,), True, activation_dtype="int8", **layer),)
        self.record.add_stage("quantize")
        found = Quantization(
            has_float=bool(in_eager), layers=layers, simulated=in_eager, measured=measured
        )
        return self.set(quantization=found).then("quantize", "ok")

    def profiled(self, total_ms, *events):
        return self.set(profiles=(Profile("forward", "ETDump", True, 3, total_ms, events),))


def _timing(contender, ms):
    samples = tuple(ms * wobble for _ in range(6) for wobble in (0.99, 1.0, 1.01))
    return Timing("forward", contender, 1, samples, (3,) * 6)


def event(kind, ms, *op_ids, parent=None):
    partition = None if kind == "op" else "xnnpack-0"
    return Event(f"{kind} {op_ids}", kind, ms, 0.0, op_ids, partition, parent)


def in_modules(modules, ops=None):
    """A chain of one op in each of these modules."""
    lowered = Lowered("tag", ops=ops or ["linear"] * len(modules))
    for at, module in enumerate(modules):
        site = dataclasses.replace(lowered.record.ops[at].site, module=module)
        lowered.change("ops", at, site=site)
    return lowered


def in_two_steps():
    """A linear op and a cumsum that is not delegated, profiled in a prefill and a decode step."""
    lowered = Lowered(ops=("linear", "cumsum"), on_cpu=(1,))
    times = {"prefill": (60.0, 28.9), "decode": (0.5, 1.49)}
    profiles, timings = [], []
    for label, (linear, cumsum) in times.items():
        events = (event("delegate", linear, 0), event("op", cumsum, 1))
        profiles.append(Profile("forward", "ETDump", True, 3, linear + cumsum, events, label=label))
        timings.append(
            dataclasses.replace(_timing("xnnpack", 0.7 * (linear + cumsum)), label=label)
        )
    return lowered.set(profiles=tuple(profiles), timings=tuple(timings))
