"""Combines what the devices and workers give: sums their pushes, and picks their first values."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.compression import Compressor
from tf_crossdev.comm.process_group import GroupHandle
from tf_crossdev.cross_device.base import Parts
from tf_crossdev.cross_device.collective import GroupOps
from tf_crossdev.cross_device.in_process import ReductionToOneDevice
from tf_crossdev.kvstore.arguments import Key
from tf_crossdev.kvstore.values import ShardedValue, StoredValue
from tf_crossdev.tables import exchange


class Merger:
    def __init__(self, membership: GroupHandle, is_distributed: bool) -> None:
        self.compressor: Compressor | None = None
        self._comm, self._is_distributed = membership.comm, is_distributed
        self._over_devices = ReductionToOneDevice()
        self._over_workers = GroupOps(membership, self._over_devices, merge_rows=True)

    def sums(
        self, pushed: dict[Key, Parts], stored: dict[Key, StoredValue]
    ) -> dict[Key, DenseOrSparse]:
        """Returns each key's sum. Of a sharded key, that has the rows that this worker owns."""
        label, targets = f"the push of {list(pushed)!r}", {k: [stored[k].device] for k in pushed}
        # In two stages, so that the workers need not have equally many devices.
        copies = self._over_devices._reduce_parts(False, [*pushed.values()], [*targets.values()])
        own = {key: parts[:1] for key, parts in zip(pushed, copies, strict=True)}
        sums: dict[Key, DenseOrSparse] = {}
        if sharded := [key for key in pushed if isinstance(stored[key], ShardedValue)]:
            rows = [stored[key].to_slices(own[key][0]) for key in sharded]
            for key, x in zip(sharded, exchange.to_owners(self._comm, rows, label), strict=True):
                sums[key] = sparse.merge(x, native=True)
        # What travels is compressed: a worker's sum, or else each device's value.
        sent = {k: x for k, x in (own if self._is_distributed else pushed).items() if k not in sums}
        for key, terms in self._compressed(sent, targets, label).items():
            with tf.device(stored[key].device):
                sums[key] = tf.add_n(terms)
        exact = [key for key in pushed if key not in sums]
        copies, devices = [own[key] for key in exact], [targets[key] for key in exact]
        if self._comm.size > 1:
            copies = self._over_workers._reduce_parts(
                False, copies, devices, label=label, differentiable=False
            )
        return sums | {key: parts[0] for key, parts in zip(exact, copies, strict=True)}

    def _compressed(
        self, sent: dict[Key, Parts], targets: dict[Key, list[str]], label: str
    ) -> dict[Key, Parts]:
        """Returns the parts of the keys that hold dense floats, each summed over the workers."""
        dense = (k for k, parts in sent.items() if all(isinstance(x, tf.Tensor) for x in parts))
        keys = [key for key in dense if sent[key][0].dtype.is_floating]
        if self.compressor is None or not keys:
            return {}
        parts = {(key, i): part for key in keys for i, part in enumerate(sent[key])}
        with tf.device(targets[keys[0]][0]):
            all_reduce = self.compressor.crossing(list(parts))
            sums = iter(all_reduce(self._comm, list(parts.values()), divisor=1, label=label))
        return {key: [next(sums) for _ in sent[key]] for key in keys}

    def from_worker_0(
        self, keys: Sequence[Key], values: list[DenseOrSparse]
    ) -> list[DenseOrSparse]:
        """Returns worker 0's values. Sparse ones may differ in their rows, but not in shape."""
        if self._comm.size == 1:
            return values
        label, results = f"the init of {list(keys)!r}", list(values)
        slices = {i: x for i, x in enumerate(values) if isinstance(x, tf.IndexedSlices)}
        for i, x in slices.items():  # An empty tensor, so that the broadcast compares the shapes.
            results[i] = tf.zeros([0, *x.dense_shape.numpy()], x.dtype)
        results = any_tensor.broadcast(self._comm, results, label)
        if parts := [part for x in slices.values() for part in (x.values, x.indices)]:
            received = iter(any_tensor.from_worker(self._comm, parts, label))
            for i, x in slices.items():
                results[i] = tf.IndexedSlices(next(received), next(received), x.dense_shape)
        return results
