import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_crossdev.tables.shard import VALUES, Shard, by_owner, may_overlap

any_id = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1)


def owners(ids, workers):
    order, counts = by_owner(tf.constant(ids, tf.int64), workers)
    return np.repeat(range(workers), counts)[np.argsort(order)]


@given(
    st.lists(st.tuples(st.lists(any_id, max_size=9), st.booleans()), max_size=5),
    st.lists(any_id),
)
def test_a_shard_is_a_dictionary(writes, asked):
    shard, expected, serial = Shard(tf.constant([[-1, -1]])), {}, 0
    for ids, replaces in writes:
        rows = [[serial := serial + 1, 7] for _ in ids]
        given = tf.constant(ids, tf.int64), tf.constant(rows, tf.int32, [len(ids), 2])
        shard.write(VALUES, *given, replaces=replaces)
        expected = ({} if replaces else expected) | dict(zip(ids, rows, strict=True))
    asked += list(expected)
    found = shard.read(VALUES, tf.constant(asked, tf.int64)).numpy().tolist()
    assert found == [expected.get(i, [-1, -1]) for i in asked]
    assert shard.ids(0, 99).numpy().tolist() == list(expected)


@pytest.mark.parametrize("workers", [2, 3, 4, 64])
@pytest.mark.parametrize("stride", [1, 12, 64, 2**32, -(2**44)])
def test_ids_of_any_stride_spread_evenly(workers, stride):
    counts = np.bincount(owners(np.arange(200_000) * stride, workers))
    assert len(counts) == workers and counts.max() < 1.08 * counts.mean()


@given(st.lists(any_id, min_size=1), st.integers(1, 9), st.integers(1, 9))
def test_an_id_lies_only_in_shards_that_may_overlap(ids, before, now):
    pairs = zip(owners(ids, before), owners(ids, now), strict=True)
    assert all(may_overlap(old, before, new, now) for old, new in pairs)
    assert sum(may_overlap(rank, before, 0, now) for rank in range(before)) == -(-before // now)
