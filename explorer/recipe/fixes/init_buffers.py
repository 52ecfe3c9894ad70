"""`init_buffers`: stores mutated buffers' starting values in the file."""

import dataclasses
from collections.abc import Iterator

from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class InitBuffers(Fix):
    name = "init_buffers"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(each.all_zero is False and not each.partition for each in record.constants):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        every_buffer = Call(InitializedMutableBufferPass, (["b_"],))
        return dataclasses.replace(recipe, emit_passes=(*recipe.emit_passes, every_buffer))
