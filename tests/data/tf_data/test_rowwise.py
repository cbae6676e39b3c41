import numpy as np
import pytest
import tensorflow as tf

from tf_crossdev.data.tf_data.stages import Stage

X = np.random.default_rng(0).normal(size=(4, 4, 4)).astype("float32")
ROWWISE = {
    "arithmetic": lambda x: tf.tanh(x / 255 - [[1.0, 2, 3, 4]]),
    "a row's mean": lambda x: x - tf.reduce_mean(x, [1, -1], keepdims=True),
    "slices": lambda x: (x[:, 1:], x[..., 0], x[:, None]),
    "flat rows": lambda x: tf.reshape(x, [-1, 16]),
    "joined": lambda x: tf.concat([x, tf.stack([x[:, 0]] * 2, 1)], 1),
    "a product": lambda x: tf.nn.softmax(tf.transpose(x, [0, 2, 1]) @ X[0]),
    "records": lambda x: tf.io.parse_example(
        tf.strings.regex_replace(tf.as_string(x[:, 0, 0]), ".", ""),
        {"a": tf.io.FixedLenFeature([2], tf.float32, [1, 2])},
    ),
    "bytes": lambda x: tf.io.decode_raw(tf.as_string(tf.sigmoid(x), 2), tf.uint8),
    "classes": lambda x: tf.gather([1.0, 2, 3, 4], tf.argmax(tf.squeeze(x[:, :1], 1), -1)),
}
MIXING = {
    "the batch's mean": lambda x: x - tf.reduce_mean(x, -3),
    "a constant for each row": lambda x: x + np.arange(4, dtype="float32")[:, None, None],
    "rows against columns": lambda x: x[:, 0] + x[:, 0, 0],
    "reversed": lambda x: x[::-1],
    "reversed after dots": lambda x: x[..., ::-1, :, :],
    "a new first axis": lambda x: x[None],
    "longer rows": lambda x: tf.reshape(x, [-1, 32]),
    "doubled": lambda x: tf.concat([x, x], 0),
    "its size": lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
    "other rows": lambda x: tf.gather(x, tf.argmax(x[:, 0], 1)),
    "every axis of length 1": lambda x: tf.squeeze(x[:, :1]),
    "a fixed number of rows": lambda x: tf.ensure_shape(x, [4, 4, 4]),
    "a diagonal": lambda x: tf.linalg.diag(x[:, 0, 0]),
    "a branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    "a constant": lambda x: (x, tf.ones([4])),
}


def is_proved(function):
    dataset = tf.data.Dataset.from_tensor_slices(X).batch(4).map(function)
    return Stage(dataset).functions[0].is_rowwise


@pytest.mark.parametrize("name", ROWWISE)
def test_common_rowwise_functions_are_proved_rowwise(name):
    whole, part = (tf.nest.flatten(ROWWISE[name](tf.constant(x))) for x in (X, X[1:3]))
    for everything, some in zip(whole, part, strict=True):
        np.testing.assert_allclose(everything[1:3], some, 1e-6)
    assert is_proved(ROWWISE[name])


@pytest.mark.parametrize("name", MIXING)
def test_functions_that_mix_rows_are_not_proved_rowwise(name):
    assert not is_proved(MIXING[name])
