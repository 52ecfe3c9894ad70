"""Plain torch code, which a reproducer holds in place of the explorer's own CPU backend."""

from collections.abc import Callable
from typing import Any

import torch


def with_aoti(options: dict[str, Any]) -> Callable[[Any, Any], Any]:
    """Compile and run with AOTInductor, as ExecuTorch's AOTI backends do."""

    def run(program: Any, inputs: Any) -> Any:
        package = torch._inductor.aoti_compile_and_package(program, inductor_configs=options)
        return torch._inductor.aoti_load_package(package)(*inputs)

    return run
