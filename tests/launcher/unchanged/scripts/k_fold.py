"""Cross-validation, with a new model for each fold and splits that have no seed of their own."""

import keras
from sklearn.datasets import load_iris
from sklearn.model_selection import KFold

keras.utils.set_random_seed(0)
x, y = load_iris(return_X_y=True)
scores = []
for train, test in KFold(3, shuffle=True).split(x):
    keras.backend.clear_session()
    scale = keras.layers.Normalization()
    scale.adapt(x[train])
    model = keras.Sequential([keras.Input([4]), scale, keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x[train], y[train], batch_size=25, epochs=2, verbose=0)
    scores += model.evaluate(x[test], y[test], verbose=0)
print("result:", *scores)
