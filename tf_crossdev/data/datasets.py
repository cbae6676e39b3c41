"""Distributed datasets and their iterators, for eager loops and inside `tf.function`."""

import collections
import itertools
import json
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.rows import any_rows_spec
from tf_crossdev.data import autotuning
from tf_crossdev.data.aligning import Aligned
from tf_crossdev.data.batches import GlobalReader, PerWorkerReader, Reader, Shares, after
from tf_crossdev.data.feeds import Feeds, GlobalFeeds, PartFeeds, PerWorkerFeeds
from tf_crossdev.data.parts import PartReader
from tf_crossdev.data.read_ahead import ReadAhead
from tf_crossdev.data.setting import plain_variable
from tf_crossdev.data.shuffles import Counts
from tf_crossdev.data.stages import Stage, is_symbolic


class Stream(NamedTuple):
    reader: Reader
    head: tf.data.Dataset  # What every worker goes through.
    aligned: Aligned | None = None
    cores: int | None = None  # That the default length of an interleave's cycle goes by.
    reads_ahead: bool = False  # Whether feeds do, in place of a `prefetch`.


class DistributedDataset(tf.distribute.DistributedDataset):
    def __init__(
        self, stream: Stream, cardinality: int, remake: Callable[[Any], Stream] | None = None
    ) -> None:
        """`remake` gives the stream in an earlier `order()`."""
        self._stream, self._cardinality, self._remake = stream, cardinality, remake
        self._counters: list[tf.Variable] = []  # Of its iterators' steps, in the order made.
        self._from_start: tf.data.Dataset | None = None

    @_tf.unconverted
    def __iter__(self) -> "DistributedIterator":
        reader, aligned = self._stream.reader, self._stream.aligned
        if not tf.executing_eagerly():
            return DistributedIterator(iter(self._elements(0)), reader)
        counts = aligned.shuffles.counts() if aligned else []
        self._counters.append(plain_variable(tf.int64))
        return _Resumable(iter(self._elements(0)), reader, self, counts)

    def _elements(self, skip: int) -> tf.data.Dataset:
        reader, head = self._stream.reader, self._stream.head
        if skip or is_symbolic(head):
            return self._for_worker(reader.elements(head, skip))
        # One object for all passes: the shuffle in a `choose_from_datasets` counts them there.
        if self._from_start is None:
            with tf.init_scope():
                self._from_start = self._for_worker(reader.elements(head, 0))
        return self._from_start

    def _for_worker(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        stream = self._stream
        return (
            dataset if stream.reads_ahead else autotuning.for_worker(dataset, stream.reader.setting)
        )

    def feeds(self, group: int, period: int | None, skip: int) -> Feeds:
        """One pass but for `skip` steps, for a loop that looks after the replicas itself."""
        reader = self._stream.reader
        reader.setting.require_usable()
        kind = GlobalFeeds if isinstance(reader, GlobalReader) else PerWorkerFeeds
        chosen = PartFeeds if isinstance(reader, PartReader) else kind
        elements = iter(self._elements(skip))
        ahead = ReadAhead(elements, period, skip) if self._stream.reads_ahead else elements
        return chosen(reader, ahead, group, period, skip)

    @property
    def aligned(self) -> Aligned | None:
        """None for per-worker data, and for a pipeline that cannot be taken apart."""
        return self._stream.aligned

    def order(self) -> Any:
        return self._stream.aligned and self._stream.aligned.order() | {"cores": self._stream.cores}

    def follow(self, order: Any) -> None:
        if order and self._remake:
            self._stream, self._from_start = self._remake(order), None

    def pass_over(self, steps: int) -> None:
        """Leaves the pipeline as a pass of so many steps would. A shuffle counts its passes."""
        head, aligned = self._stream.head, self._stream.aligned
        top = aligned.top if aligned else None if is_symbolic(head) else Stage(head)
        remembers = top is None or top.remembers_passes()
        reader = self._stream.reader
        each = len(reader.devices) if isinstance(reader, PerWorkerReader) else 1
        beyond = not self._stream.reads_ahead
        count = steps * each + beyond if remembers and steps else min(steps, 1)
        head = self._for_worker(head)
        collections.deque(itertools.islice(iter(head), count), 0)

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._stream.reader)

    @property
    def cardinality(self) -> int:
        return self._cardinality

    @_tf.unconverted
    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """What AutoGraph makes of `for batch in dataset`."""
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
    """Each step is a round, so all workers reach the end together."""

    def __init__(self, iterator: tf.data.Iterator, reader: Reader, counter: Any = None) -> None:
        """`counter` is the handle of a variable that counts the steps."""
        self._iterator, self._reader, self._counter = iterator, reader, counter

    def _read(self) -> Shares:
        self._reader.setting.require_usable()
        shares = self._reader.read(self._iterator)
        if self._counter is not None:
            step = tf.cast(shares.exists, tf.int64)
            tf.raw_ops.AssignAddVariableOp(resource=self._counter, value=step)
        return shares

    def __iter__(self) -> "DistributedIterator":
        return self

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._reader)

    @_tf.unconverted
    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @_tf.unconverted
    def get_next(self) -> Any:
        shares = self._read()
        if tf.executing_eagerly():
            if not shares.exists:
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            return self._reader.per_replica(shares)
        # No other op can raise OutOfRangeError than an iterator that has nothing left.
        checked = iter(tf.data.Dataset.range(tf.cast(shares.exists, tf.int64))).get_next()
        return after([checked], self._reader.per_replica(shares))

    @_tf.unconverted
    def get_next_as_optional(self) -> tf.experimental.Optional:
        shares = self._read()
        optional = tf.cond(
            shares.exists,
            lambda: tf.experimental.Optional.from_value(self._reader.per_replica(shares)),
            lambda: tf.experimental.Optional.empty(self.element_spec),
        )
        optional._element_spec = self.element_spec  # A loop variable must keep its type.
        return optional

    @property
    def _type_spec(self) -> "_IteratorSpec":
        _IteratorSpec.readers[id(self._reader)] = self._reader
        spec = tf.type_spec_from_value(self._iterator)
        return _IteratorSpec(spec, id(self._reader), self._counter is not None)


class _Resumable(DistributedIterator, _tf.Trackable):
    """In a checkpoint it is its place in the data, which is the same on any number of workers."""

    def __init__(
        self,
        iterator: tf.data.Iterator,
        reader: Reader,
        dataset: DistributedDataset,
        counts: Counts,
    ) -> None:
        """It is the dataset's latest. `counts` are those of its shuffles before it."""
        self._dataset, self._counts = dataset, counts
        self._index, self._steps = len(dataset._counters) - 1, dataset._counters[-1]
        super().__init__(iterator, reader, self._steps.handle)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.init_scope():
            earlier = [int(counter) for counter in self._dataset._counters[: self._index]]
            order = self._dataset.order()
        order = order and order | {"tokens": None, "counts": self._counts}
        history = {"format": 1, "passes": earlier, "order": order}
        return {"HISTORY": tf.constant(json.dumps(history)), "STEPS": self._steps.read_value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        """All workers do it together. The iterator stays the one that functions have captured."""
        history = json.loads(restored_tensors["HISTORY"].numpy())
        dataset, steps = self._dataset, int(restored_tensors["STEPS"])
        dataset.follow(history["order"])
        dataset._counters = [*(tf.constant(count) for count in history["passes"]), self._steps]
        self._index = len(history["passes"])
        for count in history["passes"]:
            dataset.pass_over(count)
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
    # A spec may serialise only plain values, so it names its reader by a number.
    readers: ClassVar[weakref.WeakValueDictionary[int, Reader]] = weakref.WeakValueDictionary()

    def __init__(self, iterator_spec: tf.TypeSpec, reader_id: int, counts: bool) -> None:
        self._iterator_spec, self._reader = iterator_spec, self.readers[reader_id]
        self._counts = counts

    @property
    def value_type(self) -> type:
        return DistributedIterator

    @property
    def _component_specs(self) -> tuple[tf.TypeSpec, ...]:
        return (self._iterator_spec, *[tf.TensorSpec([], tf.resource)] * self._counts)

    def _serialize(self) -> tuple[tf.TypeSpec, int, bool]:
        return self._iterator_spec, id(self._reader), self._counts

    def _to_components(self, value: DistributedIterator) -> tuple[Any, ...]:
        return (value._iterator, *[value._counter] * self._counts)

    def _from_components(self, components: tuple[Any, ...]) -> DistributedIterator:
        return DistributedIterator(components[0], self._reader, *components[1:])


def _element_spec(reader: Reader) -> Any:
    spec, count = any_rows_spec(reader.spec), len(reader.devices)
    if count == 1:
        return spec
    return tf.nest.map_structure(lambda leaf: _tf.PerReplicaSpec(*[leaf] * count), spec)
