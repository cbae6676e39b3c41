"""Lists where the records of TFRecord files lie, so that only one worker reads each record.

TensorFlow's reader cannot skip a record. In a file, each is a length of 8 bytes, its checksum of 4,
the data, and the data's checksum of 4.
"""

import itertools
import os
import struct
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf, files
from tf_crossdev.data.tf_data.stages import CONTENT_BLIND_STAGES, Dataset, Stage

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_RECORDS_AT_A_TIME = 1024
_OPS_OF_A_PLAIN_READER = {
    *("Const", "Identity", "NoOp", "Placeholder", "Reshape"),
    *("FlatMapDataset", "TensorSliceDataset", "TFRecordDataset"),
}
_STAGES_THAT_KEEP_NAMES = {"tensor_slice", "prefetch", *CONTENT_BLIND_STAGES}


class RecordLocation(NamedTuple):
    file: Any
    span: Any  # The data's offset, length and checksum.


def can_seek(stage: Stage) -> bool:
    """Returns whether the stage does nothing but read local, uncompressed TFRecord files."""
    if stage.kind not in ("flat_map", "interleave"):
        return False
    (function,), before = stage.functions, stage.inputs[0].walk()
    if not ("TFRecordDataset" in function.op_types and function.op_types <= _OPS_OF_A_PLAIN_READER):
        return False
    constants = map(tf.make_ndarray, function.constants)
    names = [x for one in before for x in one.source_tensors() if x.dtype == tf.string]
    return (
        function.input_spec == tf.TensorSpec([], tf.string)
        and not function.trace.captured_inputs
        and all(x.size == 1 and (x.dtype != object or not x.item()) for x in constants)
        and all(one.kind in _STAGES_THAT_KEEP_NAMES for one in before)
        and not any(tf.reduce_any(tf.strings.regex_full_match(x, r"\w+://.*")) for x in names)
    )


def locations_in(file: tf.Tensor) -> Dataset:
    def step(offset: tf.Tensor, _: Any) -> tuple[tf.Tensor, tf.Tensor]:
        found = tf.numpy_function(_find, [file, offset], [tf.int64, tf.int64, tf.string])
        following, spans, error = map(tf.ensure_shape, found, [[], [None, 3], []])
        is_stuck = (tf.size(spans) == 0) & ((following >= 0) | (error != ""))
        with tf.control_dependencies([_raise_if(is_stuck, file, error)]):
            return following, tf.identity(spans)

    runs = Dataset.from_tensors(0).repeat().scan(tf.constant(0, tf.int64), _tf.unconverted(step))
    runs = runs.take_while(_tf.unconverted(lambda spans: tf.size(spans) > 0))
    return runs.unbatch().map(_tf.unconverted(lambda span: RecordLocation(file, span)))


def fetch(records: RecordLocation) -> tf.Tensor:
    names, spans = tf.reshape(records.file, [-1]), tf.reshape(records.span, [-1, 3])
    data, *failure = tf.numpy_function(_read, [names, spans], [tf.string] * 3)
    file, error = (tf.ensure_shape(x, []) for x in failure)
    with tf.control_dependencies([_raise_if(error != "", file, error)]):
        return tf.ensure_shape(tf.reshape(data, tf.shape(records.file)), records.file.shape)


def _raise_if(is_bad: tf.Tensor, file: tf.Tensor, error: tf.Tensor) -> tf.Tensor:
    """Has TensorFlow read a bad file, to fail as in one process. If it does not, raises `error`.

    To TensorFlow, a file that is cut inside a header simply ends.
    """

    def read() -> tf.Tensor:
        count = _tf.unconverted(lambda count, _: count + 1)
        with tf.control_dependencies([tf.data.TFRecordDataset(file).reduce(0, count)]):
            check = tf.Assert(tf.identity(error) == "", [error])
        with tf.control_dependencies([check]):
            return tf.constant(True)

    return tf.cond(is_bad, read, lambda: tf.constant(False))


def _find(file: bytes, start: np.int64) -> tuple[np.int64, np.ndarray, str]:
    """Returns the next offset, or -1 at the end; the locations of some records; and any error."""
    offset, error = int(start), ""
    spans: list[tuple[int, ...]] = []
    try:
        if offset >= 0:
            with files.opened(file) as descriptor:
                offset = _scan_headers(descriptor, offset, spans)
    except OSError as failure:
        spans, error = [], str(failure)
    return np.int64(offset), np.array(spans, np.int64).reshape(-1, 3), error


def _scan_headers(descriptor: int, offset: int, spans: list[tuple[int, ...]]) -> int:
    size = os.fstat(descriptor).st_size
    header = os.pread(descriptor, _HEADER.size, offset)
    while len(header) == _HEADER.size and len(spans) < _RECORDS_AT_A_TIME:
        length, checksum = _HEADER.unpack(header)
        end = offset + _HEADER.size + length
        if checksum != _checksum(header[:8]) or end + _FOOTER.size > size:
            break
        around = os.pread(descriptor, _FOOTER.size + _HEADER.size, end)
        spans.append((offset + _HEADER.size, length, *_FOOTER.unpack_from(around)))
        offset, header = end + _FOOTER.size, around[_FOOTER.size :]
    return offset if header else -1


def _read(names: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, bytes, str]:
    """Returns the records; and a bad file with its error. It has one file open at a time."""
    data, rows = np.full(len(names), b"", object), spans.tolist()
    by_file = sorted(range(len(names)), key=names.__getitem__)
    for file, indices in itertools.groupby(by_file, names.__getitem__):
        try:
            with files.opened(file) as descriptor:
                for i in indices:
                    offset, length, checksum = rows[i]
                    data[i] = os.pread(descriptor, length, offset)
                    if len(data[i]) != length or _checksum(data[i]) != checksum:
                        return data, file, f"{file!r} has changed while it was read"
        except OSError as error:
            return data, file, str(error)
    return data, b"", ""


def _checksum(data: bytes) -> int:
    """Returns the CRC-32C, masked as the format requires."""
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
