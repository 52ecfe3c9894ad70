"""The selected ops of a run, which all of its widgets share. It needs no ipywidgets."""

import operator
from typing import Any

import numpy as np
import traitlets


class OpIds(traitlets.List):  # type: ignore[type-arg]
    """A trait for op ids. It also takes one id, an array, a column or a mask over all ops."""

    def validate(self, owner: Any, value: Any) -> Any:
        """The value as a list of ids, each below the owner's `op_count`."""
        given = list(value) if hasattr(value, "__iter__") else [value]
        if any(isinstance(each, bool | np.bool_) for each in given):
            return _masked(given, owner.op_count)
        try:
            ids = [operator.index(each) for each in given]
        except TypeError:
            raise traitlets.TraitError(f"selection must be op ids, not {value!r}") from None
        if outside := [each for each in ids if not 0 <= each < owner.op_count]:
            raise traitlets.TraitError(
                f"there is no op {outside[0]}: this run has {owner.op_count}"
            )
        return ids


def _masked(mask: list[Any], op_count: int) -> list[int]:
    if len(mask) != op_count:
        raise traitlets.TraitError(
            f"a mask needs a value for each of the {op_count} ops, and has {len(mask)}; or give ids"
        )
    # A nullable column has NA where the question does not apply.
    return [op_id for op_id, each in enumerate(mask) if isinstance(each, bool | np.bool_) and each]


class SharedSelection(traitlets.HasTraits):
    """The one selection that all the widgets of a run link to."""

    selection = OpIds()

    def __init__(self, op_count: int) -> None:
        super().__init__()
        self.op_count = op_count
