"""Packs Python objects for another process, those that only a notebook holds included."""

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


class Parcel(NamedTuple):
    data: bytes
    buffers: Sequence[Any]  # The memory of large arrays, which is not copied into the data.


class Unpacked(NamedTuple):
    content: Any
    definitions: list[Any]


def keras_support() -> Any:
    """Our module for Keras's objects, if there can be any."""
    if "keras" not in sys.modules:
        return None
    from tf_crossdev.keras import install

    if install.why_unsupported():
        return None
    from tf_crossdev.keras import pickling

    return pickling


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Sequence[Any]) -> None:
        self.buffers: list[memoryview] = []
        self.definitions: list[Any] = []
        self._known = {id(x): i for i, x in enumerate(known)}
        self._keras = keras_support()
        super().__init__(file, protocol=5, buffer_callback=self._is_inline)

    def _is_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        self.buffers.append(buffer.raw())
        return False

    def persistent_id(self, thing: Any) -> int | None:
        return self._known.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        if self._keras and isinstance(thing, self._keras.KINDS):
            return self._keras.reduced(thing)
        if isinstance(thing, types.CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(thing),)
        reduced = super().reducer_override(thing)
        if reduced is not NotImplemented and isinstance(thing, type | types.FunctionType):
            self.definitions.append(thing)
        return reduced


class _Unpacker(pickle.Unpickler):
    known: Sequence[Any]

    def persistent_load(self, index: int) -> Any:
        return self.known[index]


def pack(content: Any, known: Sequence[Any] = ()) -> tuple[Parcel, list[Any]]:
    """Also returns the definitions: the classes and functions that go as code, not by name.

    `known` are the definitions that came from the receiver. They go back as its own: a copy of a
    class would overwrite the original's methods with ones that see old globals.
    """
    packer = _Packer(file := io.BytesIO(), known)
    packer.dump(content)
    definitions = list(packer.definitions)
    packer.dump((definitions, _cells_of(definitions)))
    return Parcel(file.getvalue(), packer.buffers), definitions


def unpack(parcel: Parcel, known: Sequence[Any] = ()) -> Unpacked:
    unpacker = _Unpacker(io.BytesIO(parcel.data), buffers=parcel.buffers)
    unpacker.known = known
    content, (definitions, cells) = unpacker.load(), unpacker.load()
    linecache.cache.update(cells)
    return Unpacked(content, definitions)


def _cells_of(definitions: Sequence[Any]) -> dict[str, Any]:
    """Source that is in no file. AutoGraph needs it, and a traceback shows it."""
    names = {x.__code__.co_filename for x in definitions if isinstance(x, types.FunctionType)}
    return {name: x for name in names if (x := linecache.cache.get(name, ()))[1:2] == (None,)}
