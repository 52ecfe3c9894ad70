"""Classifies an exception from a lowering: a fault of the machine, or a `Failure` at some op."""

import ast
import dataclasses
import errno
import os
import re
import shutil
import tempfile
import traceback

from torch.fx import Node

from explorer.capture import callers, source, targets
from explorer.capture.hooks import Hooks
from explorer.errors import MachineFault
from explorer.fx import marks, nodes
from explorer.record.run import Failure, Record

_OUT_OF_SOMETHING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE)
# A tool that meets a full disk may say only that it failed, and its files are gone by then.
_NEARLY_FULL_BYTES = 2**20
# The names by which upstream's code usually calls the node that it is working on.
_NODE_VARIABLES = ("node", "n")
_GRAPH_LOOPS = (targets.INTERPRET, targets.INTERPRET_NODE, targets.VERIFY_GRAPH)

_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 100_000
_MISSING_OUT_VARIANTS = re.compile(r"Missing out variants: (\{.*?\})")
_KEPT_NOT_DELEGATED = "was not decomposed or delegated"
_WRITES_WITH_GRAD = "leaf Variable that requires grad is being used in an in-place operation"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ASIDE = re.compile(r" For more information, run with TORCH_LOGS=\S+")
# The end of a first line that only introduces the second, or that the second continues.
_RUNS_ON = re.compile(r"\A(.*(?:[:,(]|(?=\n\s*(?:- |Explanation: )))) *\n\s*")


def machine_fault(error: BaseException) -> str | None:
    """What is wrong with the machine, such as a full disk, if that caused the error."""
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    advice = f"The temp folder is {folder}; TMPDIR names another."
    for each in causes(error):
        if isinstance(each, MachineFault):
            return str(each)
        # A compiler's error quotes the system's message, and has no errno.
        for words in map(os.strerror, _OUT_OF_SOMETHING):
            if words in str(each):
                return f"this machine is at a limit: {words}. {advice}"
        if isinstance(each, OSError) and not os.access(folder, os.W_OK):
            return f"the temp folder is gone, or is not writable. {advice}"
    if os.path.isdir(folder) and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
        return f"the temp folder is full. {advice}"
    return None


def lost_import(error: BaseException) -> str | None:
    """The upstream name that the explorer's own code could not import, if that caused the error."""
    innermost = causes(error)[0]
    if not isinstance(innermost, ImportError):
        return None
    frames = traceback.extract_tb(innermost.__traceback__)
    if not (frames and frames[-1].filename.startswith(source.PACKAGE_FOLDER)):
        return None
    return (
        f"this version lacks a name that the explorer uses ({innermost}). Run `et-explorer doctor`."
    )


def describe(
    record: Record, stage: str, step: str, error: BaseException, partition: str | None = None
) -> Failure:
    """The `Failure` for an error, placed at an op and its source line where those can be found."""
    chain = causes(error)
    trace = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
    failure = Failure(stage, step, _message(chain), trace, partition=partition)
    if missing := _MISSING_OUT_VARIANTS.search(failure.message):
        names = sorted(ast.literal_eval(missing[1]))
        message = f"{', '.join(names)} has no out variant, and no delegate took it.\n"
        failure = dataclasses.replace(
            failure, kind="missing_out_variant", message=message + failure.message
        )
        return record.failure_at(failure, _first_not_delegated(record, names))
    if _KEPT_NOT_DELEGATED in failure.headline:
        failure = dataclasses.replace(failure, cause="kept_not_delegated")
    if stage == "emit" and _WRITES_WITH_GRAD in failure.headline:
        failure = dataclasses.replace(failure, cause="needs_no_grad")
    node = _node_in_traceback(record, stage, chain)
    return _at_node(record, failure, node) if node else _at_named_op(record, failure)


def causes(error: BaseException) -> list[BaseException]:
    """The error and what caused it, innermost first."""
    chain = [error]
    while True:
        last = chain[0]
        inner = last.__cause__ or getattr(last, "inner_exception", None)
        # An error raised while handling another usually wraps it, and then quotes it.
        if inner is None and last.__context__ and str(last.__context__)[:60] in str(last):
            inner = last.__context__ if str(last.__context__) else None
        if not isinstance(inner, BaseException) or any(inner is seen for seen in chain):
            return chain
        chain.insert(0, inner)


def names_op(text: str, op: str) -> bool:
    """Whether a message mentions this op, as `aten.mm` or as `aten::mm`."""
    pattern = rf"\b{re.escape(op.removesuffix('.default'))}\b"
    return bool(re.search(pattern, text.replace("::", ".")))


def _message(chain: list[BaseException]) -> str:
    """The innermost error's text, then the first line of each outer error that adds to it."""
    innermost = chain[0]
    text = _ASIDE.sub("", _COLOURS.sub("", str(innermost))).strip()
    if not text and (stack := traceback.extract_tb(innermost.__traceback__)):
        text = f"`{stack[-1].line}` in {stack[-1].name}"
    # The first line is shown alone, so it must say what is wrong.
    whole = _RUNS_ON.sub(r"\1 ", text)
    lines = [_shortened(f"{type(innermost).__name__}: {whole}")]
    for outer in chain[1:]:
        first = _ASIDE.sub("", str(outer)).strip().partition("\n")[0]
        if first and first not in lines[0] and text[:60] not in first:
            lines.append(f"{type(outer).__name__}: {first}"[:_LONGEST_MESSAGE])
    return _COLOURS.sub("", "\n".join(lines))


def _shortened(text: str) -> str:
    """The text without its middle, if long. Some errors print a whole graph before the cause."""
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} … {text[-half:]}"


def _node_in_traceback(record: Record, stage: str, chain: list[BaseException]) -> Node | None:
    """The node that the innermost upstream frame with one was working on."""
    stacks = (list(traceback.walk_tb(error.__traceback__)) for error in chain)
    frames = [frame for stack in stacks for frame, _ in reversed(stack)]
    modules = set(map(callers.module_of, frames))
    for loop in _GRAPH_LOOPS:
        if loop.module in modules:
            Hooks(record, stage).check(loop, "The op that upstream failed on")
    return callers.local_node(frames, _NODE_VARIABLES)


def _at_node(record: Record, failure: Failure, node: Node) -> Failure:
    """Place the failure at a node's edge op, or else at the ATen call that it came from."""
    if known := [op for op in marks.served_op_ids(node) if op < len(record.ops)]:
        name = nodes.op_name(node.target)
        return record.failure_at(
            failure, next((i for i in known if record.ops[i].op == name), known[0])
        )
    origin = marks.origin(node)
    if origin is None or origin >= len(record.aten):
        return _at_named_op(record, failure)
    return record.failure_at_call(failure, origin)


def _at_named_op(record: Record, failure: Failure) -> Failure:
    """Place the failure at the op that its headline names, if only one source line has it."""
    scope = next((p.op_ids for p in record.partitions if p.id == failure.partition), None)
    candidates = [record.ops[i] for i in scope] if scope else record.ops or record.aten
    named = [op for op in candidates if names_op(failure.headline, op.op)]
    if len({(op.op, op.site.file, op.site.line) for op in named}) != 1:
        return failure
    place = record.failure_at if record.ops else record.failure_at_call
    return place(failure, named[0].id)


def _first_not_delegated(record: Record, names: list[str]) -> int | None:
    """The id of the first non-delegated op that calls one of these operators."""
    delegated = {op_id for partition in record.partitions for op_id in partition.op_ids}
    prefixes = tuple(f"{name.replace('::', '.')}." for name in names)
    matches = (op.id for op in record.ops if f"{op.op}.".startswith(prefixes))
    return next((op_id for op_id in matches if op_id not in delegated), None)
