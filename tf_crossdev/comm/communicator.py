"""The Communicator: the interface for collectives, which every engine implements."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import require_numbers
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.comm import size_checks
from tf_crossdev.errors import CrossDevError, Fault

MAX_TENSORS = 65536

Tensors = Sequence[tf.Tensor]
Result = TypeVar("Result")


class Gathered(NamedTuple):
    tensors: list[tf.Tensor]  # The workers' rows, in rank order.
    rows: tf.Tensor  # int64[tensors, workers]: how many rows each worker gave.


class PendingAllReduce(NamedTuple):
    """An all-reduce in a graph that may still be under way."""

    started: list[tf.Tensor]  # These are ready once it has begun, without waiting for the network.
    result: Callable[[list[tf.Operation]], list[tf.Tensor]]  # Waits only after those ops have run.


# A function like `Communicator.all_reduce`, such as a compressing one, to use between hosts.
CrossHostAllReduce = Callable[..., list[tf.Tensor]]

# For each tensor, the row at which each worker's part begins, and the end; or nothing, for all.
RowBounds = Sequence[Sequence[int]]


class Communicator(abc.ABC):
    """Collectives among a group of workers, in eager mode and in graphs.

    Every worker must run the same collectives in the same order. Their operations, labels (see
    labels.py), dtypes and shapes are compared, and a difference is an error on all workers. After a
    failure every later collective fails at once. Results are the same on all workers, bit for bit.
    """

    engine: str
    rank: int
    size: int
    crosses_hosts: bool = False
    host: Any = None  # The ShmCommunicator of this host's workers, if they share memory.
    # Only for the Communicator of `elastic.py` do these change, and the fields above with them.
    is_elastic, is_in_transaction, generation = False, False, 0
    joined_at = 0  # The `moment` of the latest join. What a first call does is due again after it.

    @property
    def is_lone(self) -> bool:
        """Whether it has one worker for good, so that collectives can be left out."""
        return self.size == 1

    @property
    def is_one_host(self) -> bool:
        """Whether all its workers share memory."""
        return self.host is self

    def transact(self, work: Callable[[], Result], catch_up: Any = None) -> Result:
        """Calls `work`, which makes collectives. Workers that outlive a loss call it again."""
        return work()

    def rule_out(self, what: str) -> None:  # noqa: B027
        """Notes the use of something that cannot outlive the loss of a worker."""

    @property
    def moment(self) -> int:
        """A number that grows with the collectives, and is the same at one place in the program."""
        return self.progress().collectives

    def portable(self) -> "Communicator | None":
        """Returns one for a graph that later generations can run too, if there can be any."""
        return None

    def all_reduce(
        self,
        tensors: Tensors,
        *,
        divisor: int = 1,
        label: str = "",
        crossing: CrossHostAllReduce | None = None,
    ) -> list[tf.Tensor]:
        """Returns the sums. Floats are divided by `divisor` before they are narrowed to 16 bits.

        `crossing` takes the place of the all-reduce between hosts, or of the whole on one host.
        """
        for tensor in tensors:
            require_numbers(tensor.dtype)
        with self.own_errors():
            if crossing is None:
                return _shaped(self._all_reduce(_listed(tensors), divisor, label), tensors)
            sums = self._all_reduce_through(crossing, _listed(tensors), divisor, label)
            return _shaped(sums, tensors)

    def start_all_reduce(
        self, tensors: Tensors, *, divisor: int, label: str, crossing: CrossHostAllReduce | None
    ) -> PendingAllReduce:
        """Begins `all_reduce` in a function's graph. All workers ask for results in one order."""
        sums = self.all_reduce(tensors, divisor=divisor, label=label, crossing=crossing)
        return PendingAllReduce([], lambda _: sums)

    def scattering(self, bounds: RowBounds) -> CrossHostAllReduce | None:
        """Returns a `crossing` that makes an all-reduce a reduce-scatter, if the engine has one.

        The results keep their shapes, but a worker's rows outside of its bounds are undefined.
        """
        return None

    def all_reduce_narrow(self, tensors: Tensors, *, label: str = "") -> list[tf.Tensor]:
        """Sums 16-bit floats that must travel as such, even if that means more rounding."""
        with self.own_errors():
            return _shaped(self._all_reduce_narrow(_listed(tensors), label), tensors)

    def all_gather(self, tensors: Tensors, *, label: str = "", optional: bool = False) -> Gathered:
        """Joins tensors along their first dimension, whose length may differ between workers.

        If some worker meanwhile starts a collective that is not optional, an optional one is
        cancelled without disturbing it. Then no rows come back, and all counts are -1.
        """
        if any(tensor.shape.rank == 0 for tensor in tensors):
            raise ValueError("A scalar has no rows to gather; give it a dimension first.")
        with self.own_errors():
            return self._gathered(*self._all_gather(_listed(tensors), optional, label), tensors)

    def all_to_all(self, tensors: Tensors, counts: Any, *, label: str = "") -> Gathered:
        """Sends each worker its own rows. They lie in the order of their receivers.

        `counts` is int64[tensors, workers], and says how many are for whom.
        """
        counts = tf.ensure_shape(tf.cast(counts, tf.int64), [len(tensors), self.size])
        with self.own_errors():
            return self._gathered(*self._all_to_all(_listed(tensors), counts, label), tensors)

    def _gathered(self, results: Tensors, rows: tf.Tensor, tensors: Tensors) -> Gathered:
        return self._with_shapes(results, rows, tensors, self.size)

    @staticmethod
    def _with_shapes(
        results: Tensors, rows: tf.Tensor, tensors: Tensors, workers: int | None
    ) -> Gathered:
        if not tf.executing_eagerly():
            rows.set_shape([len(tensors), workers])
            for result, tensor in zip(results, tensors, strict=True):
                result.set_shape(with_unknown_rows(tensor.shape))
        return Gathered(list(results), rows)

    def broadcast(self, tensors: Tensors, *, root: int = 0, label: str = "") -> list[tf.Tensor]:
        """Returns worker `root`'s tensors. The others pass tensors of the same shapes."""
        if not 0 <= root < self.size:
            raise ValueError(f"There is no worker {root} among {self.size} to broadcast from.")
        with self.own_errors():
            return _shaped(self._broadcast(_listed(tensors), root, label), tensors)

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        """Sums a few Python integers, eagerly."""
        own = tf.constant(np.array(numbers, np.int64))
        return list(self.all_reduce([own], label=label)[0].numpy().tolist())

    def barrier(self, label: str = "a barrier") -> tf.Tensor:
        """Waits for all workers. In a session's graph, run the result."""
        return self.all_reduce([tf.constant([], tf.int32)], label=label)[0]

    @contextlib.contextmanager
    def own_errors(self) -> Iterator[None]:
        """Raises the failure of a collective inside as our error, not as TensorFlow's."""
        try:
            yield
        except tf.errors.OpError:
            if failure := self.failure():
                raise failure from None
            raise
        except RuntimeError:
            # TensorFlow turns Ctrl-C into this if it comes while it builds an error of its own.
            if (failure := self.failure()) and failure.fault is Fault.INTERRUPTED:
                raise KeyboardInterrupt from None
            raise

    @abc.abstractmethod
    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors: ...

    @abc.abstractmethod
    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]: ...

    @abc.abstractmethod
    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors: ...

    def _all_to_all(
        self, tensors: list[tf.Tensor], counts: tf.Tensor, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        """Gathers all rows and keeps this worker's, for an engine that has no all-to-all."""
        (*joined, everyones), _ = self.all_gather([*tensors, counts[None]], label=label)
        fit = size_checks.add_up(
            tf.reshape(tf.transpose(everyones, [1, 0, 2]), [len(tensors), -1]),
            size_checks.heights(joined),
        )
        (everyones,) = size_checks.required(fit, "counts that do not fit its rows", [everyones])
        receivers = tf.tile(tf.range(self.size), [self.size])
        are_own = [
            tf.repeat(receivers, tf.reshape(everyones[:, i], [-1])) == self.rank
            for i in range(len(tensors))
        ]
        own = [tf.gather(x, tf.where(mask)[:, 0]) for x, mask in zip(joined, are_own, strict=True)]
        return own, tf.transpose(everyones[:, :, self.rank])

    def _all_reduce_through(
        self, crossing: CrossHostAllReduce, tensors: list[tf.Tensor], divisor: int, label: str
    ) -> Tensors:
        return crossing(self, tensors, divisor=divisor, label=label)

    def _all_reduce_narrow(self, tensors: list[tf.Tensor], label: str) -> Tensors:
        return self._all_reduce(tensors, 1, label)

    # The defaults below suit an engine that never waits.

    def failure(self) -> CrossDevError | None:
        """Returns the error that has ended this group's collectives, if any."""
        return None

    def abort(self, error: CrossDevError) -> None:  # noqa: B027
        """Fails the collective in progress and all later ones. Any thread may call it."""

    def set_timeout(self, seconds: float) -> None:  # noqa: B027
        """Sets how long to wait for a worker that is alive, if the engine itself can tell."""

    def use_gpu(self, device: str) -> None:  # noqa: B027
        """Asks the engine to sum on that device, which no other worker uses, if it can."""

    def progress(self) -> Progress:
        """Returns counts of the work so far. Any thread may call it."""
        return Progress(waited=[0.0] * self.size)

    def take_spans(self) -> list[tuple[float, float, str]]:
        """Returns the start, end and label of each collective since the previous call."""
        return []

    def stats(self) -> dict[str, Any]:
        progress = self.progress()
        return {
            "seconds_communicating": max(0.0, progress.blocked - sum(progress.waited)),
            "rounds": progress.collectives,
            "bytes_sent": progress.bytes_sent,
            "seconds_waiting": sum(progress.waited),
            "seconds_waiting_for": [
                0.0 if r == self.rank else x for r, x in enumerate(progress.waited)
            ],
        }

    def close(self) -> None:  # noqa: B027
        """Leaves the group, without waiting for the others."""


def _listed(tensors: Tensors) -> list[tf.Tensor]:
    if not 0 < len(tensors) <= MAX_TENSORS:
        raise ValueError(f"A collective takes 1 to {MAX_TENSORS} tensors, not {len(tensors)}.")
    return list(tensors)


def _shaped(results: Tensors, like: Tensors) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        for result, tensor in zip(results, like, strict=True):
            result.set_shape(tensor.shape)
    return list(results)
