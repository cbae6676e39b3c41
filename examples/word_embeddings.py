"""Learns word embeddings from Python's own reference text. Their gradients are sparse.

tf-crossdev run -n 2 examples/word_embeddings.py
"""

import re
from pydoc_data.topics import topics

import keras
import numpy as np
from absl import app, flags

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 4, "Passes over the word pairs.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 2048, "Pairs a step, in all.", lower_bound=1)


def load_pairs() -> tuple[list[str], np.ndarray, np.ndarray]:
    """Returns the vocabulary, pairs of word ids, and whether each pair is close in the text."""
    words, text = np.unique(
        re.findall("[a-z]+", " ".join(topics.values()).lower()), return_inverse=True
    )
    near = np.concatenate([np.stack([text[:-gap], text[gap:]], 1) for gap in (1, 2)])
    generator = np.random.default_rng(0)  # Seeded: every worker must hold the same arrays.
    random = np.stack([near[:, 0], generator.permutation(near[:, 1])], 1)
    order = generator.permutation(2 * len(near))
    return (
        words.tolist(),
        np.concatenate([near, random])[order],
        (order < len(near)).astype("float32"),
    )


def build_model(vocabulary: int, width: int = 64) -> keras.Model:
    pairs = keras.Input([2], dtype="int32")
    word = keras.layers.Embedding(vocabulary, width, name="words")(pairs[:, 0])
    neighbour = keras.layers.Embedding(vocabulary, width)(pairs[:, 1])
    return keras.Model(pairs, keras.ops.sigmoid(keras.layers.Dot(1)([word, neighbour])))


def main(_: list[str]) -> None:
    # Summing a word's repeated rows before sending them is faster. It changes Adam's steps a bit.
    strategy = tf_crossdev.MultiWorkerStrategy(merge_rows=True)
    words, pairs, labels = load_pairs()
    with strategy.scope():
        model = build_model(len(words))
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(
        pairs, labels, BATCH_SIZE.value, EPOCHS.value, validation_split=0.1, verbose=2
    )
    if strategy.is_chief:
        vectors = model.get_layer("words").get_weights()[0]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        for word in ("integer", "class", "loop"):
            nearest = np.argsort(-vectors @ vectors[words.index(word)])[1:5]
            print(f"near {word}: {', '.join(words[i] for i in nearest)}")
        print(f"test accuracy: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    app.run(main)
