"""Counts this worker's CPUs, and limits TensorFlow's threads to its share of a CPU quota."""

import os

import tensorflow as tf

from tf_crossdev._util import log
from tf_crossdev.cluster import cores, cpu_quota
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous

_FIRST_CPU_AND_CGROUP = schemas.tuple_of(schemas.integer(), schemas.anything)


def divide(rendezvous: Rendezvous) -> int:
    """Returns this worker's number of CPUs. All workers call it, before TensorFlow starts."""
    cores.schedule_as_batch()
    usable, limit = cores.usable_cpus(), cpu_quota.find()
    everyones = rendezvous.share("cpus", [usable[0], limit and limit.group], _FIRST_CPU_AND_CGROUP)
    here = [everyones[rank] for rank in rendezvous.own_host]
    count = max(1, len(usable) // sum(first == usable[0] for first, _ in here))
    if limit is None:
        return count
    allowed = max(1, limit.cpus // sum(group == limit.group for _, group in here))
    if allowed < len(usable):
        _limit_threads(allowed)
    return min(count, allowed)


def _limit_threads(count: int) -> None:
    """TensorFlow would start a thread for each CPU that it sees. The user's settings stay."""
    config = tf.config.threading
    try:
        if not (config.get_intra_op_parallelism_threads() or os.getenv("TF_NUM_INTRAOP_THREADS")):
            config.set_intra_op_parallelism_threads(count)
        if not (config.get_inter_op_parallelism_threads() or os.getenv("TF_NUM_INTEROP_THREADS")):
            config.set_inter_op_parallelism_threads(max(2, count))
    except RuntimeError:
        log.warning(
            f"the CPU quota leaves this worker {count} CPUs, but TensorFlow has already started "
            "with more threads, which is slower. Make the strategy first, or set "
            f"TF_NUM_INTRAOP_THREADS={count}."
        )
