from typing import Any


def more_passes(passes: Any, extra: list[Any], methods: list[str]) -> Any:
    """Your transform passes, in whichever form you gave them, and then `extra`."""
    if isinstance(passes, dict):
        return {method: [*passes.get(method, ()), *extra] for method in methods}
    return [*passes, *extra] if isinstance(passes, list | tuple) else [passes, *extra]
