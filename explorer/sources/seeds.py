"""Calls the user's functions with torch's generator seeded, so that a script can repeat them.

torch is imported only when it is needed, since the command line imports this at its start.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# The seed before each function that decides the program's bytes.
SEEDS = {"model": 0, "calibration": 1, "methods": 2}


def seed_for(role: str) -> None:
    """Seed torch's generator, if the function for this argument decides the program's bytes."""
    import torch

    if role in SEEDS:
        torch.manual_seed(SEEDS[role])


def call_seeded(function: Callable[[], Any], role: str) -> tuple[Any, bool]:
    """Call the function for an argument. Returns its value, and whether that needs the seed."""
    import torch

    if role != "model":
        seed_for(role)
    made = function()
    untouched = torch.Generator().manual_seed(SEEDS.get(role, 0)).get_state()
    if role == "calibration" and isinstance(made, Iterator | torch.utils.data.DataLoader):
        made, state = _with_own_generator(made)
        return made, not state.equal(untouched)
    return made, not torch.get_rng_state().equal(untouched)


def _with_own_generator(batches: Iterable[Any]) -> tuple[Iterator[Any], Any]:
    """The batches, drawn as if nothing else used torch's generator; and its state after one."""
    import torch

    stream, state = iter(batches), torch.get_rng_state()

    def drawn() -> Iterator[Any]:
        nonlocal state
        while True:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                batch = list(itertools.islice(stream, 1))
                state = torch.get_rng_state()
            if not batch:
                return
            yield batch[0]

    rest = drawn()
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), state
