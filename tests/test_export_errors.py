"""An export error gets the line that causes it, and advice that works when it is followed.

A model fails as it is, and exports with `mended=True`. Its cause is the line marked so.
"""

import importlib
import linecache

import pytest
import torch
from support import Apply, explore
from torch import nn
from torch._higher_order_ops import scan
from torch.nn import functional

X = torch.randn(4, 3)


class Counting(nn.Module):
    def __init__(self, mended):
        super().__init__()
        self.mended = mended
        self.register_buffer("count", torch.zeros(3))

    def forward(self, x):
        def counted(x):
            if self.mended:
                return self.count + 1
            self.count.add_(1)  # cause
            return x[0] * 1

        count = torch.cond(x.sum() > 0, counted, lambda x: self.count.clone(), (x,))
        return x + self.count.copy_(count)


def written_slice(x, mended):
    def branch(y):
        doubled = y * 2
        doubled.add_(1)
        part = y.clone()[1:] if mended else y[1:]
        part[0] = 1  # cause
        return doubled + y

    return torch.cond(x.sum() > 0, branch, lambda y: y * 2, (x + 1,))


def returned_operand(x, mended):
    def branch(y):
        return y.clone() if mended else y  # cause

    return torch.cond(x.sum() > 0, lambda y: y * 2, branch, (x,))


def appended(x, mended):
    seen = []

    def branch(y):
        if not mended:
            seen.append(y + 1)  # cause
        return y + 1

    return torch.cond(x.sum() > 0, branch, lambda y: y * 2, (x,))


def other_orders(x, mended):
    def branch(y):
        return (y.t() * 2).contiguous() if mended else y.t() * 2

    return torch.cond(x.sum() > 0, branch, lambda y: y.t().contiguous() * 2, (x,))  # cause


def many_conditions(x, mended):
    return torch.cond((x > 0).any() if mended else x > 0, torch.sin, torch.cos, (x,))  # cause


def changed_carry(x, mended):
    def step(carry, row):
        return carry + row if mended else (carry + row).sum(), row * 2  # cause

    return scan(step, torch.zeros(3), x)[1]


def selected(x, mended):
    kept = x[x[:, 0] > -9]  # cause
    if mended:
        torch._check(kept.shape[0] > 2)
    doubled = kept * 2
    return doubled.sum() if doubled.shape[0] > 2 else doubled.mean()


def counted_loop(x, mended):
    count = len(x) if mended else x[:, 0].argmax().item()  # cause
    doubled = x * 2
    return [doubled[at] for at in range(count)]


def one_hot(x, mended):
    return functional.one_hot(x.argmax(1), 3 if mended else -1)  # cause


def packed(rnn, x, mended):
    lengths = (x[:2, 0] * 0 + 2).long()
    if mended:
        return rnn(x.view(2, 2, 3))[0][torch.arange(2), lengths - 1]
    sequence = nn.utils.rnn.pack_padded_sequence(x.view(2, 2, 3), lengths, True)  # cause
    return rnn(sequence)[1]


def masked(encoder, x, mended):
    return encoder(x, mask=x @ x.t(), is_causal=False if mended else None)  # cause


def likelihood(x, mended):
    if mended:
        return (x.exp().log() + (x - 1) ** 2 / x.exp()).mean() / 2
    return functional.gaussian_nll_loss(x, torch.ones_like(x), x.exp())  # cause


def detections(x, mended):
    if mended:
        return x
    boxes = x[x[:, 0] > 0]  # cause
    return [boxes[at] for at in range(len(boxes))]


def of(function, *layers):
    return lambda mended: Apply(lambda *given: function(*given, mended), *layers)


ENCODER = nn.TransformerEncoder(nn.TransformerEncoderLayer(3, 1, 4), 1, enable_nested_tensor=False)
MODELS = {
    "buffer": (Counting, "`copy_` that into it afterwards"),
    "slice": (of(written_slice), "Write to a `.clone()`"),
    "operand": (of(returned_operand), "Return a `.clone()`"),
    "list": (of(appended), "store it afterwards"),
    "orders": (of(other_orders), "`.contiguous()`"),
    "condition": (of(many_conditions), "`.any()`"),
    "carry": (of(changed_carry), "Keep them alike"),
    "mask": (of(selected), "torch._check"),
    "item": (of(counted_loop), "the largest count"),
    "one_hot": (of(one_hot), "`num_classes`"),
    "lstm": (of(packed, nn.LSTM(3, 2, batch_first=True)), "the padded batch"),
    "gru": (of(packed, nn.GRU(3, 2, batch_first=True)), "the padded batch"),
    "causal": (of(masked, ENCODER), "`is_causal=False`"),
    "loss": (of(likelihood), "Write its formula out"),
    "detector": (of(detections), "Export the raw heads"),
}


@pytest.mark.both_pairs
@pytest.mark.parametrize("name", MODELS)
def test_an_error_is_at_the_line_that_causes_it_and_its_advice_works(name):
    make, advice = MODELS[name]
    finding = explore(make(False).eval(), X, "export").findings.iloc[0]
    assert linecache.getline(finding.file, finding.line).rstrip().endswith("# cause")
    assert advice in finding.advice
    torch.export.export(make(True).eval(), (X,))


def test_the_line_that_raises_is_named_too():
    failure = explore(of(selected)(False), X, "export").failure
    assert "doubled.shape[0] > 2" in linecache.getline(failure.file, failure.raised_at.line)


@pytest.mark.parametrize("strict", [False, True])
def test_a_line_in_a_library_comes_with_the_users_line_that_calls_it(tmp_path, monkeypatch, strict):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "gated.py").write_text("def gate(x):\n    return x + 1 if x.sum() > 0 else x\n")
    monkeypatch.syspath_prepend(folder)
    gate = importlib.reload(importlib.import_module("gated")).gate

    def mine(x):
        return gate(x * 2)

    run = explore(Apply(mine), X, "export", strict=strict)
    line = mine.__code__.co_firstlineno + 1
    assert f"(gated.py:2, which your test_export_errors.py:{line} calls)" in run.findings.message[0]


def test_a_size_that_stops_the_lowering_is_traced_to_its_call():
    def split(x):
        sizes = (x[:2, 0] * 0 + 2).long().tolist()
        return x.split(sizes)[0].amax(0)

    line = split.__code__.co_firstlineno + 1
    message = explore(Apply(split), X, search_seconds=0).findings.message[0]
    assert f"comes from `item` at test_export_errors.py:{line}" in message
