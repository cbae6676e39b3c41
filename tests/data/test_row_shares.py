from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_crossdev.data.row_shares import RowShares


@settings(max_examples=40)
@given(
    st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.integers(1, 3), st.integers(0, 5000)
)
def test_every_replica_gets_a_row_and_about_its_part_also_in_a_pipeline(weights, devices, spare):
    comm = SimpleNamespace(
        rank=len(weights) // 2, size=len(weights), generation=0, is_elastic=False
    )
    shares, total = RowShares(comm, devices, balances=True), len(weights) * devices + spare
    even = [int(x) for x in shares.own_rows(tf.constant(total, tf.int64))]
    assert even == list(shares.own_rows(total))
    shares.weigh(0, weights)
    shares.publish()
    lengths, parts = np.diff(shares.bounds(total)), np.repeat(weights, devices)
    assert lengths.sum() == total and lengths.min() >= 1
    assert np.abs(lengths - 1 - spare * parts / parts.sum()).max() < 1.01
    assert [int(x) for x in shares.own_rows(tf.constant(total, tf.int64))] == list(
        shares.own_rows(total)
    )
    comm.generation = 1
    assert np.ptp(np.diff(shares.bounds(total))) <= 1
