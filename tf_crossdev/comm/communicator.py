"""The narrow interface between the reductions and the engines that move tensors."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import require_numbers
from tf_crossdev._util.tensors.rows import any_rows
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.comm import size_checks
from tf_crossdev.errors import CrossDevError

MAX_TENSORS = 65536

Tensors = Sequence[tf.Tensor]


class Gathered(NamedTuple):
    tensors: list[tf.Tensor]  # The workers' rows, in rank order.
    rows: tf.Tensor  # int64[tensors, workers]: how many rows each worker gave.


class Pending(NamedTuple):
    """An all-reduce in a graph that may still be under way."""

    started: list[tf.Tensor]  # These are ready once it has begun, without waiting for the network.
    result: Callable[[list[tf.Operation]], list[tf.Tensor]]  # Waits only after those ops have run.


# An all-reduce with the signature of `Communicator.all_reduce`, for the stretch between hosts.
Crossing = Callable[..., list[tf.Tensor]]


class Communicator(abc.ABC):
    """Rounds among a group of workers, in eager mode and in graphs.

    Every worker must run the same rounds in the same order. A round's operation, `label`, dtypes
    and shapes are compared, and a difference fails it on all workers. After a failure every later
    round fails at once. Results are the same on all workers, bit for bit.
    """

    engine: str
    rank: int
    size: int
    local_rank: int = 0  # Among the workers of this host.
    local_size: int = 1
    leader: int = 0  # The first of them.
    crosses_hosts: bool = False
    has_own_gpus: bool = True  # No two workers use the same one.
    host: Any = None  # The ShmCommunicator of this host's workers, if they share memory.

    def all_reduce(
        self,
        tensors: Tensors,
        *,
        divisor: int = 1,
        label: str = "",
        crossing: Crossing | None = None,
    ) -> list[tf.Tensor]:
        """Sums. Sums of floats are divided by `divisor` before they are narrowed to 16 bits.

        `crossing` takes the place of the all-reduce between hosts, or of the whole on one host.
        """
        for tensor in tensors:
            require_numbers(tensor.dtype)
        with self.own_errors():
            if crossing is None:
                sums = self._all_reduce(_listed(tensors), divisor, label)
            else:
                sums = self._all_reduce_through(crossing, _listed(tensors), divisor, label)
        return _shaped(sums, tensors)

    def start_all_reduce(
        self, tensors: Tensors, *, divisor: int, label: str, crossing: Crossing | None
    ) -> Pending:
        """Begins `all_reduce` in a function's graph. All workers ask for results in one order."""
        sums = self.all_reduce(tensors, divisor=divisor, label=label, crossing=crossing)
        return Pending([], lambda _: sums)

    def all_reduce_narrow(self, tensors: Tensors, *, label: str = "") -> list[tf.Tensor]:
        """Sums 16-bit floats that must travel as such, even if that means more rounding."""
        with self.own_errors():
            return _shaped(self._all_reduce_narrow(_listed(tensors), 1, label), tensors)

    def all_gather(self, tensors: Tensors, *, label: str = "", optional: bool = False) -> Gathered:
        """Joins tensors along their first dimension, whose length may differ between workers.

        If some worker meanwhile starts a round that is not optional, an optional one is called
        off without disturbing it. Then no rows come back, and all counts are -1.
        """
        if any(tensor.shape.rank == 0 for tensor in tensors):
            raise ValueError("A scalar has no rows to gather; give it a dimension first.")
        with self.own_errors():
            results, rows = self._all_gather(_listed(tensors), optional, label)
        return self._gathered(results, rows, tensors)

    def all_to_all(self, tensors: Tensors, counts: Any, *, label: str = "") -> Gathered:
        """Sends each worker its own rows. They lie in the order of their receivers.

        `counts` is int64[tensors, workers], and says how many are for whom.
        """
        counts = tf.ensure_shape(tf.cast(counts, tf.int64), [len(tensors), self.size])
        with self.own_errors():
            return self._gathered(*self._all_to_all(_listed(tensors), counts, label), tensors)

    def _gathered(self, results: Tensors, rows: tf.Tensor, tensors: Tensors) -> Gathered:
        if not tf.executing_eagerly():
            rows.set_shape([len(tensors), self.size])
            for result, tensor in zip(results, tensors, strict=True):
                result.set_shape(any_rows(tensor.shape))
        return Gathered(list(results), rows)

    def broadcast(self, tensors: Tensors, *, root: int = 0, label: str = "") -> list[tf.Tensor]:
        """Worker `root`'s tensors. The others pass tensors of the same shapes."""
        if not 0 <= root < self.size:
            raise ValueError(f"There is no worker {root} among {self.size} to broadcast from.")
        with self.own_errors():
            return _shaped(self._broadcast(_listed(tensors), root, label), tensors)

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        """Sums a few of Python's integers, at once."""
        own = tf.constant(np.array(numbers, np.int64))
        return list(self.all_reduce([own], label=label)[0].numpy().tolist())

    def barrier(self, label: str = "barrier") -> tf.Tensor:
        """Waits for all workers. In a session's graph, run the result."""
        return self.all_reduce([tf.constant([], tf.int32)], label=label)[0]

    @contextlib.contextmanager
    def own_errors(self) -> Iterator[None]:
        """Raises the failure of a round inside as our error, not as TensorFlow's."""
        try:
            yield
        except tf.errors.OpError:
            if failure := self.failure():
                raise failure from None
            raise
        except RuntimeError:
            # So TensorFlow reports a KeyboardInterrupt that came while it built its own error.
            failure = self.failure()
            if type(failure) is CrossDevError and " was interrupted in " in str(failure):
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
        """For an engine that has nothing better: every worker gets all, and keeps its own."""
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
        self, crossing: Crossing, tensors: list[tf.Tensor], divisor: int, label: str
    ) -> Tensors:
        return crossing(self, tensors, divisor=divisor, label=label)

    def _all_reduce_narrow(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._all_reduce(tensors, divisor, label)

    # An engine that never waits has nothing to do in the rest.

    def failure(self) -> CrossDevError | None:
        """Why rounds fail, if they do."""
        return None

    def abort(self, error: CrossDevError) -> None:  # noqa: B027
        """Fails the round in progress and all later ones. Any thread may call it."""

    def set_timeout(self, seconds: float) -> None:  # noqa: B027
        """How long a round waits for a worker that is alive, if the engine itself can tell."""

    def use_gpu(self, device: str) -> None:  # noqa: B027
        """Says that this worker's sums are best made on that device, if the engine can."""

    def progress(self) -> Progress:
        """Any thread may call it."""
        return Progress(waited=[0.0] * self.size)

    def stats(self) -> dict[str, Any]:
        progress = self.progress()
        return {
            "rounds": progress.rounds,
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
        raise ValueError(f"A round takes 1 to {MAX_TENSORS} tensors, not {len(tensors)}.")
    return list(tensors)


def _shaped(results: Tensors, like: Tensors) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        for result, tensor in zip(results, like, strict=True):
            result.set_shape(tensor.shape)
    return list(results)
