"""Trains on a folder of PNG files, each of which only one worker reads and decodes.

tf-crossdev run -n 2 examples/image_folder.py --folder=pictures

The folder has `train` and `test`, with a folder for each class in both. If it does not exist, the
images of Fashion-MNIST, by Zalando Research, are written to it first.
"""

import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_crossdev

FOLDER = flags.DEFINE_string("folder", "fashion-mnist-png", "Where the images are, on every host.")
EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over the training set.", lower_bound=1)
EXAMPLES = flags.DEFINE_integer("examples", 10_000, "Images to write for each set.", lower_bound=1)

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist() -> Any:
    if not DEBIAN_FOLDER.exists():
        return keras.datasets.fashion_mnist.load_data()

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((DEBIAN_FOLDER / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return [(read(f"{x}-images-idx3", 16), read(f"{x}-labels-idx1", 8)) for x in ("train", "t10k")]


def write_images(folder: Path) -> None:
    for part, (pixels, labels) in zip(("train", "test"), fashion_mnist(), strict=True):
        for i, image in enumerate(pixels.reshape(-1, 28, 28, 1)[: EXAMPLES.value]):
            path = folder / part / str(labels[i]) / f"{i}.png"
            tf.io.write_file(str(path), tf.io.encode_png(image))


def main(_: list[str]) -> None:
    strategy, folder = tf_crossdev.MultiWorkerStrategy(), Path(FOLDER.value)
    if strategy.local_rank == 0 and not folder.exists():
        write_images(folder)
    strategy.barrier()
    train, test = (
        keras.utils.image_dataset_from_directory(
            folder / part, color_mode="grayscale", image_size=28, verbose=strategy.is_chief
        )
        for part in ("train", "test")
    )
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input([28, 28, 1]),
                keras.layers.Rescaling(1 / 255),
                keras.layers.Conv2D(16, 3, activation="relu"),
                keras.layers.MaxPooling2D(),
                keras.layers.Flatten(),
                keras.layers.Dense(len(train.class_names), activation="softmax"),
            ]
        )
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(train, epochs=EPOCHS.value, shuffle=False)
    accuracy = model.evaluate(test, verbose=0)[1]
    if strategy.is_chief:
        print(f"test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    app.run(main)
