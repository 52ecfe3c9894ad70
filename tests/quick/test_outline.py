"""How the graph's ops are nested, and how numbers are written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import in_modules

from explorer.analysis import outline
from explorer.util import units

NAMES = st.lists(st.sampled_from(["a", "b", "0", "1", "2"]), max_size=4).map(".".join)


def first_boxes(root, ops):
    opened = outline.opened_at_first(root, ops)
    return [part for group in (root, *opened) for part in group.parts if part not in opened]


@settings(max_examples=30)
@given(st.lists(NAMES, min_size=1, max_size=40), st.integers(1, 12))
def test_any_model_opens_as_a_few_boxes_that_hold_each_op_once(block, repeats):
    index = in_modules(block * repeats).run()._index
    for root in (outline.by_module(index), outline.by_partition(index)):
        boxes = first_boxes(root, index.record.ops)
        assert len(boxes) <= 30
        held = [op_id for box in boxes for op_id in getattr(box, "op_ids", [box])]
        assert sorted(held) == list(range(len(block) * repeats))


def test_quantise_ops_are_drawn_with_the_op_that_made_their_value():
    q, dq = (f"quantized_decomposed.{each}quantize_per_tensor.default" for each in ("", "de"))
    ops = [q, dq, "convolution", q, dq, "linear", q, dq]
    index = in_modules(["", "", "conv", "", "", "head", "", ""], ops).run()._index
    boxes = first_boxes(outline.by_module(index), index.record.ops)
    assert [(box.label, box.op_ids) for box in boxes] == [
        ("convolution", [0, 1, 2, 3, 4]),
        ("linear", [5, 6, 7]),
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [(1.8812e-7, "1.88e-7"), (0.018812, "0.0188"), (1881.2, "1,880"), (0, "0"), (2e9, "2e9")],
)
def test_a_number_has_three_digits(value, text):
    assert units.number(value) == text
