"""Predicts which words stand together in Python's own reference text, as one predicts clicks.

The ids are the words themselves, with no vocabulary, and each worker holds a part of the table.

tf-crossdev run -n 2 examples/sharded_embedding.py
"""

import re
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the word pairs.", lower_bound=1)
EXPORT = flags.DEFINE_string("export", None, "A .keras file for the model, in stock layers.")


def load_pairs() -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """Returns training and test batches of two words, labelled by whether they are neighbours."""
    text = np.array(re.findall("[a-z]+", " ".join(topics.values()).lower()))
    generator = np.random.default_rng(0)  # Seeded: every worker must hold the same data.
    order = generator.permutation(2 * (len(text) - 1))
    first = np.concatenate([text[:-1], text[:-1]])[order]
    second = np.concatenate([text[1:], generator.permutation(text[1:])])[order]
    labels = (order < len(text) - 1).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices(((first, second), labels)).batch(1024)
    return batches.skip(10), batches.take(10)


def main(_: list[str]) -> None:
    strategy = tf_crossdev.MultiWorkerStrategy()
    training, testing = load_pairs()
    with strategy.scope():
        inputs = [keras.Input([], dtype="string") for _ in range(2)]
        words, followers = (tf_crossdev.ShardedEmbedding(None, 32) for _ in range(2))
        score = keras.layers.Dot(1)([words(inputs[0]), followers(inputs[1])])
        model = keras.Model(inputs, keras.layers.Activation("sigmoid")(score))
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    model.fit(training, epochs=EPOCHS.value, shuffle=False, verbose=2)

    # All workers take part in these, since each has only some of the rows.
    _, accuracy = model.evaluate(testing, verbose=0)
    count = words.num_rows()
    plain = tf_crossdev.unshard(model) if EXPORT.value else None
    if strategy.is_chief:
        print(f"{count} words; test accuracy: {accuracy:.1%}")
        if plain is not None:
            plain.save(EXPORT.value)


if __name__ == "__main__":
    app.run(main)
