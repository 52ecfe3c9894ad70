"""The searches for a failure's place, where one of their own steps is awkward."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from support import Apply, explore

from explorer.arguments import Settings
from explorer.capture import failures
from explorer.diagnose.reproducer import why_unconfirmed
from explorer.fx import cutting
from explorer.record.run import Record

pytestmark = pytest.mark.usefixtures("shared_children")
EDGE = ops.edge.aten


def cosine_for_a_sine_that_is_only_negated(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=EDGE.sin.default):
        if [user.target for user in node.users] == [EDGE.neg.default]:
            node.target = EDGE.cos.default
    return PassResult(graph_module, True)


def test_the_bisection_passes_over_a_node_at_which_the_graph_cannot_be_cut(monkeypatch):
    returning = cutting.returning

    def unless_it_ends_in_exp(program, nodes, *, keep_outputs):
        if not keep_outputs and nodes[0].target == EDGE.exp.default:
            raise RuntimeError("this cut cannot be made")
        return returning(program, nodes, keep_outputs=keep_outputs)

    monkeypatch.setattr(cutting, "returning", unless_it_ends_in_exp)
    config = ExecutorchBackendConfig(passes=[cosine_for_a_sine_that_is_only_negated])
    model = Apply(lambda x: x.sin().neg().exp())
    run = explore(model, torch.rand(5), "verify", backend="portable", backend_config=config)
    assert run.failure.op == "aten.neg.default"


@pytest.mark.parametrize(
    ("line", "is_confirmed"), [("assert len(dims) == 4", True), ("assert not dims", False)]
)
def test_an_assert_with_no_message_is_confirmed_by_its_code(tmp_path, line, is_confirmed):
    (path := tmp_path / "a_pass.py").write_text("dims = [1]\nassert len(dims) == 4\n")
    with pytest.raises(AssertionError) as raised:
        exec(compile(path.read_text(), path, "exec"), {})
    small = Record(failure=failures.describe(Record(), "preprocess", "APass", raised.value))
    assert (why_unconfirmed(f"dims = [1]\n{line}\n", small, Settings()) is None) == is_confirmed
