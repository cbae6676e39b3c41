"""Loads the shm library: its ops into TensorFlow, and its other functions through ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_uint32
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev.errors import CrossDevError

_PATH = Path(__file__).with_name("libshm.so")

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "load_error": (c_char_p, []),
    "vector_instructions": (c_char_p, []),
    "memory_bytes": (c_int64, [c_int]),
    "attach": (c_char_p, [c_int, c_int, c_int, POINTER(c_char_p), POINTER(c_int64)]),
    "set_chunk_bytes": (None, [c_int64, c_int64]),
    "set_waiting": (None, [c_int64, c_double, c_bool]),
    "stats": (None, [c_int64, POINTER(c_int64), POINTER(c_int64), POINTER(c_double)]),
    "failure": (c_char_p, [c_int64, POINTER(c_uint32)]),
    "abort": (None, [c_int64, c_uint32, c_char_p]),
    "close": (None, [c_int64]),
}


class Library(NamedTuple):
    ops: Any
    functions: ctypes.CDLL


@functools.cache
def load() -> Library:
    if not _PATH.exists():
        raise CrossDevError(
            "The shm engine's library was not built. It needs Linux and a C++17 compiler: "
            "install one (Debian: apt install g++) and reinstall tf_crossdev."
        )
    ops = tf.load_op_library(str(_PATH))
    functions = ctypes.CDLL(str(_PATH))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(functions, f"crossdev_{name}")
        function.restype, function.argtypes = result, arguments
    if error := functions.crossdev_load_error():
        raise CrossDevError(f"The shm engine's library cannot register its ops: {error.decode()}")
    return Library(ops, functions)
