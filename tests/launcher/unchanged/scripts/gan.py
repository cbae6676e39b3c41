"""A generator and a discriminator, each with its optimizer, and a callback that draws samples."""

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
images = tf.data.Dataset.from_tensor_slices(load_digits().data[:80].astype("float32") / 16)
generator = keras.Sequential(
    [keras.Input([4]), layers.Dense(16), layers.BatchNormalization(), layers.Dense(64, "sigmoid")]
)
critic = keras.Sequential([keras.Input([64]), layers.Dense(16, "tanh"), layers.Dense(1)])


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.seeds = generator, critic, keras.random.SeedGenerator(1)
        self.optimizers = [keras.optimizers.SGD(0.1) for _ in range(2)]

    def train_step(self, real):
        entropy, count = keras.losses.BinaryCrossentropy(from_logits=True), tf.shape(real)[0]
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(keras.random.normal((count, 4), seed=self.seeds), training=True)
            scores = self.critic(tf.concat([fake, real], 0))
            labels = tf.concat([tf.zeros((count, 1)), tf.ones((count, 1))], 0)
            losses = [entropy(tf.ones((count, 1)), self.critic(fake)), entropy(labels, scores)]
        for optimizer, loss, part in zip(self.optimizers, losses, (generator, critic), strict=True):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"generator": losses[0], "critic": losses[1]}


samples = []
monitor = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda *_: samples.append(generator.predict(tf.ones([2, 4]), verbose=0).mean())
)
gan = Gan()
gan.compile()
history = gan.fit(images.shuffle(80).batch(32), epochs=2, shuffle=False, callbacks=[monitor])
print("result:", *history.history["generator"], *history.history["critic"], *samples)
