"""Reductions among the devices of one process."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.packing import Packing, pack, require_count, unpack
from tf_crossdev.comm import gpus
from tf_crossdev.cross_device import algorithms
from tf_crossdev.cross_device.algorithms import Algorithm
from tf_crossdev.cross_device.base import BaseOps, Copies, Parts, Targets
from tf_crossdev.cross_device.devices import (
    Place,
    full_name,
    full_names,
    is_gpu,
    on,
    place_of,
    task_of,
)


class ReductionToOneDevice(BaseOps):
    """Sums on one device, then copies out.

    Args:
      reduce_to_device: Where dense values are summed; by default the first destination.
      accumulation_fn: Combines a list of dense tensors; by default `tf.add_n`.
      merge_rows: Whether the duplicate rows of `IndexedSlices` are summed or only concatenated.
    """

    def __init__(
        self,
        reduce_to_device: Any = None,
        accumulation_fn: Callable[[list[tf.Tensor]], tf.Tensor] | None = None,
        *,
        merge_rows: bool = True,
    ) -> None:
        super().__init__(merge_rows)
        self.reduce_to_device = reduce_to_device
        self.accumulation_fn = accumulation_fn or tf.add_n

    def _sum_dense(self, values: list[Parts], targets: Targets) -> list[Copies]:
        chosen = None if self.reduce_to_device is None else full_name(self.reduce_to_device)
        sums = []
        for parts, places in zip(values, targets, strict=True):
            with on(chosen or places[0]):
                sums.append([self.accumulation_fn(parts)])
        return sums


class PackedOps(BaseOps):
    """Packs the values that lie on the same devices, and runs an algorithm on each pack."""

    def __init__(self, packing: Packing, merge_rows: bool) -> None:
        super().__init__(merge_rows)
        self._packing = packing

    def _kind_of(self, tensor: tf.Tensor) -> int:
        """Returns a number for the tensor's kind. Only tensors of one kind share a pack."""
        return 0

    def _algorithm(self, kind: int, devices: Sequence[Place]) -> Algorithm:
        raise NotImplementedError

    def _places(self, parts: Parts) -> list[Place]:
        return [place_of(part) for part in parts]

    def _sum_dense(self, values: list[Parts], targets: Targets) -> list[Copies]:
        alike: dict[tuple[int, tuple[str, ...]], list[int]] = {}
        for i, parts in enumerate(values):
            devices = tuple(part.device for part in parts)
            alike.setdefault((self._kind_of(parts[0]), devices), []).append(i)
        sums: dict[int, Copies] = {}
        for (kind, _), positions in alike.items():
            for members in self._packing.plan([values[i][0] for i in positions]):
                chosen = [positions[member] for member in members]
                results = self._sum_pack(kind, [values[i] for i in chosen])
                sums.update(zip(chosen, results, strict=True))
        return [sums[i] for i in range(len(values))]

    def _sum_pack(self, kind: int, values: list[Parts]) -> list[Copies]:
        devices = self._places(values[0])
        by_device = list(zip(*values, strict=True))
        packs = []
        for tensors, device in zip(by_device, devices, strict=True):
            with on(device):
                packs.append(pack(tensors))
        results = []
        totals = self._algorithm(kind, devices)(packs, devices)
        for total, tensors, device in zip(totals, by_device, devices, strict=True):
            with on(device):
                results.append(unpack(total, tensors))
        return [list(copies) for copies in zip(*results, strict=True)]


_ALGORITHMS: dict[str, Algorithm] = {
    "ring": algorithms.ring,
    "halving_doubling": algorithms.halving_doubling,
    "sharded": algorithms.sharded(),
    "nccl": algorithms.nccl,
}


def count_gpus() -> int:
    return len(tf.config.list_logical_devices("GPU"))


def _suits_nccl(devices: Sequence[Place]) -> bool:
    """Returns whether each device is a whole GPU of this process. NCCL cannot share one."""
    return (
        all(map(is_gpu, devices))
        and len({task_of(device) for device in devices}) == 1
        and count_gpus() == len(set(map(gpus.physical, gpus.visible())))
    )


class AllReduce(PackedOps):
    """All-reduce among one process's devices.

    Args:
      algorithm: "ring", "halving_doubling", "sharded", "nccl", or "auto", which takes NCCL where
        all devices are GPUs and else "sharded".
      num_packs: Tensors of one dtype are laid end to end in this many packs; 0 means no packing.
      agg_small_grads_max_bytes: If not 0, only tensors of at most this size are packed,
      agg_small_grads_max_group: at most this many to a pack, and `num_packs` is not used.
      merge_rows: Whether the duplicate rows of `IndexedSlices` are summed or only concatenated.
    """

    def __init__(
        self,
        algorithm: str = "auto",
        num_packs: int = 1,
        agg_small_grads_max_bytes: int = 0,
        agg_small_grads_max_group: int = 10,
        *,
        merge_rows: bool = True,
    ) -> None:
        packing = Packing(num_packs, agg_small_grads_max_bytes, agg_small_grads_max_group)
        super().__init__(packing, merge_rows)
        on_cpus = ["auto", *(name for name in _ALGORITHMS if name != "nccl")]
        if algorithm not in on_cpus and not (algorithm == "nccl" and count_gpus()):
            why = "needs GPUs, and there are none" if algorithm == "nccl" else "is unknown"
            usable = [*on_cpus, "nccl"] if count_gpus() else on_cpus
            raise ValueError(f"The algorithm {algorithm!r} {why}. These would work: {usable}.")
        self._name = algorithm

    def _kind_of(self, tensor: tf.Tensor) -> int:
        return int(tensor.dtype.is_floating)  # TensorFlow's NCCL ops lack most other dtypes.

    def _algorithm(self, kind: int, devices: Sequence[Place]) -> Algorithm:
        if self._name != "auto":
            return _ALGORITHMS[self._name]
        return _ALGORITHMS["nccl" if kind and _suits_nccl(devices) else "sharded"]


class HierarchicalAllReduce(PackedOps):
    """Sums within groups of devices, then in a ring among the groups' leaders, then copies down.

    Args:
      group_size: How many neighbouring devices form a group; the last group may be smaller. By
        default the square root of the number of devices, rounded up.
      num_packs: Tensors of one dtype are laid end to end in this many packs; 0 means no packing.
      merge_rows: Whether the duplicate rows of `IndexedSlices` are summed or only concatenated.
    """

    def __init__(
        self, group_size: int | None = None, num_packs: int = 1, *, merge_rows: bool = True
    ) -> None:
        super().__init__(Packing(num_packs), merge_rows)
        if group_size is not None:
            require_count("group_size", group_size, 1)
        self._group_size = group_size

    def _algorithm(self, kind: int, devices: Sequence[Place]) -> Algorithm:
        n = len(devices)
        size = self._group_size or math.ceil(math.sqrt(n))
        groups = [range(first, min(first + size, n)) for first in range(0, n, size)]
        return algorithms.two_level(groups, algorithms.on_first, algorithms.ring)


def choose_the_best(devices: Sequence[Any]) -> tf.distribute.CrossDeviceOps:
    """Returns the in-process ops that suit these devices."""
    names = full_names(devices, "devices")
    if len({task_of(name) for name in names}) > 1 or (len(names) > 1 and all(map(is_gpu, names))):
        return AllReduce()
    # The CPU devices of a process share their memory, so "copying out" copies nothing.
    return ReductionToOneDevice()
