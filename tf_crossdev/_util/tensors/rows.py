"""Counts, slices and joins the rows of batches: nests of dense, ragged and sparse tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import Count, even_bound

SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


class Share(NamedTuple):
    """A replica's part of the rows of a batch. All are int64 scalars."""

    begin: Any
    length: Any
    total: Any

    def fraction(self, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.cast(self.length, tf.float64) / tf.cast(self.total, tf.float64), dtype)


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor | tf.RaggedTensor | tf.SparseTensor)


def has_rows(leaf: Any) -> bool:
    return is_tensor(leaf) and leaf.shape.rank != 0


def tensors_of(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if is_tensor(leaf)]


def specs_of(spec: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(spec) if isinstance(leaf, SPECS)]


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, batch)


def replace_tensors(batch: Any, tensors: Sequence[Any]) -> Any:
    """Returns the batch with `tensors` in place of `tensors_of(batch)`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), batch)


def after(ops: Sequence[Any], batch: Any) -> Any:
    """Returns the batch, which a graph then makes available only after `ops` have run."""
    if tf.executing_eagerly():
        return batch
    with tf.control_dependencies(ops):
        return map_tensors(tf.identity, batch)


def count_rows(batch: Any) -> Count:
    """Returns the rows of the first tensor that is not a scalar, or 1 if all are scalars."""
    first = next(filter(has_rows, tensors_of(batch)), None)
    if first is None:
        return 1
    if first.shape.rank and first.shape[0] is not None:
        return first.shape[0]
    is_ragged = isinstance(first, tf.RaggedTensor)
    count = first.nrows(tf.int64) if is_ragged else tf.shape(first, tf.int64)[0]
    return int(count) if tf.executing_eagerly() else count


def rows_agree(batch: Any) -> Any:
    """Returns whether all its tensors have equally many rows."""
    counts = [count_rows(x) for x in tensors_of(batch) if has_rows(x)]
    if all(isinstance(count, int) for count in counts):
        return len(set(counts)) <= 1
    return tf.reduce_all(tf.stack([tf.cast(x, tf.int64) for x in counts]) == counts[0])


def slice_rows(batch: Any, begin: Count, end: Count) -> Any:
    def one(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            first_axis = tf.one_hot(0, tf.size(tensor.dense_shape), dtype=tf.int64)
            size = first_axis * (end - begin) + (1 - first_axis) * tensor.dense_shape
            part = tf.sparse.slice(tensor, first_axis * begin, size)
            part.set_shape(with_unknown_rows(tensor.shape))
            return part
        if isinstance(tensor, tf.Tensor) and tf.executing_eagerly() and tensor.ndim:
            first, last, stride = map(_eager_index, (int(begin), int(end), 1))
            return tf.raw_ops.StridedSlice(input=tensor, begin=first, end=last, strides=stride)
        return tensor[begin:end] if has_rows(tensor) else tensor

    return map_tensors(one, batch)


@functools.lru_cache(1024)
def _eager_index(index: int) -> tf.Tensor:
    """Converting its bounds anew would make an eager slice ten times as slow."""
    return tf.constant([index], tf.int64)


def share_of(batch: Any, replica: int, replicas: int) -> Any:
    """Returns one replica's rows of a batch. The first replicas get the spare rows."""
    if replicas == 1:
        return batch
    total = count_rows(batch)
    begin, end = (even_bound(total, replicas, i) for i in (replica, replica + 1))
    return slice_rows(batch, begin, end)


def concat_rows(parts: Sequence[Any]) -> Any:
    """Concatenates tensors that are all dense, all ragged or all sparse."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    return tf.concat(list(parts), 0)


def with_unknown_rows(shape: tf.TensorShape) -> tf.TensorShape:
    return tf.TensorShape([None]).concatenate(shape[1:]) if shape.rank else shape


def spec_with_unknown_rows(spec: Any) -> Any:
    """Returns the spec of a batch like `spec` with any number of rows."""

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, SPECS) or not leaf.shape.rank:
            return leaf
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(
                with_unknown_rows(leaf.shape), leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype
            )
        return type(leaf)(with_unknown_rows(leaf.shape), leaf.dtype)

    return tf.nest.map_structure(one, spec)


def has_fixed_rows(spec: Any) -> bool:
    return bool(specs_of(spec)[0].shape[:1].is_fully_defined())


def paths_of(structure: Any) -> tuple[Any, ...]:
    return tuple(path for path, _ in _tf.flatten_with_tuple_paths(structure))


def signature(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """Returns their types and shapes as a hashable value, cheaply enough for every step."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, tf.Tensor):
            return leaf.dtype, _tf.dims_of(leaf)
        return None if leaf is None else tf.type_spec_from_value(leaf)

    return tuple(map(of_leaf, leaves))


def empty_batch(spec: Any) -> Any:
    """Returns an empty batch of `spec`. Unknown dimensions are 0, and scalars are zeros."""

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, SPECS):
            return None
        dims = [0] if leaf.shape.rank is None else [d or 0 for d in with_unknown_rows(leaf.shape)]
        if isinstance(leaf, tf.SparseTensorSpec):
            indices = tf.zeros([0, len(dims)], tf.int64)
            return tf.SparseTensor(indices, tf.zeros([0], leaf.dtype), dims)
        if isinstance(leaf, tf.RaggedTensorSpec):
            values = tf.zeros([0, *dims[leaf.ragged_rank + 1 :]], leaf.dtype)
            splits = [tf.zeros([1], leaf.row_splits_dtype)] * leaf.ragged_rank
            return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
        return tf.zeros(dims, leaf.dtype)

    return tf.nest.map_structure(one, spec)


def swap_with_first_axis(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Swaps `axis` with the first axis; doing it twice restores the tensor."""
    rank = tensor.shape.rank
    if axis == 0 and rank != 0:
        return tensor
    if rank is None or not -rank <= axis < rank:
        raise ValueError(f"Cannot gather along axis {axis} of a tensor of shape {tensor.shape}.")
    order = list(range(rank))
    order[0], order[axis] = order[axis], order[0]
    return tf.transpose(tensor, order)
