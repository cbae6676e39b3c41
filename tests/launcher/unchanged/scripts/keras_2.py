"""A script for `tf_keras`, with a new optimizer and then a legacy one."""

import tf_keras as keras
from sklearn.datasets import load_iris

keras.utils.set_random_seed(0)
x, y = load_iris(return_X_y=True)
layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
model, losses = keras.Sequential([keras.Input([4]), *layers]), []
for optimizer in keras.optimizers.Adam(), keras.optimizers.legacy.SGD(momentum=0.9):
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses += model.fit(x, y, batch_size=50, epochs=2, shuffle=False).history["loss"]
model.save_weights("model.weights.h5")
model.load_weights("model.weights.h5")
print("result:", *losses, model.evaluate(x, y))
