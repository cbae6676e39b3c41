"""Trains on scikit-learn's handwritten digits with a loop of its own.

tf-crossdev run -n 2 examples/custom_loop.py
"""

import keras
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_crossdev

EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the training set.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Examples a step, in all.", lower_bound=1)


def main(_: list[str]) -> None:
    strategy = tf_crossdev.MultiWorkerStrategy()
    keras.utils.set_random_seed(0)  # Every worker must hold the same data.
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(BATCH_SIZE.value)

    layers = [keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input([64]), *layers])
    optimizer, mean_loss = keras.optimizers.Adam(0.01), keras.metrics.Mean()

    @strategy.function  # In place of tf.function. The step is that of one process.
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        mean_loss.update_state(losses)

    for epoch in range(EPOCHS.value):
        mean_loss.reset_state()
        for batch in dataset:
            step(*batch)
        if strategy.is_chief:
            print(f"epoch {epoch + 1}: loss {mean_loss.result():.4f}")
    if strategy.is_chief:
        print(f"test accuracy: {(model(x_test).numpy().argmax(1) == y_test).mean():.1%}")


if __name__ == "__main__":
    app.run(main)
