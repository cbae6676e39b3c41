"""The models and data of the training benchmark. Imported by its workers only."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

import tf_crossdev

_WORDS, _RARE_WORDS, _ITEMS = 30_522, 300_000, 2_000_000
_IMAGE = (28, 28, 3)


class Task(NamedTuple):
    body: Callable[[], list[Any]]  # An input, and the layers before the last one of 10 classes.
    optimizer: Callable[[], Any]
    examples: Callable[[np.random.Generator, int], Any]  # An array, or a dataset.
    batch: int  # Of one worker.
    untimed_steps: int
    timed_steps: int
    loss: Any = None  # With one, the body is the whole model.

    def model(self) -> Any:
        return keras.Sequential([*self.body(), *([] if self.loss else [layers.Dense(10)])])


def _dense(*widths: int, dtype: str | None = None) -> Callable[[], list[Any]]:
    return lambda: [keras.Input([784]), *(layers.Dense(n, "relu", dtype=dtype) for n in widths)]


def _encoder_block() -> Any:
    tokens = keras.Input([32, 256])
    attended = layers.MultiHeadAttention(num_heads=4, key_dim=64)(tokens, tokens)
    mixed = layers.LayerNormalization()(tokens + attended)
    wide = layers.Dense(1024, "relu")(mixed)
    return keras.Model(tokens, layers.LayerNormalization()(mixed + layers.Dense(256)(wide)))


def _transformer() -> list[Any]:
    first = [keras.Input([32], dtype="int32"), layers.Embedding(_WORDS, 256)]
    return [*first, *(_encoder_block() for _ in range(4)), layers.GlobalAveragePooling1D()]


def _convnet() -> list[Any]:
    pairs = [[layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D()] for n in (16, 32)]
    return [keras.Input(_IMAGE), *pairs[0], *pairs[1], layers.Flatten()]


def _resnet() -> list[Any]:
    def normalized(x: Any) -> Any:
        return layers.BatchNormalization()(layers.Conv2D(32, 3, padding="same", use_bias=False)(x))

    images = keras.Input([32, 32, 3])
    x = normalized(images)
    for _ in range(4):
        x = keras.ops.relu(x + normalized(keras.ops.relu(normalized(x))))
    return [keras.Model(images, x), layers.GlobalAveragePooling2D()]


def _towers() -> list[Any]:
    pairs = keras.Input([2, 256])
    sides = [pairs[:, 0], pairs[:, 1]]
    for width, activation in [(512, "relu")] * 3 + [(64, None)]:
        sides = [layers.Dense(width, activation)(x) for x in sides]
    return [keras.Model(pairs, layers.concatenate(sides))]


def _in_batch_negatives(_: Any, vectors: Any) -> Any:
    scores = vectors[:, :64] @ keras.ops.transpose(vectors[:, 64:])
    return keras.ops.logsumexp(scores, 1) - keras.ops.diagonal(scores)


def _reviews() -> list[Any]:
    words = layers.Embedding(_RARE_WORDS, 48, mask_zero=True)
    return [keras.Input([40], dtype="int32"), words, layers.GlobalAveragePooling1D()]


def _padded_texts(rng: np.random.Generator, count: int) -> Any:
    return _ids(1.1, 40, _RARE_WORDS)(rng, count) * (rng.random((count, 40)) < 0.7)


def _recommender(table: Any, items: int) -> Task:
    def body() -> list[Any]:
        first = [keras.Input([26], dtype="int64"), table(items, 32)]
        return [*first, layers.Flatten(), layers.Dense(128, "relu")]

    return Task(
        body,
        optimizers.Adagrad,
        _ids(1.1, 26, items),
        1024,
        2,
        8 if table is layers.Embedding else 40,
    )


def _filled(items: int, width: int) -> Any:
    """Every row is there, as after long training."""
    layer, piece = tf_crossdev.ShardedEmbedding(items, width), 250_000
    for start in range(0, items, piece):
        ids = np.arange(start, min(items, start + piece))
        layer.set_rows(ids, np.random.default_rng(start).uniform(-0.05, 0.05, (len(ids), width)))
    return layer


def _noise(*shape: int) -> Callable[[np.random.Generator, int], Any]:
    return lambda rng, count: rng.standard_normal((count, *shape), np.float32)


def _ids(skew: float, width: int, limit: int) -> Callable[[np.random.Generator, int], Any]:
    return lambda rng, count: rng.zipf(skew, (count, width)) % limit


def _photographs(rng: np.random.Generator, count: int) -> tf.data.Dataset:
    """JPEG files of 640 by 480, which take longer to decode than to train on."""
    paths = [Path(os.environ["BENCHMARK_FOLDER"], f"{i}.jpg") for i in range(32)]
    for path in paths:
        pixels = tf.image.resize(rng.uniform(0, 255, (60, 80, 3)), [480, 640])
        own = path.with_suffix(f".{os.getpid()}")  # Every worker writes the same file.
        own.write_bytes(tf.io.encode_jpeg(tf.cast(pixels, tf.uint8)).numpy())
        own.replace(path)

    def load(path: tf.Tensor) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        return tf.image.resize(pixels, _IMAGE[:2]) / 255

    names = tf.data.Dataset.from_tensor_slices(rng.choice(list(map(str, paths)), count))
    return names.map(load, num_parallel_calls=tf.data.AUTOTUNE)


def _clipping_adamw() -> Any:
    return optimizers.AdamW(1e-4, global_clipnorm=1.0)


def _clipping_adagrad() -> Any:
    return optimizers.Adagrad(global_clipnorm=1.0)


TASKS = {
    "tiny": Task(_dense(64, 64), optimizers.Adam, _noise(784), 32, 50, 400),
    "dense": Task(_dense(2048, 2048, 2048), optimizers.Adam, _noise(784), 64, 2, 10),
    "dense, bfloat16": Task(
        _dense(2048, 2048, 2048, dtype="mixed_bfloat16"), optimizers.Adam, _noise(784), 64, 2, 10
    ),
    "transformer": Task(_transformer, _clipping_adamw, _ids(1.2, 32, _WORDS), 8, 2, 6),
    "convnet": Task(_convnet, optimizers.Adam, _noise(*_IMAGE), 64, 36, 40),
    "resnet": Task(_resnet, optimizers.SGD, _noise(32, 32, 3), 16, 1, 4),
    "towers": Task(_towers, optimizers.Adam, _noise(2, 256), 512, 2, 10, _in_batch_negatives),
    "recommender": _recommender(layers.Embedding, _ITEMS),
    "reviews": Task(_reviews, _clipping_adagrad, _padded_texts, 128, 4, 16),
    "sharded": _recommender(_filled, _ITEMS),
    "sharded, 10 times the rows": _recommender(_filled, 10 * _ITEMS),
    "jpegs": Task(_convnet, optimizers.Adam, _photographs, 32, 4, 16),
}
