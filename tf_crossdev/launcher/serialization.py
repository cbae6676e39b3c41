"""Pickles Python objects for another process, with the classes and functions of a notebook."""

import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

_LARGE_BYTES = 1 << 20


class Pickled(NamedTuple):
    data: bytes
    buffers: Sequence[Any]  # The memory of large arrays, which is not copied into the data.


def keras_support() -> Any:
    """Returns the module `keras.pickling` if a supported Keras is loaded, and else None."""
    if "keras" not in sys.modules:
        return None
    from tf_crossdev.keras.install import why_unsupported

    return None if why_unsupported() else importlib.import_module("tf_crossdev.keras.pickling")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Sequence[Any]) -> None:
        self.buffers: list[memoryview] = []
        self.definitions: list[Any] = []
        self._known = {id(x): i for i, x in enumerate(known)}
        self._keras = keras_support()
        super().__init__(file, protocol=5, buffer_callback=self._is_inline)

    def _is_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
            self.buffers.append(buffer.raw())
        return not is_large

    def persistent_id(self, value: Any) -> int | None:
        return self._known.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if self._keras and isinstance(value, self._keras.CLASSES):
            return self._keras.reduce(value)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type | types.FunctionType):
            self.definitions.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    known: Sequence[Any]

    def persistent_load(self, index: int) -> Any:
        return self.known[index]


def dumps(value: Any, known: Sequence[Any] = ()) -> tuple[Pickled, list[Any]]:
    """Returns the pickled value and its definitions: the classes and functions pickled as code.

    `known` are the definitions that came from the receiver. They go back as references to its own:
    a copy of a class would overwrite the original's methods with ones that see old globals.
    """
    pickler = _Pickler(file := io.BytesIO(), known)
    pickler.dump(value)
    definitions = list(pickler.definitions)
    pickler.dump((definitions, _notebook_sources(definitions)))
    return Pickled(file.getvalue(), pickler.buffers), definitions


def loads(pickled: Pickled, known: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
    """Returns the value and its definitions. `known` are those that this process had sent."""
    unpickler = _Unpickler(io.BytesIO(pickled.data), buffers=pickled.buffers)
    unpickler.known = known
    value, (definitions, sources) = unpickler.load(), unpickler.load()
    linecache.cache.update(sources)
    return value, definitions


def _notebook_sources(definitions: Sequence[Any]) -> dict[str, Any]:
    """Returns the source code that is in no file. AutoGraph needs it, and a traceback shows it."""
    names = {x.__code__.co_filename for x in definitions if isinstance(x, types.FunctionType)}
    return {name: x for name in names if (x := linecache.cache.get(name, ()))[1:2] == (None,)}
