"""Jobs to interrupt and resume. benchmarks/resuming.py kills one of them too."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.keras.parity import data, network, trained

callbacks = keras.callbacks
STORED = Path(__file__).parents[2] / "stored"


def stopping_after(steps):
    def hook(model):
        if int(model.optimizer.iterations) == steps:
            raise InterruptedError

    return hook


def interruption(model, steps):
    """Returns a callback that raises when the model has taken so many steps in all."""
    hook = stopping_after(steps)
    return callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: hook(model))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pipeline(count=8, seed=0, batch=4, factor=2):
    examples = tf.data.Dataset.from_tensor_slices(data(count, seed=seed))
    return examples.map(lambda x, y: (factor * x, y)).shuffle(count).batch(batch)


class Restartable:
    """Fits one model again and again from its initial state, which spares tracing it anew."""

    def __init__(self, scope):
        keras.utils.set_random_seed(0)
        with scope():
            self._model = model = network()
            model.compile("adam", "mse", metrics=["mae"])
            model.optimizer.build(model.trainable_variables)
        self._initial = [(x, x.numpy()) for x in (*model.weights, *model.optimizer.variables)]

    def fit(self, folder, make_inputs, stop=None, save_freq=1, more=(), scale=1, **options):
        """Returns what `trained` does, or None after `stop` steps. `scale` varies the start."""
        for variable, value in self._initial:
            variable.assign(value * scale if value.ndim else value)
        keras.utils.set_random_seed(0)
        backup = callbacks.BackupAndRestore(str(folder), save_freq)
        hooks = [*more, backup, interruption(self._model, stop)]
        with contextlib.suppress(InterruptedError):
            return trained(self._model, **make_inputs(), callbacks=hooks, **options)


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, x, y, **options):
        super().__init__(**options)
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return -(-len(self.x) // 6)

    def __getitem__(self, i):
        chosen = self.order[6 * i : 6 * i + 6]
        return self.x[chosen], self.y[chosen]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Augmenting(Reshuffling):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + np.random.normal(size=x.shape).astype("float32"), y + self.generator.random()


class Noise(keras.Layer):
    """Draws from Keras's global generator."""

    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x), stddev=0.1)

    def compute_output_shape(self, shape):
        return shape


def shuffled(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (2 * x, y)).shuffle(len(x))


INPUTS = {
    "shuffled": lambda x, y: {"x": shuffled(x, y).batch(6)},
    "repeated": lambda x, y: {"x": shuffled(x, y).repeat().batch(6), "steps_per_epoch": 4},
    "of unknown length": lambda x, y: {"x": shuffled(x, y).filter(lambda *_: True).batch(6)},
    "arrays": lambda x, y: {"x": x, "y": y, "batch_size": 6, "shuffle": True},
    "a sequence": lambda x, y: {"x": Reshuffling(x, y), "shuffle": True},
    "a generator": lambda x, y: {"x": ((x + i / 9, y) for i in range(999)), "steps_per_epoch": 4},
}


def job(scope, folder, kind="shuffled", hook=None, epochs=6, save_freq=1, **compiling):
    """Runs a fit with all that a backup must hold, in epochs of 4 steps.

    Returns the final state, and the logs of the epochs that it ran.
    """
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    with scope():
        model = network(keras.layers.Dropout(0.3), Noise())
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"], **compiling)
    seen = {}
    hooks = [
        callbacks.BackupAndRestore(str(folder), save_freq, double_checkpoint=True),
        callbacks.ReduceLROnPlateau("val_loss", 0.5, 2, min_delta=1, cooldown=1),
        callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        callbacks.EarlyStopping("val_loss", patience=99, restore_best_weights=True),
        callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.update({epoch: dict(logs)})),
        callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: hook and hook(model)),
    ]
    validation = {"validation_data": shuffled(*data(12, seed=1)).batch(4), "validation_steps": 2}
    given = {"shuffle": False, **INPUTS[kind](*data(22)), **validation}
    model.fit(**given, epochs=epochs, verbose=0, callbacks=hooks)
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]], seen
