"""Functions on the rows of batches: nested dense, ragged and sparse tensors, and `None`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.transforms.packing import Count

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)


def tensors_of(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if is_tensor(leaf)]


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, batch)


def replace_tensors(batch: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def count_rows(batch: Any) -> Count:
    """The rows of a batch's first tensor. A scalar counts as one row."""
    first = tensors_of(batch)[0]
    if first.shape.rank == 0:
        return 1
    if first.shape.rank and first.shape[0] is not None:
        return first.shape[0]
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int64)
    return tf.shape(first, tf.int64)[0]


def slice_rows(batch: Any, begin: Count, end: Count) -> Any:
    def one(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            first_axis = tf.one_hot(0, tf.size(tensor.dense_shape), dtype=tf.int64)
            size = first_axis * (end - begin) + (1 - first_axis) * tensor.dense_shape
            part = tf.sparse.slice(tensor, first_axis * begin, size)
            part.set_shape(any_rows(tensor.shape))
            return part
        return tensor[begin:end]

    return map_tensors(one, batch)


def concat_rows(parts: Sequence[Any]) -> Any:
    """Joins tensors of one kind."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    return tf.concat(list(parts), 0)


def any_rows(shape: tf.TensorShape) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(shape[1:]) if shape.rank else shape


def any_rows_spec(spec: Any) -> Any:
    """The spec of a batch like `spec` with any number of rows."""

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, _SPECS) or not leaf.shape.rank:
            return leaf
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(
                any_rows(leaf.shape), leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype
            )
        return type(leaf)(any_rows(leaf.shape), leaf.dtype)

    return tf.nest.map_structure(one, spec)


def no_rows(spec: Any) -> Any:
    """A batch of `spec` that is empty. Unknown dimensions are 0, and scalars are zeros."""

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, _SPECS):
            return None
        dims = [0] if leaf.shape.rank is None else [d or 0 for d in any_rows(leaf.shape)]
        if isinstance(leaf, tf.SparseTensorSpec):
            indices = tf.zeros([0, len(dims)], tf.int64)
            return tf.SparseTensor(indices, tf.zeros([0], leaf.dtype), dims)
        if isinstance(leaf, tf.RaggedTensorSpec):
            values = tf.zeros([0, *dims[leaf.ragged_rank + 1 :]], leaf.dtype)
            splits = [tf.zeros([1], leaf.row_splits_dtype)] * leaf.ragged_rank
            return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
        return tf.zeros(dims, leaf.dtype)

    return tf.nest.map_structure(one, spec)


def digest(batch: Any) -> tf.Tensor:
    """An int64 vector that differs when the contents of two batches of one structure differ."""
    parts = tf.nest.flatten(tensors_of(batch), expand_composites=True)
    prints = [tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts]
    return tf.bitcast(tf.concat(prints, 0), tf.int64)


def rows_first(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Swaps `axis` with the first axis; doing it twice restores the tensor."""
    rank = tensor.shape.rank
    if axis == 0 and rank != 0:
        return tensor
    if rank is None or not -rank <= axis < rank:
        raise ValueError(f"Cannot gather along axis {axis} of a tensor of shape {tensor.shape}.")
    order = list(range(rank))
    order[0], order[axis] = order[axis], order[0]
    return tf.transpose(tensor, order)
