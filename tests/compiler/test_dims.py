"""Symbolic sizes, against the numbers that they stand for."""

import hypothesis
import numpy as np
from hypothesis import strategies as st

from tf_crossdev.compiler import dims

SYMBOLS = [dims.new_symbol(is_batch_size=True), dims.new_symbol(), dims.new_symbol()]
sizes = st.lists(st.integers(0, 6) | st.sampled_from(SYMBOLS), max_size=3).map(dims.product)
values = st.tuples(st.integers(2, 5), st.integers(0, 3), st.integers(0, 3))


def number(dim, given):
    if isinstance(dim, int):
        return dim
    by_symbol = {x.symbols[0]: value for x, value in zip(SYMBOLS, given, strict=True)}
    return dim.factor * int(np.prod([by_symbol[x] for x in dim.symbols]))


@hypothesis.given(sizes, sizes, values)
def test_whatever_is_said_of_two_sizes_holds_for_their_values(a, b, given):
    x, y = number(a, given), number(b, given)
    assert number(dims.product([a, b]), given) == x * y
    for sign in (1, -1):
        assert (total := dims.plus(a, b, sign)) is None or number(total, given) == x + sign * y
    assert (ratio := dims.quotient(a, b)) is None or number(ratio, given) * y == x
    assert not (dims.cannot_be_one(a) and x == 1)
    (joined,) = dims.broadcast([[a], [b]])
    if joined is not None and (x == y or 1 in (x, y)):
        assert number(joined, given) == np.broadcast_shapes(x, y)[0]
