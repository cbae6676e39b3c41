"""Learns to retrieve the word that follows another in Python's own reference text.

Two towers look words up in sharded tables. The other pairs of the global batch are the negatives.
Afterwards it builds an index of all candidates, and can export the query tower for serving.

tf-crossdev run -n 2 examples/two_towers.py
"""

import re
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the word pairs.", lower_bound=1)
EXPORT = flags.DEFINE_string("export", None, "A folder for the query tower, as a SavedModel.")
BATCH_SIZE, TOP = 512, 100


class Tower(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.project = tf_crossdev.ShardedEmbedding(None, 32), keras.layers.Dense(32)

    def call(self, words: tf.Tensor) -> tf.Tensor:
        return self.project(self.words(words))


class TwoTowers(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.candidate = Tower(), Tower()

    def call(self, pairs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        """Returns the score of every query with every candidate of the batch."""
        return tf.matmul(self.query(pairs[0]), self.candidate(pairs[1]), transpose_b=True)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> tf.Tensor:
        return tf.reduce_mean(tf.reduce_logsumexp(y_pred, 1) - tf.linalg.diag_part(y_pred))


def main(_: list[str]) -> None:
    strategy = tf_crossdev.MultiWorkerStrategy()
    text = np.array(re.findall("[a-z]+", " ".join(topics.values()).lower()))
    order = np.random.default_rng(0).permutation(len(text) - 1)  # The same on every worker.
    test, train = ((text[x], text[x + 1]) for x in np.split(order, [1000]))
    with strategy.scope():
        model = TwoTowers()
        model.compile(keras.optimizers.Adam(0.02))
    batches = tf.data.Dataset.from_tensor_slices((train,)).batch(BATCH_SIZE)
    model.fit(batches, epochs=EPOCHS.value, shuffle=False, verbose=2)

    # All workers take part in these, since each has only some of the rows.
    pieces = list(model.candidate.words.ids())
    vectors = (model.candidate.predict(tf.constant(x), BATCH_SIZE, verbose=0) for x in pieces)
    index = np.concatenate(list(vectors))
    queries = tf_crossdev.unshard(model.query)
    if strategy.is_chief:
        scores = queries(tf.constant(test[0])).numpy() @ index.T
        found = np.concatenate(pieces)[np.argsort(-scores)[:, :TOP]]
        hits = (found == test[1][:, None]).any(1).mean()
        print(f"{len(index)} candidates; top {TOP} test accuracy: {hits:.1%}")
        if EXPORT.value:
            queries.export(EXPORT.value, input_signature=[tf.TensorSpec([None], tf.string)])


if __name__ == "__main__":
    app.run(main)
