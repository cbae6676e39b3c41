"""Loads our native libraries: their ops into TensorFlow, and their other functions through ctypes.

"shm" holds the shm engine, the fused update, the tables and the relay that MPI uses; "gloo" holds
the gloo engine.
"""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev.errors import CrossDevError

_ADVICE = "It needs Linux. There, install tf_crossdev again, with pip's --no-cache-dir."


class Message(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_uint64))


Relay = ctypes.CFUNCTYPE(None, POINTER(Message), POINTER(Message), POINTER(c_int))

_OPEN: list[Any] = [c_int, c_int, POINTER(c_char_p), POINTER(c_int64)]
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "load_error": (c_char_p, []),
    "reaches_variables": (c_bool, []),
    "vector_instructions": (c_char_p, []),
    "memory_bytes": (c_int64, [c_int]),
    "new_memory": (c_char_p, [c_int, POINTER(c_int)]),
    "open_shm": (c_char_p, [*_OPEN, c_int, POINTER(c_int), c_bool]),
    "open_relay": (c_char_p, [*_OPEN, Relay]),
    "open_gloo": (c_char_p, [*_OPEN, POINTER(c_int)]),
    "set_chunk_bytes": (None, [c_int64, c_int64]),
    "set_waiting": (None, [c_int64, c_double, c_bool]),
    "count": (c_bool, [c_int64, POINTER(c_int64), c_int64, c_char_p]),
    "alias": (c_int64, [c_int64, c_int64]),
    "is_awaited": (c_bool, [c_int64]),
    "leave_note": (None, [c_int64, c_char_p]),
    "take_spans": (c_char_p, [c_int64]),
    "new_region": (c_char_p, [c_int64, c_uint64, POINTER(c_int64)]),
    "region_equals": (c_bool, [c_int64, c_void_p, c_uint64]),
    "release_region": (None, [c_int64]),
    "new_table": (c_int64, []),
    "release_table": (None, [c_int64]),
    "add_column": (None, [c_int64, c_int64, c_char_p, c_uint64]),
    "drop_column": (None, [c_int64, c_int64]),
    "clear_table": (None, [c_int64]),
    "table_ids": (c_uint64, [c_int64, c_uint64, c_uint64, c_void_p]),
    "progress": (c_char_p, [c_int64, POINTER(c_uint64), POINTER(c_double)]),
    "failure": (c_char_p, [c_int64, POINTER(c_uint32)]),
    "ranks_at_fault": (c_int, [c_int64, POINTER(c_int), c_int]),
    "abort": (None, [c_int64, c_uint32, c_char_p, POINTER(c_int), c_int]),
    "close": (None, [c_int64]),
}


class Library(NamedTuple):
    ops: Any
    functions: ctypes.CDLL


def path_of(name: str) -> Path:
    return Path(__file__).with_name(f"libcrossdev_{name}.so")


@functools.cache
def load(name: str) -> Library:
    path = path_of(name)
    if not path.exists():
        raise CrossDevError(f"The {name} engine's library was not built. {_ADVICE}")
    try:
        ops = tf.load_op_library(str(path))
    except tf.errors.NotFoundError as error:
        message = f"The {name} engine's library does not load ({error.message}). {_ADVICE}"
        raise CrossDevError(message) from None
    functions = ctypes.CDLL(str(path))
    for function_name, (result, arguments) in _SIGNATURES.items():
        if function := getattr(functions, f"crossdev_{function_name}", None):
            function.restype, function.argtypes = result, arguments
    if failure := functions.crossdev_load_error():
        raise CrossDevError(f"The {name} engine cannot register its ops: {failure.decode()}.")
    return Library(ops, functions)


def why_unavailable(name: str) -> str | None:
    try:
        load(name)
    except CrossDevError as error:
        return str(error)
    return None
