"""Trains a new head on a frozen, loaded base, and then fine-tunes both."""

import keras
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(0)
digits = load_digits()
x, y = digits.images[:96, ..., None] / 16, digits.target[:96]
parts = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
keras.Sequential([keras.Input([8, 8, 1]), *parts]).save("base.keras")

base = keras.saving.load_model("base.keras")
base.trainable = False
model = keras.Sequential([base, layers.Flatten(), layers.Dropout(0.2), layers.Dense(10, "softmax")])
model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
first = model.fit(x, y, epochs=1).history["loss"]

base.trainable = True
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
second = model.fit(x, y, epochs=2, initial_epoch=1).history["loss"]
print("result:", *first, *second, model.evaluate(x, y))
