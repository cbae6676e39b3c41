"""All-reduce over the devices of several workers that one client drives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors.packing import Packing, require_count
from tf_crossdev.cross_device import algorithms
from tf_crossdev.cross_device.algorithms import Algorithm, Vectors
from tf_crossdev.cross_device.base import Parts
from tf_crossdev.cross_device.devices import Place, task_of
from tf_crossdev.cross_device.in_process import PackedOps

_ON_CPUS = ("pscpu", "xring", "pscpu/pscpu")
_ON_GPUS = ("psgpu", "nccl", "nccl/xring", "nccl/rechd", "nccl/pscpu")


class _SpecEntry(NamedTuple):
    algorithm: str
    shards: int
    limit: int


class MultiWorkerAllReduce(PackedOps):
    """In-graph all-reduce: one client drives the devices of several workers.

    Args:
      worker_devices: The workers' task names, such as "/job:worker/task:0".
      num_gpus_per_worker: 0 if the replicas are on CPUs.
      all_reduce_spec: An algorithm's name, an `(algorithm, shards, limit)` tuple, or a list of
        those. `shards` pieces are reduced side by side. A tensor goes to the first entry whose
        `limit` its element count does not exceed; the last limit is -1, for all the rest. In a
        name, a slash means within a worker, then across workers.
      num_packs: As for `AllReduce`.
      agg_small_grads_max_bytes: As for `AllReduce`.
      agg_small_grads_max_group: As for `AllReduce`.
      merge_rows: As for `AllReduce`.
    """

    def __init__(
        self,
        worker_devices: Sequence[str],
        num_gpus_per_worker: int = 0,
        all_reduce_spec: Any = ("pscpu/pscpu", 2, -1),
        num_packs: int = 0,
        agg_small_grads_max_bytes: int = 0,
        agg_small_grads_max_group: int = 10,
        *,
        merge_rows: bool = True,
    ) -> None:
        packing = Packing(num_packs, agg_small_grads_max_bytes, agg_small_grads_max_group)
        super().__init__(packing, merge_rows)
        require_count("num_gpus_per_worker", num_gpus_per_worker, 0)
        self._workers = _tasks(worker_devices)
        self._cpus = [f"{worker}/device:CPU:0" for worker in self._workers]
        self._gpus = [
            f"{worker}/device:GPU:{i}"
            for i in range(num_gpus_per_worker)
            for worker in self._workers
        ]
        usable = _ON_CPUS + (_ON_GPUS if num_gpus_per_worker else ())
        if len(self._workers) > 1:  # TensorFlow's NCCL ops do not leave their process.
            usable = tuple(name for name in usable if name != "nccl")
        self._entries = _read_spec(all_reduce_spec, usable, len(self._workers))

    def _kind_of(self, tensor: tf.Tensor) -> int:
        elements = tensor.shape.num_elements()
        for i, entry in enumerate(self._entries):
            if elements is not None and elements <= entry.limit:
                return i
        return len(self._entries) - 1

    def _places(self, parts: Parts) -> list[Place]:
        places = super()._places(parts)
        if all(isinstance(place, str) for place in places):
            return places
        # A function's arguments do not show their devices; take them to be in worker order.
        devices = sorted(self._gpus or self._cpus, key=lambda d: self._workers.index(task_of(d)))
        return [devices[i * len(devices) // len(parts)] for i in range(len(parts))]

    def _algorithm(self, kind: int, devices: Sequence[Place]) -> Algorithm:
        name, shards, _ = self._entries[kind]
        within, _, across = name.rpartition("/")
        outer = self._across(across, shards)
        if not within:
            return outer
        by_worker: dict[str, list[int]] = {}
        for i, device in enumerate(devices):
            by_worker.setdefault(task_of(device), []).append(i)
        inner = algorithms.nccl if within == "nccl" else _on_own_cpu
        return algorithms.two_level(list(by_worker.values()), inner, outer)

    def _across(self, name: str, shards: int) -> Algorithm:
        if name in ("pscpu", "psgpu"):
            summers = self._cpus if name == "pscpu" else self._gpus
            return algorithms.sharded([summers[i % len(summers)] for i in range(shards)])
        whole = {
            "xring": algorithms.ring,
            "rechd": algorithms.halving_doubling,
            "nccl": algorithms.nccl,
        }
        return algorithms.side_by_side(whole[name], shards)


def _on_own_cpu(vectors: Vectors, devices: Sequence[Place]) -> list[tf.Tensor]:
    return algorithms.on_first(vectors, [f"{task_of(devices[0])}/device:CPU:0"])


def _tasks(names: Any) -> list[str]:
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    tasks = [task_of(name.strip()) for name in names] if listed else []
    if not tasks or len(set(tasks)) < len(tasks) or not all("/job:" in task for task in tasks):
        raise ValueError(
            "worker_devices must list each worker's task once, as in "
            f"['/job:worker/task:0', '/job:worker/task:1']; got {names!r}."
        )
    return tasks


def _read_spec(spec: Any, usable: Sequence[str], workers: int) -> list[_SpecEntry]:
    if isinstance(spec, str):
        spec = (spec, workers if "ps" in spec.rpartition("/")[2] else 1, -1)
    several = isinstance(spec, list | tuple) and spec and not isinstance(spec[0], str)
    entries = []
    for entry in spec if several else [spec]:
        if not isinstance(entry, list | tuple) or len(entry) != 3:
            raise ValueError(
                "all_reduce_spec must be a name, an (algorithm, shards, limit) tuple or a list "
                f"of such tuples; got {spec!r}."
            )
        name, shards, limit = entry
        if name not in usable:
            why = "is unknown"
            if name in _ON_GPUS:
                why = "stays within one worker" if "psgpu" in usable else "needs GPUs"
            raise ValueError(f"The algorithm {name!r} {why}. These would work: {list(usable)}.")
        require_count("shards", shards, 1)
        require_count("limit", limit, -1)
        entries.append(_SpecEntry(name, shards, limit))
    *limits, last = [entry.limit for entry in entries]
    if last != -1 or -1 in limits or limits != sorted(set(limits)):
        raise ValueError(
            f"The limits in all_reduce_spec must ascend and end with -1; got {[*limits, last]}."
        )
    return entries
