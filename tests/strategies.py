"""Hypothesis strategies that several test modules use."""

from hypothesis import strategies as st

from batchspec.spec.options import STRATEGIES, TRUNCATION_MODES

# The sizes straddle the words and the levels of the planner's bitsets.
WIDE = st.sampled_from([63, 64, 65, 127, 129, 4095, 4096, 4097, 131_072, 262_145])


@st.composite
def packing_cases(draw, max_lengths=None):
    """Lengths, with repeats and with edges of max_length, and the options of plan_packing."""
    max_length = draw(st.integers(1, 24) if max_lengths is None else max_lengths)
    edges = [0, 1, max_length // 2, max_length - 1, max_length, max_length + 1, 2 * max_length]
    length = st.integers(0, max_length) | st.integers(0, 3 * max_length) | st.sampled_from(edges)
    runs = draw(st.lists(st.tuples(length, st.integers(1, 4)), max_size=20))
    lengths = draw(st.permutations([length for length, times in runs for _ in range(times)]))
    return lengths, {
        "max_length": max_length,
        "strategy": draw(st.sampled_from(STRATEGIES)),
        "truncation_mode": draw(st.sampled_from(TRUNCATION_MODES)),
        "window": draw(st.none() | st.integers(1, 30)),
    }
