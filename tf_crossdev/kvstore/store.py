"""The public `KVStore` class, and `create`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.cluster import Cluster, find_cluster
from tf_crossdev.comm.compression import Compressor, TwoBit
from tf_crossdev.comm.process_group import GroupHandle
from tf_crossdev.cross_device.devices import copy_to, full_name, place_of
from tf_crossdev.kvstore import arguments, state_file
from tf_crossdev.kvstore.arguments import Key
from tf_crossdev.kvstore.key_optimizer import KeyOptimizer
from tf_crossdev.kvstore.merging import Merger
from tf_crossdev.kvstore.values import (
    DenseValue,
    ShardedValue,
    SparseValue,
    StoredValue,
    plain_variable,
)
from tf_crossdev.strategy.saving import checkpoints, completion_markers

# Whether each type merges on the devices, and whether it spans the workers.
_TYPES = {
    "local": (False, False),
    "local_update_cpu": (False, False),
    "local_allreduce_cpu": (False, False),
    "device": (True, False),
    "local_allreduce_device": (True, False),
    "dist_sync": (False, True),
    "dist_device_sync": (True, True),
}
_CHECKPOINT_FORMAT = 1


def create(
    name: str = "local",
    *,
    cluster_resolver: Any = None,
    engine: str = "auto",
    timeout: float = 600.0,
) -> "KVStore":
    """Returns a new store. A `dist_` store waits for the other workers to make theirs.

    Args:
      name: "local" merges on the CPU, and "device" on the devices. "dist_sync" and
        "dist_device_sync" also sum over all workers.
      cluster_resolver: As for `MultiWorkerStrategy`, for the `dist_` types.
      engine: As for `MultiWorkerStrategy`, for the `dist_` types.
      timeout: As for `MultiWorkerStrategy`, for the `dist_` types.
    """
    return KVStore(name, cluster_resolver=cluster_resolver, engine=engine, timeout=timeout)


class KVStore(tf.__internal__.tracking.Trackable):
    """Values by key, to which devices and workers push and from which they pull.

    Keys are ints or strings, alone or in lists. Values are tensors, variables, NumPy arrays or
    `IndexedSlices`; a list of them for one key means one for each device. A call with a bad
    argument changes nothing. On a `dist_` store, all workers must `init` and `push` alike.
    """

    def __init__(
        self,
        name: str = "local",
        *,
        cluster_resolver: Any = None,
        engine: str = "auto",
        timeout: float = 600.0,
    ) -> None:
        self._type = name.strip().lower() if isinstance(name, str) else ""
        if self._type not in _TYPES:
            raise ValueError(f"There is no store of type {name!r}. There are: {', '.join(_TYPES)}.")
        on_devices, is_distributed = _TYPES[self._type]
        cluster = find_cluster(cluster_resolver) if is_distributed else Cluster()
        self._membership = GroupHandle(cluster, engine, timeout)
        self._while_open = contextlib.ExitStack()
        weakref.finalize(self, self._while_open.close)
        with self._membership.closed_on_error():
            comm = self._membership.comm
            comm.rule_out("a KVStore")
            self._while_open.enter_context(
                completion_markers.coordinating_saves(comm, "a new KVStore", timeout)
            )
            self._while_open.enter_context(checkpoints.patched())
        self._merger = Merger(self._membership, is_distributed)
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        self._elements_on = dict.fromkeys(map(full_name, devices if on_devices else ["/cpu:0"]), 0)
        self._stored: dict[Key, StoredValue] = {}
        self._updater: Callable[[Key, DenseOrSparse, tf.Variable], Any] | None = None
        self._optimizer: Any = None
        self._optimizers: dict[Key, KeyOptimizer] = {}
        self._track_trackable(plain_variable(tf.constant(_CHECKPOINT_FORMAT)), "format")

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        return self._membership.comm.rank

    @property
    def num_workers(self) -> int:
        return self._membership.comm.size

    def init(self, key: Any, value: Any, sharded: bool = False) -> None:
        """Gives keys their first values, which are those of worker 0's first device.

        A key that starts as `IndexedSlices` is stored sparse. With `sharded`, each of its rows
        lies on one worker, so all workers must pull it together.
        """
        if not isinstance(sharded, bool):
            raise ValueError(f"sharded must be True or False, not {sharded!r}.")
        self._add(*self._first_values(key, value, sharded))

    def broadcast(self, key: Any, value: Any, out: Any = None) -> Any:
        """Calls `init`, and returns what `pull` then does."""
        keys, stored = self._first_values(key, value)
        arguments.outputs(key, out, keys, stored)
        self._add(keys, stored)
        return self.pull(key, out)

    @_tf.unconverted
    def push(self, key: Any, value: Any, priority: Any = 0) -> None:
        """Sums each key's values, and hands the sum to the updater."""
        keys, stored = self._look_up(key)
        given = arguments.by_key(key, value, "value")
        pushed: dict[
            Key, list[DenseOrSparse]
        ] = {}  # A key that comes twice has all its values summed.
        for i in arguments.by_priority(key, priority):
            one, entry = keys[i], stored[i]
            parts = arguments.device_values(one, given[i], entry.dtype)
            checked = [arguments.checked(one, part, entry.shape, entry.dtype) for part in parts]
            pushed.setdefault(one, []).extend(checked)
        with _after(list(pushed.values())):
            sums = self._merger.sums(pushed, self._stored)
        with _after(list(sums.values())):
            for one in pushed:
                with tf.device(self._stored[one].device):
                    self._apply(one, sums[one])

    @_tf.unconverted
    def pull(self, key: Any, out: Any = None, priority: Any = 0, ignore_sparse: bool = True) -> Any:
        """Returns each key's value, and assigns it to the variables in `out`.

        MXNet's `ignore_sparse` has no effect: it is for sparse arrays in `out`, not variables.
        """
        keys, stored = self._look_up(key)
        variables = arguments.outputs(key, out, keys, stored)
        values: dict[int, DenseOrSparse] = {}
        for i in arguments.by_priority(key, priority):
            with tf.device(stored[i].device):
                values[i] = stored[i].read()
            for variable in variables[i]:
                variable.assign(stored[i].to_dense(values[i]))
        return _one_or_list(key, values)

    @_tf.unconverted
    def pushpull(self, key: Any, value: Any, out: Any = None, priority: Any = 0) -> Any:
        """Calls `push`, and returns what `pull` then does."""
        arguments.outputs(key, out, *self._look_up(key))
        self.push(key, value, priority)
        return self.pull(key, out, priority)

    @_tf.unconverted
    def row_sparse_pull(self, key: Any, out: Any = None, priority: Any = 0, *, row_ids: Any) -> Any:
        """Returns some rows as `IndexedSlices`, and refreshes just those in the variables in `out`.

        A key may have several tensors of `row_ids`, each with its own result on its own device.
        Its list of variables in `out` then has one for each of them.
        """
        keys, stored = self._look_up(key)
        variables = arguments.outputs(key, out, keys, stored)
        asked = [arguments.row_id_tensors(ids) for ids in arguments.by_key(key, row_ids, "row_ids")]
        indices = []
        for one, entry, (tensors, _), own in zip(keys, stored, asked, variables, strict=True):
            if own and len(tensors) not in (1, len(own)):
                raise ValueError(
                    f"Key {one!r} has {len(tensors)} of row_ids but {len(own)} of out."
                )
            indices.append([arguments.sorted_ids(one, ids, entry.shape) for ids in tensors])
        results: dict[int, Any] = {}
        with _after(indices):
            for i in arguments.by_priority(key, priority):
                (tensors, several), entry = asked[i], stored[i]
                with tf.device(entry.device):
                    sizes = tf.stack([tf.size(ids) for ids in indices[i]])  # One read serves all.
                    rows = tf.split(
                        entry.read_rows(tf.concat(indices[i], 0)), sizes, num=len(tensors)
                    )
                    pulled = list(map(entry.slices, indices[i], rows))
                pulled = [copy_to(x, place_of(ids)) for x, ids in zip(pulled, tensors, strict=True)]
                for j, variable in enumerate(variables[i]):
                    variable.scatter_update(pulled[j % len(pulled)])
                results[i] = pulled if several else pulled[0]
        return _one_or_list(key, results)

    def set_updater(self, fn: Callable[[Key, DenseOrSparse, tf.Variable], Any] | None) -> None:
        """Has each push call `fn(key, merged, stored_variable)`. None restores the default.

        The default replaces the stored value with the sum.
        """
        if fn is not None and not callable(fn):
            raise TypeError(f"The updater must be a function, not {type(fn).__name__}.")
        self._updater, self._optimizer, self._optimizers = fn, None, {}

    def set_optimizer(self, optimizer: Any) -> None:
        """Has each push apply the sum as a gradient. Every key gets its own, fresh, state."""
        import keras

        if not isinstance(optimizer, keras.Optimizer) or hasattr(optimizer, "inner_optimizer"):
            raise TypeError(f"Expected a plain Keras optimizer, not {type(optimizer).__name__}.")
        self._activate(_optimizers_for(optimizer, self._stored))
        self._updater, self._optimizer = None, optimizer

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """With `{"type": "2bit", "threshold": 0.5}`, quantizes the dense values that travel."""
        options = dict(compression_params) if isinstance(compression_params, Mapping) else {}
        if options.pop("type", None) != "2bit" or options.keys() - {"threshold"}:
            raise ValueError(
                f'Expected {{"type": "2bit", "threshold": 0.5}}, not {compression_params!r}.'
            )
        self._merger.compressor = Compressor(TwoBit(**options))

    def save_optimizer_states(self, path: Any, dump_optimizer: bool = False) -> None:
        """Writes the optimizer state to a file. With a sharded key, all workers must call it."""
        if dump_optimizer:
            raise ValueError(
                "dump_optimizer=True would need a pickle; call set_optimizer before loading."
            )
        state_file.save(path, self._optimizer_name(), self._optimizers)

    def load_optimizer_states(self, path: Any) -> None:
        """Loads the optimizer state of a store with the same keys and kind of optimizer."""
        state_file.load(path, self._optimizer_name(), self._optimizers)

    @_tf.unconverted
    def barrier(self) -> None:
        """Waits until every worker has called it."""
        self._membership.require_open()
        self._membership.comm.barrier()

    def stats(self) -> dict[str, Any]:
        """Returns this worker's counts of collectives, bytes sent and seconds spent waiting."""
        return self._membership.comm.stats()

    def close(self) -> None:
        """Leaves the group of workers, unless something else in this process still uses it."""
        self._while_open.close()
        self._membership.close()

    def _keys(self, key: Any) -> list[Key]:
        keys = arguments.keys_of(key)
        for one in keys:
            if isinstance(one, str) != isinstance(first := next(iter(self._stored), keys[0]), str):
                raise TypeError(f"A store does not mix int and str keys, as {first!r} and {one!r}.")
        return keys

    def _look_up(self, key: Any) -> tuple[list[Key], list[StoredValue]]:
        self._membership.require_open()
        keys = self._keys(key)
        for one in keys:
            if one not in self._stored:
                raise KeyError(f"The key {one!r} is unknown; call init for it first.")
        return keys, [self._stored[one] for one in keys]

    def _first_values(
        self, key: Any, value: Any, sharded: bool = False
    ) -> tuple[list[Key], list[StoredValue]]:
        self._membership.require_open()
        if not tf.executing_eagerly():
            raise RuntimeError("A key must be initialised outside of tf.function.")
        keys, values, seen = self._keys(key), [], set(self._stored)
        for one, given in zip(keys, arguments.by_key(key, value, "value"), strict=True):
            if one in seen:
                raise ValueError(f"The key {one!r} is already initialised.")
            seen.add(one)
            values.append(arguments.first_value(one, given, sharded))
        if sharded:
            comm = self._membership.comm
            return keys, [ShardedValue(*pair, comm) for pair in zip(keys, values, strict=True)]
        stored: list[StoredValue] = []
        elements_on = dict(self._elements_on)  # A copy, since the call may still fail.
        for first in self._merger.from_worker_0(keys, values):
            if isinstance(first, tf.IndexedSlices):
                stored.append(SparseValue(first))
            else:
                device = min(elements_on, key=elements_on.__getitem__)
                elements_on[device] += first.shape.num_elements()
                stored.append(DenseValue(first, device))
        return keys, stored

    def _add(self, keys: Sequence[Key], stored: Sequence[StoredValue]) -> None:
        new = dict(zip(keys, stored, strict=True))
        optimizers = {} if self._optimizer is None else _optimizers_for(self._optimizer, new)
        for one, entry in new.items():
            self._stored[one] = entry
            self._track_trackable(entry.trackable, f"value {one!r}")
            if isinstance(entry, DenseValue):
                self._elements_on[entry.device] += entry.shape.num_elements()
        self._activate(optimizers)

    def _activate(self, optimizers: dict[Key, KeyOptimizer]) -> None:
        self._optimizers.update(optimizers)
        for one, optimizer in optimizers.items():
            holder = tf.train.Checkpoint(state=optimizer.activate())
            self._track_trackable(holder, f"optimizer {one!r}", overwrite=True)

    def _optimizer_name(self) -> str:
        if self._optimizer is None:
            raise ValueError("The store has no optimizer; call set_optimizer first.")
        return str(self._optimizer.__class__.__name__)

    def _apply(self, key: Key, merged: DenseOrSparse) -> None:
        if self._optimizer is not None:
            self._optimizers[key].apply(merged)
        elif self._updater is not None:
            autograph = tf.__internal__.autograph
            context = autograph.control_status_ctx()
            updater = autograph.tf_convert(self._updater, context, convert_by_default=False)
            self._stored[key].update(merged, functools.partial(updater, key))
        else:
            self._stored[key].replace(merged)


def _optimizers_for(optimizer: Any, stored: Mapping[Key, StoredValue]) -> dict[Key, KeyOptimizer]:
    if tf.distribute.has_strategy():
        raise RuntimeError("Set up a store with an optimizer outside of a strategy's scope.")
    return {key: KeyOptimizer(optimizer, key, entry) for key, entry in stored.items()}


def _after(values: Any) -> Any:
    """Makes a graph's ops wait for `values`, so that nothing changes unless all checks pass."""
    return tf.control_dependencies(tf.nest.flatten(values, expand_composites=True))


def _one_or_list(key: Any, results: dict[int, Any]) -> Any:
    return [results[i] for i in range(len(results))] if arguments.is_list(key) else results[0]
