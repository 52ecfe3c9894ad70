"""The base of every backend built on `AotiBackend`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from explorer.backends.base import Backend
from explorer.backends.calls import Call
from explorer.backends.inductor import targets
from explorer.backends.inductor.options import BLOCKLIST, INDUCTOR_OPTIONS, inductor_options_for
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Record

if TYPE_CHECKING:
    from explorer.capture.pass_hooks import OnPass
    from explorer.capture.refusals import Listener

_FOLDS_STATE = "Inductor can mistake a buffer whose initial values are all equal for a constant."
_NO_FOLDING = Suggestion(
    by_hand=f"{_FOLDS_STATE} Turn off its `joint_graph_constant_folding`.",
    fix="inductor:joint_graph_constant_folding=false",
    advice=f"{_FOLDS_STATE} The fix turns that folding off.",
)


class InductorBackend(Backend):
    """A `Backend` for any subclass of `AotiBackend`. It records the `codegen` stage."""

    hook_targets = targets.ALL
    tagging_options = (BLOCKLIST.name,)
    runs_alone = can_keep_on_cpu = True

    def compile_config(self) -> Call:
        from executorch.exir import EdgeCompileConfig

        return Call(EdgeCompileConfig, (), {"_check_ir_validity": False, "_skip_dim_order": True})

    def keep_on_cpu(self, partitioner: Any, op: str) -> Call:
        from explorer.backends import keep_off

        name, number = keep_off.name_and_number(op)
        return Call(keep_off.keep_off_aoti, (partitioner, [name], *number), pasted=True)

    def with_blocklist(self, partitioner: Call, options: dict[str, Any]) -> Call:
        """The call that makes the partitioner, less the ops in the option `operator_blocklist`."""
        from explorer.backends.keep_off import keep_off_aoti

        blocked = options.get(BLOCKLIST.name)
        return Call(keep_off_aoti, (partitioner, blocked), pasted=True) if blocked else partitioner

    def with_inductor_options(self, backend_class: Any, options: dict[str, Any]) -> Call | None:
        """The `around_lowering` that applies `inductor_options`, which no compile spec carries."""
        given = options.get(INDUCTOR_OPTIONS.name)
        return Call(inductor_options_for, (backend_class, given), pasted=True) if given else None

    def listener(self, record: Record, name: str, partitioner: Any) -> "Listener":
        from explorer.backends.inductor.refusals import AotiListener

        return AotiListener(record, name, partitioner)

    def catch_passes(self, hooks: Hooks, backend_class: Any, on_pass: "OnPass") -> None:
        def custom_passes(call: UpstreamCall) -> list[Any]:
            return [_CaughtPass(each, on_pass) for each in call()]

        hooks.wrap(targets.CUSTOM_PASSES, custom_passes, on=backend_class)

    def watch_preprocess(self, hooks: Hooks, work: Preprocessing) -> None:
        from explorer.backends.inductor import build

        build.install(hooks, work, self)

    def explain_failure(self, failure: Failure) -> Failure:
        is_ours = (failure.partition or "").startswith(f"{self.name}-")
        if failure.cause == "wrong_state" and is_ours and failure.op_id is None:
            return dataclasses.replace(failure, suggestion=_NO_FOLDING)
        return failure

    def missing_device(self) -> str | None:
        """Why a program cannot be moved to the backend's device on this machine; None if it can."""
        return None

    def missing_compiler(self) -> str | None:
        """Why this machine cannot generate code; None if it can."""
        from torch._inductor import cpp_builder, exc

        try:
            cpp_builder.get_cpp_compiler()
        except (exc.InvalidCxxCompiler, RuntimeError):
            return (
                "AOTInductor needs a C++ compiler, and none was found. Install one (`apt install "
                "g++`, or `xcode-select --install` on a Mac), or name yours in the CXX variable."
            )
        return None

    def previewed_device(self) -> str | None:
        """The device that code is being written for, if a stand-in has taken its place."""
        return None


class _CaughtPass:
    """Hands a custom pass to `on_pass`. It may be any callable, so no hook on a class sees it."""

    def __init__(self, the_pass: Any, on_pass: "OnPass") -> None:
        self.__wrapped__, self._on_pass = the_pass, on_pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, graph: Any) -> None:
        from explorer.capture.pass_hooks import PassCall

        def in_place() -> None:
            self.__wrapped__(graph)  # Upstream ignores the result, so only changes in place count.

        self._on_pass(PassCall(self.__wrapped__, graph, in_place))
