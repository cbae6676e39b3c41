"""Takes the arguments of a call apart as `tf.function` does: into tensors, and what is traced."""

import inspect
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.data import shares
from tf_crossdev.data.per_worker import PerWorker
from tf_crossdev.errors import CrossDevError

_PRIMITIVES = bool, bytes, float, int, str, type(None)
_READERS = (
    tf.data.Dataset,
    tf.data.Iterator,
    tf.distribute.DistributedDataset,
    tf.distribute.DistributedIterator,
)
TAKES_BATCHES = (
    "The step of a strategy.function cannot read a dataset or an iterator. Iterate in Python, and "
    "pass it each batch."
)


class _Slot:
    """Stands for a tensor, or for a composite one that is passed as its parts."""

    def __init__(self, spec: tf.TypeSpec | None = None) -> None:
        self.spec = spec


class _Reference(weakref.ref[Any]):
    """Stands for an object that counts by its identity, such as a model."""


class Skeleton(NamedTuple):
    """The arguments without their tensors."""

    structure: Any
    leaves: list[Any]

    def filled(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)

        def of_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf() if isinstance(leaf, _Reference) else leaf
            if leaf.spec is None:
                return next(remaining)
            return _tf.with_tensors(leaf.spec, [next(remaining) for _ in _tf.tensors_in(leaf.spec)])

        return tf.nest.pack_sequence_as(self.structure, list(map(of_leaf, self.leaves)))


class Arguments:
    """One call's `tensors`, and a `key` that is equal for the calls that can share traces."""

    def __init__(self, bound: inspect.BoundArguments, signature: Sequence[Any] | None) -> None:
        args = bound.args
        if signature is not None:
            args = *map(_converted, args, signature), *args[len(signature) :]
        given = tf.nest.map_structure(_with_own_batch, (args, bound.kwargs))
        self.tensors: list[Any] = []
        leaves = [_weakly(self._without_tensors(leaf)) for leaf in tf.nest.flatten(given)]
        self.objects = [leaf() for leaf in leaves if isinstance(leaf, _Reference)]
        self.skeleton = Skeleton(tf.nest.map_structure(lambda _: None, given), leaves)
        self.key = rows.paths_of(given), repr(self.skeleton.structure), *map(_key_of, leaves)
        # What the workers can compare of the rest.
        self.text = repr([x for x in leaves if isinstance(x, _PRIMITIVES)])

    def _without_tensors(self, leaf: Any) -> Any:
        if isinstance(leaf, _READERS):
            raise CrossDevError(TAKES_BATCHES)
        if isinstance(leaf, tf.distribute.DistributedValues | tf.Variable):
            if isinstance(leaf, _tf.PerReplica) and not shares.is_marked(leaf):
                raise CrossDevError(
                    "strategy.function takes whole tensors, or the batches of a distributed "
                    "dataset. Values for each replica belong to strategy.run."
                )
            if not shares.is_marked(leaf):
                return leaf
        elif isinstance(leaf, tf.IndexedSlices | tf.experimental.ExtensionType):
            self.tensors += _tf.tensors_in(leaf)
            return _Slot(tf.type_spec_from_value(leaf))
        elif not rows.is_tensor(leaf):
            # Keras's variables have `assign`, and are passed as they are.
            if not hasattr(leaf, "__array__") or hasattr(leaf, "assign") or isinstance(leaf, str):
                return leaf
            leaf = tf.constant(leaf.__array__())
        self.tensors.append(leaf)
        return _Slot()


def _with_own_batch(leaf: Any) -> Any:
    return leaf.one_batch() if isinstance(leaf, PerWorker) else leaf


def _converted(value: Any, spec: Any) -> Any:
    """Makes tensors of Python's numbers and lists, and of arrays, where a signature says so."""

    def one(own: Any, leaf: Any) -> Any:
        is_kept = shares.is_marked(leaf) or isinstance(leaf, PerWorker)
        if is_kept or not isinstance(own, tf.TensorSpec):
            return leaf
        return tf.ensure_shape(tf.convert_to_tensor(leaf, own.dtype), own.shape)

    return (
        value if isinstance(value, PerWorker) else _tf.map_structure_up_to(spec, one, spec, value)
    )


def _counts_by_value(leaf: Any) -> bool:
    has_hash = isinstance(leaf, Hashable) and not hasattr(leaf, "__array__")
    return has_hash and type(leaf).__hash__ is not object.__hash__


def _weakly(leaf: Any) -> Any:
    is_kept = isinstance(leaf, _Slot) or _counts_by_value(leaf) or not type(leaf).__weakrefoffset__
    return leaf if is_kept else _Reference(leaf)


def _key_of(leaf: Any) -> Any:
    if isinstance(leaf, _Slot):
        return _Slot, leaf.spec
    if isinstance(leaf, _Reference):
        return _Reference, id(leaf())
    if isinstance(leaf, _PRIMITIVES):
        return leaf if leaf == leaf else (float, "nan")
    return type(leaf), leaf if _counts_by_value(leaf) else id(leaf)
