"""The peak of a memory plan."""

from hypothesis import given
from hypothesis import strategies as st

from explorer.analysis import memory
from explorer.analysis.index import Index
from explorer.record.program import Arena, PlannedTensor, Program
from explorer.record.run import Record

SMALL = st.integers(0, 8)


@given(st.lists(st.tuples(SMALL, st.integers(1, 8), SMALL, SMALL), min_size=1, max_size=12))
def test_the_peak_is_the_first_step_at_which_most_bytes_are_live(placed):
    tensors = tuple(
        PlannedTensor("forward", "t", None, 1, offset, size, first, first + life, (size,), "uint8")
        for offset, size, first, life in placed
    )
    live = [
        {t.offset + byte for t in tensors if t.first <= step <= t.last for byte in range(t.bytes)}
        for step in range(17)
    ]
    counts = list(map(len, live))
    program = Program((), tensors, (Arena("forward", 1, 16),), ())
    (peak,) = memory.peaks(Index(Record(program=program)))
    assert (peak.step, peak.bytes) == (counts.index(max(counts)), max(counts))
