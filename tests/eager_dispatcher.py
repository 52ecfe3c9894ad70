"""Puts calls to torch's real dispatcher and to `eager_cache`, and prints where they differ.

It overrides ATen's kernels, so it runs in a process of its own. One real library stands in for
every compiled one, since only the matching is under test.
"""

import json
import sys
from unittest import mock

import torch
from torch._inductor import aoti_eager

import explorer

aten = torch.ops.aten
x, wide = torch.ones(4), torch.ones(8)
with torch.inference_mode():
    inference = torch.ones(4)
# Each op's first call is compiled. All take two float32[4] tensors, as the one library does.
CALLS = {
    aten.add.Tensor: [
        ((x, x), {"alpha": 1}),
        ((x, x), {}),
        ((x,), {"other": x}),
        ((x, x), {"alpha": 1.0}),
        ((x, x), {"alpha": 2}),
        ((inference, x), {}),
        ((x, wide[::2]), {}),
        ((x, wide[4:]), {}),
        ((x, x.double()), {}),
        ((x, torch.ones(4, requires_grad=True)), {}),
        ((x, 2), {}),
    ],
    aten.sub.Tensor: [((x, x), {"alpha": alpha}) for alpha in (0, False, 0.0, 1, 2)],
    aten.maximum.default: [((x, x), {}), ((x, wide[:1]), {})],
    aten.clamp.Tensor: [((x, x, None), {}), ((x, x), {}), ((x,), {"min": x}), ((x, None, x), {})],
    aten.div.Tensor_mode: [((x, x), {"rounding_mode": mode}) for mode in ("floor", "trunc", None)],
    aten.softplus_backward.default: [
        ((x, x), {"beta": 1, "threshold": 20}),
        ((x, x), {"threshold": 20, "beta": 1}),
        ((x, x, 20, 1), {}),
    ],
    aten.leaky_relu_backward.default: [((x, x, 0.5, False), {}), ((x, x, 0.5, True), {})],
    aten.cat.default: [(([x, x], 0), {}), (((x, x),), {}), (([x, x], -1), {}), (([x, wide],), {})],
}


def dispatcher_hits(op, args, kwargs):
    library = torch.library.Library("aten", "IMPL")
    missed = mock.patch.object(aoti_eager, "aoti_compile_with_persistent_cache", return_value="")
    with missed as compiler, torch.no_grad():
        try:
            library._impl_with_aoti_compile(op, "CPU")
        except RuntimeError:  # It cannot load the op's entries.
            return False
        try:
            op(*args, **kwargs)
        except RuntimeError:
            assert compiler.called
        finally:
            library._destroy()
    return not compiler.called


cache, answers = explorer.eager_cache(), []
compiling = mock.patch.object(torch._export, "aot_compile", return_value=sys.argv[1])
untried = mock.patch("explorer.kernel_cache.trials._tried", lambda trial, call: trial)
for op, calls in CALLS.items():
    with compiling, untried:
        assert cache.compile(op, *calls[0]).status == "compiled"
    for at, call in enumerate(calls):
        answers.append((f"{op} {at}", cache.lookup(op, *call).hit, dispatcher_hits(op, *call)))
print(json.dumps(answers))
