"""The replica context that code sees inside `strategy.run`, or inside a compiled step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import (
    DenseOrSparse,
    as_value,
    is_differentiable,
    with_gradient,
)
from tf_crossdev.comm import any_tensor
from tf_crossdev.cross_device.base import Parts, is_mean, require_gatherable
from tf_crossdev.cross_device.collective import own_rows
from tf_crossdev.cross_device.devices import copy_to


class DeferredCollectives(Protocol):
    """Collectives that have been put off, so that they can be merged."""

    def flush(self) -> None:
        """Makes them, since what follows may need their results."""


@dataclasses.dataclass
class RunNotes:
    """What the code in a call of `strategy.run` has done that must be checked afterwards."""

    assigned: dict[int, Any] = dataclasses.field(default_factory=dict)  # Weights, by id.
    assumes_even_shares: bool = False


def current_replica() -> "Replica | None":
    context = tf.distribute.get_replica_context()
    return context if isinstance(context, Replica) else None


def divided_replica() -> "Replica | None":
    """Returns the current replica if its code sees only its own rows."""
    replica = current_replica()
    return None if replica is None or replica.acts_for_all else replica


class Replica(tf.distribute.ReplicaContext):
    """A replica context that reaches all workers, also from within control flow."""

    def __init__(
        self,
        strategy: Any,
        local_id: int,
        thread: Any = None,
        notes: RunNotes | None = None,
        *,
        is_whole_step: bool = False,
    ) -> None:
        """`thread` is the context of TensorFlow's replica thread, if the worker has several.

        With `is_whole_step`, the code is written for one process, and gets the global batch.
        """
        self._extended = strategy.extended
        self._thread = thread
        self.local_id, self.notes = local_id, notes or RunNotes()
        self._graph = tf.compat.v1.get_default_graph()
        self.id = self._extended._get_replica_id_in_sync_group(local_id)
        self.is_whole_step = self.acts_for_all = is_whole_step
        self.deferred: DeferredCollectives | None = None
        super().__init__(strategy, self.id)

    def __enter__(self) -> None:
        super().__enter__()
        # Every worker traces a compiled step's summaries. The compiler keeps only worker 0's.
        is_compiled = self.is_whole_step and not tf.executing_eagerly()
        _tf.summary_state.is_recording_distribution_strategy = self.id == 0 or is_compiled

    @property
    def devices(self) -> tuple[str, ...]:
        return (self._extended.worker_devices[self.local_id],)

    @property
    def crosses_hosts(self) -> bool:
        """Whether its sums wait for a network."""
        return bool(self._extended.comm.crosses_hosts)

    @property
    def can_communicate(self) -> bool:
        """Whether a collective can stand here."""
        is_nested = self._thread is not None and self._graph is not tf.compat.v1.get_default_graph()
        return not (is_nested or _tf.is_compiling_or_exporting())

    @property
    def num_replicas_in_sync(self) -> int:
        return 1 if self.acts_for_all else int(self._extended.all_replicas)

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return tf.constant(0 if self.acts_for_all else self.id)

    @contextlib.contextmanager
    def acting_for_all(self) -> Iterator[None]:
        """Encloses code that gets the same, already combined, values on every replica.

        Inside, the replica seems to be the only one, and nothing is aggregated.
        """
        before, self.acts_for_all = self.acts_for_all, True
        try:
            yield
        finally:
            self.acts_for_all = before

    @_tf.unconverted
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        mean = is_mean(reduce_op)
        if self.acts_for_all:
            return value
        values = [as_value(leaf) for leaf in tf.nest.flatten(value)]
        return tf.nest.pack_sequence_as(value, self.differentiable_sum(values, mean=mean))

    @_tf.unconverted
    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        if self.acts_for_all:
            return value
        tensors = []
        for leaf in tf.nest.flatten(value):
            require_gatherable(leaf)
            tensor = leaf if rows.is_tensor(leaf) else tf.convert_to_tensor(leaf)
            tensors.append(rows.swap_with_first_axis(tensor, axis))
        joined = self.differentiable_gather(tensors, f"a gather along axis {axis}")
        return tf.nest.pack_sequence_as(value, [rows.swap_with_first_axis(x, axis) for x in joined])

    def sum(
        self, values: Sequence[DenseOrSparse], label: str, *, mean: bool = False, **options: Any
    ) -> list[DenseOrSparse]:
        """Sums over all replicas. `options` are those of `GroupOps._reduce_parts`."""
        devices = self._extended.worker_devices

        def combine(parts: list[Parts]) -> list[Parts]:
            targets = [devices] * len(parts)
            return self._extended.ops._reduce_parts(
                mean, parts, targets, label=label, differentiable=False, **options
            )

        return self.merge(values, combine)

    def gather(self, tensors: Sequence[Any], label: str) -> list[Any]:
        """Joins all replicas' rows, of dense, ragged and sparse tensors."""
        ops, device = self._extended.ops, self._extended.worker_devices[0]
        return self.merge(
            tensors,
            lambda parts: self._to_all(
                ops._gather_rows(parts, device, label, differentiable=False)
            ),
        )

    def from_first(self, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
        """Returns what the chief's first replica holds."""
        comm = self._extended.comm
        return self.merge(
            tensors,
            lambda parts: self._to_all(any_tensor.broadcast(comm, [x[0] for x in parts], label)),
        )

    def differentiable_sum(
        self,
        values: Sequence[DenseOrSparse],
        label: str = "",
        *,
        mean: bool = False,
        **options: Any,
    ) -> list[DenseOrSparse]:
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
        return results

    def differentiable_gather(self, tensors: Sequence[Any], label: str) -> list[Any]:
        """Gradients reach dense tensors and the values of ragged ones."""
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
            return [own_rows(x, counts[:, i], self.id) for i, x in pairs]

        outputs = [getattr(joined[i], "flat_values", joined[i]) for i in inputs]
        for i, x in zip(inputs, with_gradient(outputs, [*inputs.values()], backward), strict=True):
            joined[i] = x if isinstance(joined[i], tf.Tensor) else joined[i].with_flat_values(x)
        return joined

    def _sum_upstream(self, upstream: list[tf.Tensor], mean: bool) -> list[tf.Tensor]:
        return self.differentiable_sum(upstream, "the gradient of a reduction", mean=mean)

    def _to_all(self, results: Sequence[Any]) -> list[Parts]:
        devices = self._extended.worker_devices
        return [
            [copy_to(x, device) if isinstance(x, tf.Tensor) else x for device in devices]
            for x in results
        ]

    def merge(
        self,
        values: Sequence[Any],
        combine: Callable[[list[Parts]], list[Parts]],
    ) -> list[Any]:
        """Calls `combine` once for the worker, with each value's parts by local replica."""
        if not values:
            return []

        def on_all(_: Any, held: Any) -> _Opaque:
            by_replica = [box.content for box in getattr(held, "values", [held])]
            if len({len(own) for own in by_replica}) > 1:
                counts = [len(own) for own in by_replica]
                raise ValueError(f"This worker's replicas hold {counts} values; they must agree.")
            return _Opaque(combine([list(parts) for parts in zip(*by_replica, strict=True)]))

        if self._thread is None:
            self._flush()
            results = combine([[value] for value in values])
        else:
            results = self._merge_call(on_all, (_Opaque(values),), {}).content
        return [copies[self.local_id] for copies in results]

    def _flush(self) -> None:
        if self.deferred is not None:
            self.deferred.flush()

    def _merge_call(self, merge_fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._flush()
        if self._thread is not None:
            return self._thread._merge_call(merge_fn, args, kwargs)
        return _tf.distribute_utils.select_replica(0, super()._merge_call(merge_fn, args, kwargs))


class _Opaque:
    """Passes through a merge call without being taken apart by replica."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _numbers(value: DenseOrSparse) -> tf.Tensor:
    return value.values if isinstance(value, tf.IndexedSlices) else value


def _gradient_of(given: DenseOrSparse, total: DenseOrSparse, gradient: tf.Tensor) -> tf.Tensor:
    """Turns the gradient of the numbers in `total` into that of the numbers in `given`."""
    if not isinstance(given, tf.IndexedSlices):
        return gradient
    own = tf.cast(given.indices, tf.int64)
    if not isinstance(total, tf.IndexedSlices):
        return tf.gather(gradient, own)
    return tf.gather(gradient, tf.searchsorted(tf.cast(total.indices, tf.int64), own))
