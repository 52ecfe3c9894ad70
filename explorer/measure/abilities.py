"""How far each backend gets on this machine."""

import torch

from explorer import backends
from explorer.backends.inductor import no_compiler
from explorer.measure.contenders import runtime


def abilities() -> list[tuple[str, bool, str]]:
    runs = set(filter(runtime()._is_available, runtime()._get_registered_backend_names()))
    rows = [("portable", True, "lowers and runs")]
    for name in ("xnnpack", "vulkan"):
        works = backends.KNOWN[name][0] in runs
        flag = f"-DEXECUTORCH_BUILD_{name.upper()}=ON"
        rows.append(
            (
                name,
                works,
                "lowers and runs"
                if works
                else f"lowers; to run it, build ExecuTorch's Python runtime with {flag}",
            )
        )
    problem = no_compiler()
    rows.append(("aoti", not problem, problem or "generates C++, builds and runs"))
    problem, gpu = backends.named("cuda").cannot_lower(), torch.cuda.is_available()
    rows.append(
        (
            "cuda",
            gpu and not problem,
            problem
            or ("a GPU is present" if gpu else "no GPU: tags, and previews the Triton kernels"),
        )
    )
    mac = torch.backends.mps.is_available()
    rows.append(
        (
            "metal",
            mac,
            "an MPS device is present"
            if mac
            else "tags; generating code needs a Mac with Apple silicon",
        )
    )
    return rows
