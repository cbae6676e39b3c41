"""Divides a Python sequence of batches, such as a `PyDataset`: each worker loads every Nth."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import errors
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.divided import arrays
from tf_crossdev.data.feed_iterator import FeedIterator
from tf_crossdev.data.sources import DividedSource, Part
from tf_crossdev.data.tf_data import autotuning
from tf_crossdev.errors import MismatchError

_MAX_BYTES_TO_COMPARE = 64 << 20


class DividedSequence(DividedSource):
    is_round_robin = True

    def __init__(self, sequence: Any, own: tf.data.Dataset, setting: InputConfig) -> None:
        """`own` yields this worker's batches. `sequence.num_batches` is None if they never end."""
        super().__init__(own.element_spec, setting)
        self._sequence, self._own = sequence, autotuning.for_worker(own, setting.cpus)

    def feeds(self, group: int, period: int | None, skip: int) -> FeedIterator:
        return FeedIterator(self, itertools.islice(self._parts(), skip, None), group, period, skip)

    def _parts(self) -> Iterator[Part]:
        count, own, idle = self._sequence.num_batches, iter(self._own), self._empty()
        rank, size = self.comm.rank, self.comm.size
        for first in itertools.count(0, size) if count is None else range(0, count, size):
            turns = size if count is None else min(size, count - first)
            try:  # All workers load at the same time.
                loaded = Part(next(own), is_whole=1) if rank < turns else idle
            except tf.errors.OpError:
                yield from [idle] * rank  # The error is for the step that needs this batch.
                raise
            yield from (loaded if turn == rank else idle for turn in range(turns))

    def require_same_order(self) -> None:
        """Compares the sequence's lists and arrays, such as one of shuffled indices."""
        own = {
            name: (int(by_row.sum()), checksums.of_array(by_row))
            for name, value in vars(self._sequence).items()
            if (by_row := row_checksums(value)) is not None
        }
        chief, *others = any_tensor.share(self.comm, own, "comparing the order of a PyDataset")
        for name, (contents, order) in chief.items():
            if any(name in x and x[name][0] == contents and x[name][1] != order for x in others):
                raise MismatchError(
                    f"The workers have shuffled {type(self._sequence).__name__}.{name} "
                    "differently, so dividing it would use some examples twice and others never. "
                    "Seed the shuffle alike on all, with a generator that nothing else draws from; "
                    "or leave out divide_input=True."
                )

    def require_same_first(self, first: Any, load_again: Callable[[], Any]) -> None:
        """Compares the lengths, and the first batches unless loading draws random numbers."""
        own = self._sequence.num_batches, checksums.of_batch(first)
        by_rank = any_tensor.share(self.comm, own, "comparing the first batch of a PyDataset")
        if any(theirs != by_rank[0] for theirs in by_rank):
            varies = checksums.of_batch(load_again()) != own[1]
            is_random = self.comm.count([varies], "checking whether a PyDataset is random")[0]
            errors.require_same(self.comm, own[0] if is_random else own)


def row_checksums(value: Any) -> np.ndarray | None:
    """Returns a checksum for each row of a list or a small array, and None for anything else."""
    if hasattr(value, "iloc"):  # A table of pandas.
        value = value.index.to_numpy()
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        value = np.array([checksums.of_bytes(repr(x).encode()) for x in value if _is_plain(x)])
    if not isinstance(value, np.ndarray) or not (value.ndim and value.size):
        return None
    if value.nbytes > _MAX_BYTES_TO_COMPARE or arrays.is_mapped(value):
        return None
    return checksums.of_rows(np.ascontiguousarray(value).reshape(len(value), -1).view(np.uint8))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | bytes | int | float | np.generic | os.PathLike)
