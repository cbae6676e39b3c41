"""Distributed datasets and their iterators, for users' loops, eager or in a `tf.function`."""

import collections
import functools
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.compiler import primitives
from tf_crossdev.data import errors, shares
from tf_crossdev.data.config import plain_variable
from tf_crossdev.data.feed_iterator import FeedIterator, ReadAhead
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.sources import BatchSummary, Source, branch
from tf_crossdev.data.tf_data import autotuning
from tf_crossdev.data.tf_data.alignment import AlignedPipeline
from tf_crossdev.data.tf_data.stages import Dataset, Stage, is_symbolic
from tf_crossdev.errors import CrossDevError

EMPTY_SHARE = (
    "a replica of worker {} gets an empty share: a batch with no rows. TensorFlow's "
    "convolutions, pooling and CTC loss fail on that, or end the process. If yours do, batch with "
    "drop_remainder=True, and give every worker equally many batches."
)
_ROWS_ADVICE = ". Keep what has no row for each example outside of the dataset."


class PreparedInput(NamedTuple):
    source: Source
    head: Dataset  # The stages that every worker runs. They are all, unless the source is divided.
    aligned: AlignedPipeline | None = (
        None  # None for per-worker data, and for a dataset made in a graph.
    )


class DistributedDataset(tf.distribute.DistributedDataset):
    def __init__(
        self,
        prepare: Callable[[Any], PreparedInput],
        cardinality: int = tf.data.UNKNOWN_CARDINALITY,
        reads_ahead: bool = False,
    ) -> None:
        """`prepare` takes a saved `order()`, or None. `reads_ahead` stands in for a `prefetch`."""
        self._prepare, self._cardinality, self._reads_ahead = prepare, cardinality, reads_ahead
        self._source, self._head, self.aligned = prepare(None)
        self._step_counters: list[tf.Variable] = []  # One for each iterator, the oldest first.
        self._from_start: Dataset | None = None

    @_tf.unconverted
    def __iter__(self) -> "DistributedIterator":
        self._source.setting.shares.keep_even()
        if tf.executing_eagerly():
            return _CheckpointableIterator(self)
        return DistributedIterator(iter(self._elements(0)), self._source)

    def feeds(self, group: int, period: int | None, skip: int) -> FeedIterator:
        """Returns one pass over the data, without its first `skip` steps."""
        self._source.setting.require_usable()
        self._source.setting.shares.publish()
        elements = iter(self._elements(skip))
        if self._reads_ahead:
            elements = ReadAhead(elements, period, skip)
        return FeedIterator(self._source, elements, group, period, skip)

    def _elements(self, skip: int) -> Dataset:
        if skip or is_symbolic(self._head):
            return self._tuned(self._source.elements(self._head, skip))
        # One object for all passes: the shuffle in a `choose_from_datasets` counts them there.
        if self._from_start is None:
            with tf.init_scope():
                self._from_start = self._tuned(self._source.elements(self._head, 0))
        return self._from_start

    def _tuned(self, dataset: Dataset) -> Dataset:
        cpus = self._source.setting.cpus
        return dataset if self._reads_ahead else autotuning.for_worker(dataset, cpus)

    @property
    def source(self) -> Source:
        return self._source

    def order(self) -> Any:
        """Returns what decides the order of the examples, for a backup or a checkpoint."""
        return self.aligned and self.aligned.order()

    def restore_order(self, order: Any) -> None:
        if order:
            self._source, self._head, self.aligned = self._prepare(order)
            self._from_start = None

    def replay_pass(self, steps: int) -> None:
        """Leaves the pipeline as a pass of so many steps would. A shuffle counts its passes."""
        head = self._head
        top = self.aligned.top if self.aligned else None if is_symbolic(head) else Stage(head)
        count = min(steps, 1)
        if steps and (top is None or top.remembers_passes()):
            count = steps * self._source.elements_per_step + (not self._reads_ahead)
        collections.deque(itertools.islice(iter(self._tuned(head)), count), 0)

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._source)

    @property
    def cardinality(self) -> int:
        return self._cardinality

    @_tf.unconverted
    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """AutoGraph turns `for batch in dataset` into a call of this."""
        iterator = iter(self)

        def body(optional: tf.experimental.Optional, state: Any) -> tuple[Any, Any]:
            state = reduce_func(state, optional.get_value())
            return iterator.get_next_as_optional(), state

        return tf.while_loop(
            lambda optional, _: optional.has_value(),
            body,
            (iterator.get_next_as_optional(), initial_state),
            parallel_iterations=1,
        )[1]


class DistributedIterator(tf.distribute.DistributedIterator, _tf.CompositeTensor):
    """Each step is a collective, so all workers reach the end together."""

    def __init__(self, iterator: Any, source: Source, counter: Any = None) -> None:
        """`counter` is the handle of a variable that counts the steps."""
        self._iterator, self._source, self._counter = iterator, source, counter

    def __iter__(self) -> "DistributedIterator":
        return self

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._source)

    @_tf.unconverted
    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @_tf.unconverted
    def get_next(self) -> Any:
        if tf.executing_eagerly():
            return self._per_replica(self.next_feed())
        exists, feed = self._read()
        # No other op can raise OutOfRangeError than an iterator that has nothing left.
        with tf.control_dependencies([iter(Dataset.range(tf.cast(exists, tf.int64))).get_next()]):
            return self._per_replica(feed)

    @property
    def source(self) -> Source:
        return self._source

    def next_feed(self) -> Feed:
        """Returns the next step's input, eagerly, for a loop that runs the replicas itself."""
        exists, feed = self._read()
        if not exists:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return feed

    @_tf.unconverted
    def get_next_as_optional(self) -> tf.experimental.Optional:
        exists, feed = self._read()
        optional = branch(
            exists,
            lambda: tf.experimental.Optional.from_value(self._per_replica(feed)),
            lambda: tf.experimental.Optional.empty(self.element_spec),
        )
        optional._element_spec = self.element_spec  # A loop variable must keep its type.
        return optional

    def _read(self) -> tuple[Any, Feed]:
        """Returns whether there is another step, and its input."""
        source = self._source
        source.setting.require_usable()
        if primitives.is_tracing():
            raise CrossDevError(
                "A step that is written for one process cannot read a distributed dataset. "
                "Iterate in Python, and pass each batch to the step."
            )
        candidate = source.take(self._iterator)
        if tf.executing_eagerly():
            sums = source.comm.transact(lambda: source.summed(candidate))
        else:
            own = tf.stack([tf.cast(number, tf.int64) for number in source.summary_of(candidate)])
            sums = BatchSummary(*tf.unstack(source.comm.all_reduce([own], label=source.label)[0]))
        if self._counter is not None:
            step = tf.cast(sums.continues > 0, tf.int64)
            tf.raw_ops.AssignAddVariableOp(resource=self._counter, value=step)
        return source.resolve(candidate, sums)

    def _per_replica(self, feed: Feed) -> Any:
        """Returns each local replica's rows, after reporting what would break the user's code."""
        setting, batches, checks = self._source.setting, feed.batches, []
        if not setting.has_one_replica:
            setting.latest.note(feed.total)
        if not setting.has_one_replica and feed.is_global:
            checks.append(_require_equal_rows(batches[0]))
            local, count = self._own_rows(feed), len(setting.devices)
            batches = [rows.share_of(local, i, count) for i in range(count)]
        if not tf.executing_eagerly():  # `strategy.run` sees that by itself in eager batches.
            warn = functools.partial(self._source.warn_once, EMPTY_SHARE.format(setting.comm.rank))
            checks += [branch(rows.count_rows(x) == 0, warn, lambda: True) for x in batches]
        batches = rows.after([check for check in checks if check is not True], batches)
        value = batches[0]
        if len(batches) > 1:
            value = tf.nest.map_structure(lambda *parts: _tf.PerReplica(parts), *batches)
        if not setting.has_one_replica and tf.executing_eagerly():
            total = int(feed.total) if feed.is_global else None
            again = functools.partial(self._own_rows, feed) if setting.comm.is_elastic else None
            origin = shares.Origin(total, setting.replicas, setting.comm.generation, again)
            shares.mark(value, origin, self._source.padding)
        return value

    def _own_rows(self, feed: Feed) -> Any:
        feed, (*own, _) = feed.refitted(), self._source.setting.shares.own_rows(feed.total)
        (batch,) = feed.batches
        return branch(feed.is_sliced, lambda: batch, lambda: rows.slice_rows(batch, *own))

    @property
    def _type_spec(self) -> "_IteratorSpec":
        _IteratorSpec.sources[id(self._source)] = self._source
        spec = tf.type_spec_from_value(self._iterator)
        return _IteratorSpec(spec, id(self._source), self._counter is not None)


class _CheckpointableIterator(DistributedIterator, _tf.Trackable):
    """A checkpoint holds its position in the data, which is the same on any number of workers."""

    def __init__(self, dataset: DistributedDataset) -> None:
        self._dataset, self._steps = dataset, plain_variable(tf.int64)
        self._counts = dataset.aligned.shuffles.counts() if dataset.aligned else []  # Before it.
        self._index = len(dataset._step_counters)
        dataset._step_counters.append(self._steps)
        super().__init__(iter(dataset._elements(0)), dataset._source, self._steps.handle)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.init_scope():
            earlier = [int(counter) for counter in self._dataset._step_counters[: self._index]]
            order = self._dataset.order()
        order = order and order | {"tokens": None, "counts": self._counts}
        history = {"format": 1, "passes": earlier, "order": order}
        return {"HISTORY": tf.constant(json.dumps(history)), "STEPS": self._steps.read_value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        """All workers do it together. The iterator stays the one that functions have captured."""
        history = json.loads(restored_tensors["HISTORY"].numpy())
        dataset, steps = self._dataset, int(restored_tensors["STEPS"])
        dataset.restore_order(history["order"])
        dataset._step_counters = [*map(tf.constant, history["passes"]), self._steps]
        self._index = len(history["passes"])
        for count in history["passes"]:
            dataset.replay_pass(count)
        self._counts = (history["order"] or {}).get("counts", [])
        if dataset.aligned is not None:
            dataset.aligned.shuffles.set_counts(self._counts)
            self._counts = dataset.aligned.shuffles.counts()
        self._elements = dataset._elements(steps)  # Its Python functions must stay alive.
        tf.raw_ops.MakeIterator(
            dataset=self._elements._apply_debug_options()._variant_tensor,
            iterator=self._iterator._iterator_resource,
        )
        self._steps.assign(steps)


class _IteratorSpec(tf.TypeSpec):
    # A spec may serialise only plain values, so it names its source by a number.
    sources: ClassVar[weakref.WeakValueDictionary[int, Source]] = weakref.WeakValueDictionary()

    def __init__(self, iterator_spec: tf.TypeSpec, source_id: int, has_counter: bool) -> None:
        self._iterator_spec, self._source = iterator_spec, self.sources[source_id]
        self._has_counter = has_counter

    @property
    def value_type(self) -> type:
        return DistributedIterator

    @property
    def _component_specs(self) -> tuple[tf.TypeSpec, ...]:
        return (self._iterator_spec, *[tf.TensorSpec([], tf.resource)] * self._has_counter)

    def _serialize(self) -> tuple[tf.TypeSpec, int, bool]:
        return self._iterator_spec, id(self._source), self._has_counter

    def _to_components(self, value: DistributedIterator) -> tuple[Any, ...]:
        return (value._iterator, *[value._counter] * self._has_counter)

    def _from_components(self, components: tuple[Any, ...]) -> DistributedIterator:
        return DistributedIterator(components[0], self._source, *components[1:])


def _require_equal_rows(batch: Any) -> Any:
    """Returns the assertion in a graph, and True otherwise."""
    if not tf.executing_eagerly():
        message = errors.describe_unequal_rows(batch) + _ROWS_ADVICE
        return tf.Assert(rows.rows_agree(batch), [message])
    if not rows.rows_agree(batch):
        raise ValueError(errors.describe_unequal_rows(batch).numpy().decode() + _ROWS_ADVICE)
    return True


def _element_spec(source: Source) -> Any:
    spec, count = rows.spec_with_unknown_rows(source.spec), len(source.setting.devices)
    if count == 1:
        return spec
    return tf.nest.map_structure(lambda leaf: _tf.PerReplicaSpec(*[leaf] * count), spec)
