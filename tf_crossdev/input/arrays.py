"""NumPy arrays, of which a worker copies only its own rows."""

import itertools
import mmap
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev.input import autotuning, failures
from tf_crossdev.input.feeds import Feeds, PartFeeds
from tf_crossdev.input.parts import Facts, Part, PartReader
from tf_crossdev.input.setting import Setting
from tf_crossdev.transforms import digests

_BATCHES_AT_A_TIME = 128
_BYTES_AT_A_TIME = 16 << 20
_SAMPLES_OF_A_FILE = 8


class Column(NamedTuple):
    array: np.ndarray
    dtype: Any  # Of its batches.


class DividedArrays(PartReader):
    def __init__(
        self, structure: Any, columns: list[Column | None], order: tf.data.Dataset, setting: Setting
    ) -> None:
        """`columns` are the leaves of `structure`, and `order` yields each batch's row numbers."""
        self._structure, self._columns = structure, columns
        padded = order.padded_batch(_BATCHES_AT_A_TIME, [None], np.int64(-1))
        self._order = autotuning.for_worker(padded, setting)
        batch = order.element_spec.shape
        specs = [x and tf.TensorSpec(batch + x.array.shape[1:], x.dtype) for x in columns]
        super().__init__(tf.nest.pack_sequence_as(structure, specs), setting)
        if self.comm.size > 1:
            summary = [x and (x.array.shape, _digest(x)) for x in columns]
            failures.require_same(self.comm, summary, "a new dataset")

    def feeds(self, group: int, period: int | None, skip: int) -> Feeds:
        padded = (places for batches in self._order for places in batches.numpy())
        parts = map(self._part, itertools.islice(padded, skip, None))
        return PartFeeds(self, parts, group, period, skip)

    def _part(self, padded: np.ndarray) -> Part:
        places = padded if padded[-1] >= 0 else padded[padded >= 0]
        total = len(places)
        is_cut = total >= self.setting.replicas > len(self.devices)
        own = places[slice(*self.setting.own_rows(total))] if is_cut else places
        facts = Facts(zlib.crc32(places.data) << 16, total, is_cut, not is_cut, False)
        return Part(facts, self._rows(own), places)

    def _rows(self, places: np.ndarray) -> Any:
        tensors = [x and tf.constant(np.asarray(x.array[places], x.dtype)) for x in self._columns]
        return tf.nest.pack_sequence_as(self._structure, tensors)

    def whole_from(self, part: Part) -> Part:
        return part._replace(batch=self._rows(part.raw))


def is_mapped(array: Any) -> bool:
    """Whether its memory is a file's, which it would cost much to read whole."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def _digest(column: Column) -> int:
    array = column.array
    if is_mapped(array):
        array = array[:: -(-len(array) // _SAMPLES_OF_A_FILE)]
    step = max(1, _BYTES_AT_A_TIME // max(1, array[:1].nbytes))
    pieces = (np.asarray(array[i : i + step], column.dtype) for i in range(0, len(array), step))
    return digests.of_array([digests.of_tensor(piece) for piece in pieces])
