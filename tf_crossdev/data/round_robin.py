"""A sequence of batches in Python, of which each worker loads every Nth."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import arrays, autotuning, failures
from tf_crossdev.data.feeds import Feeds, PartFeeds
from tf_crossdev.data.parts import Facts, Part, PartReader
from tf_crossdev.data.setting import Setting
from tf_crossdev.errors import MismatchError

_MOST_BYTES_TO_COMPARE = 64 << 20


class Turns(PartReader):
    by_turns = True

    def __init__(
        self, own: tf.data.Dataset, count: Callable[[], int | None], setting: Setting
    ) -> None:
        """`own` yields this worker's batches, and `count()` is the number of all, if they end."""
        super().__init__(own.element_spec, setting)
        self._own, self._count = autotuning.for_worker(own, setting), count
        self._idle = self.nothing()

    def feeds(self, group: int, period: int | None, skip: int) -> Feeds:
        return PartFeeds(self, itertools.islice(self._parts(), skip, None), group, period, skip)

    def _parts(self) -> Iterator[Part]:
        count, own, (rank, size) = self._count(), iter(self._own), (self.comm.rank, self.comm.size)
        for first in itertools.count(0, size) if count is None else range(0, count, size):
            left = size if count is None else min(size, count - first)
            made = self._load(own) if rank < left else None  # All load at the same time.
            yield from (made if made and i == rank else self._idle for i in range(left))

    def _load(self, own: Iterator[Any]) -> Part:
        try:
            return Part(Facts(0, 0, False, True, False), next(own), None)
        except tf.errors.OpError as error:
            return self._idle._replace(numbers=Facts(0, 0, False, True, True), raw=error)

    def whole_from(self, part: Part) -> Part:
        raise AssertionError("Parts without a digest cannot differ.")

    def require_same_order(self, owner: Any) -> None:
        """Of the lists and arrays among `owner`'s attributes, such as one of shuffled indices."""
        columns = {name: row_digests(value) for name, value in vars(owner).items()}
        own = {
            name: (int(column.sum()), checksums.of_array(column))
            for name, column in columns.items()
            if column is not None
        }
        chiefs, *others = any_tensor.share(self.comm, own, "the order of a sequence")
        for name, (contents, order) in chiefs.items():
            if any(name in x and x[name][0] == contents and x[name][1] != order for x in others):
                raise MismatchError(
                    f"The workers have shuffled {type(owner).__name__}.{name} differently, so "
                    "dividing it would use some examples twice and others never. Seed the shuffle "
                    "alike on all, with a generator that nothing else draws from; or leave out "
                    "divide_input=True."
                )

    def require_same_first(self, load: Callable[[], Any], first: Any) -> None:
        """Unless `load` draws random numbers, which a second call shows."""
        own = self._count(), checksums.of_batch(first)
        everyones = any_tensor.share(self.comm, own, "a new dataset")
        if any(theirs != everyones[0] for theirs in everyones):
            varies = checksums.of_batch(load()) != own[1]
            is_random = self.comm.count([varies], "whether a batch varies")[0]
            failures.require_same(self.comm, own[0] if is_random else own, "a new dataset")


def row_digests(value: Any) -> np.ndarray | None:
    if hasattr(value, "iloc"):  # A table of pandas.
        value = value.index.to_numpy()
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        value = np.array([checksums.of_bytes(repr(x).encode()) for x in value if _is_plain(x)])
    if not isinstance(value, np.ndarray) or not (value.ndim and value.size):
        return None
    if value.nbytes > _MOST_BYTES_TO_COMPARE or arrays.is_mapped(value):
        return None
    return checksums.of_rows(np.ascontiguousarray(value).reshape(len(value), -1).view(np.uint8))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | bytes | int | float | np.generic | os.PathLike)
