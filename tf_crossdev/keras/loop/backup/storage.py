"""Writes and reads the files of a backup.

`latest.weights.h5` is Keras's file of weights with one more group, `tf_crossdev`, which holds all
the rest. So one rename commits a backup. `training_metadata.json` follows, for plain Keras.

- In format 3 the file ends with a trailer, which HDF5 ignores: a magic string and the CRC-32C of
  all before it. `fit.json` says which `fit` the backup belongs to (see `folders.py`).
- Format 2 has neither the trailer nor `fit.json`.
- Format 1 lacks the group too, and the metadata alone says where the job was.
"""

import concurrent.futures
import functools
import io
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import context, files, log
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop.backup import folders
from tf_crossdev.keras.loop.backup.fingerprints import differences
from tf_crossdev.keras.loop.backup.folders import METADATA, PREVIOUS, WEIGHTS, BackupError
from tf_crossdev.keras.sharded import placeholders

FORMAT = 3
_GROUP = "tf_crossdev"
_MAGIC, _CRC_BYTES = b"tf_crossdev crc32c", 4
gfile = tf.io.gfile


def pack(state: Any) -> np.ndarray:
    """Serializes a value that suits JSON, except that it may hold arrays."""
    arrays: list[np.ndarray] = []

    def of_array(value: Any) -> Any:
        array = np.asarray(value)
        arrays.append(array.astype(np.float32) if array.dtype.kind == "V" else array)  # bfloat16
        return {"array": len(arrays) - 1}

    text = json.dumps(state, default=of_array).encode()
    np.savez(stream := io.BytesIO(), *arrays, text=np.frombuffer(text, np.uint8))
    return np.frombuffer(stream.getbuffer(), np.uint8)


def unpack(packed: Any) -> Any:
    with np.load(io.BytesIO(np.asarray(packed).tobytes())) as arrays:

        def to_array(entry: dict[str, Any]) -> Any:
            is_array = list(entry) == ["array"] and isinstance(entry["array"], int)
            return arrays[f"arr_{entry['array']}"][()] if is_array else entry

        return json.loads(arrays["text"].tobytes(), object_hook=to_array)


class BackupStorage:
    """Writes one fit's backups on a background thread, and restores the latest."""

    def __init__(self, folder: folders.BackupFolder, keeps_previous: bool) -> None:
        self.folder, self._keeps_previous = folder, keeps_previous
        self._weights, self._metadata = folder.file(WEIGHTS), folder.file(METADATA)
        self._copies: dict[tuple[str, str], np.ndarray] = {}  # Reused, as page faults are slow.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_crossdev backup")
        self._writing: concurrent.futures.Future[None] | None = None

    def allocate_copies(self, model: Any) -> None:
        """Touches the memory for the copies in the background, which spares the first save that."""
        if self._writing is not None or placeholders.tables_in(model):
            return
        shapes = {
            (path, key): tuple(x.shape)
            for path, _, values in compat.saved_groups(model, optimizers.held_by(model))
            for key, x in values.items()
            if isinstance(x, keras.Variable) and x.dtype == "float32"
        }
        copies = ((key, np.ones(shape, np.float32)) for key, shape in shapes.items())
        self._writing = self._thread.submit(lambda: self._copies.update(copies))

    def save(self, model: Any, state: dict[str, Any]) -> None:
        """Returns when it has copied the model's variables. They are written in the background."""
        self.wait()
        if placeholders.tables_in(model):  # There is no room for a copy of a sharded table.
            try:
                self._write(functools.partial(compat.write_model, model), state)
            except OSError as error:
                raise self._write_error(error) from error
        elif self.failure() is None:
            groups = [
                (path, metadata, {key: self._copy(path, key, x) for key, x in values.items()})
                for path, metadata, values in compat.saved_groups(model, optimizers.held_by(model))
            ]
            write = functools.partial(compat.write_groups, groups)
            self._writing = self._thread.submit(self._write, write, state)

    def wait(self) -> None:
        concurrent.futures.wait(filter(None, [self._writing]))

    def close(self) -> None:
        self._thread.shutdown()
        self._copies.clear()

    def failure(self) -> BackupError | None:
        """Returns the error of a background write that has failed. It does not wait."""
        error = self._writing.exception() if self._writing and self._writing.done() else None
        return self._write_error(error) if error else None

    def _write_error(self, cause: BaseException) -> BackupError:
        return BackupError(f"Writing {self._weights!r} has failed; the last backup stays. {cause}")

    def _copy(self, path: str, key: str, value: Any) -> np.ndarray:
        own = variables.inner(value)
        own = own.values[0] if isinstance(own, tf.distribute.DistributedValues) else own
        if isinstance(own, tf.Variable):
            array = np.asarray(own.value())
        else:
            array = keras.ops.convert_to_numpy(own)
        copy = self._copies.get((path, key))
        if copy is None or (copy.shape, copy.dtype) != (array.shape, array.dtype):
            copy = self._copies[path, key] = np.empty_like(array)
        np.copyto(copy, array)
        return copy

    def _write(self, write: Callable[[Path, Any], None], state: dict[str, Any]) -> None:
        self.folder.claim()
        state = state | {"format": FORMAT, "fingerprint": self.folder.fingerprint}
        with files.replacing(self._weights, self._keep_previous) as path:
            write(path, (_GROUP, None, {"state": pack(state)}))
            with open(path, "ab") as file:
                file.write(_trailer(path))
        with files.replacing(self._metadata) as path:
            metadata = {"epoch": state["epoch"], "batch": max(0, state["steps"] - 1)}
            path.write_text(json.dumps(metadata))

    def _keep_previous(self) -> None:
        if self._keeps_previous and gfile.exists(self._weights):
            if gfile.exists(self._metadata):
                gfile.copy(self._metadata, self._metadata + PREVIOUS, overwrite=True)
            gfile.rename(self._weights, self._weights + PREVIOUS, overwrite=True)

    def restore(self, model: Any) -> dict[str, Any] | None:
        """Loads the weights and the optimizer. Returns the other state, and its "file"."""
        suffixes = [x for x in ("", PREVIOUS) if gfile.exists(self._weights + x)]
        if not suffixes:
            return None
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        try:
            return self._restore(model, suffixes[0])
        except BackupError as error:
            if len(suffixes) == 1:
                raise
            state = self._restore(model, PREVIOUS)
            candidates = (f".damaged-{i}" for i in itertools.count(1))
            suffix = next(x for x in candidates if not gfile.exists(self._weights + x))
            for path in filter(gfile.exists, (self._weights, self._metadata)):
                gfile.rename(path, path + suffix)
            why = str(error).partition("\n")[0]
            log.warning(f"{why} Using the one before. The damaged files now end in {suffix}.")
            return state

    def _restore(self, model: Any, suffix: str) -> dict[str, Any]:
        weights, metadata = self._weights + suffix, self._metadata + suffix
        with folders.reporting_damage(weights), files.local_copy(weights, WEIGHTS) as path:
            has_checksum = _verify_checksum(path)
            packed = compat.read_group(path, _GROUP).get("state")
            state = {} if packed is None else unpack(packed)
            if state and state["format"] > FORMAT:
                raise ValueError("a later version of tf_crossdev has written it")
            if state and state["format"] >= 3 and not has_checksum:
                raise ValueError("its checksum is missing")
            if topics := differences(self.folder.fingerprint, state.get("fingerprint", {})):
                raise ValueError(f"another fit has written it, which differs in {topics}")
            with context.setting(placeholders.includes_rows, False):  # Tables need all workers.
                model.load_weights(path)
        with folders.reporting_damage(metadata):
            return (state or _state_of_format_1(metadata)) | {"file": weights}


def load_weights(model: Any, weights: str, *, with_tables: bool) -> None:
    """Loads a file that `restore` has verified. With sharded tables, all workers must call it."""
    tables = context.setting(placeholders.includes_rows, with_tables)
    with tables, folders.reporting_damage(weights), files.local_copy(weights, WEIGHTS) as path:
        model.load_weights(path)


def _state_of_format_1(path: str) -> dict[str, Any]:
    metadata = {"epoch": 0}
    if gfile.exists(path):
        with gfile.GFile(path) as file:
            metadata = json.loads(file.read())
    return {
        "epoch": metadata["epoch"],
        "steps": metadata.get("tf_crossdev_steps_done", 0),
        "logs": metadata.get("tf_crossdev_logs", {}),
        "metrics": metadata.get("tf_crossdev_metrics", []),
    }


def _trailer(path: str | Path, size: int | None = None) -> bytes:
    return _MAGIC + files.crc32c(path, size).to_bytes(_CRC_BYTES, "little")


def _verify_checksum(path: str) -> bool:
    """Returns whether the file has a checksum. Raises `ValueError` if that is wrong."""
    size = max(0, os.path.getsize(path) - len(_MAGIC) - _CRC_BYTES)
    with open(path, "rb") as file:
        file.seek(size)
        found = file.read()
    if found.startswith(_MAGIC) and found != _trailer(path, size):
        raise ValueError("its checksum differs")
    return found.startswith(_MAGIC)
