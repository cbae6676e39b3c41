"""MultiWorkerStrategy, the public class, which installs `keras/` into `strategy/`."""

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.cluster import Cluster, find_cluster
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.spec import BALANCE_VARIABLE, MIN_WORKERS_VARIABLE, TIMELINE_VARIABLE
from tf_crossdev.comm.compression import Compressor
from tf_crossdev.comm.process_group import GroupHandle
from tf_crossdev.compiler.report import Explanation
from tf_crossdev.cross_device.base import is_mean
from tf_crossdev.cross_device.collective import GroupOps, join
from tf_crossdev.cross_device.in_graph import MultiWorkerAllReduce
from tf_crossdev.cross_device.in_process import choose_the_best
from tf_crossdev.data.per_worker import PerWorker
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import install
from tf_crossdev.keras.v2 import install as legacy
from tf_crossdev.strategy import adopters, averages
from tf_crossdev.strategy.extended import Extended, Settings
from tf_crossdev.strategy.function import Options, StrategyFunction
from tf_crossdev.strategy.saving import checkpoints, completion_markers


class MultiWorkerStrategy(tf.distribute.Strategy):
    """Synchronous training on several workers, with the result of one process.

    Every worker runs the same program and makes this strategy. Making it waits for the others.

    Args:
      cluster_resolver: Describes the cluster; by default it is read from the environment. A
        process without a cluster is a lone worker.
      devices: This worker's devices; by default its share of the host's GPUs, or else one CPU.
      cross_device_ops: Reduces among this worker's devices. With a `MultiWorkerAllReduce` and the
        devices of a whole cluster, this one process drives them all.
      engine: What runs between hosts: "auto", "gloo", "collective" or "mpi"; or "shm", which
        insists on one host.
      hierarchical: Whether the workers of a host first reduce through shared memory.
      compression: None, "fp16", "bf16", "2bit" or a `compression.TwoBit`, for the dense gradients
        of Keras's optimizers.
      merge_rows: Whether the duplicate rows of an optimizer's sparse gradients are summed before
        they are sent. "auto" does so only where the update stays that of one process.
      divide_input: Whether only one worker reads and decodes an example. "auto" does so where the
        batches provably stay the same; True also where that cannot be proved, or else fails.
      sync_batch_norm: Whether `BatchNormalization` takes the statistics of the global batch, as in
        one process. With False it takes each replica's own, which saves two collectives a layer.
      timeout: Seconds to wait for a worker that is alive but does not come.
      min_workers: With this, the others go on when a worker is lost, as long as so many are left,
        and workers may join. By default it is what `tf-crossdev run` was given.
      balance: Whether each worker's share of a batch follows its measured speed.
    """

    def __init__(
        self,
        cluster_resolver: Any = None,
        *,
        devices: Sequence[Any] | None = None,
        cross_device_ops: tf.distribute.CrossDeviceOps | None = None,
        engine: str = "auto",
        hierarchical: bool = True,
        compression: Any = None,
        merge_rows: bool | str = "auto",
        divide_input: bool | str = "auto",
        sync_batch_norm: bool = True,
        timeout: float = 600.0,
        min_workers: int | None = None,
        balance: bool = False,
    ) -> None:
        if merge_rows not in ("auto", True, False):
            raise ValueError(f'merge_rows must be "auto", True or False, not {merge_rows!r}.')
        if not (isinstance(divide_input, bool) or divide_input == "auto"):
            raise ValueError(f'divide_input must be "auto", True or False, not {divide_input!r}.')
        for name, flag in (("sync_batch_norm", sync_batch_norm), ("balance", balance)):
            if not isinstance(flag, bool):
                raise ValueError(f"{name} must be True or False, not {flag!r}.")
        balance = balance or tickets.setting(BALANCE_VARIABLE) == "1"
        min_workers = _checked(min_workers)
        if isinstance(cross_device_ops, GroupOps) or not isinstance(
            cross_device_ops, tf.distribute.CrossDeviceOps | None
        ):
            raise ValueError(
                "cross_device_ops must reduce among one worker's devices, as AllReduce does; "
                f"got {type(cross_device_ops).__name__}."
            )
        in_graph = isinstance(cross_device_ops, MultiWorkerAllReduce)
        cluster = Cluster() if in_graph else find_cluster(cluster_resolver)
        compressor = None if compression is None else Compressor(compression)
        min_workers = None if in_graph or cluster.is_evaluator else min_workers
        self._group, names = join(cluster, devices, engine, hierarchical, timeout, min_workers)
        with self._group.closed_on_error():
            self._while_open = contextlib.ExitStack()
            weakref.finalize(self, self._while_open.close)
            label = f"a new strategy\t{len(names)} devices per worker\tdivide_input={divide_input}"
            label += f"\tbalance={balance}\ta timeline: {bool(tickets.setting(TIMELINE_VARIABLE))}"
            self._while_open.enter_context(
                completion_markers.coordinating_saves(
                    self._group.comm, label, timeout, compresses=bool(compressor)
                )
            )
            local_ops = cross_device_ops or choose_the_best(names)
            ops = GroupOps(self._group, local_ops, bool(merge_rows), compressor)
            lone_ops = GroupOps(GroupHandle(Cluster()), local_ops, bool(merge_rows))
            settings = Settings(merge_rows, sync_batch_norm, balance)
            extended = Extended(self, names, ops, lone_ops, _in_scope, settings, divide_input)
            extended._cluster_resolver = cluster_resolver or _resolver_of(cluster)
            super().__init__(extended)
            self._while_open.callback(extended.failed_steps.close)
            self._while_open.enter_context(outside_of_scope())
            if extended.timeline is not None:
                self._while_open.callback(extended.timeline.close)
            if not extended.comm.is_lone:
                self._while_open.enter_context(adopters.opened(self))

    @property
    def rank(self) -> int:
        """This worker's number; the chief's is 0. With `min_workers` it may change."""
        return self._group.current.rank

    @property
    def local_rank(self) -> int:
        """This worker's number among those of its host."""
        return self._group.current.local_rank

    @property
    def num_workers(self) -> int:
        return self._group.current.size

    @property
    def is_chief(self) -> bool:
        """Whether this is worker 0, and no evaluator."""
        return self._group.current.is_chief

    @property
    def engine(self) -> str:
        """The engine in use, such as "shm" or "shm+gloo", or "local" for a lone worker."""
        return self._group.comm.engine

    @_tf.unconverted
    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        """Reduces as `tf.distribute.Strategy` does. `value` may be a nested structure."""
        mean = is_mean(reduce_op)
        if axis is None:
            return super().reduce("MEAN" if mean else "SUM", value, None)

        def own_sums(structure: Any) -> list[tuple[tf.Tensor, tf.Tensor]]:
            return [
                (tf.reduce_sum(x, axis), tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), _axes(x))))
                for x in map(tf.convert_to_tensor, tf.nest.flatten(structure))
            ]

        def _axes(tensor: tf.Tensor) -> tf.Tensor:
            return tf.constant(tf.nest.flatten(axis), tf.int32) % tf.rank(tensor)

        totals = super().reduce("SUM", self.run(_tf.unconverted(own_sums), (value,)), None)
        results = [x / tf.cast(count, x.dtype) if mean else x for x, count in totals]
        return tf.nest.pack_sequence_as(value, results)

    @_tf.unconverted
    def barrier(self) -> None:
        """Waits until every worker has called it."""
        comm = self.extended.comm
        comm.transact(comm.barrier)

    def alone(self) -> AbstractContextManager[None]:
        """Inside this context, this thread's loops and reductions leave out the other workers."""
        return self.extended.alone()

    def function(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        input_signature: Sequence[Any] | None = None,
        autograph: bool = True,
        jit_compile: bool | None = None,
        reduce_retracing: bool = False,
    ) -> Any:
        """Like `tf.function`, and with its options, for a step that is written for one process.

        All workers call the result together, with the same global batch or with a batch of a
        distributed dataset. Each computes its own rows, and all get the whole results.
        """
        options = Options(input_signature, autograph, jit_compile, reduce_retracing)
        prepare = functools.partial(install.before_a_function, self.extended)
        make = functools.partial(StrategyFunction, self, options=options, prepare=prepare)
        return make if fn is None else make(fn)

    def per_worker(self, data: Any) -> PerWorker:
        """Marks a dataset, generator, `PyDataset` or arrays as this worker's own part of the data.

        Give the result to `fit`, or iterate over it and give its batches to a `function`. A step's
        global batch is the workers' batches joined in rank order. The parts may have any lengths.
        """
        return PerWorker(data, self)

    def explain(self, model_or_function: Any) -> Explanation:
        """Returns how the latest step of a model or a `function` was divided. It prints well."""
        explanation = self.extended.explanations.get(model_or_function)
        if explanation is None and self.num_replicas_in_sync > 1:
            raise CrossDevError(
                "This has made no step under this strategy. Call the model's fit, evaluate or "
                "predict first, or the result of strategy.function."
            )
        return explanation or Explanation(1, 0, 0)

    def stats(self) -> dict[str, Any]:
        """Returns what the group of workers has done so far, and where each one's time has gone."""
        return dict(self.extended.stats())

    def close(self) -> None:
        """Leaves the group of workers, unless something else in this process still uses it."""
        elastic = self._group.current.elastic
        if self.extended.failed_steps.cause() or (elastic and elastic.members.is_dismissed):
            # Its variables must still not be saved.
            refusing = contextlib.ExitStack()
            refusing.enter_context(_saves_served())
            weakref.finalize(self, refusing.close)
        self._while_open.close()
        self._group.close()


def _checked(min_workers: Any) -> int | None:
    if min_workers is None and (text := tickets.setting(MIN_WORKERS_VARIABLE)):
        min_workers = int(text) if text.isascii() and text.isdecimal() and len(text) < 9 else text
    if min_workers is None:
        return None
    if (
        isinstance(min_workers, bool)
        or not isinstance(min_workers, numbers.Integral)
        or min_workers < 1
    ):
        raise ValueError(
            f"min_workers must be a whole number from 1, or None, not {min_workers!r}."
        )
    return int(min_workers)


@contextlib.contextmanager
def outside_of_scope() -> Iterator[None]:
    """Applies the patches that last for as long as a strategy is open."""
    with _saves_served(), install.adopting(), legacy.adopting():
        refresh_patches()
        yield


def refresh_patches() -> None:
    """Extends them to the libraries and classes that have been loaded since."""
    install.refresh()
    legacy.refresh()


@contextlib.contextmanager
def _in_scope() -> Iterator[None]:
    with _saves_served(), averages.patched(), install.active(), legacy.active():
        yield


@contextlib.contextmanager
def _saves_served() -> Iterator[None]:
    with checkpoints.patched(), install.saves_served(), legacy.saves_served():
        yield


def _resolver_of(cluster: Cluster) -> tf.distribute.cluster_resolver.ClusterResolver:
    jobs: dict[str, list[str]] = {}
    # Most launchers tell only worker 0's address, and a lone worker may have none.
    unknown = ["unknown:0"] * (cluster.size - len(cluster.addresses)) if cluster.addresses else []
    for rank, address in enumerate([*cluster.addresses, *unknown]):
        jobs.setdefault(cluster.task(rank)[0], []).append(str(address))
    has_task = jobs or cluster.is_evaluator
    task_type, task_id = cluster.task(cluster.rank) if has_task else (None, None)
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), task_type=task_type, task_id=task_id
    )
