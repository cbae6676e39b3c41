"""What code sees inside `strategy.run`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import (
    Value,
    as_value,
    is_differentiable,
    scaled,
    with_gradient,
)
from tf_crossdev.comm import any_tensor
from tf_crossdev.cross_device.base import Parts, is_mean, require_gatherable
from tf_crossdev.cross_device.collective import own_rows
from tf_crossdev.cross_device.devices import copy_to


class Step(Protocol):
    """A training loop that knows how the global batch was divided, and looks after its replica."""

    share: tf.Tensor  # This replica's part of the global batch, from 0 to 1.

    def meeting(self) -> AbstractContextManager[None]:
        """Encloses each point at which this replica waits for the others."""

    def note_common(self, values: Sequence[Any]) -> None:
        """These results are the same on all replicas."""


class Postponed(Protocol):
    """Rounds that have been put off, so that they can be joined."""

    def keep(self) -> None:
        """Makes them. What follows may need their results."""


def current_replica() -> "Replica | None":
    context = tf.distribute.get_replica_context()
    return context if isinstance(context, Replica) else None


class Replica(tf.distribute.ReplicaContext):
    """A replica context that reaches all workers, also from within control flow."""

    def __init__(self, strategy: Any, local_id: int, thread: Any = None) -> None:
        """`thread` is the context of TensorFlow's replica thread, if the worker has several."""
        self._extended = strategy.extended
        self._thread = thread
        self.local_id = local_id
        self.id = self._extended._get_replica_id_in_sync_group(local_id)
        self.position: Any = self.id  # Of its rows among the gathered ones.
        self.step: Step | None = None
        self.postponed: Postponed | None = None
        self.is_in_unison = False
        # It has no rows, and runs on another's only to keep in step. What it gives is left out.
        self.is_idle = False
        super().__init__(strategy, self.id)

    def __enter__(self) -> None:
        super().__enter__()
        _tf.summary_state.is_recording_distribution_strategy = self.id == 0  # Also in unison.

    @property
    def devices(self) -> tuple[str, ...]:
        return (self._extended.worker_devices[self.local_id],)

    @property
    def crosses_hosts(self) -> bool:
        """Whether its sums wait for a network."""
        return bool(self._extended.comm.crosses_hosts)

    @property
    def num_replicas_in_sync(self) -> int:
        return 1 if self.is_in_unison else int(self._extended.all_replicas)

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return tf.constant(0 if self.is_in_unison else self.id)

    @contextlib.contextmanager
    def in_unison(self) -> Iterator[None]:
        """For code that gets the same, already combined, values on every replica.

        Inside, a replica stands for all: it seems to be the only one, and nothing is aggregated.
        """
        before, self.is_in_unison = self.is_in_unison, True
        try:
            yield
        finally:
            self.is_in_unison = before

    @_tf.unconverted
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        mean = is_mean(reduce_op)
        if self.is_in_unison:
            return value
        values = [as_value(leaf) for leaf in tf.nest.flatten(value)]
        return tf.nest.pack_sequence_as(value, self.differentiable_sum(values, mean=mean))

    @_tf.unconverted
    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        if self.is_in_unison:
            return value
        tensors = []
        for leaf in tf.nest.flatten(value):
            require_gatherable(leaf)
            tensor = leaf if rows.is_tensor(leaf) else tf.convert_to_tensor(leaf)
            tensors.append(rows.swap_with_first_axis(tensor, axis))
        joined = self.differentiable_gather(tensors, f"axis {axis}")
        return tf.nest.pack_sequence_as(value, [rows.swap_with_first_axis(x, axis) for x in joined])

    def sum(
        self, values: Sequence[Value], label: str, *, mean: bool = False, **options: Any
    ) -> list[Value]:
        """Over all replicas. `options` are those of `GroupOps._reduce_parts`."""
        devices = self._extended.worker_devices

        def combine(parts: list[Parts]) -> list[Parts]:
            targets = [devices] * len(parts)
            return self._extended.ops._reduce_parts(
                mean, parts, targets, label=label, differentiable=False, **options
            )

        return self.meet(values, combine)

    def gather(self, tensors: Sequence[Any], label: str) -> list[Any]:
        """All replicas' rows, of dense, ragged and sparse tensors."""
        ops, device = self._extended.ops, self._extended.worker_devices[0]
        return self.meet(
            tensors,
            lambda parts: self._to_all(
                ops._gather_rows(parts, device, label, differentiable=False)
            ),
        )

    def from_first(self, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
        """What the chief's first replica holds."""
        comm = self._extended.comm
        return self.meet(
            tensors,
            lambda parts: self._to_all(any_tensor.broadcast(comm, [x[0] for x in parts], label)),
        )

    def counted(self, value: Value) -> Value:
        """What this replica adds to a sum."""
        return scaled(value, 0) if self.is_idle else value

    def differentiable_sum(
        self, values: Sequence[Value], label: str = "", *, mean: bool = False, **options: Any
    ) -> list[Value]:
        values = [self.counted(value) for value in values]
        sums = self.sum(values, label, mean=mean, **options)
        merged = options.get("merge_rows", self._extended.ops._merge_rows)

        def backward(places: list[int], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
            if not merged and any(isinstance(total, tf.IndexedSlices) for total in sums):
                raise NotImplementedError("The gradient of a sparse sum needs merge_rows=True.")
            totals = self._sum_upstream(upstream, mean)
            return [
                _gradient_of(values[i], sums[i], x) for i, x in zip(places, totals, strict=True)
            ]

        numbers = with_gradient(
            [_numbers(x) for x in sums], [_numbers(x) for x in values], backward
        )
        results = [
            tf.IndexedSlices(x, total.indices, total.dense_shape)
            if isinstance(total, tf.IndexedSlices)
            else x
            for x, total in zip(numbers, sums, strict=True)
        ]
        return self._common(results)

    def differentiable_gather(self, tensors: Sequence[Any], label: str) -> list[Any]:
        """Gradients reach dense tensors and the values of ragged ones."""
        tensors = rows.slice_rows(list(tensors), 0, 0) if self.is_idle else tensors
        inputs = {
            i: getattr(x, "flat_values", x)
            for i, x in enumerate(tensors)
            if not isinstance(x, tf.SparseTensor) and is_differentiable(x.dtype)
        }
        if not inputs:
            return self.gather(tensors, label)
        own_counts = tf.stack([tf.shape(x, tf.int64)[:1] for x in inputs.values()], 1)
        *joined, counts = self.gather([*tensors, own_counts], label)

        def backward(places: list[int], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
            totals = self._sum_upstream(upstream, False)
            pairs = zip(places, totals, strict=True)
            return [own_rows(x, counts[:, i], self.position) for i, x in pairs]

        outputs = [getattr(joined[i], "flat_values", joined[i]) for i in inputs]
        for i, x in zip(inputs, with_gradient(outputs, [*inputs.values()], backward), strict=True):
            joined[i] = x if isinstance(joined[i], tf.Tensor) else joined[i].with_flat_values(x)
        return self._common(joined)

    def _sum_upstream(self, upstream: list[tf.Tensor], mean: bool) -> list[tf.Tensor]:
        return self.differentiable_sum(upstream, "gradient of a reduction", mean=mean)

    def _to_all(self, results: Sequence[Any]) -> list[Parts]:
        devices = self._extended.worker_devices
        return [
            [copy_to(x, device) if isinstance(x, tf.Tensor) else x for device in devices]
            for x in results
        ]

    def _common(self, results: list[Any]) -> list[Any]:
        if self.step is not None:
            self.step.note_common(results)
        return results

    def meet(
        self,
        values: Sequence[Any],
        combine: Callable[[list[Parts]], list[Parts]],
        *,
        are_common: bool = True,
    ) -> list[Any]:
        """Calls `combine` once for the worker, with each value's parts by local replica."""
        if not values:
            return []

        def merge(_: Any, held: Any) -> _Opaque:
            by_replica = [box.content for box in getattr(held, "values", [held])]
            if len({len(own) for own in by_replica}) > 1:
                counts = [len(own) for own in by_replica]
                raise ValueError(f"This worker's replicas hold {counts} values; they must agree.")
            return _Opaque(combine([list(parts) for parts in zip(*by_replica, strict=True)]))

        if self._thread is None:
            with self._meeting():
                results = combine([[value] for value in values])
        else:
            results = self._merge_call(merge, (_Opaque(values),), {}).content
        own = [copies[self.local_id] for copies in results]
        return self._common(own) if are_common else own

    def _meeting(self) -> AbstractContextManager[None]:
        if self.postponed is not None:
            self.postponed.keep()
        return contextlib.nullcontext() if self.step is None else self.step.meeting()

    def _merge_call(self, merge_fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._meeting():
            if self._thread is not None:
                return self._thread._merge_call(merge_fn, args, kwargs)
            result = super()._merge_call(merge_fn, args, kwargs)
            return _tf.distribute_utils.select_replica(0, result)


class _Opaque:
    """Passes through a merge call without being taken apart by replica."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _numbers(value: Value) -> tf.Tensor:
    return value.values if isinstance(value, tf.IndexedSlices) else value


def _gradient_of(given: Value, total: Value, gradient: tf.Tensor) -> tf.Tensor:
    """From the gradient of the numbers in `total` to that of the numbers in `given`."""
    if not isinstance(given, tf.IndexedSlices):
        return gradient
    own = tf.cast(given.indices, tf.int64)
    if not isinstance(total, tf.IndexedSlices):
        return tf.gather(gradient, own)
    return tf.gather(gradient, tf.searchsorted(tf.cast(total.indices, tf.int64), own))
