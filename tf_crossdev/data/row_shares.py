"""Says which rows of a global batch each replica gets: equally many, or more for a faster one."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import Count, even_bound, even_bounds
from tf_crossdev.comm.communicator import Communicator

_ONE = 1 << 20  # Fractions of a batch are whole multiples of its inverse.


def weighted_bound(total: Count, replicas: Count, i: Count, fraction: Count) -> Count:
    """Returns where replica `i` begins, after a `fraction` of the rows. Each gets at least one."""
    return i + (total - replicas) * fraction // _ONE


def fractions_for(weights: Sequence[float]) -> list[int]:
    """Returns the fraction of the rows before each replica, and after the last."""
    sums = [0.0, *itertools.accumulate(weights)]
    return [round(_ONE * x / sums[-1]) for x in sums]


class RowShares:
    def __init__(self, comm: Communicator, devices: int, *, balances: bool = False) -> None:
        self._comm, self.devices, self.balances = comm, devices, balances
        self.can_change = balances or comm.is_elastic
        self._weighed: tuple[int, list[float]] | None = None  # The generation, and its weights.
        self._latest: tuple[Any, tuple[int, ...]] = None, ()
        self._variable: Any = None  # What the input pipelines know of the shares.

    def weights_in(self, generation: int) -> list[float] | None:
        """Returns each worker's part of a batch, or None if the parts are equal."""
        return self._weighed[1] if self._weighed and self._weighed[0] == generation else None

    def weigh(self, generation: int, weights: list[float]) -> None:
        self._weighed = generation, weights

    def keep_even(self) -> None:
        """Ends the balancing, for a loop that gets its own rows and may rely on their number."""
        self.balances, self._weighed = False, None
        self.publish()

    def bounds(self, total: int) -> tuple[int, ...]:
        """Returns where each replica's rows begin, and where the last one's end."""
        if (key := (total, self._comm.generation, self._weighed)) != self._latest[0]:
            replicas, fractions = self._comm.size * self.devices, self._fractions()
            found = even_bounds(total, replicas)
            if fractions and total >= replicas:
                found = [weighted_bound(total, replicas, i, x) for i, x in enumerate(fractions)]
            self._latest = key, tuple(found)
        return self._latest[1]

    def _fractions(self) -> list[int]:
        weights = [
            x for x in self.weights_in(self._comm.generation) or () for _ in range(self.devices)
        ]
        return fractions_for(weights) if weights else []

    def own_rows(self, total: Count) -> tuple[Count, Count, Any]:
        """Returns where this worker's rows begin and end, and whether every replica has some."""
        first, last, replicas, *fractions = self._own_numbers()
        if isinstance(total, int):
            bounds = self.bounds(total)
            return bounds[first], bounds[last], total >= replicas
        if not self.can_change:
            return *(even_bound(total, replicas, i) for i in (first, last)), total >= replicas
        if self._variable is None:
            with tf.init_scope(), tf.device("/cpu:0"):
                self._variable = _tf.ResourceVariable(self._own_numbers(), False, dtype=tf.int64)
        first, last, replicas, *fractions = tf.unstack(self._variable.value())
        begin, end = (
            tf.where(x < 0, even_bound(total, replicas, i), weighted_bound(total, replicas, i, x))
            for i, x in zip((first, last), fractions, strict=True)
        )
        return begin, end, total >= replicas

    def _own_numbers(self) -> list[int]:
        first, fractions = self._comm.rank * self.devices, self._fractions()
        ends = first, first + self.devices
        own = [fractions[i] if fractions else -1 for i in ends]
        return [*ends, self._comm.size * self.devices, *own]

    def publish(self) -> None:
        """Has the input pipelines load the current shares from now on."""
        if self._variable is not None:
            with tf.init_scope():
                self._variable.assign(self._own_numbers())
