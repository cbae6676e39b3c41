"""Between-graph reductions: every worker runs the program and makes the same calls."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import encoding
from tf_crossdev._util.tensors.arithmetic import divide_and_narrow, require_numbers, with_gradient
from tf_crossdev.cluster import Cluster, find_cluster
from tf_crossdev.comm import any_tensor, gpus
from tf_crossdev.comm.communicator import Communicator, CrossHostAllReduce
from tf_crossdev.comm.compression import Compressor
from tf_crossdev.comm.process_group import GroupHandle
from tf_crossdev.compiler import overlap
from tf_crossdev.cross_device.base import BaseOps, Copies, Parts, Targets, parts_of
from tf_crossdev.cross_device.devices import Place, deliver, devices_on, full_names, gpus_under, on
from tf_crossdev.cross_device.exchange import sum_across
from tf_crossdev.cross_device.in_process import choose_the_best


class GroupOps(BaseOps):
    """Reduces among a worker's devices with `local_ops`, and then among the workers."""

    def __init__(
        self,
        group: GroupHandle,
        local_ops: tf.distribute.CrossDeviceOps,
        merge_rows: bool,
        compressor: Compressor | None = None,
    ) -> None:
        super().__init__(merge_rows)
        self.group, self._local_ops, self.compressor = group, local_ops, compressor
        self.compresses = compressor is not None
        self.residuals = None if compressor is None else compressor.residuals

    @property
    def comm(self) -> Communicator:
        self.group.require_open()
        return self.group.comm

    @property
    def _num_between_graph_workers(self) -> int:
        return self.group.current.size

    def add_on(self, device: str, values: Sequence[Parts]) -> list[tf.Tensor]:
        """Sums each value's parts, which lie on this worker's devices."""
        sums = super()._reduce_parts(False, list(values), [[device]] * len(values), merge_rows=True)
        return [total for (total,) in sums]

    def add_rows(self, device: str, slices: Sequence[Any], label: str) -> list[Any]:
        """Sums one `IndexedSlices` of each worker, and merges their duplicate rows."""
        own, targets = [[x] for x in slices], [[device]] * len(slices)
        options: Any = {"merge_rows": True, "label": label, "differentiable": False}
        return [total for (total,) in self._reduce_parts(False, own, targets, **options)]

    def _sum_dense(self, values: list[Parts], targets: Targets) -> list[Copies]:
        if isinstance(self._local_ops, BaseOps):
            return self._local_ops._sum_dense(values, targets)
        pairs = [(_tf.PerReplica(parts),) * 2 for parts in values]
        sums = self._local_ops.batch_reduce(tf.distribute.ReduceOp.SUM, pairs)
        return [parts_of(total) for total in sums]

    def _reduce_parts(
        self,
        mean: bool,
        values: list[Parts],
        targets: Targets,
        *,
        merge_rows: bool | None = None,
        label: str = "",
        differentiable: bool = True,
        gradient_keys: Sequence[Hashable] | None = None,
        loss_scale: Callable[[], Any] | None = None,
        schedule: overlap.BucketPlan | None = None,
    ) -> list[Copies]:
        """Reduces over all replicas of all workers.

        Values with `gradient_keys` may be compressed, and their residuals are kept by those keys.
        With a `schedule`, the values are dense gradients that are sent in its buckets.
        """
        comm = self.comm
        merge_rows = self._merge_rows if merge_rows is None else merge_rows
        if comm.size == 1 or not values:
            return super()._reduce_parts(mean, values, targets, merge_rows=merge_rows)

        counts = [len(parts) for parts in values]
        label = label + "\tMEAN" * mean if label else f"a {'MEAN' if mean else 'SUM'} over replicas"
        if max(counts) == 1:  # The engine widens, divides and narrows, all in one pass.
            own, divisor = [parts[0] for parts in values], comm.size if mean else 1
            for value in own:
                require_numbers(value.dtype)
        else:
            spans = [slice(None)] if schedule is None else schedule.spans()
            here = [self._sum(values[span], targets[span], merge_rows) for span in spans]
            own, divisor = [copies[0] for bucket in here for copies in bucket], 1
            label += f"\t{counts if min(counts) < max(counts) else counts[0]} replicas per worker"

        def crossing_of(span: slice) -> CrossHostAllReduce | None:
            if self.compressor is None or gradient_keys is None:
                return None
            # The rows in a sparse value's block change from step to step, so it stays exact.
            keys = zip(gradient_keys[span], own[span], strict=True)
            return self.compressor.crossing(
                [k if isinstance(x, tf.Tensor) else None for k, x in keys], loss_scale
            )

        def all_reduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            def backward(_: list[int], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
                return comm.all_reduce(upstream, divisor=divisor, label=f"the gradient of {label}")

            if schedule is None:
                crossing = crossing_of(slice(None))
                sums = comm.all_reduce(tensors, divisor=divisor, label=label, crossing=crossing)
            else:
                sums = overlap.all_reduce(comm, tensors, schedule, divisor, label, crossing_of)
            return with_gradient(sums, tensors, backward) if differentiable else sums

        results = []
        sums = sum_across(comm, own, all_reduce, divisor, merge_rows, label)
        for parts, total, places in zip(values, sums, targets, strict=True):
            dtype = parts[0].dtype
            undivided = mean and (divisor == 1 or dtype.is_integer)
            if undivided or total.dtype != dtype:
                total = divide_and_narrow(
                    total, len(parts) * comm.size if undivided else None, dtype
                )
            results.append(deliver([total], places))
        return results

    def _gather_rows(
        self, values: list[Parts], place: Place, label: str, *, differentiable: bool = True
    ) -> list[Any]:
        comm = self.comm
        own = super()._gather_rows(values, place, label)
        if not (differentiable and comm.size > 1 and all(map(encoding.is_plain, own))):
            return any_tensor.gather(comm, own, label)
        joined, rows = comm.all_gather(own, label=label)

        def backward(places: list[int], upstream: list[tf.Tensor]) -> list[tf.Tensor]:
            sums = comm.all_reduce(upstream, label=f"the gradient of {label}")
            return [
                own_rows(total, rows[i], comm.rank) for i, total in zip(places, sums, strict=True)
            ]

        with on(place):
            return with_gradient(joined, own, backward)


def own_rows(joined: tf.Tensor, rows: tf.Tensor, position: Any) -> tf.Tensor:
    """Returns one contributor's rows of a gathered tensor. `rows` says how many each gave."""
    start = tf.reduce_sum(rows[:position])
    return joined[start : start + rows[position]]


class CollectiveAllReduce(GroupOps):
    """Reduces over the devices of all workers. Every worker makes one and calls it alike.

    Args:
      cluster_resolver: As for `MultiWorkerStrategy`.
      devices: As for `MultiWorkerStrategy`.
      engine: As for `MultiWorkerStrategy`.
      hierarchical: As for `MultiWorkerStrategy`.
      timeout: As for `MultiWorkerStrategy`.
      compression: None, "fp16", "bf16", "2bit" or a `compression.TwoBit`. It applies to the dense
        floating-point values of `batch_reduce`, which is how optimizers sum gradients.
      merge_rows: Whether the duplicate rows of `IndexedSlices` are summed or only concatenated.
    """

    def __init__(
        self,
        cluster_resolver: Any = None,
        *,
        devices: Sequence[Any] | None = None,
        engine: str = "auto",
        hierarchical: bool = True,
        compression: Any = None,
        timeout: float = 600.0,
        merge_rows: bool = True,
    ) -> None:
        compressor = None if compression is None else Compressor(compression)
        cluster = find_cluster(cluster_resolver)
        group, names = join(cluster, devices, engine, hierarchical, timeout)
        with group.closed_on_error():
            group.comm.rule_out("a CollectiveAllReduce")
            super().__init__(group, choose_the_best(names), merge_rows, compressor)

    def _reduce_batch(
        self, mean: bool, values: list[Parts], targets: Targets, destinations: Sequence[Any]
    ) -> list[Copies]:
        # A gradient is known by its variable, and any other value by its position in the batch.
        keys = [getattr(to, "_unique_id", (i, len(values))) for i, to in enumerate(destinations)]
        return self._reduce_parts(mean, values, targets, gradient_keys=keys)

    @property
    def rank(self) -> int:
        return self.group.current.rank

    @property
    def num_workers(self) -> int:
        return self.group.current.size

    def stats(self) -> dict[str, Any]:
        """Returns what the group of workers has done so far, as this worker saw it."""
        return self.group.comm.stats()

    def close(self) -> None:
        """Leaves the group of workers, unless something else in this process still uses it."""
        self.group.close()


def join(
    cluster: Cluster,
    devices: Sequence[Any] | None,
    engine: str,
    hierarchical: bool,
    timeout: float,
    min_workers: int | None = None,
) -> tuple[GroupHandle, tuple[str, ...]]:
    """Joins the cluster's workers. Returns the group, and this worker's devices."""
    if devices is None:
        offer = gpus.UsableGpus(list(gpus.visible()))
    else:
        offer = gpus.UsableGpus(gpus_under(full_names(devices, "devices")), is_chosen=True)
    group = GroupHandle(
        cluster, engine, timeout, hierarchical=hierarchical, offer=offer, min_workers=min_workers
    )
    with group.closed_on_error():
        current = group.current  # Joining may have renamed the devices.
        if devices is None:  # A group that was there before may not have divided the GPUs.
            shares = gpus.divide([offer] * len(current.own_host))
            names = devices_on(current.gpus or shares[current.local_rank])
        else:
            names = full_names(devices, "devices")
        if offer.gpus and current.has_own_gpus:
            current.comm.use_gpu(names[0])
    return group, names
