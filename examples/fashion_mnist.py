"""Trains a convolutional network on Fashion-MNIST, and resumes from a backup after a restart.

tf-crossdev run -n 2 --max-restarts 3 examples/fashion_mnist.py --backup_dir=backup

The images, by Zalando Research, come from Debian's package dataset-fashion-mnist if it is
installed, and else from Keras's download.
"""

import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import app, flags

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over the training set.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Examples a step, in all.", lower_bound=1)
EXAMPLES = flags.DEFINE_integer("examples", None, "Use only this many images.", lower_bound=1)
BACKUP_DIR = flags.DEFINE_string("backup_dir", None, "Where to keep a backup of each epoch.")

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load_data() -> Any:
    """Returns (images, labels) for training, and for testing."""
    if not DEBIAN_FOLDER.exists():
        return keras.datasets.fashion_mnist.load_data()

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((DEBIAN_FOLDER / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return [
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    ]


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input([28, 28]),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Reshape([28, 28, 1]),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(64, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


def main(_: list[str]) -> None:
    strategy = tf_crossdev.MultiWorkerStrategy()
    training, test = ([array[: EXAMPLES.value] for array in part] for part in load_data())
    with strategy.scope():
        model = build_model()
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [keras.callbacks.BackupAndRestore(BACKUP_DIR.value)] if BACKUP_DIR.value else []
    model.fit(*training, batch_size=BATCH_SIZE.value, epochs=EPOCHS.value, callbacks=callbacks)
    accuracy = model.evaluate(*test, batch_size=BATCH_SIZE.value, verbose=0)[1]
    if strategy.is_chief:
        print(f"test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    app.run(main)
