"""Brings a run that an earlier release saved up to the present format.

Each migration takes one format to the next. What it knows of the old format's wording and of its
backends is frozen with that format, and must not follow the product.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any

from explorer.record.run import STAGES, Record

Document = dict[str, Any]

_V1_LABELS = {
    "xnnpack": {"title": "XNNPACK", "colour": "#0072b2"},
    "vulkan": {"title": "Vulkan", "colour": "#cc79a7"},
    "aoti": {"title": "AOTInductor", "colour": "#009e73"},
    "cuda": {"title": "CUDA", "colour": "#56b4e9"},
    "metal": {"title": "Metal", "colour": "#d55e00"},
}
_V1_BFLOAT16 = {
    "fix": "option:enable_bf16=true",
    "advice": "The fix lets XNNPACK take bfloat16.",
    "by_hand": "Give XnnpackPartitioner `enable_bf16=True`.",
}
_V1_WEIGHT_AS_INPUT = {
    "fix": "option:force_non_static_weights_for_f32_linear=true",
    "advice": "The fix lets XNNPACK take the weight as an input.",
    "by_hand": "Give XnnpackPartitioner `force_non_static_weights_for_f32_linear=True`.",
}
_V1_LARGER_TEXTURES = {
    "by_hand": "If your devices allow larger textures, raise `texture_limits`; or shorten the axis."
}
_V1_NO_TRITON_OPS = {
    "fix": "option:triton_kernel_mode=OFF",
    "advice": "The fix leaves attention to Inductor. Converting the model to bfloat16 also works.",
    "by_hand": "Add the compile spec `triton_kernel_mode=OFF`, or convert the model to bfloat16.",
}
_V1_PRODUCTS = ("aten.linear.default", "aten.addmm.default", "aten.mm.default")


def migrated(document: Document, version: int) -> Document:
    """A record's JSON, changed in place from format `version` to the present one."""
    for migration in _MIGRATIONS[version - 1 :]:
        migration(document)
    return document


def complete(record: Record) -> None:
    """Make up, in place, for what differs between releases that wrote the present format."""
    # A run saved before a stage existed did not reach it.
    for name in STAGES:
        record.add_stage(name)
    # Some messages were saved with the explanation as their first line.
    if (failure := record.failure) and failure.explanation:
        raised = failure.message.removeprefix(f"{failure.explanation}\n")
        record.failure = dataclasses.replace(failure, message=raised)
    # In a run saved before `cuts_outputs` existed, this is the one fix that does.
    if effect := record.cures.get("last_logits"):
        record.cures["last_logits"] = dataclasses.replace(effect, cuts_outputs=True)
    # Before `lacks_weights` existed, only this gap showed that a `.ptd` was not found.
    if record.program and any(gap.what == "The size of the weights" for gap in record.gaps):
        record.program = dataclasses.replace(record.program, lacks_weights=True)


def _from_format_1(record: Document) -> None:
    """Fill the fields that format 1 lacks, mostly from its sentences."""
    record["labels"] = _V1_LABELS
    record["stages"] = {stage["stage"]: _v1_stage(stage) for stage in record.get("stages", ())}
    record["gaps"] = [_v1_gap(stage, text) for stage, text in record.get("gaps", ())]
    if "the exported graph" in record["stages"].get("verify", {}).get("detail", ""):
        record["reference"] = {"kind": "program"}
    for check in record.get("checks", ()):
        check["ran"] = check["ok"] is None or bool(check.get("tolerance"))
    if record.get("options", {}).get("vulkan.force_fp16") == "true":
        for partition in record.get("partitions", ()):
            partition["precision"] = "float16" if partition["backend"] == "vulkan" else None
    for refusal in record.get("refusals", ()):
        refusal["suggestion"] = _v1_suggestion(refusal, record["ops"][refusal["op_id"]]["op"])
        is_foreign = not refusal["partitioner"].startswith(("xnnpack", "vulkan"))
        refusal["quotes_code"] = is_foreign and "False because `" in refusal.get("detail", "")
    for axis in (axis for each in record.get("inputs", ()) for axis in each.get("axes", ())):
        axis.update({name: None for name in ("declared_upper", "bound") if _is_huge(axis[name])})
    for history in record.get("histories", ()):
        _v1_history(history)
    for profile in record.get("profiles", ()):
        _v1_events(profile["events"], record.get("conversions", ()))
    if failure := record.get("failure"):
        _v1_failure(failure)
    if program := record.get("program"):
        _v1_program(program)


def _is_huge(bound: int | None) -> bool:
    """Whether a bound is beyond 64 bits, which no table can hold and no tensor can reach."""
    return bound is not None and bound >= 2**63


def _v1_stage(stage: Document) -> Document:
    detail = stage.get("detail", "not reached")
    if detail == "not reached":
        return {**stage, "detail": ""}
    return {
        **stage,
        "detail": detail.removesuffix(", reused"),
        "reached": True,
        "reused": detail.endswith(", reused"),
    }


def _v1_gap(stage: str, text: str) -> Document:
    what, _, detail = text.partition(" is unavailable: ")
    return {"stage": stage, "what": what, "detail": detail}


def _v1_suggestion(refusal: Document, op: str) -> dict[str, str] | None:
    obstacle = refusal.get("obstacle")
    if obstacle == "limit":
        return _V1_LARGER_TEXTURES
    if not refusal["partitioner"].startswith("xnnpack"):
        return None
    if obstacle == "dtype" and "is bfloat16" in refusal.get("detail", ""):
        return _V1_BFLOAT16
    return _V1_WEIGHT_AS_INPUT if obstacle == "weight" and op in _V1_PRODUCTS else None


def _v1_failure(failure: Document) -> None:
    headline = failure["message"].partition("\n")[0]
    if "triton_kernel_mode" in failure["message"]:
        failure["suggestion"] = _V1_NO_TRITON_OPS
    elif "was not decomposed or delegated" in headline:
        failure["cause"] = "kept_not_delegated"
    elif "was specialised" in headline:
        failure["cause"] = "specialised_axis"


def _v1_history(history: Document) -> None:
    start = history["start"]
    positions = {line["key"]: at for at, line in enumerate(start)}
    wiring = [
        [line["target"], line["value"]]
        + [positions.get(argument.strip("[]"), argument) for argument in line["args"].split(", ")]
        for line in start
    ]
    history["structure"] = hashlib.sha256(ascii(wiring).encode()).hexdigest()[:16]
    lines = list(start)
    for run in history["passes"]:
        lines += run.get("changed", ())
        lines += (line for _, line in run.get("added", ()))
    for line in lines:
        fields = re.split(r"; (?=\w+=)", line["meta"]) if line["meta"] else []
        line["meta"] = [field.partition("=")[::2] for field in fields]


def _v1_events(events: list[Document], conversions: list[Document]) -> None:
    served = {(c["partition"], *c["op_ids"]) for c in conversions if c["kind"] == "layout"}
    for event in events:
        place = (event.get("partition"), *event.get("op_ids", ()))
        event["converts_layout"] = "Transpose" in event["name"] and place in served


def _v1_program(program: Document) -> None:
    blob_users = {p["names"][0] for p in program["parts"] if p["section"] == "delegate blobs"}
    for instruction in program["instructions"]:
        if "::" in instruction["name"]:
            instruction["kind"] = "kernel"
        elif instruction.get("partition") or instruction["name"] in blob_users:
            instruction["kind"] = "delegate"
    places: dict[str, int] = {}
    for at, part in enumerate(program["parts"]):
        part["same_as"] = places.get(part.pop("duplicate_of", None))
        places.setdefault(f"{part['names'][0]} in {part['section']}", at)


_MIGRATIONS: tuple[Callable[[Document], None], ...] = (_from_format_1,)
