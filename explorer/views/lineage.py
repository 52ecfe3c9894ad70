"""Each op's whole story, for the detail pane and the graph."""

from collections import defaultdict
from typing import Any

from explorer.analysis import passes
from explorer.analysis.decomposition import decompositions, tally
from explorer.analysis.index import Index
from explorer.record import units
from explorer.views.blocks import op_label

_DECISIONS = {
    "kept": "kept whole, because {} asked",
    "core": "already Core ATen",
    "unchanged": "left whole: nothing decomposes it",
}
# A stage, what happened there, and another op that the words refer to.
_Entry = tuple[str, str] | tuple[str, str, int]


def _stories(index: Index) -> dict[int, list[_Entry]]:
    record = index.record
    story: dict[int, list[_Entry]] = defaultdict(list)
    for each in decompositions(index):
        fate = (
            _DECISIONS.get(each.decision, "").format(each.decided_by)
            or f"decomposed by {each.decided_by} into {tally(op.op for op in each.pieces)}"
        )
        for op in each.pieces:
            story[op.id] += [
                ("export", each.call.op),
                ("decompose", fate + (f"; {each.note}" if each.note else "")),
            ]
    lowered_to = defaultdict(list)
    for node in (node for codegen in record.codegen for node in codegen.post_grad):
        for op_id in node.op_ids:
            lowered_to[op_id].append(node.op)
    for refusal in record.refusals:
        text = (
            f"{refusal.reason} ({refusal.kind})"
            if refusal.partitioner == "portable"
            else f"declined by {refusal.partitioner} ({refusal.kind}): {refusal.reason}"
        )
        story[refusal.op_id].append(
            ("tag", text) if refusal.cause_op_id is None else ("tag", text, refusal.cause_op_id)
        )
    for op_id, partition in index.partition_of.items():
        story[op_id].append(("tag", f"delegated in {partition.id}"))
    fates = passes.fates(index)
    for op_id, events in fates.items():
        story[op_id] += [(f.stage, f.words) for f in events if f.stage == "preprocess"]
    for conversion in record.conversions:
        for op_id in conversion.op_ids:
            story[op_id].append(
                (
                    "preprocess",
                    f"{conversion.kind} copy of {units.size(conversion.bytes)}: "
                    f"{conversion.description}",
                )
            )
    for op_id, pieces in lowered_to.items():
        story[op_id].append(("codegen", f"Inductor's graph has it as {tally(pieces)}"))
    for kernel in (kernel for codegen in record.codegen for kernel in codegen.kernels):
        for op_id in kernel.op_ids:
            story[op_id].append(
                (
                    "codegen",
                    f"{'missing ' * (kernel.supported is False)}{kernel.kind} kernel {kernel.name}",
                )
            )
    for op_id, events in fates.items():
        story[op_id] += [
            (f.stage, f.words) for f in events if f.stage == "emit" and not f.metadata_only
        ]
    for tensor in record.program.tensors if record.program else ():
        if tensor.op_id is not None:
            story[tensor.op_id].append(
                (
                    "emit",
                    f"writes {units.size(tensor.bytes)} at offset {tensor.offset:,}, live from "
                    f"step {tensor.first} to {tensor.last}",
                )
            )
    for probe in record.divergence.probes if record.divergence else ():
        error = "" if probe.max_abs_error is None else f", off by {probe.max_abs_error:.3g}"
        story[probe.op_id].append(("verify", ("matches eager" if probe.ok else "wrong") + error))
    for op_id, ms in index.op_ms.items():
        basis = "an equal share of its kernel" if index.time_kind(op_id) == "shared" else "measured"
        story[op_id].append(("benchmark", f"{units.duration(ms)} ({basis})"))
    return story


def ops(index: Index) -> list[dict[str, Any]]:
    files = {file: number for number, file in enumerate(all_files(index))}
    stories = _stories(index)
    return [
        {
            "op": op_label(op.op),
            "call": (
                f"{op.name}: {units.tensor(op.out_dtype, op.out_shape)} = "
                f"{op_label(op.op)}({op.call})"
            ),
            "module": op.site.module,
            "frames": [(files[frame.file], frame.line) for frame in op.site.frames],
            "place": index.place(op.id),
            "partition": held.id if (held := index.partition_of.get(op.id)) else None,
            "inputs": op.inputs if op.parent is None or op.inputs else (op.parent,),
            "ms": index.op_ms.get(op.id),
            "story": stories.get(op.id, ()),
        }
        for op in index.record.ops
    ]


def all_files(index: Index) -> list[str]:
    return list(dict.fromkeys(frame.file for op in index.record.ops for frame in op.site.frames))
