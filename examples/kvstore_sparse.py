"""Trains a sparse linear model on handwritten digits, through a KVStore.

tf-crossdev run -n 2 examples/kvstore_sparse.py

A feature is a pixel with one of its shades, so an image touches 64 of the weight's rows. Each step
pulls just the rows that it needs, and pushes their gradients.
"""

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the training set.", lower_bound=1)

BATCH_SIZE = 100
LEARNING_RATE = 1.0
SHADES = 5


def load_data() -> tuple[np.ndarray, np.ndarray]:
    """Returns each image's feature numbers, and the labels."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (np.arange(64) * SHADES + images.astype("int64") // 4)[order], labels[order]


def train(
    store: tf_crossdev.KVStore, features: np.ndarray, labels: np.ndarray, epochs: int
) -> np.ndarray:
    store.init("weight", tf.zeros([64 * SHADES, 10]))
    store.set_optimizer(keras.optimizers.SGD(LEARNING_RATE))

    @tf.function(reduce_retracing=True)
    def step(ids: tf.Tensor, labels: tf.Tensor) -> None:
        pulled = store.row_sparse_pull("weight", row_ids=ids)
        positions = tf.searchsorted(pulled.indices, tf.reshape(ids, [-1]))
        with tf.GradientTape() as tape:
            tape.watch(pulled.values)
            logits = tf.reduce_sum(tf.gather(pulled.values, tf.reshape(positions, [-1, 64])), 1)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_sum(losses) / BATCH_SIZE
        rows = tf.convert_to_tensor(tape.gradient(loss, pulled.values))
        store.push("weight", tf.IndexedSlices(rows, pulled.indices))

    for _ in range(epochs):
        for start in range(0, len(labels), BATCH_SIZE):
            own = slice(start + store.rank, start + BATCH_SIZE, store.num_workers)
            step(features[own], labels[own])
    return np.array(store.pull("weight"))


def main(_: list[str]) -> None:
    store = tf_crossdev.kvstore.create("dist_sync")
    features, labels = load_data()
    weight = train(store, features[400:], labels[400:], EPOCHS.value)
    if store.rank == 0:
        accuracy = (weight[features[:400]].sum(1).argmax(1) == labels[:400]).mean()
        print(f"test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    app.run(main)
