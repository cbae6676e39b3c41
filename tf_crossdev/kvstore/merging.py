"""Sums what is pushed, over the devices and then over the workers."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import Value
from tf_crossdev.comm import any_tensor, quantization
from tf_crossdev.comm.compression import Residuals
from tf_crossdev.comm.process_group import Membership
from tf_crossdev.cross_device.base import Parts
from tf_crossdev.cross_device.collective import GroupOps
from tf_crossdev.cross_device.devices import on, place_of
from tf_crossdev.cross_device.in_process import ReductionToOneDevice
from tf_crossdev.kvstore.arguments import Key
from tf_crossdev.kvstore.sharded import Sharded, sums_at_owners
from tf_crossdev.kvstore.tables import Stored


class Merger:
    def __init__(self, membership: Membership, is_distributed: bool) -> None:
        self._is_distributed = is_distributed
        self.residuals: Residuals | None = None  # Set to compress.
        self._comm = membership.comm
        self._here = ReductionToOneDevice()
        self._everywhere = GroupOps(membership, self._here, merge_rows=True)

    def sums(
        self, keys: Sequence[Key], values: list[Parts], stored: Sequence[Stored]
    ) -> list[Value]:
        """Of a sharded key, just the rows that this worker owns."""
        label, targets = f"push of {list(keys)!r}", [[entry.device] for entry in stored]
        # In two stages, so that the workers need not have equally many devices.
        own = [copies[0] for copies in self._here._reduce_parts(False, values, targets)]
        sums: dict[int, Value] = {}
        if sharded := {i: x for i, x in enumerate(stored) if isinstance(x, Sharded)}:
            found = sums_at_owners(list(sharded.values()), [own[i] for i in sharded], label)
            sums.update(zip(sharded, found, strict=True))
        if self.residuals is not None:
            # What travels is quantised: a worker's sum, or else each device's value.
            senders = [[x] for x in own] if self._is_distributed else values
            rest = {i: parts for i, parts in enumerate(senders) if i not in sums}
            sums |= self._quantised_sums(self.residuals, keys, rest, targets, label)
        exact = [i for i in range(len(keys)) if i not in sums]
        results = [[own[i]] for i in exact]
        if self._comm.size > 1:
            results = self._everywhere._reduce_parts(
                False, results, [targets[i] for i in exact], label=label, differentiable=False
            )
        sums.update((i, copies[0]) for i, copies in zip(exact, results, strict=True))
        return [sums[i] for i in range(len(keys))]

    def _quantised_sums(
        self,
        residuals: Residuals,
        keys: Sequence[Key],
        values: dict[int, Parts],
        targets: Sequence[Sequence[str]],
        label: str,
    ) -> dict[int, tf.Tensor]:
        """Of the keys whose values are all dense floats. Just the codes travel."""
        words: dict[int, list[tf.Tensor]] = {}
        for i, parts in values.items():
            if all(isinstance(part, tf.Tensor) and part.dtype.is_floating for part in parts):
                for position, part in enumerate(parts):
                    with on(place_of(part)):
                        codes = tf.reshape(residuals.codes((keys[i], position), part), [-1])
                        words.setdefault(i, []).append(quantization.pack_codes(codes))
        own = [tf.stack(rows) for rows in words.values()]
        everyones = any_tensor.gather(
            self._comm, own, f"{label}, in steps of {residuals.threshold}"
        )
        sums = {}
        for i, rows in zip(words, everyones, strict=True):
            like = values[i][0]
            with tf.device(targets[i][0]):
                steps = quantization.sum_codes(rows, like.shape.num_elements())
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
