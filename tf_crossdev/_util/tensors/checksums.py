"""64-bit numbers that tell whether two workers hold the same data. All are computed at once."""

import functools
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf


def of_bytes(data: Any) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def of_array(array: Any) -> int:
    array = np.asarray(array)
    return of_bytes(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def of_tensor(tensor: tf.Tensor) -> int:
    """Reads a large tensor where it lies, and several times faster than `of_array`."""
    return int(of_rows(tf.reshape(tensor, [1, -1]))[0])


def of_rows(tensor: Any) -> np.ndarray:
    return _of_rows(tensor).view(np.int64).ravel()


def of_batch(batch: Any) -> int:
    parts = [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]
    return of_bytes(b"".join(_of_rows(x if x.ndim else x[None]).tobytes() for x in parts))


def of_table(keys: tf.Tensor, values: tf.Tensor) -> int:
    """Whatever the order of the entries."""
    if not len(keys):
        return 0
    entries = _of_rows(np.concatenate([_of_rows(keys), _of_rows(values)], 1))
    return int(entries.view(np.int64).sum())


def _of_rows(tensor: Any) -> np.ndarray:
    if 0 in tensor.shape:  # For rows of no strings, TensorFlow returns whatever the memory held.
        return np.zeros([tensor.shape[0], 8], np.uint8)
    return np.asarray(tf.raw_ops.Fingerprint(data=tensor, method=_method()))


@functools.cache
def _method() -> tf.Tensor:
    """As a string it would cost 100 µs a call, which is a tenth of a small step."""
    with tf.init_scope(), tf.device(None):
        return tf.constant("farmhash64")
