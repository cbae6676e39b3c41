"""The folder of a `BackupAndRestore`.

In format 2, `latest.weights.h5` is Keras's file of weights with one more group, `tf_crossdev`,
which holds all the rest. So one rename commits a backup. `training_metadata.json` follows, for
plain Keras. In format 1, that file alone says where the job was.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import io
import itertools
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from tf_crossdev import files
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat, stand_ins
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.update.slots import SharedSlot

FORMAT = 2
_GROUP, _PREVIOUS = "tf_crossdev", ".bkp"
_WEIGHTS, _METADATA = "latest.weights.h5", "training_metadata.json"
_DAMAGE = (OSError, KeyError, ValueError, zipfile.BadZipFile, tf.errors.OpError)
gfile = tf.io.gfile


class BackupError(CrossDevError, OSError):
    """A backup could not be written or restored."""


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
    def __init__(self, path: Any, keeps_previous: bool) -> None:
        self._path, self._keeps_previous = str(path), keeps_previous
        self._copies: dict[tuple[str, str], np.ndarray] = {}  # Reused: new pages are slow.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_crossdev backup")
        self.restored: str | None = None  # The file.
        self._writing: concurrent.futures.Future[None] | None = None

    def _file(self, name: str) -> str:
        return str(gfile.join(self._path, name))

    def prepare(self, model: Any) -> None:
        """Has the memory for the copies touched beside training, and not in the first save."""
        if stand_ins.tables_in(model):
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
        if stand_ins.tables_in(model):  # There is no room for a copy of those.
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
        return f"Writing {self._file(_WEIGHTS)!r} has failed; the backup before is whole. {error}"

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
        gfile.makedirs(self._path)
        own = _GROUP, None, {"state": pack(state | {"format": FORMAT})}
        with _committing(self._file(_WEIGHTS), self._set_previous) as draft:
            write(draft, own)
        with gfile.GFile(draft_path := self._file(_METADATA + ".draft"), "w") as file:
            file.write(json.dumps({"epoch": state["epoch"], "batch": max(0, state["steps"] - 1)}))
        gfile.rename(draft_path, self._file(_METADATA), overwrite=True)

    def _set_previous(self) -> None:
        if self._keeps_previous and gfile.exists(self._file(_WEIGHTS)):
            if gfile.exists(metadata := self._file(_METADATA)):
                gfile.copy(metadata, metadata + _PREVIOUS, overwrite=True)
            gfile.rename(self._file(_WEIGHTS), self._file(_WEIGHTS + _PREVIOUS), overwrite=True)

    def restore(self, model: Any) -> dict[str, Any] | None:
        """Loads the weights and the optimizer, and returns the rest. Raises `BackupError`."""
        endings = [x for x in ("", _PREVIOUS) if gfile.exists(self._file(_WEIGHTS + x))]
        if not endings:
            return None
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        try:
            return self._restore(model, endings[0])
        except BackupError as error:
            if len(endings) == 1:
                raise
            state = self._restore(model, _PREVIOUS)
            names = (f".damaged-{i}" for i in itertools.count(1))
            aside = next(x for x in names if not gfile.exists(self._file(_WEIGHTS + x)))
            for name in filter(gfile.exists, map(self._file, (_WEIGHTS, _METADATA))):
                gfile.rename(name, name + aside)
            why = str(error).partition("\n")[0]
            logging.warning(
                "tf_crossdev: %s Using the one before; that one is now *%s.", why, aside
            )
            return state

    def _restore(self, model: Any, ending: str) -> dict[str, Any]:
        weights, metadata = (self._file(name + ending) for name in (_WEIGHTS, _METADATA))
        with _blaming(weights), _local(weights) as path:
            packed = compat.read_group(path, _GROUP).get("state")
            state = None if packed is None else unpack(packed)
            if state and state["format"] > FORMAT:
                raise ValueError("a later version of tf_crossdev has written it")
            without_rows = contextvars.copy_context()  # For those, all workers must meet.
            without_rows.run(stand_ins.takes_rows.set, False)
            without_rows.run(model.load_weights, path)
        self.restored = weights
        with _blaming(metadata):
            return state or _of_format_1(metadata)


def load_with_rows(model: Any, weights: str) -> None:
    """On all workers, each of which reads its own rows of the sharded tables."""
    with _blaming(weights), _local(weights) as path:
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


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[:500]
        raise BackupError(
            f"The backup's file {path!r} is damaged, or not of this model: {cause}.\nIt is left as "
            "it is. To start from the beginning, move the folder away."
        ) from error


@contextlib.contextmanager
def _local(path: str) -> Iterator[str]:
    """Under a name that Keras can load."""
    if "://" not in path and path.endswith(_WEIGHTS):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        gfile.copy(path, copy := str(Path(folder, _WEIGHTS)))
        yield copy


@contextlib.contextmanager
def _committing(path: str, before_the_rename: Callable[[], None]) -> Iterator[Path]:
    """Gives a local path to write."""
    if "://" not in path:
        with files.replacing(Path(path)) as draft:
            yield draft
            files.sync(draft)
            before_the_rename()
        files.sync(Path(path).parent)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (draft := Path(folder, "draft"))
        gfile.copy(str(draft), path + ".draft", overwrite=True)
    before_the_rename()
    gfile.rename(path + ".draft", path, overwrite=True)
