"""Finds the lookups inside `strategy.run` that one process would make once for the whole batch.

Each replica has a gradient for the same rows of a position embedding. One process has their sum,
and optimizers such as Adam square each row of a sparse gradient as it comes. So those rows must be
summed, while an id that the data repeats must stay apart.
"""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import effects
from tf_crossdev.compiler.graph import SHAPE_OPS
from tf_crossdev.data import shares


def mark(arguments: Any) -> bool:
    """Marks the distributed ones among `run`'s arguments as data. Returns whether any is eager."""
    leaves = tf.nest.flatten(arguments)
    data = [x for x in leaves if shares.is_marked(x) or isinstance(x, _tf.PerReplica)]
    tensors = [x for x in _tf.tensors_in(data) if isinstance(x, tf.Tensor)]
    for tensor in tensors:
        tensor.crossdev_is_data = True
    return bool(tensors) and tf.executing_eagerly()


def following() -> contextlib.AbstractContextManager[None]:
    """Inside, the results of eager ops on data are marked too."""
    return _tf.calling_after_each_op(_pass_mark_on)


def _is_marked(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and hasattr(tensor, "crossdev_is_data")


def _pass_mark_on(kind: Any, inputs: Any, outputs: Any) -> None:
    if kind not in SHAPE_OPS and any(map(_is_marked, inputs)):
        for tensor in outputs:
            tensor.crossdev_is_data = True


def depends_on_data(ids: tf.Tensor) -> bool:
    """Whether their values may follow from the batch's, and not from its shape alone."""
    # Each tensor comes with the calls that lead to its graph.
    pending: list[tuple[Any, tuple[tf.Operation, ...]]] = [(ids, ())]
    seen, captured = set(), functools.cache(effects.captured)
    while pending:
        tensor, calls = pending.pop()
        if _is_marked(tensor):
            return True
        if not tf.is_symbolic_tensor(tensor) or (tensor.ref(), calls) in seen:
            continue
        seen.add((tensor.ref(), calls))
        op = tensor.op
        if calls and op.type == "Placeholder":
            place = [x.ref() for x in op.graph.inputs].index(tensor.ref())
            pending.append((calls[-1].inputs[place], calls[:-1]))
        elif not calls and (outer := captured(op.graph).get(tensor.ref())) is not None:
            pending.append((outer, ()))
        elif op.type.endswith("PartitionedCall"):
            body, _ = _tf.function_called(op, op.get_attr("f").name)
            pending.append((body.outputs[tensor.value_index], (*calls, op)))
        elif op.type not in (*SHAPE_OPS, "ReadVariableOp"):
            if op.type == "Placeholder" or _tf.is_stateful(op):
                return True
            pending += [(x, calls) for x in op.inputs]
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
