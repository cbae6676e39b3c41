"""Divides NumPy arrays: a worker copies only its own rows of each batch."""

import itertools
import mmap
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import errors
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.feed_iterator import FeedIterator
from tf_crossdev.data.sources import DividedSource, Part
from tf_crossdev.data.tf_data import autotuning, input_files
from tf_crossdev.data.tf_data.mismatches import MismatchPolicy

_BYTES_TO_LOAD = 512 << 10  # Small batches are loaded together, up to this size.
_BYTES_AT_A_TIME = 16 << 20
_ROWS_TO_SAMPLE = 8
_MAX_BYTES_TO_COPY = 64 << 20
_CHANGED = (
    "an array was changed while a loop was reading it. Large arrays are not copied when the loop "
    "begins, as they are in one process. Pass a copy, or leave the array alone until the loop ends."
)


class DividedArrays(DividedSource):
    def __init__(
        self, given: Any, floatx: str, order: tf.data.Dataset, batch_size: int, setting: InputConfig
    ) -> None:
        """`given` is a structure of arrays and None. `order` yields whole batches' row numbers."""
        self._given, self._floatx, self._arrays = given, floatx, tf.nest.flatten(given)
        self._is_flat = type(given) is tuple and not any(map(tf.nest.is_nested, given))
        self._order, self._batch_size = autotuning.for_worker(order, setting.cpus), batch_size
        present = [x for x in self._arrays if x is not None]
        own_bytes = batch_size * sum(x[:1].nbytes for x in present) // setting.comm.size
        self._batches_to_load = min(max(1, _BYTES_TO_LOAD // max(1, own_bytes)), 64)
        rows = None if len(present[0]) % batch_size else batch_size
        # One process copies the arrays at the start, and so is safe from later changes.
        self._watched: dict[int, np.ndarray] = {}  # The row checksums of those too large for that.
        specs = [None] * len(self._arrays)
        for i, x in enumerate(self._arrays):
            if x is None:
                continue
            specs[i] = tf.TensorSpec([rows, *x.shape[1:]], self._dtype_of(x))
            if x.nbytes > _MAX_BYTES_TO_COPY and not is_mapped(x):
                self._watched[i] = self._row_checksums(x)
            elif not is_mapped(x):
                self._arrays[i] = np.array(x, self._dtype_of(x))
        # Once the arrays are found equal, only Keras's shuffle can make the batches differ.
        policy = MismatchPolicy(setting.comm, is_random=True)
        super().__init__(tf.nest.pack_sequence_as(given, specs), setting, policy)
        if not self.comm.is_lone:
            self._require_same()

    def feeds(self, group: int, period: int | None, skip: int) -> FeedIterator:
        size = self._batch_size
        pieces = (piece.numpy() for piece in self._order)
        batches = (x[i : i + size] for x in pieces for i in range(0, len(x), size))
        return FeedIterator(
            self, self._parts(itertools.islice(batches, skip, None)), group, period, skip
        )

    def _parts(self, batches: Iterator[np.ndarray]) -> Iterator[Part]:
        can_slice = not self.comm.is_lone
        for total, equal in itertools.groupby(batches, len):
            while some := list(itertools.islice(equal, self._batches_to_load)):
                begin, end, is_sliced = self.setting.shares.own_rows(total)
                own = slice(begin, end) if (is_sliced := is_sliced and can_slice) else slice(None)
                facts = total, is_sliced, not is_sliced, 0, can_slice, begin, end
                for numbers, batch in zip(some, self._load([x[own] for x in some]), strict=True):
                    yield Part(batch, numbers, zlib.crc32(numbers.data), *facts)

    def _load_whole(self, raw: np.ndarray) -> Part:
        return Part(self._load([raw])[0], is_whole=1)

    def _load_rows(self, raw: np.ndarray, begin: int, end: int) -> Any:
        return self._load([raw[begin:end]])[0]

    def _load(self, batches: list[np.ndarray]) -> list[Any]:
        """Takes the row numbers of equally large batches."""
        numbers = np.concatenate(batches)
        tensors = [
            None if x is None else tf.constant(np.asarray(x[numbers], self._dtype_of(x)))
            for x in self._arrays
        ]
        for i, before in self._watched.items():
            if not np.array_equal(checksums.of_rows(tensors[i]), before[numbers]):
                raise tf.errors.FailedPreconditionError(None, None, _CHANGED)
        count = len(batches)
        columns = [[x] * count if x is None or count == 1 else tf.split(x, count) for x in tensors]
        loaded = list(zip(*columns, strict=True))
        if self._is_flat:
            return loaded
        return [tf.nest.pack_sequence_as(self._given, list(x)) for x in loaded]

    def _dtype_of(self, array: np.ndarray) -> Any:
        return self._floatx if array.dtype.kind == "f" else array.dtype

    def _row_checksums(self, array: np.ndarray) -> np.ndarray:
        step, dtype = max(1, _BYTES_AT_A_TIME // max(1, array[:1].nbytes)), self._dtype_of(array)
        pieces = (np.asarray(array[i : i + step], dtype) for i in range(0, len(array), step))
        return np.concatenate([checksums.of_rows(piece) for piece in pieces])

    def _require_same(self) -> None:
        """Of a file that the workers share, or with divide_input=True, it compares a sample."""
        own = [_location_in_file(x) for x in self._arrays]
        by_rank = any_tensor.share(self.comm, own, "comparing the workers' input arrays")
        is_shared = all(theirs == by_rank[0] for theirs in by_rank)

        def checksum(i: int, array: np.ndarray) -> int:
            if is_mapped(array) and (self.setting.divide is True or (is_shared and own[i])):
                array = array[:: -(-len(array) // _ROWS_TO_SAMPLE)]
            by_row = self._watched[i] if i in self._watched else self._row_checksums(array)
            return checksums.of_array(by_row)

        present = {i: x for i, x in enumerate(self._arrays) if x is not None}
        errors.require_same(self.comm, [(i, x.shape, checksum(i, x)) for i, x in present.items()])


def is_mapped(array: Any) -> bool:
    """Returns whether its memory is a file's, which would be costly to read whole."""
    return isinstance(_bases(array)[-1], mmap.mmap)


def _bases(array: Any) -> list[Any]:
    """Returns the array, what it is a view of, and so on."""
    found = [array]
    while isinstance(array, np.ndarray | memoryview):
        found.append(array := array.base if isinstance(array, np.ndarray) else array.obj)
    return found


def _location_in_file(array: Any) -> Any:
    """Returns what is equal for two views of the same bytes of one file; None if it is unknown."""
    whole = next((x for x in reversed(_bases(array)) if isinstance(x, np.memmap)), None)
    if whole is None or not whole.filename or whole.mode == "c":
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return (file := input_files.identity(whole.filename)) and (file, start, array.strides)
