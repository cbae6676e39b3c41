"""Reads its checkpoint and its log right after `fit`, from a temporary folder and a fixed one."""

import csv
import tempfile

import keras
from sklearn.datasets import load_iris

keras.utils.set_random_seed(0)
x, y = load_iris(return_X_y=True)
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
with tempfile.TemporaryDirectory() as temporary:
    folders, callbacks = [temporary, "runs"], []
    for folder in folders:
        callbacks.append(
            keras.callbacks.ModelCheckpoint(f"{folder}/best.keras", save_best_only=True)
        )
    callbacks += map(keras.callbacks.CSVLogger, logs := [f"{temporary}/log.csv", "log.csv"])
    model.fit(x, y, epochs=3, validation_data=(x, y), callbacks=callbacks)
    losses = [keras.saving.load_model(f"{one}/best.keras").evaluate(x, y) for one in folders]
    for log in logs:
        with open(log) as file:
            losses += [row["val_loss"] for row in csv.DictReader(file)]
print("result:", *losses)
