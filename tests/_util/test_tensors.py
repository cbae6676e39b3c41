import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_crossdev._util.tensors import checksums, encoding, packing, sparse
from tf_crossdev.comm import quantization


@given(st.integers(0, 2**40), st.integers(1, 64))
def test_even_bounds_cover_everything_in_nearly_equal_pieces(total, pieces):
    bounds = packing.even_bounds(total, pieces)
    sizes = np.diff(bounds)
    assert (bounds[0], bounds[-1], len(sizes)) == (0, total, pieces)
    assert sizes.max() - sizes.min() <= 1
    assert [int(x) for x in packing.even_bounds(tf.constant(total, tf.int64), pieces)] == bounds


def test_offsets_beyond_2_to_the_31_do_not_wrap():
    large = 2**31 + 7
    with tf.Graph().as_default():
        tensors = [tf.compat.v1.placeholder(tf.int8, shape) for shape in ([3], [2, large], [5])]
        flat = packing.pack(tensors)
        pieces, restored = packing.split(flat, 2), packing.unpack(flat, tensors)
        last_start = tf.get_static_value(restored[2].op.inputs[1])
    assert [piece.shape for piece in pieces] == [[large + 4], [large + 4]]
    assert [x.shape for x in restored] == [x.shape for x in tensors]
    assert last_start.tolist() == [2 * large + 3]


@given(
    st.lists(st.tuples(st.none() | st.integers(0, 2**33), st.sampled_from([tf.float32, tf.int8]))),
    st.builds(packing.Packing, st.integers(0, 4), st.sampled_from([0, 1000]), st.integers(1, 3)),
)
def test_a_plan_puts_every_tensor_in_one_pack_of_its_dtype(kinds, rule):
    specs = [tf.TensorSpec([size], dtype) for size, dtype in kinds]
    plan = rule.plan(specs)
    assert sorted(itertools.chain(*plan)) == list(range(len(specs)))
    assert all(len({specs[i].dtype for i in members}) == 1 for members in plan)
    if rule.agg_small_grads_max_bytes:
        shared = [members for members in plan if len(members) > 1]
        assert all(len(members) <= rule.agg_small_grads_max_group for members in shared)
        assert all(kinds[i][0] * kinds[i][1].size <= 1000 for i in itertools.chain(*shared))
    elif rule.num_packs:
        assert len(plan) <= 2 * rule.num_packs + sum(size is None for size, _ in kinds)


@given(st.lists(st.integers(0, 5) | st.integers(2**31, 2**31 + 2), max_size=20), st.booleans())
def test_merged_rows_are_the_sorted_sums(indices, native):
    rows = np.arange(2.0 * len(indices)).reshape(-1, 2)
    merged = sparse.merge(
        tf.IndexedSlices(tf.constant(rows), tf.constant(indices, tf.int64)), native=native
    )
    assert merged.indices.numpy().tolist() == sorted(set(indices))
    sums = [rows[np.equal(indices, index)].sum(0).tolist() for index in sorted(set(indices))]
    assert merged.values.numpy().tolist() == sums


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 5000), max_size=50))
def test_our_sorted_unique_is_numpys(indices):
    ours = sparse.sorted_unique(tf.constant(indices, tf.int64), native=True)
    expected = np.unique(np.int64(indices), return_inverse=True)
    assert [x.numpy().tolist() for x in ours] == [x.tolist() for x in expected]


@given(st.lists(st.integers(0, 99), max_size=30))
def test_rows_that_get_no_sum_are_zero_in_a_recycled_buffer(positions):
    def sum_rows(rows, positions):
        positions = tf.constant(positions, tf.int64)
        return sparse.sum_rows(tf.constant(rows), positions, tf.constant(100), native=True)

    sum_rows(np.ones([100, 300]), list(range(100)))
    rows, expected = np.arange(300.0 * len(positions)).reshape(-1, 300), np.zeros([100, 300])
    np.add.at(expected, np.int64(positions), rows)
    np.testing.assert_array_equal(sum_rows(rows, positions), expected)


@given(st.lists(st.integers(-16, 16), min_size=1, max_size=40))
def test_two_bit_codes_and_their_residual_add_up_to_the_values(eighths):
    values = np.float32(eighths) / 8
    codes, left = quantization.quantize(tf.constant(values), tf.fill(values.shape, 0.25), 0.5)
    words = quantization.pack_codes(codes)
    sent = 0.5 * quantization.sum_codes(words[None], len(values)).numpy()
    assert words.shape == [-(-len(values) // 16)]
    np.testing.assert_array_equal(sent, 0.5 * np.sign(values + 0.25) * (abs(values + 0.25) >= 0.5))
    np.testing.assert_array_equal(sent + left, values + 0.25)


@given(
    st.sampled_from(["bool", "int8", "float16", "float32", "int64", "complex128"]),
    st.integers(0, 9),
)
def test_any_dtype_survives_encoding_as_int32(dtype, count):
    array = (np.arange(3 * count) % 5).astype(dtype).reshape(count, 3)
    words = encoding.to_words(tf.constant(array))
    restored = encoding.from_words(words, tf.as_dtype(dtype), tf.constant(array.shape, tf.int64))
    np.testing.assert_array_equal(restored.numpy(), array, strict=True)


BATCHES = {
    "numbers": lambda: (tf.constant([[1.0, 2], [3, 4]]), tf.constant([True, False]), None),
    "a scalar": lambda: tf.constant(7),
    "no rows": lambda: tf.zeros([0, 3]),
    "rows of no strings": lambda: (tf.zeros([2, 0], tf.string), tf.constant(["a", ""])),
    "ragged and sparse": lambda: (tf.ragged.constant([["a"], []]), tf.sparse.eye(2)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_has_the_same_checksum_in_a_graph_as_eagerly(name):
    eager = checksums.of_contents(BATCHES[name]())
    assert tf.function(checksums.of_contents, autograph=False)(BATCHES[name]()) == eager
    assert -(2**47) <= eager < 2**47


def test_a_checksum_tells_every_order_of_the_same_rows_apart():
    orders = set(itertools.permutations([0, 0, 1, 1, 2]))
    assert len({checksums.of_contents(tf.constant(order)) for order in orders}) == len(orders)
