"""Distributed datasets and their iterators, for eager loops and inside `tf.function`."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.strategy.batches import Feed, Reader
from tf_crossdev.transforms.rows import any_rows_spec


class DistributedDataset(tf.distribute.DistributedDataset):
    def __init__(self, dataset: tf.data.Dataset, reader: Reader, cardinality: int) -> None:
        self._dataset, self._reader, self._cardinality = dataset, reader, cardinality

    @_tf.unconverted
    def __iter__(self) -> "DistributedIterator":
        return DistributedIterator(iter(self._dataset), self._reader)

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._reader)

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

    def __init__(self, iterator: tf.data.Iterator, reader: Reader) -> None:
        self._iterator, self._reader = iterator, reader

    def __iter__(self) -> "DistributedIterator":
        return self

    @property
    def element_spec(self) -> Any:
        return _element_spec(self._reader)

    def next_feed(self) -> Feed:
        return self._reader.read(self._iterator)

    @_tf.unconverted
    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @_tf.unconverted
    def get_next(self) -> Any:
        feed = self.next_feed()
        if tf.executing_eagerly():
            if not feed.exists:
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            return feed.per_replica()
        # No other op can raise OutOfRangeError than an iterator that has nothing left.
        checked = iter(tf.data.Dataset.range(tf.cast(feed.exists, tf.int64))).get_next()
        with tf.control_dependencies([checked]):
            return tf.nest.map_structure(
                lambda x: x if x is None else tf.identity(x),
                feed.per_replica(),
                expand_composites=True,
            )

    @_tf.unconverted
    def get_next_as_optional(self) -> tf.experimental.Optional:
        feed = self.next_feed()
        optional = tf.cond(
            feed.exists,
            lambda: tf.experimental.Optional.from_value(feed.per_replica()),
            lambda: tf.experimental.Optional.empty(self.element_spec),
        )
        optional._element_spec = self.element_spec  # A loop variable must keep its type.
        return optional

    @property
    def _type_spec(self) -> "_IteratorSpec":
        _IteratorSpec.readers[id(self._reader)] = self._reader
        return _IteratorSpec(tf.type_spec_from_value(self._iterator), id(self._reader))


class _IteratorSpec(tf.TypeSpec):
    # A spec may serialise only plain values, so it names its reader by a number.
    readers: ClassVar[weakref.WeakValueDictionary[int, Reader]] = weakref.WeakValueDictionary()

    def __init__(self, iterator_spec: tf.TypeSpec, reader_id: int) -> None:
        self._iterator_spec, self._reader = iterator_spec, self.readers[reader_id]

    @property
    def value_type(self) -> type:
        return DistributedIterator

    @property
    def _component_specs(self) -> tuple[tf.TypeSpec]:
        return (self._iterator_spec,)

    def _serialize(self) -> tuple[tf.TypeSpec, int]:
        return self._iterator_spec, id(self._reader)

    def _to_components(self, value: DistributedIterator) -> tuple[tf.data.Iterator]:
        return (value._iterator,)

    def _from_components(self, components: tuple[tf.data.Iterator]) -> DistributedIterator:
        return DistributedIterator(components[0], self._reader)


def _element_spec(reader: Reader) -> Any:
    spec, count = any_rows_spec(reader.spec), len(reader.devices)
    if count == 1:
        return spec
    return tf.nest.map_structure(lambda leaf: _tf.PerReplicaSpec(*[leaf] * count), spec)
