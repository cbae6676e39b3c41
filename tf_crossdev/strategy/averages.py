"""Lets a loss inside `strategy.run` divide by the global batch's size, however it is shared out.

TensorFlow and Keras take that to be a replica's own size times the number of replicas.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev.strategy.replica import Replica, divided_replica


def one_of_several() -> Replica | None:
    """Returns the current replica if it sees only a part of the batch."""
    replica = divided_replica()
    return replica if replica is not None and replica.num_replicas_in_sync > 1 else None


def totals(replica: Replica, counts: Sequence[Any]) -> list[tf.Tensor] | None:
    """Sums counts over the replicas, as float64.

    Where no collective can stand it returns None, and `strategy.run` then requires even shares.
    """
    if not replica.can_communicate:
        replica.notes.assumes_even_shares = True
        return None
    own = tf.stop_gradient(tf.stack([tf.cast(x, tf.float64) for x in counts]))
    return list(tf.unstack(replica.sum([own], "the number of examples in a loss")[0], len(counts)))


def _average_loss(
    original: Original,
    per_example_loss: Any,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> tf.Tensor:
    if global_batch_size is None and (replica := one_of_several()):
        per_example_loss = tf.convert_to_tensor(per_example_loss)
        if found := totals(replica, [tf.reduce_sum(tf.shape(per_example_loss)[:1])]):
            global_batch_size = tf.cast(found[0], tf.int64)
    return original(per_example_loss, sample_weight, global_batch_size)


patched = Patches(
    lambda: [Patch(_tf.body_of(tf.nn.compute_average_loss), "function", _average_loss)]
).applied
