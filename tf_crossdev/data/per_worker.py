"""Data of which each worker has its own part: what `strategy.per_worker` returns."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import distributing
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.datasets import DistributedDataset, DistributedIterator
from tf_crossdev.data.sources import WorkerBatchSource
from tf_crossdev.errors import MismatchError

_ARRAYS_HAVE_NO_BATCHES = (
    "Arrays have no batches to iterate over. Pass strategy.per_worker(batch) to the step, or make "
    "a dataset: strategy.per_worker(tf.data.Dataset.from_tensor_slices(arrays).batch(32))."
)


class PerWorker:
    """This worker's own part of the data. A step's global batch joins the workers' batches.

    Iterating over it is a collective, which goes on until all workers have run out.
    """

    def __init__(self, data: Any, strategy: Any) -> None:
        if isinstance(data, PerWorker | tf.distribute.DistributedDataset):
            raise TypeError("This data is distributed already. Give per_worker the plain data.")
        if not (_are_arrays(data) or isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(
                "per_worker takes a dataset, a generator, a PyDataset or arrays, not "
                f"{type(data).__name__}." + " Call it first." * callable(data)
            )
        self.data, self.strategy = data, strategy

    @_tf.unconverted
    def __iter__(self) -> Iterator[Any]:
        setting = self.strategy.extended.input
        if isinstance(self.data, tf.data.Dataset):
            return iter(distributed(self.data, setting))
        if _are_arrays(self.data) and not isinstance(self.data, list):
            raise TypeError(_ARRAYS_HAVE_NO_BATCHES)
        return _shared_out(_batches_of(self.data), setting)

    def one_batch(self) -> Any:
        """Returns its arrays as this worker's part of one global batch."""
        if not _are_arrays(self.data):
            raise TypeError(
                "A step takes one batch. Iterate over strategy.per_worker(data), and pass it each."
            )
        return next(_shared_out(iter([self.data]), self.strategy.extended.input))


def distributed(dataset: tf.data.Dataset | None, setting: InputConfig) -> DistributedDataset:
    """Distributes a dataset of this worker's batches. A worker that has no data may pass None."""
    dataset = None if dataset is None else distributing.without_optionals(dataset)
    spec = _own_or_others(None if dataset is None else dataset.element_spec, setting)
    if dataset is None:
        dataset = tf.data.Dataset.from_tensors(rows.empty_batch(spec)).take(0)
    return distributing.from_per_worker(dataset, setting, WorkerBatchSource)


def longest(count: int | None, setting: InputConfig) -> int | None:
    """Returns the most batches that a worker has, or None if one does not know its number."""
    counts = any_tensor.share(setting.comm, count and int(count), "counting the workers' batches")
    return None if None in counts else max(counts)


def _own_or_others(spec: Any, setting: InputConfig) -> Any:
    """A worker without data learns from another what an empty batch looks like."""
    own = None if spec is None else _tf.encode_structure(spec).hex()
    texts = any_tensor.share(setting.comm, own, "the form of the workers' own batches")
    specs = {
        r: _tf.decode_structure(bytes.fromhex(x)) for r, x in enumerate(texts) if x is not None
    }
    if not specs:
        raise ValueError("No worker has any data.")
    (first, expected), *others = specs.items()
    for rank, theirs in others:
        if _outline(theirs) != _outline(expected):
            raise MismatchError(
                f"The workers' own batches are not of one form: worker {first} has {expected}, "
                f"and worker {rank} has {theirs}."
            )
    return expected if spec is None else spec


def _outline(spec: Any) -> Any:
    kinds = [(type(x), x.dtype, x.shape.rank) for x in rows.specs_of(spec)]
    return rows.paths_of(spec), kinds


def _shared_out(batches: Iterator[Any], setting: InputConfig) -> Iterator[Any]:
    elements = (tf.nest.map_structure(_as_tensor, batch) for batch in batches)
    first = list(itertools.islice(elements, 1))
    own = tf.nest.map_structure(_tf.spec_of, first[0]) if first else None
    source = WorkerBatchSource(_own_or_others(own, setting), setting, None)
    return DistributedIterator(itertools.chain(first, elements), source)


def _as_tensor(leaf: Any) -> Any:
    """Returns a new object also for a tensor, since it will be marked."""
    return None if leaf is None else tf.identity(leaf)


def _batches_of(data: Any) -> Iterator[Any]:
    """Yields one pass over an iterable. A `PyDataset` is told of it, as in `fit`."""
    if not hasattr(data, "on_epoch_end"):
        yield from data
        return
    begin: Callable[[], None] = getattr(data, "on_epoch_begin", lambda: None)
    begin()
    count = data.num_batches if hasattr(data, "num_batches") else len(data)
    yield from map(data.__getitem__, itertools.count() if count is None else range(count))
    data.on_epoch_end()


def _are_arrays(data: Any) -> bool:
    def is_array(leaf: Any) -> bool:
        return (
            leaf is None or rows.is_tensor(leaf) or hasattr(leaf, "__array__") or np.isscalar(leaf)
        )

    return (
        data is not None and not isinstance(data, str) and all(map(is_array, tf.nest.flatten(data)))
    )
