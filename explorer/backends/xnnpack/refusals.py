"""What XNNPACK's refusals mean: the weight, dtype or check behind each."""

from typing import Any

import torch
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_qparam, is_quant
from executorch.backends.xnnpack.utils.utils import is_param_node
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from explorer.backends.xnnpack import targets
from explorer.capture import verdicts
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.refusals import Listener
from explorer.fx import nodes
from explorer.record.graph import Op, Refusal, Suggestion
from explorer.util import units

_PRODUCTS = ("aten.linear.default", "aten.addmm.default", "aten.mm.default")
_TAKE_BFLOAT16 = Suggestion(
    by_hand="Give XnnpackPartitioner `enable_bf16=True`.",
    fix="option:enable_bf16=true",
    advice="The fix lets XNNPACK take bfloat16.",
)
_WEIGHT_AS_INPUT = Suggestion(
    by_hand="Give XnnpackPartitioner `force_non_static_weights_for_f32_linear=True`.",
    fix="option:force_non_static_weights_for_f32_linear=true",
    advice="The fix lets XNNPACK take the weight as an input.",
)


class XnnpackListener(Listener):
    """Explains each op that XNNPACK declines by its dtype, weight, precision or failed check."""

    traces_checks = False

    def install(self, hooks: Hooks) -> None:
        """Hook the dtype check too, to learn which dtypes each op may have."""

        def check_dtypes(call: UpstreamCall, node: Node, valid: Any) -> Any:
            self._valid[node] = set(valid)
            return call()

        self._valid: dict[Node, set[torch.dtype]] = {}
        super().install(hooks)
        hooks.wrap(targets.CHECK_DTYPES, check_dtypes)

    def suggest(self, refusal: Refusal, node: Node) -> Suggestion | None:
        if refusal.obstacle == "weight" and nodes.op_name(node.target) in _PRODUCTS:
            return _WEIGHT_AS_INPUT
        dtypes = {nodes.first_output(each)[1] for each in (node, *node.all_input_nodes)}
        declines_it = torch.bfloat16 not in self._valid.get(node, ())
        if refusal.obstacle == "dtype" and "bfloat16" in dtypes and declines_it:
            return _TAKE_BFLOAT16
        return None

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """XNNPACK's reason for declining the op, with the argument or the check behind it."""
        words, config = " ".join(self.words.get(node, ())), self.config_for(node)
        if "dtype" in words and (found := self._dtype(node)):
            return self.refusal(op, node, "dtype", *found)
        if "static param" in words and (found := self._computed_weight(node, config, program)):
            return self.refusal(op, node, "weight", *found)
        if "precision types" in words:
            takes = units.listing([each.name for each in config.supported_precision_types()])
            return self.refusal(op, node, "option", f"it needs {takes} in config_precisions")
        _, check = verdicts.traced(lambda: config.check_constraints(node, program))
        return self.for_argument(op, node, check, f"{type(config).__name__} returned False")

    def why_dropped(self, node: Node, program: ExportedProgram) -> str:
        """Why an op that passed XNNPACK's check is not delegated after all."""
        if is_quant(node) or is_dequant(node) or is_qparam(node):
            neighbours = node.users if is_dequant(node) else node.all_input_nodes[:1]
            beside = units.listing(
                [self.source_of(each)[0] for each in neighbours if nodes.is_op(each)]
            )
            rule = "XNNPACK takes it only as part of a quantised op that it delegates"
            return f"{rule}, and did not take it with {beside}" if beside else rule
        return super().why_dropped(node, program)

    def _dtype(self, node: Node) -> tuple[str, int | None] | None:
        valid = self._valid.get(node, set())
        takes = f"; XNNPACK takes {units.listing(sorted(map(nodes.dtype_name, valid)), 6)} here"
        seen = set()
        for argument in node.all_input_nodes:
            value = argument.meta.get("val")
            role = nodes.argument_names(node).get(argument, "input")
            source, cause = self.source_of(argument)
            if value is None or isinstance(value, tuple):
                continue
            if not isinstance(value, torch.Tensor):
                return f"its {role} is a number known only at run time, from {source}", cause
            if has_free_unbacked_symbols(value):
                return f"the shape of its {role} depends on data, from {source}", cause
            if nodes.element_count(value) == 0:
                return f"its {role} is empty, {nodes.value_text(value)}, from {source}", cause
            seen.add(value.dtype)
            if value.dtype not in valid or len(seen) > 1:
                detail, cause = self.describe_dtype(node, argument)
                return detail + (takes if value.dtype not in valid else ""), cause
        outputs = [t for t in nodes.tensors(node.meta.get("val")) if t.dtype not in valid]
        if outputs:
            return f"its output is {nodes.dtype_name(outputs[0].dtype)}{takes}", None
        return None

    def _computed_weight(
        self, node: Node, config: Any, program: ExportedProgram
    ) -> tuple[str, int | None] | None:
        indices = {
            "weight": getattr(config, "weight_idx", None),
            "bias": getattr(config, "bias_idx", None),
        }
        suspects = [
            (role, node.args[at])
            for role, at in indices.items()
            if at is not None and at < len(node.args)
        ]
        names = nodes.argument_names(node)
        for role, argument in suspects or [
            (names.get(n, "weight"), n) for n in node.all_input_nodes[1:]
        ]:
            if isinstance(argument, Node) and is_dequant(argument):
                argument = argument.args[0]
            if isinstance(argument, Node) and not is_param_node(program, argument):
                source, cause = self.source_of(argument)
                if cause is None:
                    return f"its {role} is not constant: it comes from {source}", None
                basis = (
                    "from constants alone" if self.record.ops[cause].constant else "from the input"
                )
                return (
                    f"its {role} is not constant: {source} computes it at run time, {basis}",
                    cause,
                )
        return None
