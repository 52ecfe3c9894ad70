"""What works on this machine. Importing this imports torch and ExecuTorch."""

from explorer.backends import registry
from explorer.backends.base import Ability
from explorer.capture import targets
from explorer.devices.host.pte_runner import runtime_backends


def backends() -> dict[str, Ability]:
    in_runtime = runtime_backends()
    found = {name: backend.ability(in_runtime) for name, backend in registry.installed().items()}
    return found | {name: Ability(False, why) for name, why in registry.broken().items()}


def hook_targets() -> list[targets.Target]:
    """Every upstream function that capture or an installed backend hooks."""
    theirs = (each for backend in registry.installed().values() for each in backend.hook_targets)
    return list(dict.fromkeys((*targets.ALL, *theirs)))


def hooks() -> Ability:
    listed = hook_targets()
    if problems := [problem for target in listed if (problem := target.problem())]:
        return Ability(False, f"runs will have gaps: {'; '.join(problems)}")
    return Ability(True, f"all {len(listed)} upstream functions are as the explorer expects")
