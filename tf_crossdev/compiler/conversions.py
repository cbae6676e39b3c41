"""The ops that take a tensor from one layout to another, around a collective or without one."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.compiler.graph import Value
from tf_crossdev.compiler.layouts import Layout, Partial, Split

_REDUCERS = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
}


def local_shape(value: Value, layout: Layout) -> tf.TensorShape:
    """Returns the static shape of what a replica holds."""
    if value.shape is None:
        return tf.TensorShape(None)
    axis = layout.axis if isinstance(layout, Split) else None
    return tf.TensorShape(
        [n if isinstance(n, int) and i != axis else None for i, n in enumerate(value.shape)]
    )


def shaped(tensor: tf.Tensor, value: Value, layout: Layout) -> tf.Tensor:
    if tf.is_symbolic_tensor(tensor) and value.dtype not in (tf.resource, tf.variant):
        tensor.set_shape(local_shape(value, layout))
    return tensor


def rescaled(sizes: tf.Tensor, axis: int, old: Any, new: Any) -> tf.Tensor:
    """Changes one element of a vector of sizes from `old` rows to `new` ones. A -1 stays."""
    positions = tf.reshape(tf.range(tf.size(sizes)), tf.shape(sizes))
    changed = sizes // tf.cast(old, sizes.dtype) * tf.cast(new, sizes.dtype)
    return tf.where(tf.equal(positions, axis) & (sizes > 0), changed, sizes)


def own_slice(whole: tf.Tensor, split: Split, share: Share) -> tf.Tensor:
    blocks = _with_block_axis(whole, split)
    axis = split.axis + (split.blocks > 1)
    each = tf.shape(blocks, tf.int64)[axis] // share.total
    span = slice(share.begin * each, (share.begin + share.length) * each)
    return _without_block_axis(blocks[(slice(None),) * axis + (span,)], split)


def term_of(whole: tf.Tensor, position: Any) -> tf.Tensor:
    """Returns a replica's term of a partial sum: the first replica's is all of it."""
    if isinstance(position, tf.Tensor):
        return tf.where(position == 0, whole, tf.zeros_like(whole))
    return tf.zeros_like(whole) if position else whole


def before_gather(part: tf.Tensor, layout: Layout) -> tf.Tensor:
    """Arranges a replica's part so that the parts are joined along the first axis."""
    if not isinstance(layout, Split):
        return part[None]
    return _swapped(_with_block_axis(part, layout), layout)


def after_gather(joined: tf.Tensor, layout: Layout) -> tf.Tensor:
    if isinstance(layout, Partial):
        return _REDUCERS[layout.reducer](joined, 0)
    assert isinstance(layout, Split)
    return _without_block_axis(_swapped(joined, layout), layout)


def _swapped(tensor: tf.Tensor, split: Split) -> tf.Tensor:
    order, axis = list(range(tensor.shape.rank)), split.axis + (split.blocks > 1)
    order[0], order[axis] = order[axis], order[0]
    return tf.transpose(tensor, order) if axis else tensor


def _with_block_axis(tensor: tf.Tensor, split: Split) -> tf.Tensor:
    if split.blocks == 1:
        return tensor
    sizes, axis = tf.unstack(tf.shape(tensor, tf.int64)), split.axis
    sizes[axis : axis + 1] = split.blocks, sizes[axis] // split.blocks
    return tf.reshape(tensor, tf.stack(sizes))


def _without_block_axis(tensor: tf.Tensor, split: Split) -> tf.Tensor:
    if split.blocks == 1:
        return tensor
    sizes, axis = tf.unstack(tf.shape(tensor, tf.int64)), split.axis
    sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
    return tf.reshape(tensor, tf.stack(sizes))
