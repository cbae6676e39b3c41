"""A variational autoencoder with a step of its own and a bare random op."""

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x = load_digits().data[:96].astype("float32") / 16


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dense(4)])
        self.decoder = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dense(64)])
        self.tracker = keras.metrics.Mean("loss")

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(images), 2, 1)
            z = mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))
            errors = tf.nn.sigmoid_cross_entropy_with_logits(images, self.decoder(z))
            divergence = (mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            loss = tf.reduce_mean(tf.reduce_sum(errors, 1) + tf.reduce_sum(divergence, 1))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


model = Autoencoder()
model.compile(keras.optimizers.SGD(0.01, momentum=0.9))
history = model.fit(x, batch_size=32, epochs=2)
print("result:", *history.history["loss"], *model.decoder.predict(np.eye(2))[:, 10])
