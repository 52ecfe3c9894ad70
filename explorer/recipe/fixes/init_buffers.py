"""`init_buffers`: stores mutated buffers' starting values in the file."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def needs_starting_values(record: Record) -> bool:
    """Whether a buffer in the arena starts at anything but zero."""
    return any(each.all_zero is False and not each.partition for each in record.constants)


def _has_state_in_several_methods(record: Record) -> bool:
    """Whether methods share a buffer in the model, or by its name in the program."""
    writers = [each for each in record.constants if each.kind == "mutated buffer"]
    return bool(record.unshared_state()) or any(
        each.method != writer.method and record.shares(writer, each)
        for writer in writers
        for each in record.constants
    )


class InitBuffers(Fix):
    """Runs `InitializedMutableBufferPass` on every buffer, in `to_executorch`."""

    name = "init_buffers"
    changes = ("emit",)
    # The program then starts from the same state as the model.
    exact = True

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Not offered where methods share state: loading one would reset what another wrote."""
        if needs_starting_values(record) and not _has_state_in_several_methods(record):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        every_buffer = Call(InitializedMutableBufferPass, (["b_"],))
        return dataclasses.replace(recipe, emit_passes=(*recipe.emit_passes, every_buffer))
