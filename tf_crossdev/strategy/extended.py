"""Implements TensorFlow's `StrategyExtended` interface on a group of workers."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf, log, tracing
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.compression import Residuals
from tf_crossdev.comm.process_group import ProcessGroup
from tf_crossdev.cross_device.base import is_mean
from tf_crossdev.cross_device.collective import GroupOps
from tf_crossdev.data import distributing
from tf_crossdev.data.config import InputClock, InputConfig, LatestBatchSize
from tf_crossdev.data.datasets import DistributedDataset
from tf_crossdev.data.row_shares import RowShares
from tf_crossdev.strategy import position_ids, variables
from tf_crossdev.strategy.pace import Pace
from tf_crossdev.strategy.replica import Replica, RunNotes, current_replica
from tf_crossdev.strategy.run_checks import RunChecks
from tf_crossdev.strategy.saving.failed_steps import FailedSteps
from tf_crossdev.strategy.timeline import Timeline


class Settings(NamedTuple):
    """The strategy's arguments that concern its steps."""

    merge_rows: bool | str
    sync_batch_norm: bool
    balance: bool = False


class Extended(_tf.MirroredExtended):
    """Inherits only how a worker updates and reads its own copies of variables."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        devices: tuple[str, ...],
        ops: GroupOps,
        lone_ops: GroupOps,
        scope_hook: Callable[[], AbstractContextManager[None]],
        settings: Settings,
        divide_input: bool | str,
    ) -> None:
        """`lone_ops` take the place of `ops` inside `alone()`.

        `scope_hook()` is entered with every scope, and `settings` are for the code it installs.
        """
        _tf.StrategyExtendedV1.__init__(self, strategy)
        self._devices = devices
        self.scope_hook, self.settings = scope_hook, settings
        self.input_clock, self.input_latest = InputClock(), LatestBatchSize()
        self._divide_input = divide_input
        # How the latest step of each model, or `strategy.function`, was divided.
        self.explanations: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.sync_on_read_variables = weakref.WeakValueDictionary[int, Any]()  # By id.
        self.is_automatic = False  # Whether the launcher has made it, for a script without one.
        self.has_stepped = False
        self._thread = os.getpid(), threading.get_ident()
        self._run_checks = RunChecks()
        self._is_users_input = True
        self._warned: set[str] = set()
        self._group_ops, self._lone_ops = ops, lone_ops
        self.failed_steps = FailedSteps(self.comm)
        self.shares_memory = self.comm.host is not None  # With other workers; also in `alone()`.
        # The group over which large optimizer state is sharded, if any; also in `alone()`.
        is_native = self.comm.engine.endswith(("gloo", "mpi")) and not ops.compresses
        shards = self.comm.crosses_hosts and is_native and not self.comm.is_elastic
        self.sharding_group = ops.group if shards else None
        # Whether every worker holds the totals of metrics, so that none is lost with a worker.
        self.keeps_totals = self.comm.is_elastic
        self._shares = RowShares(ops.comm, len(devices), balances=settings.balance)
        self._lone_shares = RowShares(lone_ops.comm, len(devices))
        self.timeline = Timeline.if_asked_for(ops.comm)
        self.input_clock.note_span = self.timeline.note if self.timeline else None
        self._pace = Pace(ops.comm, self.input_clock, self._shares, self.timeline)
        self._lone_pace = Pace(lone_ops.comm, self.input_clock, self._lone_shares, None)
        self._clones: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @property
    def ops(self) -> GroupOps:
        return self._lone_ops if self.is_alone else self._group_ops

    @property
    def comm(self) -> Communicator:
        """The current Communicator. Inside `alone()` it has only this worker."""
        return self.ops.comm

    @property
    def process_group(self) -> ProcessGroup:
        """The current group. Unlike `comm`, it can still be asked after `close()`."""
        return self.ops.group.current

    @property
    def shares(self) -> RowShares:
        return self._lone_shares if self.is_alone else self._shares

    @property
    def pace(self) -> Pace:
        return self._lone_pace if self.is_alone else self._pace

    def stats(self) -> dict[str, Any]:
        return self._pace.stats()

    def alone(self) -> Any:
        """Returns a context, or a decorator, in which this thread works without the others."""
        return tracing.entered(id(self))

    @property
    def is_alone(self) -> bool:
        return tracing.is_in(id(self))

    @property
    def is_own_thread(self) -> bool:
        """Whether this is the thread that has made the strategy."""
        return self._thread == (os.getpid(), threading.get_ident())

    @property
    def residuals(self) -> Residuals | None:
        return self.ops.residuals

    def warn_once(self, message: str) -> None:
        """Gives a warning that all workers find alike, once for the job."""
        if message not in self._warned:
            self._warned.add(message)
            log.job_warning(message, self._group_ops.group.current.rank)

    def _scope(self, strategy: tf.distribute.Strategy) -> "_Scope":
        return _Scope(super()._scope(strategy), self.scope_hook)

    # Variables

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> tf.Variable:
        devices = getattr(kwargs.pop("colocate_with", None), "_devices", self._devices)
        strategy = self._container_strategy()
        variable = variables.create(strategy, self.comm, devices, next_creator, kwargs)
        if isinstance(variable, variables.SyncOnReadVariable):
            self.sync_on_read_variables[id(variable)] = variable
        return variable

    def _validate_colocate_with_variable(self, colocate_with_variable: Any) -> None:
        """Any will do: a compiled step may train a variable that was made outside of the scope."""

    # Running

    def running_whole_step(self) -> AbstractContextManager[None]:
        """Encloses a step that is written for one process."""
        if self.is_alone:
            return contextlib.nullcontext()
        self.has_stepped = True
        return self.failed_steps.running(trains=False)  # It says itself if it is not atomic.

    def _running_replicas(self) -> AbstractContextManager[None]:
        if self.is_alone:
            return contextlib.nullcontext()
        self.has_stepped = True
        if not self.failed_steps.is_in_step:
            self._shares.keep_even()
            self._divide_totals()
        return self.failed_steps.running_replicas(not tf.executing_eagerly())

    def _divide_totals(self) -> None:
        """Lets each replica count for itself, which the loss of a worker would spoil."""
        if not self.keeps_totals:
            return
        self.comm.rule_out("strategy.run; strategy.function has no such limit")
        self.keeps_totals = False
        with _tf.outside_of_replicas(self._container_strategy()):
            for variable in list(self.sync_on_read_variables.values()):
                variable.assign(variable.values[0].read_value())

    def _call_for_each_replica(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        comm = self.process_group.comm
        with self._running_replicas(), comm.own_errors():
            self._run_checks.before(comm, (args, kwargs))
            results = self._run_replicas(fn, args, kwargs, notes := RunNotes())
            self._run_checks.after(comm, fn, (args, kwargs), notes)
        return results

    def _run_replicas(self, fn: Callable[..., Any], args: Any, kwargs: Any, notes: RunNotes) -> Any:
        strategy, is_alone = self._container_strategy(), self.is_alone
        is_traced = isinstance(fn, _tf.Function)
        follows = self.all_replicas > 1 and position_ids.mark((args, kwargs)) and not is_traced

        def on_replica(own_args: Any, own_kwargs: Any, local_id: int, thread: Any = None) -> Any:
            following = position_ids.following() if follows else contextlib.nullcontext()
            with Replica(strategy, local_id, thread, notes), following:
                return fn(*own_args, **own_kwargs)

        def in_thread(*own_args: Any, **own_kwargs: Any) -> Any:
            thread = tf.distribute.get_replica_context()
            with self.alone() if is_alone else contextlib.nullcontext():
                return on_replica(own_args, own_kwargs, thread._replica_id, thread)

        if len(self._devices) == 1:
            with tf.device(self._devices[0]), self._own_random_seed():
                args, kwargs = _tf.distribute_utils.select_replica(0, (args, kwargs))
                return on_replica(args, kwargs, 0)
        if is_traced:
            return self._clone(fn)(*args, **kwargs)
        with self._own_random_seed():
            return _tf.mirrored_run._call_for_each_replica(strategy, in_thread, args, kwargs)

    def _clone(self, function: Any) -> Any:
        """Returns a `tf.function` around all replicas, since they cannot merge inside of one."""
        if function not in self._clones:
            original = weakref.ref(function)

            @_tf.unconverted
            def for_all(*args: Any, **kwargs: Any) -> Any:
                python_function = getattr(original(), "python_function")  # noqa: B009
                return self._container_strategy().run(python_function, args, kwargs)

            self._clones[function] = tf.function(for_all, autograph=function._autograph)
        return self._clones[function]

    @contextlib.contextmanager
    def _own_random_seed(self) -> Iterator[None]:
        """Offsets the global seed by the rank, so that workers draw different numbers."""
        eager = tf.executing_eagerly()
        holder = _tf.context() if eager else tf.compat.v1.get_default_graph()
        name = "_seed" if eager else "seed"
        seed = getattr(holder, name)
        if seed is not None:
            setattr(holder, name, seed + 1_000_003 * self.process_group.rank)
        try:
            yield
        finally:
            if seed is not None:
                setattr(holder, name, seed)

    def _use_merge_call(self) -> bool:
        """Each replica updates its own copies, so optimizers work inside `tf.cond`."""
        return False

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return tf.distribute.get_replica_context().all_reduce(reduce_op, value)

    def _replica_ctx_update(
        self,
        var: Any,
        fn: Callable[..., Any],
        args: Any = (),
        kwargs: Any = None,
        group: bool = True,
    ) -> Any:
        own = var._get_on_device_or_primary() if isinstance(var, _tf.DistributedVariable) else var
        return fn(own, *args, **(kwargs or {}))

    # Reductions

    def _by_replica(self, value: Any) -> Any:
        """Returns a distributed value. A plain one stands for a copy on each local replica."""
        if len(self._devices) == 1 or isinstance(value, tf.distribute.DistributedValues):
            return value
        return _tf.PerReplica([value] * len(self._devices))

    @_tf.unconverted
    def reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any = None) -> Any:
        pairs = [(leaf, destinations) for leaf in tf.nest.flatten(value)]
        return tf.nest.pack_sequence_as(value, self.batch_reduce_to(reduce_op, pairs, options))

    @_tf.unconverted
    def batch_reduce_to(
        self, reduce_op: Any, value_destination_pairs: Any, options: Any = None
    ) -> list[Any]:
        name = "MEAN" if is_mean(reduce_op) else "SUM"
        return super().batch_reduce_to(name, value_destination_pairs, options)

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> list[Any]:
        given = [(self._by_replica(value), to) for value, to in pairs]
        return list(self.comm.transact(lambda: self.ops.batch_reduce(reduce_op, given)))

    def _reduce(self, reduce_op: Any, value: Any) -> Any:
        return self.reduce_to(reduce_op, value, _tf.current_device() or "/device:CPU:0")

    def _gather_to_implementation(
        self, value: Any, destinations: Any, axis: int, options: Any
    ) -> Any:
        def gather(leaf: Any) -> Any:
            return self.ops.gather(self._by_replica(leaf), destinations, axis)

        return self.comm.transact(lambda: tf.nest.map_structure(gather, value))

    def _broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        if isinstance(tensor, int | float):  # Left to take the dtype of whatever it is used with.
            return tensor
        return self.ops.broadcast(tensor, destinations)

    # Input

    @property
    def input(self) -> InputConfig:
        return InputConfig(
            self.comm,
            self._devices,
            self.shares,
            self.input_clock,
            self.input_latest,
            self._divide_input,
            self.warn_once,
            self._group_ops.group.current.cpus,
            lambda: self.process_group.size,
            self._is_users_input,
        )

    @contextlib.contextmanager
    def input_undivided(self) -> Iterator[None]:
        """Encloses the use of a pipeline that the user has not written, and so cannot change."""
        before, self._is_users_input = self._is_users_input, False
        try:
            yield
        finally:
            self._is_users_input = before

    def _experimental_distribute_dataset(self, dataset: Any, options: Any) -> DistributedDataset:
        _require_per_worker(options)
        return distributing.from_global(dataset, self.input)

    def _distribute_datasets_from_function(
        self, dataset_fn: Callable[[tf.distribute.InputContext], Any], options: Any
    ) -> DistributedDataset:
        _require_per_worker(options)
        comm = self.comm
        context = tf.distribute.InputContext(comm.size, comm.rank, self._num_replicas_in_sync)
        return distributing.from_per_worker(dataset_fn(context), self.input)

    def _make_dataset_iterator(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            "make_dataset_iterator and make_input_fn_iterator are deprecated. Use "
            "experimental_distribute_dataset or distribute_datasets_from_function."
        )

    _make_input_fn_iterator = _make_dataset_iterator

    def _experimental_distribute_values_from_function(self, value_fn: Callable[[Any], Any]) -> Any:
        values = []
        for local_id, device in enumerate(self._devices):
            context = tf.distribute.experimental.ValueContext(
                self._get_replica_id_in_sync_group(local_id), self._num_replicas_in_sync
            )
            with tf.device(device):
                values.append(value_fn(context))
        return _tf.distribute_utils.regroup(values, always_wrap=True)

    # Ranks and replica ids

    @property
    def all_replicas(self) -> int:
        return self.process_group.size * len(self._devices)

    @property
    def _num_replicas_in_sync(self) -> int:
        replica = current_replica()
        ours = replica is not None and replica.strategy.extended is self
        return replica.num_replicas_in_sync if replica and ours else self.all_replicas

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return self.process_group.rank * len(self._devices) + replica_id

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return replica_id_in_sync_group % len(self._devices)

    def _in_multi_worker_mode(self) -> bool:
        return self.process_group.size > 1

    @property
    def experimental_between_graph(self) -> bool:
        return True

    @property
    def _task_id(self) -> int:
        """KerasTuner names a worker's temporary folder by it."""
        return self.process_group.rank

    @property
    def should_checkpoint(self) -> bool:
        """A script for one process expects to find its files on every worker."""
        return self.process_group.is_chief or self.is_automatic

    @property
    def should_save_summary(self) -> bool:
        return self.process_group.rank == 0


def current_strategy() -> Any:
    """Returns the strategy of this thread if it is one of ours, else None."""
    strategy = tf.distribute.get_strategy()
    return strategy if isinstance(strategy.extended, Extended) else None


class _Scope:
    """TensorFlow's scope inside of the hook's context. It can be entered again, as theirs can."""

    def __init__(self, scope: Any, hook: Callable[[], AbstractContextManager[None]]) -> None:
        self._scope, self._hook = scope, hook
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> tf.distribute.Strategy:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._hook())
            strategy = stack.enter_context(self._scope)
            self._entered.append(stack.pop_all())
        return strategy

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


def _require_per_worker(options: Any) -> None:
    per_replica = tf.distribute.InputReplicationMode.PER_REPLICA
    if options is not None and options.experimental_replication_mode == per_replica:
        raise NotImplementedError("Only InputReplicationMode.PER_WORKER is supported.")
