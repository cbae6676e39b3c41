"""All-reduces buckets of gradients while the backward pass computes the next ones."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_crossdev.comm.communicator import Communicator, CrossHostAllReduce, Tensors
from tf_crossdev.compiler import execution_order


class BucketPlan(NamedTuple):
    buckets: Sequence[Sequence[int]]  # In the order of the backward pass, by numbers for messages.
    later: Tensors  # The gradients that the backward pass computes after all of them.

    def spans(self) -> list[slice]:
        """Returns each bucket's place among the values. The last also takes any further ones."""
        starts = [0, *itertools.accumulate(map(len, self.buckets[:-1]))]
        return list(map(slice, starts, [*starts[1:], None]))


def all_reduce(
    comm: Communicator,
    tensors: Tensors,
    schedule: BucketPlan,
    divisor: int,
    label: str,
    crossing_of: Callable[[slice], CrossHostAllReduce | None],
) -> list[tf.Tensor]:
    """Sums `tensors` bucket by bucket, in a function's graph.

    TensorFlow may have a single thread to run ops. So each all-reduce starts before the backward
    pass goes on, and no op waits for one until that pass is over.
    """
    graph = tf.compat.v1.get_default_graph()
    backward = graph.get_operations()
    pending = [
        comm.start_all_reduce(
            tensors[span], divisor=divisor, label=f"{label} {bucket}", crossing=crossing_of(span)
        )
        for span, bucket in zip(schedule.spans(), schedule.buckets, strict=True)
    ]
    later = [x for x in schedule.later if x.graph is graph]
    # On a GPU the backward pass would stand still during each copy to the host.
    if not any("GPU" in x.device for x in tensors):
        execution_order.in_turn(
            graph, [*(one.started for one in pending), later], exact_from=len(backward)
        )
    return [total for one in pending for total in one.result([x.op for x in later])]
