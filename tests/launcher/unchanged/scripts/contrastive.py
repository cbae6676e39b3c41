"""Learns from in-batch negatives that a `PyDataset` augments, and then fits a linear probe."""

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
x, y = (array[:96] for array in load_digits(return_X_y=True))


class Views(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        noise = np.random.default_rng(i).normal(size=(2, 32, 64))
        return tuple(x[32 * i : 32 * (i + 1)] / 16 + 0.1 * noise), np.zeros(32)


def matching(_, pairs):
    scores = ops.matmul(pairs[:, :8], ops.transpose(pairs[:, 8:]))
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(scores)[0]), scores, True)


encoder = keras.Sequential([keras.Input([64]), layers.Dense(32, "tanh"), layers.Dense(8)])
views = [keras.Input([64]) for _ in range(2)]
model = keras.Model(views, layers.Concatenate()([encoder(view) for view in views]))
model.compile(keras.optimizers.SGD(0.05, global_clipnorm=1), matching)
losses = model.fit(Views(), epochs=2).history["loss"]

probe = keras.Sequential([layers.Dense(10, "softmax")])
probe.compile("sgd", "sparse_categorical_crossentropy")
print("result:", *losses, *probe.fit(encoder.predict(x / 16), y).history["loss"])
