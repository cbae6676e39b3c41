"""Each way to save. All the numbers of a saved thing are equal, so a blend of two saves shows."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_crossdev

WIDTH = 8
SHARD_GIGABYTES = 1.5 * 4 * WIDTH**2 / 2**30  # One kernel in each file.


class Preset(keras.Sequential):
    """A fake model of KerasHub, which saves as those do: several files, one by one."""

    def save_to_preset(self, preset_dir, max_shard_size=10):
        os.makedirs(Path(preset_dir, "assets"), exist_ok=True)
        mark = float(self.weights[0][0, 0])
        Path(preset_dir, "assets", "mark.json").write_text(json.dumps(mark))
        keras.saving.save_weights(self, os.path.join(preset_dir, "model.weights.h5"))


def network(library=keras, kind=None):
    layers = [library.layers.Dense(WIDTH, use_bias=False) for _ in range(3)]
    return (kind or library.Sequential)([library.Input([WIDTH]), *layers])


def with_table():
    table = tf_crossdev.ShardedEmbedding(WIDTH, WIDTH, "zeros")
    top = keras.layers.Dense(WIDTH, use_bias=False)
    return keras.Sequential([keras.Input([1], dtype="int64"), table, top])


def tf_keras_network():
    import tf_keras

    return network(tf_keras)


def store():
    made = tf_crossdev.kvstore.create("local")
    made.init(["a", "b"], [tf.zeros([WIDTH, WIDTH])] * 2)
    made.set_optimizer(keras.optimizers.SGD(1.0, momentum=0.5))
    return made


def _variables(thing):
    if hasattr(thing, "push"):
        return [x for own in thing._optimizers.values() for x in own.variables if x.shape.rank]
    return [x for x in thing.weights if tuple(x.shape) == (WIDTH, WIDTH)]


def _tables(thing):
    return [x for x in getattr(thing, "layers", ()) if hasattr(x, "set_rows")]


def fill(thing, value):
    for variable in _variables(thing):
        variable.assign(tf.fill(variable.shape, float(value)))
    for table in _tables(thing):
        table.set_rows(range(WIDTH), np.full([WIDTH, WIDTH], value, "float32"))


def numbers_in(thing):
    arrays = [x.numpy() for x in _variables(thing)]
    arrays += [table.get_rows(range(WIDTH)) for table in _tables(thing)]
    assert len(arrays) >= 2
    return set(np.unique(arrays).tolist())


class Way(NamedTuple):
    saver: Callable  # From the thing and a folder to the function that saves it there.
    read: Callable  # From a thing like it and the folder to the set of the saved numbers.
    make: Callable = network


def _into(load):
    def read(thing, folder):
        fill(thing, -1)
        load(thing, folder)
        return numbers_in(thing)

    return read


def _weights(name):
    return _into(lambda model, folder: model.load_weights(f"{folder}/{name}"))


def _model(name):
    return lambda _, folder: numbers_in(keras.saving.load_model(f"{folder}/{name}", compile=False))


def _method(method, name, **options):
    return lambda thing, folder: lambda: getattr(thing, method)(f"{folder}/{name}", **options)


def _function(function, name, **options):
    return lambda thing, folder: lambda: function(thing, f"{folder}/{name}", **options)


def _checkpoint(method, **options):
    def saver(model, folder):
        save = getattr(tf.train.Checkpoint(model=model), method)
        return lambda: save(f"{folder}/c", options=tf.train.CheckpointOptions(**options))

    return saver


def _compiled_write(model, folder):
    checkpoint = tf.train.Checkpoint(model=model)
    return tf.function(lambda: checkpoint.write(f"{folder}/c"))


def _manager(model, folder):
    return tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, 2).save


def _restored(prefix_in):
    def load(model, folder):
        tf.train.Checkpoint(model=model).read(prefix_in(folder)).expect_partial()

    return _into(load)


def _callback(model, folder):
    callback = keras.callbacks.ModelCheckpoint(f"{folder}/m.keras")
    callback.set_model(model)
    return lambda: callback.on_epoch_end(0, {})


def _saved_model(_, folder):
    assert tf.saved_model.contains_saved_model(f"{folder}/m")
    reader = tf.train.load_checkpoint(f"{folder}/m/variables/variables")
    shapes = reader.get_variable_to_shape_map()
    arrays = [reader.get_tensor(key) for key, x in shapes.items() if x == [WIDTH, WIDTH]]
    return set(np.unique(arrays).tolist())


def _preset(model, folder):
    mark = json.loads(Path(folder, "m", "assets", "mark.json").read_text())
    return {mark} | _weights("m/model.weights.h5")(model, folder)


_prefix, _latest = _restored(lambda folder: f"{folder}/c"), _restored(tf.train.latest_checkpoint)
WAYS = {
    "model.save": Way(_method("save", "m.keras"), _model("m.keras")),
    "model.save, not zipped": Way(_method("save", "m", zipped=False), _model("m")),
    "model.save, .h5": Way(_method("save", "m.h5"), _weights("m.h5")),
    "keras.saving.save_model": Way(
        _function(keras.saving.save_model, "m.keras"), _weights("m.keras")
    ),
    "save_weights": Way(_method("save_weights", "m.weights.h5"), _weights("m.weights.h5")),
    "save_weights, in shards": Way(
        _function(keras.saving.save_weights, "m.weights.json", max_shard_size=SHARD_GIGABYTES),
        _weights("m.weights.json"),
    ),
    "ModelCheckpoint": Way(_callback, _weights("m.keras")),
    "export": Way(_method("export", "m", verbose=False), _saved_model),
    "tf.saved_model.save": Way(_function(tf.saved_model.save, "m"), _saved_model),
    "save_to_preset": Way(_method("save_to_preset", "m"), _preset, lambda: network(kind=Preset)),
    "Checkpoint.write": Way(_checkpoint("write"), _prefix),
    "Checkpoint.write, asynchronous": Way(_checkpoint("write", enable_async=True), _prefix),
    "Checkpoint.write, in a tf.function": Way(_compiled_write, _prefix),
    "Checkpoint.save": Way(_checkpoint("save"), _latest),
    "Checkpoint.save, asynchronous": Way(_checkpoint("save", enable_async=True), _latest),
    "CheckpointManager": Way(_manager, _latest),
    "save_optimizer_states": Way(
        _method("save_optimizer_states", "s"),
        _into(lambda kv, folder: kv.load_optimizer_states(f"{folder}/s")),
        store,
    ),
}
WITH_TABLES = {
    f"{name}, with a table": WAYS[name]._replace(make=with_table)
    for name in ("model.save", "save_weights", "Checkpoint.write", "CheckpointManager")
}
OF_TF_KERAS = {
    f"tf_keras, {method} to {name}": Way(_method(method, name), read, tf_keras_network)
    for method, name, read in [
        ("save", "m", _saved_model),
        ("save", "m.h5", _weights("m.h5")),
        ("save", "m.keras", _weights("m.keras")),
        ("save_weights", "m", _weights("m")),
        ("save_weights", "m.weights.h5", _weights("m.weights.h5")),
    ]
}


def made(way, strategy):
    """A store with an optimizer is made outside of the scope."""
    if way.make is store:
        return store()
    with strategy.scope():
        return way.make()
