"""Gives a replica of `strategy.run` the random numbers that its rows would get in one process.

All that draws through `keras.random` ends in one of a few stateless ops, with a seed that is the
same on all replicas. Such an op draws this replica's part of the global tensor if its first axis is
a multiple of the replica's share of the latest batch.
"""

import inspect
import random
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import philox
from tf_crossdev._util.tensors.packing import even_bound
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.keras import compat
from tf_crossdev.strategy.replica import Replica, divided_replica

_CAN_SKIP = [
    f"stateless_random_{kind}_v2"
    for kind in ("uniform", "uniform_int", "uniform_full_int", "normal")
]
OPS = [
    *((_tf.stateless_ops_v2, name) for name in _CAN_SKIP),
    (_tf.stateless_ops_v2, "stateless_truncated_normal_v2"),
    (_tf.stateless_ops_v2, "stateless_random_gamma_v3"),
    (_tf.stateless_ops, "stateless_multinomial"),
    (_tf.stateless_ops, "stateless_random_binomial"),
]
_THREEFRY = 2


def agree_on_global_seed(comm: Any, label: str) -> None:
    """Keras makes this generator on first use. In a step, it would belong to the strategy."""
    if not tf.distribute.has_strategy():
        before = random.getstate()
        compat.global_seed_generator()
        random.setstate(before)  # Later layers get the seeds that they would get in one process.
    state = compat.global_seed_state()
    own = tf.zeros([2], tf.int64) if state is None else tf.cast(state, tf.int64)
    (chiefs,) = comm.transact(lambda: comm.broadcast([own], label=label))
    if state is not None and not comm.is_lone:
        state.assign(tf.cast(chiefs, state.dtype))


def next_seed(original: Original, generator: Any, ordered: bool = True) -> tf.Tensor:
    """The state stays the same everywhere, so a checkpoint suits any number of workers."""
    if (replica := divided_replica()) is None:
        return original(generator, ordered)
    with replica.acting_for_all():
        return original(generator, ordered)


def draw(original: Original, *args: Any, **kwargs: Any) -> tf.Tensor:
    replica = divided_replica()
    if replica is None or replica.num_replicas_in_sync == 1 or compat.in_stateless_scope():
        return original(*args, **kwargs)
    arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    shape = philox.shape_of(arguments)
    if not shape.shape[0]:
        is_scalar = shape.shape[0] == 0
        return original(**arguments if is_scalar else philox.salted(arguments, replica.id))
    length = tf.cast(shape[0], tf.int64)
    share, is_unrelated = _share_of(replica, length)
    arguments = philox.salted(arguments, tf.cast(is_unrelated, tf.int64) * replica.id)
    can_skip = original.__name__ in _CAN_SKIP and not _tf.is_compiling_or_exporting()
    if not can_skip or tf.get_static_value(tf.convert_to_tensor(arguments["alg"])) == _THREEFRY:
        return philox.by_slicing(original, arguments, share)
    width = _tf.constant_value_as_shape(shape)[1:].num_elements()
    each = width if width is not None else tf.reduce_prod(tf.cast(shape[1:], tf.int64))
    return philox.by_skipping(
        lambda size, counter: original(**arguments | {"shape": size, "counter": counter}),
        shape,
        arguments["counter"],
        arguments["minval"].dtype if "minval" in arguments else tf.as_dtype(arguments["dtype"]),
        skipped=share.begin * philox.entries_per_row(length, share) * each,
        multiple=width or 1,
    )


def _share_of(replica: Replica, length: tf.Tensor) -> tuple[Share, tf.Tensor]:
    """Returns the replica's rows of a draw, and whether it has none and must differ instead."""
    extended = replica.strategy.extended
    total, count = extended.input_latest.rows(), extended.all_replicas
    total = length * count if total is None else tf.cast(total, tf.int64)
    begin, end = (even_bound(total, count, replica.id + i) for i in (0, 1))
    fits = tf.logical_and(end > begin, length % tf.maximum(end - begin, 1) == 0)
    pairs = zip((begin, end - begin, total), (tf.zeros_like(length), length, length), strict=True)
    return Share(*(tf.where(fits, *pair) for pair in pairs)), ~fits & tf.not_equal(length, 1)
