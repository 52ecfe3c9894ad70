"""Watches a partition go to TOSA and through Vela."""

import functools
from typing import Any

from explorer.backends import Hooks, Preprocessing, UpstreamCall, served_op_ids
from explorer.backends.ethos_u import targets, tosa_graph, vela


def watch(hooks: Hooks, work: Preprocessing) -> None:
    """Record each partition's TOSA graph and Vela's estimates, and keep the graph to simulate."""
    makers: dict[str, tuple[int, ...]] = {}
    signature: tosa_graph.Signature | None = None

    def preprocess(call: UpstreamCall, program: Any) -> Any:
        nonlocal signature
        signature = tosa_graph.signature_of(program)
        return call()

    def serialise(call: UpstreamCall, node: Any, _: Any, __: Any, ___: Any, outputs: Any) -> Any:
        makers.update(dict.fromkeys(outputs, served_op_ids(node)))
        return call()

    def compile_(call: UpstreamCall, flatbuffer: bytes, spec: Any) -> Any:
        # Upstream appends its folders to this list.
        flags, graph = list(spec.compiler_flags), None
        with work.observing("The TOSA graph"):
            graph = tosa_graph.read(flatbuffer, makers)
            work.add_listing("TOSA", graph.lines)
            assert signature is not None
            run = functools.partial(tosa_graph.run, flatbuffer, graph.inputs, signature)
            work.add_reference_model("TOSA's reference model", run)
        makers.clear()
        compiled = call()
        if graph:
            with work.observing("Vela's estimate"):
                vela.add_estimate(work, flatbuffer, flags, graph)
        return compiled

    hooks.wrap(targets.SERIALISE_NODE, serialise)
    hooks.wrap(targets.PREPROCESS, preprocess)
    hooks.wrap(targets.COMPILE, compile_)
