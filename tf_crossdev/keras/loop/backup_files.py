"""The files of one fit's backup.

`latest.weights.h5` is Keras's file of weights with one more group, `tf_crossdev`, which holds all
the rest. So one rename commits a backup. `training_metadata.json` follows, for plain Keras.

- In format 3 the file ends with a mark and the CRC-32C of all before, which HDF5 ignores, and
  `backup_slots.py` says whose it is.
- Format 2 has neither.
- In format 1 there is no such group, and the metadata alone says where the job was.
"""

import concurrent.futures
import contextvars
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

from tf_crossdev._util import files, log
from tf_crossdev.compiler.update.slots import SharedSlot
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop.backup_slots import (
    METADATA,
    PREVIOUS,
    WEIGHTS,
    BackupError,
    Slot,
    blaming,
)
from tf_crossdev.keras.loop.fingerprints import differences
from tf_crossdev.keras.sharded import placeholders

FORMAT = 3
_GROUP = "tf_crossdev"
_MARK, _CRC_BYTES = b"tf_crossdev crc32c", 4
gfile = tf.io.gfile


def pack(state: Any) -> np.ndarray:
    """What suits JSON but for its arrays, as bytes."""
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


class Folder:
    def __init__(self, slot: Slot, keeps_previous: bool) -> None:
        self.slot, self._keeps_previous = slot, keeps_previous
        self._copies: dict[tuple[str, str], np.ndarray] = {}  # Reused: new pages are slow.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_crossdev backup")
        self.restored: str | None = None  # The file.
        self._writing: concurrent.futures.Future[None] | None = None

    def prepare(self, model: Any) -> None:
        """Has the memory for the copies touched beside training, and not in the first save."""
        if placeholders.tables_in(model):
            return
        wanted = {
            (path, key): (tuple(x.shape), x.dtype)
            for path, _, values in compat.saved_groups(model, optimizers.held_by(model))
            for key, x in values.items()
            if isinstance(x, keras.Variable) and x.dtype == "float32"
        }
        if self._writing is None:
            self._writing = self._thread.submit(
                lambda: self._copies.update((key, np.ones(*kind)) for key, kind in wanted.items())
            )

    def save(self, model: Any, state: dict[str, Any]) -> None:
        """Returns when it has a copy of the model's variables. The write goes on beside."""
        self.wait()
        if placeholders.tables_in(model):  # There is no room for a copy of those.
            try:
                self._write(functools.partial(compat.write_model, model), state)
            except OSError as error:
                raise BackupError(self._about(error)) from error
        elif self.failure() is None:
            groups = [
                (path, metadata, {key: self._copy(path, key, x) for key, x in values.items()})
                for path, metadata, values in compat.saved_groups(model, optimizers.held_by(model))
            ]
            self._writing = self._thread.submit(
                self._write, functools.partial(compat.write_groups, groups), state
            )

    def wait(self) -> None:
        concurrent.futures.wait(filter(None, [self._writing]))

    def close(self) -> None:
        self._thread.shutdown()
        self._copies.clear()

    def failure(self) -> str | None:
        """Of a write that has ended."""
        if not (self._writing and self._writing.done() and (error := self._writing.exception())):
            return None
        return self._about(error)

    def _about(self, error: BaseException) -> str:
        return (
            f"Writing {self.slot.file(WEIGHTS)!r} has failed; the backup before is whole. {error}"
        )

    def _copy(self, path: str, key: str, value: Any) -> np.ndarray:
        own = variables.inner(value)
        own = own.values[0] if isinstance(own, tf.distribute.DistributedValues) else own
        if isinstance(own, SharedSlot):
            array = own.peek()
        elif isinstance(own, tf.Variable):
            array = np.asarray(own.value())
        else:
            array = keras.ops.convert_to_numpy(own)
        copy = self._copies.get((path, key))
        if copy is None or (copy.shape, copy.dtype) != (array.shape, array.dtype):
            copy = self._copies[path, key] = np.empty_like(array)
        np.copyto(copy, array)
        return copy

    def _write(self, write: Callable[[Path, Any], None], state: dict[str, Any]) -> None:
        self.slot.claim()
        state = state | {"format": FORMAT, "fingerprint": self.slot.fingerprint}
        with files.replacing(self.slot.file(WEIGHTS), self._set_previous) as draft:
            write(draft, (_GROUP, None, {"state": pack(state)}))
            with open(draft, "ab") as file:
                file.write(_trailer(draft))
        with files.replacing(self.slot.file(METADATA)) as draft:
            place = {"epoch": state["epoch"], "batch": max(0, state["steps"] - 1)}
            draft.write_text(json.dumps(place))

    def _set_previous(self) -> None:
        if self._keeps_previous and gfile.exists(self.slot.file(WEIGHTS)):
            if gfile.exists(metadata := self.slot.file(METADATA)):
                gfile.copy(metadata, metadata + PREVIOUS, overwrite=True)
            gfile.rename(
                self.slot.file(WEIGHTS), self.slot.file(WEIGHTS + PREVIOUS), overwrite=True
            )

    def restore(self, model: Any) -> dict[str, Any] | None:
        """Loads the weights and the optimizer, and returns the rest. Raises `BackupError`."""
        endings = [x for x in ("", PREVIOUS) if gfile.exists(self.slot.file(WEIGHTS + x))]
        if not endings:
            return None
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        try:
            return self._restore(model, endings[0])
        except BackupError as error:
            if len(endings) == 1:
                raise
            state = self._restore(model, PREVIOUS)
            names = (f".damaged-{i}" for i in itertools.count(1))
            aside = next(x for x in names if not gfile.exists(self.slot.file(WEIGHTS + x)))
            for name in filter(gfile.exists, map(self.slot.file, (WEIGHTS, METADATA))):
                gfile.rename(name, name + aside)
            why = str(error).partition("\n")[0]
            log.warning(f"{why} Using the one before; that one is now *{aside}.")
            return state

    def _restore(self, model: Any, ending: str) -> dict[str, Any]:
        weights, metadata = (self.slot.file(name + ending) for name in (WEIGHTS, METADATA))
        with blaming(weights), files.local_copy(weights, WEIGHTS) as path:
            is_checked = _check(path)
            packed = compat.read_group(path, _GROUP).get("state")
            state = None if packed is None else unpack(packed)
            if state and state["format"] > FORMAT:
                raise ValueError("a later version of tf_crossdev has written it")
            if state and state["format"] == FORMAT and not is_checked:
                raise ValueError("its checksum is missing")
            if topics := state and differences(self.slot.fingerprint, state.get("fingerprint", {})):
                raise ValueError(f"another fit has written it, which differs in {topics}")
            without_rows = contextvars.copy_context()  # For those, all workers must meet.
            without_rows.run(placeholders.takes_rows.set, False)
            without_rows.run(model.load_weights, path)
        self.restored = weights
        with blaming(metadata):
            return state or _of_format_1(metadata)


def load_with_rows(model: Any, weights: str) -> None:
    """On all workers, each of which reads its own rows of the sharded tables."""
    with blaming(weights), files.local_copy(weights, WEIGHTS) as path:
        model.load_weights(path)


def _of_format_1(path: str) -> dict[str, Any]:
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
    return _MARK + files.crc32c(path, size).to_bytes(_CRC_BYTES, "little")


def _check(path: str) -> bool:
    """Returns whether the file has a checksum. Raises `ValueError` if that is wrong."""
    size = max(0, os.path.getsize(path) - len(_MARK) - _CRC_BYTES)
    with open(path, "rb") as file:
        file.seek(size)
        expected, found = _trailer(path, size), file.read()
    if found.startswith(_MARK) and found != expected:
        raise ValueError("its checksum differs")
    return found == expected
