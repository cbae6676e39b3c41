"""Finds the lookups inside `strategy.run` that one process would make once for the whole batch.

Each replica has a gradient for the same rows of a position embedding. One process has their sum,
and optimizers such as Adam square each row of a sparse gradient as it comes. So those rows must be
summed, while an id that the data repeats must stay apart.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.compiler import effects
from tf_crossdev.compiler.graph import SHAPE_OPS


@contextlib.contextmanager
def following(arguments: Any) -> Iterator[None]:
    """Marks a replica's arguments as data, and the results of the eager ops that use them."""
    tensors = _tf.tensors_in(rows.tensors_of(arguments))
    for tensor in tensors:
        tensor.crossdev_is_data = True
    is_followed = tensors and tf.executing_eagerly()
    with _tf.calling_after_each_op(_pass_mark_on) if is_followed else contextlib.nullcontext():
        yield


def _is_marked(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and hasattr(tensor, "crossdev_is_data")


def _pass_mark_on(kind: Any, inputs: Any, outputs: Any) -> None:
    if kind not in SHAPE_OPS and any(map(_is_marked, inputs)):
        for tensor in outputs:
            tensor.crossdev_is_data = True


def depends_on_data(ids: tf.Tensor) -> bool:
    """Whether their values may follow from the batch's, and not from its shape alone."""
    pending, seen, captured = [ids], set(), {}
    while pending:
        if _is_marked(tensor := pending.pop()):
            return True
        if not tf.is_symbolic_tensor(tensor) or (op := tensor.op) in seen:
            continue
        seen.add(op)
        if op.graph not in captured:
            captured[op.graph] = effects.captured(op.graph)
        if (outer := captured[op.graph].get(tensor.ref())) is not None:
            pending.append(outer)
        elif op.type == "Placeholder":
            return True
        elif op.type not in (*SHAPE_OPS, "ReadVariableOp"):
            if _tf.is_stateful(op):
                return True
            pending += op.inputs
    return False


def summed_if_shared(joined: tf.IndexedSlices, replicas: int) -> tf.IndexedSlices:
    """Sums the replicas' rows if each has looked up the same ids, each of them once.

    Positions that are tiled for each example come several times, in one process too.
    """
    ids = joined.indices
    count = tf.size(ids) // replicas
    is_repeated = tf.size(ids) == count * replicas
    is_repeated &= tf.reduce_all(ids[: count * replicas] == tf.tile(ids[:count], [replicas]))
    is_shared = is_repeated & (tf.size(tf.unique(ids[:count]).y) == count) & (count > 0)

    def summed() -> tuple[tf.Tensor, tf.Tensor]:
        places = tf.tile(tf.range(count), [replicas])
        return tf.math.unsorted_segment_sum(joined.values, places, count), ids[:count]

    values, ids = tf.cond(is_shared, summed, lambda: (joined.values, ids))
    return tf.IndexedSlices(values, ids, joined.dense_shape)
