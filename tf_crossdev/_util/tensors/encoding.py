"""Turns any tensor (ragged, sparse, of strings) into vectors of numbers, and back."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf


def is_plain(tensor: Any) -> bool:
    """Returns whether an engine can move the tensor as it is."""
    return isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string


def encode(tensor: Any) -> list[tf.Tensor]:
    if isinstance(tensor, tf.RaggedTensor):
        return [*tensor.nested_row_splits, *encode(tensor.flat_values)]
    if isinstance(tensor, tf.SparseTensor):
        return [tensor.dense_shape, *encode(tensor.indices), *encode(tensor.values)]
    shape, flat = tf.shape(tensor, tf.int64), tf.reshape(tensor, [-1])
    if tensor.dtype != tf.string:
        return [shape, flat]
    text = tf.io.decode_raw(tf.strings.reduce_join(flat), tf.uint8)
    return [shape, tf.strings.length(flat), text]


def decode(vectors: Iterator[tf.Tensor], like: Any) -> Any:
    """Takes from `vectors` what `encode` made of a tensor with the kind and rank of `like`."""
    if isinstance(like, tf.RaggedTensor):
        splits = [next(vectors) for _ in range(like.ragged_rank)]
        values = decode(vectors, like.flat_values)
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
    shape = next(vectors)
    if isinstance(like, tf.SparseTensor):
        shape = tf.ensure_shape(shape, like.dense_shape.shape)
        return tf.SparseTensor(decode(vectors, like.indices), decode(vectors, like.values), shape)
    flat = next(vectors)
    if like.dtype == tf.string:
        flat = tf.strings.substr(to_string(next(vectors)), tf.cumsum(flat, exclusive=True), flat)
    result = tf.reshape(flat, shape)
    if not tf.executing_eagerly() and like.shape.rank:
        result.set_shape([None, *like.shape[1:]])
    return result


def to_string(codes: tf.Tensor) -> tf.Tensor:
    """Returns the string with these byte values. TensorFlow has no op for it."""
    letters = tf.constant([bytes([byte]) for byte in range(256)])
    return tf.strings.reduce_join(tf.gather(letters, tf.cast(codes, tf.int32)))


def to_words(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a plain tensor's bytes as a vector of int32, padded with zeros."""
    flat = tf.reshape(tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor, [-1])
    if flat.dtype.size < 4:
        flat = tf.reshape(tf.bitcast(flat, tf.uint8), [-1])
        flat = tf.reshape(tf.pad(flat, [[0, -tf.size(flat, tf.int64) % 4]]), [-1, 4])
    return tf.reshape(tf.bitcast(flat, tf.int32), [-1])


def from_words(words: tf.Tensor, dtype: tf.DType, shape: tf.Tensor) -> tf.Tensor:
    stored = tf.uint8 if dtype == tf.bool else dtype
    if stored.size > 4:
        words = tf.reshape(words, [-1, stored.size // 4])
    flat = tf.reshape(tf.bitcast(words, stored), [-1])[: tf.reduce_prod(shape)]
    return tf.reshape(tf.cast(flat, dtype), shape)
