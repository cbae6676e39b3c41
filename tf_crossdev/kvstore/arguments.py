"""Reads and checks a call's arguments, before anything in the store changes."""

import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse, require_numbers
from tf_crossdev.cross_device.base import parts_of
from tf_crossdev.cross_device.devices import on, place_of
from tf_crossdev.kvstore.values import StoredValue

Key = int | str


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def keys_of(key: Any) -> list[Key]:
    keys = as_list(key)
    for one in keys:
        if isinstance(one, bool) or not isinstance(one, numbers.Integral | str):
            raise TypeError(f"A key must be an int or a str, not {one!r:.100}.")
    return [str(one) if isinstance(one, str) else int(one) for one in keys]


def by_key(key: Any, argument: Any, name: str) -> list[Any]:
    """Returns the part of `argument` for each key. A list of keys needs a list as long."""
    if not is_list(key):
        return [argument]
    if not is_list(argument) or len(argument) != len(key):
        raise ValueError(f"There are {len(key)} keys but {len(as_list(argument))} of {name}.")
    return list(argument)


def by_priority(key: Any, priority: Any) -> list[int]:
    """Returns the keys' positions, highest priority first."""
    same = [priority] * len(as_list(key))
    priorities = by_key(key, priority, "priority") if is_list(priority) else same
    if not all(isinstance(one, numbers.Real) for one in priorities):
        raise TypeError(f"priority must be a number, or one for each key, not {priority!r:.100}.")
    return sorted(range(len(priorities)), key=lambda i: -priorities[i])


def device_values(key: Key, value: Any, dtype: tf.DType | None = None) -> list[DenseOrSparse]:
    """Returns what was given for a key as a tensor or `IndexedSlices` for each device."""
    parts = []
    for one in as_list(value):
        one = _unwrapped(one)
        if isinstance(one, tf.Variable) and not isinstance(one, tf.distribute.DistributedValues):
            with tf.device(one.device):
                one = one.read_value()
        elif isinstance(one, int | float) and not hasattr(one, "dtype"):
            one = tf.convert_to_tensor(one, dtype_hint=dtype)
        parts += parts_of(one)
    if not parts or not all(isinstance(part, tf.Tensor | tf.IndexedSlices) for part in parts):
        raise TypeError(f"The value for key {key!r} must be one or more tensors or IndexedSlices.")
    return parts


def checked(
    key: Key, value: DenseOrSparse, shape: tf.TensorShape, dtype: tf.DType
) -> DenseOrSparse:
    """Returns `value` if it fits the key. In a graph, the result depends on the checks."""
    if value.dtype != dtype:
        raise TypeError(f"Key {key!r} holds {dtype.name}, but the value is {value.dtype.name}.")
    if not shape.is_compatible_with(given := sparse.dense_shape_of(value)):
        raise ValueError(f"Key {key!r} has the shape {shape}, but the value has {given}.")
    with on(place_of(value)):
        if not isinstance(value, tf.IndexedSlices):
            return tf.ensure_shape(value, shape)
        indices = _checked_ids(key, value.indices, shape)
        if not value.indices.shape.is_compatible_with(value.values.shape[:1]):
            raise ValueError(
                f"The value for key {key!r} has indices of shape {value.indices.shape} "
                f"for rows of shape {value.values.shape}."
            )
        rows = tf.ensure_shape(value.values, [None, *shape[1:]])
        return tf.IndexedSlices(rows, indices, tf.constant(shape.as_list(), tf.int64))


def first_value(key: Key, value: Any, sharded: bool) -> DenseOrSparse:
    """Returns the first device's value for `init`, with the rows of a repeated index summed."""
    first = device_values(key, value)[0]
    require_numbers(first.dtype)
    if not isinstance(first, tf.IndexedSlices):
        if sharded and not first.shape.rank:
            raise ValueError(f"Key {key!r} holds a scalar, which has no rows to shard.")
        return first
    if first.dense_shape is None or first.dtype.is_complex:
        raise ValueError(f"The IndexedSlices for key {key!r} need a dense_shape and a real dtype.")
    shape = tf.TensorShape(tf.get_static_value(first.dense_shape).tolist())
    return sparse.merge(checked(key, first, shape, first.dtype))


def _checked_ids(key: Key, ids: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    if not ids.dtype.is_integer:
        raise TypeError(f"The rows of key {key!r} must be given as integers, not {ids.dtype.name}.")
    if not shape.rank:
        raise ValueError(f"Key {key!r} holds a scalar, which has no rows.")
    ids = tf.reshape(tf.cast(ids, tf.int64), [-1])
    lowest, highest = tf.reduce_min(ids), tf.reduce_max(ids)
    fits, worst = (lowest >= 0) & (highest < shape[0]), tf.where(lowest < 0, lowest, highest)
    message = f"A row is out of range for key {key!r}, which has {shape[0]} rows:"
    if tf.executing_eagerly():
        if not fits:
            raise ValueError(f"{message} {int(worst)}.")
        return ids
    with tf.control_dependencies([tf.debugging.Assert(fits, [message, worst])]):
        return tf.identity(ids)


def sorted_ids(key: Key, ids: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Returns the distinct `row_ids` of a pull in ascending order, if they are in range."""
    with on(place_of(ids)):
        ids = _checked_ids(key, ids, shape)
        is_sorted = tf.reduce_all(ids[1:] > ids[:-1])
        return tf.cond(is_sorted, lambda: ids, lambda: tf.sort(tf.unique(ids).y))


def row_id_tensors(row_ids: Any) -> tuple[list[tf.Tensor], bool]:
    """Returns the tensors of one key's `row_ids`, and whether those were a list of tensors."""
    several = is_list(row_ids) and not all(isinstance(i, numbers.Number) for i in row_ids)
    given = row_ids if several else [row_ids]
    return [tf.convert_to_tensor(ids, dtype_hint=tf.int64) for ids in given], several


def outputs(key: Any, out: Any, keys: Sequence[Key], stored: Sequence[StoredValue]) -> list[Any]:
    """Returns for each key the variables of `out`, which must fit it."""
    if out is None:
        return [[] for _ in keys]
    results = []
    for one, entry, given in zip(keys, stored, by_key(key, out, "out"), strict=True):
        results.append([] if given is None else [_unwrapped(x) for x in as_list(given)])
        for variable in results[-1]:
            if not isinstance(variable, tf.Variable):
                raise TypeError(
                    f"out for key {one!r} must hold variables; {type(variable).__name__} cannot "
                    "be written. Use the value that is returned instead."
                )
            if variable.dtype != entry.dtype or variable.shape != entry.shape:
                raise ValueError(
                    f"Key {one!r} holds {entry.dtype.name}{entry.shape}, but a variable in out is "
                    f"{variable.dtype.name}{variable.shape}."
                )
    return results


def _unwrapped(value: Any) -> Any:
    """Returns a Keras variable's TensorFlow variable, and anything else as it is."""
    inner = getattr(value, "value", None)
    return inner if isinstance(inner, tf.Variable) else value
