"""Weights and optimizer state that a host's workers keep once, in regions of shared memory.

Such a variable is an ordinary one, whose buffer is a tensor that does not own its memory.
TensorFlow reads that in place, and gives the variable a private buffer when anything writes to it.
The next divided update takes the private value in, and hands the variable its region again. It also
makes a copy for whoever still holds an old value. See `_native/shm/region.h`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev.comm.engines.shm import Region, ShmCommunicator

LEAST_BYTES = 64 << 10  # For a smaller variable, a copy in each step is cheaper than the ops below.


def is_large(variable: Any) -> bool:
    return bool((variable.shape.num_elements() or 0) * variable.dtype.size >= LEAST_BYTES)


def has_region(variable: Any, host: ShmCommunicator) -> bool:
    region = vars(variable).get("crossdev_region")
    return region is not None and region.group_id == host.group_id


def region_of(variable: Any, host: ShmCommunicator, name: str = "crossdev_region") -> Region:
    """All of a host's workers call it for the same variables, in one order."""
    size = variable.shape.num_elements() * variable.dtype.size
    host.place(region := vars(variable).setdefault(name, Region(size)))
    return region


def staged(variable: Any, host: ShmCommunicator, index: int, begin: Any, rows: Any) -> tf.Tensor:
    """Copies this worker's rows of an update's operand to where the others can reach them."""
    region = tf.constant(region_of(variable, host, f"crossdev_operand_{index}").id, tf.int64)
    return _native.load("shm").ops.cross_dev_shm_stage(region, begin, rows, variable.handle)


def views_of(variables: Sequence[Any], host: ShmCommunicator) -> list[tf.Tensor]:
    """Returns a tensor on the region of each variable, for the update that follows at once."""
    if not variables:
        return []
    regions = tf.constant([region_of(x, host).id for x in variables], tf.int64)
    values = [tf.raw_ops.ReadVariableOp(resource=x.handle, dtype=x.dtype) for x in variables]
    return list(_native.load("shm").ops.cross_dev_shm_views(regions, values))


def equals_its_region(variable: Any, host: ShmCommunicator) -> bool:
    """Returns whether its value is that in shared memory, and so the same across the host."""
    return has_region(variable, host) and variable.crossdev_region.equals(
        np.asarray(variable.value())
    )


def release_zeros(variable: Any) -> None:
    """Lets new state take no memory until the first update, which shares or shards it."""
    with tf.init_scope():
        if is_large(variable) and not np.asarray(value := variable.value()).view(np.uint8).any():
            variable.assign(untouched_zeros(value), read_value=False)


def untouched_zeros(like: tf.Tensor) -> tf.Tensor:
    """Returns zeros that take no memory."""
    return _native.load("shm").ops.cross_dev_shm_zeros(like)
