"""Trains a Keras model on scikit-learn's handwritten digits.

tf-crossdev run -n 2 examples/keras_digits.py
"""

import time

import keras
from absl import app, flags
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 12, "Passes over the training set.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples a step, in all.", lower_bound=1)


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    # Seeded, because every worker must hold the same arrays.
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2, random_state=0)

    strategy = tf_crossdev.MultiWorkerStrategy()
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input([64]),
                keras.layers.Dense(256, activation="relu"),
                keras.layers.Dense(128, activation="relu"),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        model.compile(
            optimizer=keras.optimizers.Adam(3e-3),
            loss="sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )

    start = time.perf_counter()
    model.fit(x, y, batch_size=BATCH_SIZE.value, epochs=EPOCHS.value)
    speed = EPOCHS.value * len(x) / (time.perf_counter() - start)
    scores = model.evaluate(x_test, y_test, verbose=0, return_dict=True)
    if strategy.is_chief:
        print(f"engine: {strategy.engine}, {strategy.num_workers} workers")
        print(f"test accuracy: {scores['accuracy']:.1%}")
        print(f"examples a second: {speed:.0f}")


if __name__ == "__main__":
    app.run(main)
