"""A KerasTuner search, which it then extends, and whose best model it loads."""

import keras
import keras_tuner
from sklearn.datasets import load_iris

keras.utils.set_random_seed(0)
x, y = load_iris(return_X_y=True)


def build(hp):
    hidden = keras.layers.Dense(hp.Int("units", 2, 30), "tanh")
    model = keras.Sequential([keras.Input([4]), hidden, keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


for trials, is_new in (2, True), (3, False):
    tuner = keras_tuner.RandomSearch(build, "val_loss", trials, overwrite=is_new)
    tuner.search(x, y, epochs=2, validation_data=(x, y))
scores = [trial.score for trial in tuner.oracle.get_best_trials(3)]
print("result:", *scores, tuner.get_best_models()[0].evaluate(x, y))
