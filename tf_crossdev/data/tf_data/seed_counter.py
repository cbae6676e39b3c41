"""Reads and sets how many orders a `tf.data` shuffle has drawn.

All iterators over a shuffle take their seeds from one generator, so each pass depends on the passes
before it. TensorFlow shows the generator's count only in the checkpoint of an iterator.
"""

from typing import Any

import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

_KEY, _SAMPLES_PER_DRAW = b"epoch_num_random_samples", 2


class SeedCounter:
    def __init__(self, shuffle: tf.data.Dataset) -> None:
        """`shuffle` has one element, and takes its seeds from the generator."""
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        self._iterator = iter(shuffle.with_options(options))
        self.count -= 1  # Takes back that iterator's draw.
        # The counts at which the draws of another loop, such as a validation, began and ended.
        self.gaps: dict[int, int] = {}

    @property
    def count(self) -> int:
        _, _, entry = self._state()
        return int(_values_of(entry)[_keys_of(entry).index(_KEY)]) // _SAMPLES_PER_DRAW

    @count.setter
    def count(self, count: int) -> None:
        entries, i, entry = self._state()
        values = _values_of(entry)
        values[_keys_of(entry).index(_KEY)] = tf.constant(count * _SAMPLES_PER_DRAW, tf.int64)
        packed = tf.raw_ops.CompressElement(components=values)
        entry.tensors[0].ParseFromString(tf.io.serialize_tensor(packed).numpy())
        scalar = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[entry])
        entries[i] = tf.io.parse_tensor(scalar.SerializeToString(), tf.variant)
        handle = self._iterator._iterator_resource
        tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=tf.stack(entries))

    def after_gaps(self, count: int) -> int:
        while count in self.gaps:
            count = self.gaps[count]
        return count

    def skip_gaps(self) -> None:
        """Skips the draws that another loop made before a restart."""
        if self.gaps and (wanted := self.after_gaps(count := self.count)) != count:
            self.count = wanted

    def _state(self) -> tuple[list[tf.Tensor], int, Any]:
        """Returns the checkpoint's entries, and the index and content of that with the count."""
        state = tf.raw_ops.SerializeIterator(resource_handle=self._iterator._iterator_resource)
        entries = tf.unstack(state)
        contents = enumerate(map(_content_of, entries))
        return entries, *next((i, entry) for i, entry in contents if _KEY in _keys_of(entry))


def _content_of(variant: tf.Tensor) -> Any:
    """A scalar variant is stored as a length and a message, like a field but for its tag."""
    stored = TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
    return VariantTensorDataProto.FromString(BytesValue.FromString(b"\n" + stored).value)


def _keys_of(entry: Any) -> list[bytes]:
    return list(entry.metadata.split(b"@@")[1:])


def _values_of(entry: Any) -> list[tf.Tensor]:
    packed, count = entry.tensors[0].SerializeToString(), len(_keys_of(entry))
    return list(
        tf.raw_ops.UncompressElement(
            compressed=tf.io.parse_tensor(packed, tf.variant),
            output_types=[tf.int64] * count,
            output_shapes=[[]] * count,
        )
    )
