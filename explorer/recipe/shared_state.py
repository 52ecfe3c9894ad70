"""Keeps constant folding off a buffer that one method reads and another writes to.

ExecuTorch's passes see one method at a time, and take such a buffer for a constant. `run.script()`
pastes these definitions into the user's script, docstrings included.
"""

from collections.abc import Mapping

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from explorer.fx.buffers import written_elsewhere
from explorer.recipe.reexport import with_guards_of


def with_shared_state_marked(programs: Mapping[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """Mark in each program the buffers that only other methods write to."""
    if sum(bool(each.graph_signature.buffers) for each in programs.values()) < 2:
        return dict(programs)
    # Only a functional program lists what it writes to.
    functional = {
        name: with_guards_of(each, each.run_decompositions({})) for name, each in programs.items()
    }
    marked = dict(programs)
    for name, buffers in written_elsewhere(functional).items():
        if buffers:
            marked[name] = program = functional[name]
            program.example_inputs = programs[name].example_inputs
            for node in program.graph.find_nodes(op="placeholder"):
                if program.graph_signature.inputs_to_buffers.get(node.name) in buffers:
                    # This is the one field that survives decomposition and another export.
                    node.meta["custom"] = {**node.meta.get("custom", {}), "is_shared_state": True}
    return marked


def declare_written(program: ExportedProgram) -> int:
    """List each marked buffer as mutated, so that it is not folded. Returns how many there are.

    The program sets the buffer to itself, for which no instruction is emitted.
    """
    signature, output = program.graph_signature, program.graph.output_node()
    names = signature.inputs_to_buffers
    held = [
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in names and node.meta.get("custom", {}).get("is_shared_state")
    ]
    signature.output_specs = [
        *(
            OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), names[node.name])
            for node in held
        ),
        *signature.output_specs,
    ]
    output.args = ((*held, *output.args[0]),)
    program.graph_module.recompile()
    return len(held)


def undeclare_written(program: ExportedProgram, count: int) -> None:
    """Undo `declare_written`, given the count that it returned."""
    signature, output = program.graph_signature, program.graph.output_node()
    signature.output_specs = signature.output_specs[count:]
    output.args = (output.args[0][count:],)
    program.graph_module.recompile()


class DeclareSharedState(ExportedProgramPassBase):
    """Stops the constant folding in `to_executorch` from folding the marked buffers."""

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        """Run `declare_written` on the program."""
        return ExportedProgramPassResult(exported_program, bool(declare_written(exported_program)))
