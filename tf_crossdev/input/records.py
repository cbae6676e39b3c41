"""Goes through TFRecord files by their records' places, so that only one worker reads each record.

TensorFlow's reader cannot skip a record. In a file, each is a length of 8 bytes, its checksum of 4,
the data, and the data's checksum of 4.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import tensorflow as tf

from tf_crossdev import _tf, files
from tf_crossdev.input.stages import Dataset, Stage

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_PLACES_AT_A_TIME = 1024
_OF_A_PLAIN_READER = {
    *("Const", "Identity", "NoOp", "Placeholder", "Reshape"),
    *("FlatMapDataset", "TensorSliceDataset", "TFRecordDataset"),
}
_PASS_NAMES_ON = {
    "tensor_slice",
    "shuffle",
    "repeat",
    "take",
    "skip",
    "shard",
    "prefetch",
    "options",
}


class Record(NamedTuple):
    file: Any
    place: Any  # The data's offset, length and checksum.


def can_seek(stage: Stage) -> bool:
    """Whether the stage does nothing but read local, uncompressed TFRecord files."""
    if stage.kind not in ("flat_map", "interleave"):
        return False
    (function,), before = stage.functions, stage.inputs[0].walk()
    if not ("TFRecordDataset" in function.kinds and function.kinds <= _OF_A_PLAIN_READER):
        return False
    constants = [tf.make_ndarray(n.attr["value"].tensor) for n in function.nodes if n.op == "Const"]
    names = [x for one in before for x in one.source_tensors() if x.dtype == tf.string]
    return (
        function.takes == tf.TensorSpec([], tf.string)
        and not function.trace.captured_inputs
        and all(x.size == 1 and (x.dtype != object or not x.item()) for x in constants)
        and all(one.kind in _PASS_NAMES_ON for one in before)
        and not any(tf.reduce_any(tf.strings.regex_full_match(x, r"\w+://.*")) for x in names)
    )


def places_in(file: tf.Tensor) -> Dataset:
    def step(offset: tf.Tensor, _: Any) -> tuple[tf.Tensor, tf.Tensor]:
        following, places = tf.numpy_function(_find, [file, offset], [tf.int64, tf.int64])
        return tf.ensure_shape(following, []), tf.ensure_shape(places, [None, 3])

    runs = Dataset.from_tensors(0).repeat().scan(tf.constant(0, tf.int64), _tf.unconverted(step))
    runs = runs.take_while(_tf.unconverted(lambda places: tf.size(places) > 0))
    return runs.unbatch().map(_tf.unconverted(lambda place: Record(file, place)))


def fetch(records: Record) -> tf.Tensor:
    names, places = tf.reshape(records.file, [-1]), tf.reshape(records.place, [-1, 3])
    data = tf.numpy_function(_read, [names, places], tf.string)
    return tf.ensure_shape(tf.reshape(data, tf.shape(records.file)), records.file.shape)


def _find(file: bytes, start: np.int64) -> tuple[np.int64, np.ndarray]:
    """Where to go on, and some records' places. A damaged one is for its reader to report."""
    offset = int(start)
    places: list[tuple[int, ...]] = []
    with _opened(file) as descriptor:
        size = os.fstat(descriptor).st_size
        header = os.pread(descriptor, _HEADER.size, offset)
        while offset < size and len(places) < _PLACES_AT_A_TIME:
            length, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            end = offset + _HEADER.size + length
            if checksum != _checksum(header[:8]) or end + _FOOTER.size > size:
                places.append((offset, -1, 0))
                offset = size
                break
            around = os.pread(descriptor, _FOOTER.size + _HEADER.size, end)
            places.append((offset + _HEADER.size, length, *_FOOTER.unpack_from(around)))
            offset, header = end + _FOOTER.size, around[_FOOTER.size :]
    return np.int64(offset), np.array(places, np.int64).reshape(-1, 3)


def _read(names: np.ndarray, places: np.ndarray) -> np.ndarray:
    data = np.empty(len(names), object)
    with contextlib.ExitStack() as stack:
        descriptors = {file: stack.enter_context(_opened(file)) for file in set(names)}
        for i, (offset, length, checksum) in enumerate(places.tolist()):
            data[i] = os.pread(descriptors[names[i]], max(length, 0), offset)
            if len(data[i]) != length or _checksum(data[i]) != checksum:
                why = f"corrupted or truncated record at {offset} in {os.fsdecode(names[i])}"
                raise tf.errors.DataLossError(None, None, why)
    return data


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[int]:
    try:
        with files.opened(file) as descriptor:
            yield descriptor
    except FileNotFoundError as error:
        raise tf.errors.NotFoundError(None, None, str(error)) from None


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as the format has it."""
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
