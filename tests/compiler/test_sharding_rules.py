"""Each sharding rule against the op itself, forward and backward, on simulated workers."""

import functools
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler import simulation
from tf_crossdev.compiler.rules import elementwise
from tf_crossdev.compiler.rules.signature import RULES

pytestmark = pytest.mark.usefixtures("without_grappler")


@functools.cache
def weight(*shape):
    with tf.init_scope():
        return tf.Variable(np.random.default_rng(0).normal(size=shape), dtype=tf.float32)


def ids(x, count):
    return tf.cast(tf.abs(x) * 100, tf.int32) % count


def rows(x):
    return tf.shape(x)[0]


def time_major(function):
    return lambda x: function(tf.transpose(x, [1, 0, 2]))


def recurrence(x):
    steps = tf.TensorArray(x.dtype, tf.shape(x)[1]).unstack(tf.transpose(x, [1, 0, 2]))

    def body(i, state, outputs):
        state = tf.tanh(state @ weight(4, 4) + steps.read(i))
        return i + 1, state, outputs.write(i, state)

    first = 0, tf.zeros([rows(x), 4]), tf.TensorArray(x.dtype, tf.shape(x)[1])
    _, last, outputs = tf.while_loop(lambda i, *_: i < tf.shape(x)[1], body, first)
    return last, tf.transpose(outputs.stack(), [1, 0, 2])


def branch_in_loop(x, otherwise=tf.sin):
    def body(i, y):
        return i + 1, tf.cond(tf.reduce_mean(y) > 0, lambda: -y * y, lambda: otherwise(y))

    return tf.while_loop(lambda i, _: i < 3, body, [0, x])[1]


def mapped(x):
    scale = tf.reduce_mean(x)
    return tf.map_fn(
        lambda row: tf.argsort(row @ weight(4, 2) * scale, 0), x, fn_output_signature=tf.int32
    )


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda upstream: -upstream


def fused_batch_norm(x, training):
    moving = {} if training else {"mean": tf.zeros(2), "variance": tf.ones(2)}
    y, *statistics = tf.compat.v1.nn.fused_batch_norm(
        x, weight(2), weight(2) + 1, is_training=training, **moving
    )
    return [y, *map(tf.stop_gradient, statistics if training else ())]


def batch_norm(x):
    mean, variance = tf.nn.moments(x, [0, 1])
    return tf.nn.batch_normalization(x, mean, variance, weight(4), weight(4), 1e-3)


SEED = [1, 2]
SEQUENCES = {  # Of x with the shape [rows, 3, 4].
    "broadcasting": lambda x: x * weight(3, 1) + x[:, :1] / (2 + weight(1, 1, 4) ** 2),
    "a constant for each row": lambda x: x * tf.cast(tf.range(rows(x)), x.dtype)[:, None, None],
    "select": lambda x: [tf.where(x > 0, x, 1), tf.compat.v1.where(x[:, 0, 0] > 0, x, -x)],
    "bias": lambda x: tf.nn.bias_add(x, weight(4)),
    "ensure_shape": lambda x: tf.ensure_shape(x, x.shape) * 2,
    "softmax": lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x, 1)],
    "cross-entropy": lambda x: [
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x), x * 2),
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids(x[..., 0], 4), x),
    ],
    "cumulative": lambda x: [tf.cumsum(x, 1), tf.math.cumprod(x, -1)],
    "reordering": lambda x: [tf.reverse(x, [1]), tf.roll(x, 1, 2)],
    "reverse_sequence": lambda x: tf.reverse_sequence(x, ids(x[:, 0, 0], 3), 1),
    "matrices": lambda x: [tf.linalg.band_part(x, 1, 0), tf.linalg.diag(x[:, 0])],
    "top": lambda x: [
        *tf.math.top_k(x * 1, 2)[1:],
        tf.math.in_top_k(ids(x[:, 0, 0], 4), x[:, 1], 2),
    ],
    "bitcast": lambda x: tf.bitcast(tf.bitcast(x, tf.uint8), tf.int32),
    "sums": lambda x: [tf.reduce_sum(x), tf.reduce_sum(x, 0), tf.reduce_sum(x, [0, 2], True)],
    "means": lambda x: [tf.reduce_mean(x), tf.reduce_mean(x, 0), tf.reduce_mean(x, 1)],
    "extremes": lambda x: [tf.reduce_max(x, 0), tf.reduce_min(x), tf.reduce_max(x, -1)],
    "logic": lambda x: [tf.reduce_any(x > 1, 0), tf.reduce_all(x > -1, [0, 1]), tf.argmax(x, 1)],
    "product of rows": lambda x: tf.reduce_prod(tf.stop_gradient(x), 0),
    "norm": lambda x: tf.nn.l2_loss(x),
    "linear after a sum": lambda x: tf.transpose(-tf.reduce_sum(x, 0) * 3 + weight(3, 4))[1:],
    "batch normalization": batch_norm,
    "products": lambda x: [x[:, 0] @ weight(4, 2), x @ weight(4, 5), tf.matmul(x, x, True)],
    "covariance": lambda x: tf.matmul(x[:, 0], x[:, 1], transpose_a=True),
    "tensordot": lambda x: tf.tensordot(x, weight(4, 2), 1),
    "einsum": lambda x: [
        tf.einsum("btd,bsd->bts", x, x),
        tf.einsum("...d,de->...e", x, weight(4, 2)),
    ],
    "reshape": lambda x: tf.reshape(tf.reshape(x, [-1, 4]) @ weight(4, 2), [rows(x), -1, 2]),
    "time-major reshape": time_major(
        lambda x: tf.reshape(x[:, :, :2] * 2, tf.shape(x) // [1, 1, 2])
    ),
    "expand and squeeze": lambda x: tf.squeeze(tf.expand_dims(x, 0), 0),
    "stack": lambda x: tf.unstack(tf.stack([x, -x], 0) * 2, 4, axis=-1),
    "concat": lambda x: tf.split(tf.concat([x, tf.ones_like(x)], 2), [3, 5], 2),
    "two views": lambda x: tf.split(tf.tanh(tf.concat([x, -x], 0) @ weight(4, 4)), 2),
    "tile": lambda x: tf.tile(x, [1, 2, 1])[..., :1] + tf.tile(weight(1, 1, 4), [rows(x), 1, 1]),
    "fill": lambda x: x + tf.fill(tf.shape(x), 2.0) * tf.broadcast_to(weight(4), tf.shape(x)),
    "slices": lambda x: [
        x[..., 1:3],
        x[:, None, -1],
        x[: rows(x)],
        tf.slice(x, [0, 1, 0], [-1, 1, -1]),
    ],
    "the first row": lambda x: x - x[0, 1:2],
    "pad": lambda x: [
        tf.pad(x, [[0, 0], [1, 0], [0, 2]]),
        tf.pad(x, [[0, 0], [0, 0], [1, 1]], "REFLECT"),
    ],
    "lookup": lambda x: [
        tf.gather(weight(9, 2), ids(x, 9)),
        tf.gather(weight(9, 2) * 2, ids(x, 9)),
    ],
    "gather": lambda x: tf.gather(tf.stop_gradient(x), ids(x[:, 0], 3), axis=1, batch_dims=1),
    "gather_nd": lambda x: tf.gather_nd(weight(3, 3, 2), ids(x[..., :2], 3)),
    "one_hot": lambda x: tf.one_hot(ids(x, 3), 3, axis=0),
    "segments": lambda x: tf.math.unsorted_segment_sum(x, ids(x[:, 0, 0], 3), 3),
    "uniform": lambda x: x * tf.random.stateless_uniform(tf.shape(x), SEED),
    "normal": lambda x: x[:, :, 0] + tf.random.stateless_normal(tf.shape(x)[:2], SEED),
    "integers": lambda x: (
        ids(x, 5) + tf.random.stateless_uniform(tf.shape(x), SEED, 0, 9, tf.int32)
    ),
    "sizes": lambda x: [tf.shape(x * 2), tf.size(x * 2), tf.rank(x), *tf.shape_n([x, -x])],
    "loop": recurrence,
    "branch": lambda x: tf.cond(
        tf.reduce_sum(x) > 0, lambda: x * x, lambda: tf.exp(x) @ weight(4, 4)
    ),
    "switch": lambda x: tf.switch_case(
        ids(tf.reduce_max(x), 2), [lambda: x * x, lambda: tf.zeros_like(x)]
    ),
    "branch in a loop": branch_in_loop,
    "map_fn": lambda x: mapped(x),
    "nested function": lambda x: tf.function(lambda y: tf.tanh(y) * tf.reduce_mean(y))(x),
    "custom gradient": lambda x: reversed_gradient(x) * x,
    "recomputation": lambda x: tf.recompute_grad(lambda y: tf.tanh(y) * y)(x),
}
IMAGES = {  # Of x with the shape [rows, 6, 6, 2].
    "convolution": lambda x: tf.nn.conv2d(x, weight(3, 3, 2, 3), 2, "SAME"),
    "dilated": lambda x: tf.nn.convolution(x, weight(2, 2, 2, 3), 1, "SAME", dilations=2),
    "transposed": lambda x: tf.nn.conv2d_transpose(x, weight(2, 2, 1, 2), [rows(x), 12, 12, 1], 2),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, weight(2, 2, 2, 2), [1] * 4, "VALID"),
    "volumes": lambda x: tf.nn.conv3d(x[..., None], weight(2, 2, 1, 1, 2), [1] * 5, "VALID"),
    "pooling": lambda x: [tf.nn.max_pool(x, 2, 2, "VALID"), tf.nn.avg_pool(x, 2, 1, "SAME")],
    "resizing": lambda x: [tf.image.resize(x, [4, 9], how) for how in ("bilinear", "nearest")],
    "depth": lambda x: tf.nn.depth_to_space(tf.nn.space_to_depth(x, 2) * 2, 2),
    "contrast": lambda x: tf.image.adjust_contrast(tf.stop_gradient(x), 2.0),
    "fused batch normalization": lambda x: fused_batch_norm(x, True),
    "frozen fused batch normalization": lambda x: fused_batch_norm(x, False),
}
MIXING = {  # These need other replicas' rows.
    "other rows": lambda x: [x[1], x[::-1], x[1:] - x[:-1], tf.gather(x, [0, 2])],
    "along the rows": lambda x: [tf.cumsum(x), tf.nn.softmax(x, 0), tf.roll(x, 1, 0), tf.argmax(x)],
    "similarities": lambda x: tf.nn.softmax(tf.matmul(x[:, 0], x[:, 1], transpose_b=True)),
    "across rows": lambda x: tf.reshape(x, [4, -1]) * 2,
    "selection": lambda x: tf.boolean_mask(x, x[:, 0, 0] > 0) @ weight(4, 2),
    "a mean of integers": lambda x: tf.reduce_mean(ids(x, 7), 0),
    "map_fn with a gradient": lambda x: tf.map_fn(tf.square, x),
    "scan": lambda x: tf.scan(tf.maximum, ids(x, 9)),
    # TensorFlow keeps unrelated tensors of the two branches in one optional.
    "unlike branches": lambda x: branch_in_loop(x, lambda y: y @ weight(4, 4)),
    "python": lambda x: x * tf.numpy_function(np.median, [tf.stop_gradient(x)], tf.float32),
}


def check(name, function, *shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    for unknown in [(), (0,) if len(shape) > 2 else (0, 1)]:
        replicas = int(rng.integers(2, 6))
        count = replicas + int(rng.integers(1, 5))
        arrays = [rng.normal(size=(count, *shape)).astype("float32")]
        counts = simulation.uneven_counts(rng, count, replicas)
        yield simulation.assert_equals_one_process(
            simulation.with_gradients(function), arrays, counts, unknown
        )


@pytest.mark.parametrize("name", [*SEQUENCES, *IMAGES])
def test_an_op_that_has_a_rule_is_exact_and_gathers_nothing(name):
    case = (SEQUENCES[name], 3, 4) if name in SEQUENCES else (IMAGES[name], 6, 6, 2)
    for explanation in check(name, *case):
        assert (explanation.divided, explanation.gathers) == (1, ()), str(explanation)


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_mixes_rows_is_exact_and_is_named(name):
    for explanation in check(name, MIXING[name], 3, 4):
        assert explanation.gathers and "tests/compiler/" in explanation.gathers[0].line


def test_every_rule_is_for_an_op_that_exists():
    assert {x for x in RULES if not hasattr(tf.raw_ops, x)} == {
        "BroadcastingAdd",
        "MeanOverShare",
        "OwnedRows",
        "RawMoments",
    }


def test_every_elementwise_op_on_floats_treats_each_element_by_itself():
    x = tf.constant(np.random.default_rng(0).uniform(0.1, 0.9, (5, 3)), tf.float32)
    checked = []
    for name in set(elementwise.ELEMENTWISE.split()) - {"AddN"}:
        op = getattr(tf.raw_ops, name)
        names = [arg.name for arg in simulation._tf.op_definition(name).input_arg]
        try:
            whole = op(**dict.fromkeys(names, x))
        except (TypeError, ValueError, tf.errors.OpError):
            continue
        parts = [op(**dict.fromkeys(names, part)) for part in (x[:1], x[1:])]
        simulation.assert_close([np.concatenate(parts)], [whole])
        checked.append(name)
    assert len(checked) > 90


def test_the_diagonal_of_a_matrix_of_similarities_needs_no_further_gather():
    def loss(x):
        return tf.linalg.diag_part(tf.matmul(x[:, 0], x[:, 1], transpose_b=True))

    static, _ = check("diagonal", loss, 3, 4)
    assert {gather.op for gather in static.gathers} == {"MatMul"}


def shaped_later(x):
    y = tf.function(lambda: tf.numpy_function(np.tanh, [x], tf.float32))()
    y.set_shape(x.shape)
    return tf.nn.moments(y, [0])


RAGGED, PAIR = tf.RaggedTensorSpec([None], tf.float32, 0), tf.TensorSpec([2])
TRAPS = {
    "a complex matrix's gradient": lambda x: simulation.with_gradients(
        lambda y: tf.abs(tf.complex(y, y * y)[:, None] @ tf.complex(weight(4, 2), weight(4, 2) + 1))
    )(x),
    "a ragged map": lambda x: tf.map_fn(
        lambda y: y[y > 0], x, fn_output_signature=RAGGED
    ).to_tensor(),
    "a map over no rows": lambda x: tf.map_fn(
        lambda y: y[: tf.size(y[y > -9]) // 2], x[x[:, 0] > 9], fn_output_signature=PAIR
    ),
    "a shape that is set after a call": shaped_later,
    "a variance far from 0": lambda x: tf.math.reduce_variance(tf.cast(x, tf.float64) + 1.7e9, 0),
    "a tile of six axes": lambda x: (
        tf.reshape(tf.tile(x, [1, 8]), [-1, 2, 2, 2, 2, 2])
        * tf.tile(weight(1, 2, 1, 2, 1, 2), [rows(x), 1, 2, 1, 2, 1])
    ),
    "shapes that cannot be equal": lambda x: x == x[:, 0],
    "a division by 0": lambda x: tf.reduce_sum(x - 0.1, 0) / 0.0,
    "a large constant": lambda x: tf.reduce_sum(tf.fill([9, 2000, 2000], 1)) + rows(x),
}


@pytest.mark.parametrize("name", TRAPS)
def test_an_op_at_the_edge_of_a_rule_is_exact(name):
    arrays = [np.random.default_rng(1).normal(size=(7, 4)).astype("float32")]
    for unknown in [(), (0,)]:
        simulation.assert_equals_one_process(TRAPS[name], arrays, [4, 1, 2], unknown)


def test_a_grouped_convolution_stays_under_xla_on_several_devices():
    grouped = tf.function(
        lambda x: tf.nn.conv2d(x, weight(1, 1, 1, 2), 1, "SAME"), jit_compile=True
    )
    arrays = [np.random.default_rng(1).normal(size=(3, 2, 2, 2)).astype("float32")]
    simulation.assert_equals_one_process(simulation.with_gradients(grouped), arrays, [2, 1])
