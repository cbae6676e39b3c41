"""Checksums that tell whether two workers hold the same data. Backups store some of them."""

import functools
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

_BASE = np.int64(0x5851F42D4C957F2D)  # Of a polynomial hash modulo 2^64. It must be odd.


def of_bytes(data: Any) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def of_array(array: Any) -> int:
    array = np.asarray(array)
    return of_bytes(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())


def of_tensor(tensor: tf.Tensor) -> int:
    """For a large tensor this is several times faster than `of_array`, and makes no copy."""
    return int(of_rows(tf.reshape(tensor, [1, -1]))[0])


def of_rows(tensor: Any) -> np.ndarray:
    return _of_rows(tensor).view(np.int64).ravel()


def of_batch(batch: Any) -> int:
    return of_bytes(_of_all_rows(batch))


def of_contents(batch: Any) -> Any:
    """Returns a batch's checksum as an int, or the same number as a tensor in a graph.

    It has 48 bits, so that the sum over all workers fits into an int64.
    """
    if tf.executing_eagerly():
        by_row = np.frombuffer(_of_all_rows(batch), np.int64)
        return int(by_row.dot(_powers(len(by_row)))) >> 16
    by_row = tf.concat([_of_rows_in_graph(x) for x in _dense_tensors(batch)], 0)
    return tf.reduce_sum(by_row * tf.math.cumprod(tf.fill(tf.shape(by_row), _BASE))) // 2**16


def of_table(keys: tf.Tensor, values: tf.Tensor) -> int:
    """Returns a checksum that does not depend on the order of the entries."""
    if not len(keys):
        return 0
    entries = _of_rows(np.concatenate([_of_rows(keys), _of_rows(values)], 1))
    return int(entries.view(np.int64).sum())


@functools.lru_cache(16)
def _powers(count: int) -> np.ndarray:
    return np.full(count, _BASE).cumprod()


def _dense_tensors(batch: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]


def _of_all_rows(batch: Any) -> bytes:
    return b"".join(_of_rows(x if x.ndim else x[None]).tobytes() for x in _dense_tensors(batch))


def _of_rows_in_graph(tensor: tf.Tensor) -> tf.Tensor:
    by_row = tf.bitcast(tf.fingerprint(tf.expand_dims(tensor, -1)), tf.int64)  # Also of a scalar.
    return by_row * tf.sign(tf.size(tensor, tf.int64))  # Zeros where `_of_rows` has them.


def _of_rows(tensor: Any) -> np.ndarray:
    if 0 in tensor.shape:  # For rows of no strings, TensorFlow returns whatever the memory held.
        return np.zeros([tensor.shape[0], 8], np.uint8)
    return np.asarray(tf.raw_ops.Fingerprint(data=tensor, method=_method()))


@functools.cache
def _method() -> tf.Tensor:
    """Converting the string would cost 100 µs a call, which is a tenth of a small step."""
    with tf.init_scope(), tf.device(None):
        return tf.constant("farmhash64")
