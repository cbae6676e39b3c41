"""Sums what is pushed, over the devices and then over the workers."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.compressed import Residuals
from tf_crossdev.comm.groups import Membership
from tf_crossdev.cross_device.base import Parts
from tf_crossdev.cross_device.collective import GroupOps
from tf_crossdev.cross_device.devices import on, place_of
from tf_crossdev.cross_device.in_process import ReductionToOneDevice
from tf_crossdev.kvstore.arguments import Key
from tf_crossdev.transforms import quantising
from tf_crossdev.transforms.numbers import Value


class Merger:
    def __init__(self, membership: Membership) -> None:
        self.residuals: Residuals | None = None  # Set to compress.
        self._comm = membership.comm
        self._here = ReductionToOneDevice()
        self._everywhere = GroupOps(membership, self._here, merge_rows=True)

    def sums(self, keys: Sequence[Key], values: list[Parts], devices: Sequence[str]) -> list[Value]:
        label = f"push of {list(keys)!r}"
        sums: dict[int, Value] = {}
        if self.residuals is not None:
            sums = self._quantised_sums(self.residuals, keys, values, devices, label)
        exact = [i for i in range(len(keys)) if i not in sums]
        targets = [[devices[i]] for i in exact]
        # In two stages, so that the workers need not have equally many devices.
        results = self._here._reduce_parts(False, [values[i] for i in exact], targets)
        if self._comm.size > 1:
            results = self._everywhere._reduce_parts(
                False, results, targets, label=label, differentiable=False
            )
        sums.update((i, copies[0]) for i, copies in zip(exact, results, strict=True))
        return [sums[i] for i in range(len(keys))]

    def _quantised_sums(
        self,
        residuals: Residuals,
        keys: Sequence[Key],
        values: list[Parts],
        devices: Sequence[str],
        label: str,
    ) -> dict[int, tf.Tensor]:
        """Of the keys whose values are all dense floats. Just the codes travel."""
        words: dict[int, list[tf.Tensor]] = {}
        for i, parts in enumerate(values):
            if all(isinstance(part, tf.Tensor) and part.dtype.is_floating for part in parts):
                for position, part in enumerate(parts):
                    with on(place_of(part)):
                        codes = tf.reshape(residuals.codes((keys[i], position), part), [-1])
                        words.setdefault(i, []).append(quantising.pack_codes(codes))
        own = [tf.stack(rows) for rows in words.values()]
        everyones = any_tensor.gather(
            self._comm, own, f"{label}, in steps of {residuals.threshold}"
        )
        sums = {}
        for i, rows in zip(words, everyones, strict=True):
            like = values[i][0]
            with tf.device(devices[i]):
                steps = quantising.sum_codes(rows, like.shape.num_elements())
                sums[i] = tf.reshape(tf.cast(steps, like.dtype) * residuals.threshold, like.shape)
        return sums

    def chiefs(self, keys: Sequence[Key], values: list[Value]) -> list[Value]:
        """Worker 0's values. Sparse ones may differ in their rows, but not in their shape."""
        if self._comm.size == 1:
            return values
        label = f"init of {list(keys)!r}"
        tables = [value for value in values if isinstance(value, tf.IndexedSlices)]
        stand_ins = [
            tf.zeros([0, *x.dense_shape.numpy()], x.dtype) if isinstance(x, tf.IndexedSlices) else x
            for x in values
        ]
        results = any_tensor.broadcast(self._comm, stand_ins, label)
        if tables:
            parts = [part for table in tables for part in (table.values, table.indices)]
            received = iter(any_tensor.from_worker(self._comm, parts, label))
            for i, value in enumerate(values):
                if isinstance(value, tf.IndexedSlices):
                    results[i] = tf.IndexedSlices(next(received), next(received), value.dense_shape)
        return results
