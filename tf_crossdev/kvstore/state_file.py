"""Writes and reads the file of `save_optimizer_states`.

Format 1 is a NumPy .npz archive without pickles. Its array "manifest" is the JSON text
{"format": 1, "optimizer": class name, "keys": [...]}. The state of the key at position k is in the
arrays "k/variable/i" and, for a key that is stored sparse, "k/indices/i" and "k/rows/i". 16-bit
floats are saved as float32.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import files
from tf_crossdev._util.tensors.arithmetic import widen
from tf_crossdev.comm import shared_errors
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.kvstore.key_optimizer import KeyOptimizer
from tf_crossdev.strategy.saving import checkpoints, writing

FORMAT = 1
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError)


def save(path: Any, name: str, optimizers: Mapping[Any, KeyOptimizer]) -> None:
    def arrays() -> dict[str, Any]:
        manifest = {"format": FORMAT, "optimizer": name, "keys": list(optimizers)}
        found: dict[str, Any] = {"manifest": np.array(json.dumps(manifest))}
        for k, optimizer in enumerate(optimizers.values()):
            for i, variable in enumerate(optimizer.variables):
                found[f"{k}/variable/{i}"] = widen(variable.value()).numpy()
            for i, state in enumerate(map(optimizer.stored.read, optimizer.columns)):
                found[f"{k}/indices/{i}"] = state.indices.numpy()
                found[f"{k}/rows/{i}"] = widen(state.values).numpy()
        return found

    def write(draft: str) -> None:
        found = arrays()
        with open(draft, "wb") as file:
            np.savez(file, **found)

    writing.save(
        os.fspath(path), write, collective=writing.CollectiveSave(_participants(optimizers), arrays)
    )


def load(path: Any, name: str, optimizers: Mapping[Any, KeyOptimizer]) -> None:
    """Loads the file if all of it fits on every worker that takes part, or changes nothing."""
    with shared_errors.raising_on_all(_participants(optimizers)):
        changes = _changes(path, name, optimizers)
    for change in changes:
        change()


def _participants(optimizers: Mapping[Any, KeyOptimizer]) -> Communicator:
    return checkpoints.group_that_holds(
        x.stored.trackable for x in optimizers.values() if x.columns
    )


def _changes(path: Any, name: str, optimizers: Mapping[Any, KeyOptimizer]) -> list[partial[Any]]:
    shown = repr(os.fspath(path))
    manifest, arrays = _read(path, shown)
    if manifest["optimizer"] != name:
        raise ValueError(f"{shown} holds the state of {manifest['optimizer']}, not of {name}.")
    if keys := set(manifest["keys"]) ^ set(optimizers):
        raise ValueError(
            f"{shown} and the store differ in the keys {sorted(keys, key=str)!r:.300}."
        )

    def take(array_name: str, shape: Any, dtype: tf.DType, key: object) -> tf.Tensor:
        array = arrays.pop(array_name, None)
        if array is None or not tf.TensorShape(shape).is_compatible_with(array.shape):
            raise ValueError(f"The state of key {key!r} in {shown} does not fit the store's.")
        return tf.cast(array, dtype)

    changes = []
    for k, key in enumerate(manifest["keys"]):
        stored = optimizers[key].stored
        for i, variable in enumerate(optimizers[key].variables):
            value = take(f"{k}/variable/{i}", variable.shape, variable.dtype, key)
            changes.append(partial(variable.assign, value))
        for i, column in enumerate(optimizers[key].columns):
            ids = take(f"{k}/indices/{i}", [None], tf.int64, key)
            if not np.all((ids >= 0) & (ids < stored.shape[0])):
                raise ValueError(f"The state of key {key!r} in {shown} has too many rows.")
            rows = take(f"{k}/rows/{i}", [len(ids), *stored.shape[1:]], stored.dtype, key)
            changes.append(partial(stored.replace, stored.slices(ids, rows), column))
    if arrays:
        raise ValueError(f"{shown} holds more state than this {name} keeps; its settings differ.")
    return changes


def _read(path: Any, shown: str) -> tuple[dict[str, Any], dict[str, Any]]:
    with files.local_copy(path) as local, open(local, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            manifest = json.loads(str(arrays.pop("manifest")))
            version = manifest["format"]
        except (*_DAMAGED, OSError) as error:
            raise ValueError(f"{shown} is damaged, or holds no optimizer states: {error}") from None
    if version != FORMAT:
        raise ValueError(f"{shown} has format {version!r}, not {FORMAT}. Upgrade tf_crossdev.")
    return manifest, arrays
