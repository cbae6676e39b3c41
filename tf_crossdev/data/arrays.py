"""NumPy arrays, of which a worker copies only its own rows."""

import itertools
import mmap
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import autotuning, contents, failures
from tf_crossdev.data.feeds import Feeds, PartFeeds
from tf_crossdev.data.parts import Facts, Part, PartReader
from tf_crossdev.data.setting import Setting
from tf_crossdev.data.variation import Variation

_BATCHES_AT_A_TIME = 128
_BYTES_AT_A_TIME = 16 << 20
_SAMPLES_OF_A_FILE = 8
_MOST_BYTES_TO_COPY = 64 << 20
_CHANGED = (
    "an array was changed while a loop was reading it. Large arrays are not copied when the loop "
    "begins, as they are in one process. Pass a copy, or leave the array alone until the loop ends."
)


class Column(NamedTuple):
    array: np.ndarray
    dtype: Any  # Of its batches.


class DividedArrays(PartReader):
    def __init__(
        self, structure: Any, columns: list[Column | None], order: tf.data.Dataset, setting: Setting
    ) -> None:
        """`columns` are the leaves of `structure`, and `order` yields each batch's row numbers."""
        self._structure, self._columns = structure, [x and _copied_if_small(x) for x in columns]
        padded = order.padded_batch(_BATCHES_AT_A_TIME, [None], np.int64(-1))
        self._order = autotuning.for_worker(padded, setting)
        batch = order.element_spec.shape
        specs = [x and tf.TensorSpec(batch + x.array.shape[1:], x.dtype) for x in columns]
        # Once the arrays are found equal, only Keras's shuffle can make the batches differ.
        variation = Variation(setting.comm, True)
        super().__init__(tf.nest.pack_sequence_as(structure, specs), setting, variation)
        # One process copies the arrays at the start, and so is safe from later changes.
        self._watched = {
            i: _row_digests(x)
            for i, x in enumerate(columns)
            if x and x.array.nbytes > _MOST_BYTES_TO_COPY and not is_mapped(x.array)
        }
        if self.comm.size > 1:
            self._require_same()

    def _require_same(self) -> None:
        own = [x and _place_in_file(x.array) for x in self._columns]
        places = any_tensor.share(self.comm, own, "a new dataset")
        is_shared = self.setting.divide is True or all(x == places[0] for x in places)

        def digest(i: int, column: Column) -> int:
            if is_mapped(column.array) and is_shared and (own[i] or self.setting.divide is True):
                step = -(-len(column.array) // _SAMPLES_OF_A_FILE)
                column = column._replace(array=column.array[::step])
            return checksums.of_array(
                self._watched[i] if i in self._watched else _row_digests(column)
            )

        summary = [x and (x.array.shape, digest(i, x)) for i, x in enumerate(self._columns)]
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
        for i, before in self._watched.items():
            if not np.array_equal(checksums.of_rows(tensors[i]), before[places]):
                raise tf.errors.FailedPreconditionError(None, None, _CHANGED)
        return tf.nest.pack_sequence_as(self._structure, tensors)

    def whole_from(self, part: Part) -> Part:
        return part._replace(batch=self._rows(part.raw))


def is_mapped(array: Any) -> bool:
    """Whether its memory is a file's, which it would cost much to read whole."""
    return isinstance(_bases(array)[-1], mmap.mmap)


def _bases(array: Any) -> list[Any]:
    """Returns the array, what it is a view of, and so on."""
    found = [array]
    while isinstance(array, np.ndarray | memoryview):
        found.append(array := array.base if isinstance(array, np.ndarray) else array.obj)
    return found


def _place_in_file(array: np.ndarray) -> Any:
    """Returns what is equal for two views of the same bytes of one file; None if it is unknown."""
    whole = next((x for x in reversed(_bases(array)) if isinstance(x, np.memmap)), None)
    if whole is None or not whole.filename or whole.mode == "c":
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return (file := contents.identity(whole.filename)) and (file, start, array.strides)


def _copied_if_small(column: Column) -> Column:
    is_small = column.array.nbytes <= _MOST_BYTES_TO_COPY and not is_mapped(column.array)
    return column._replace(array=np.array(column.array, column.dtype)) if is_small else column


def _row_digests(column: Column) -> np.ndarray:
    array = column.array
    step = max(1, _BYTES_AT_A_TIME // max(1, array[:1].nbytes))
    pieces = (np.asarray(array[i : i + step], column.dtype) for i in range(0, len(array), step))
    return np.concatenate([checksums.of_rows(piece) for piece in pieces])
