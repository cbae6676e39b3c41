"""Mirrored and sync-on-read variables whose aggregations span all workers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.strategy.variable_methods import VariableMethods

Aggregation = tf.VariableAggregation


class MirroredVariable(VariableMethods, _tf.MirroredVariable):
    @property
    def handle(self) -> tf.Tensor:
        return self._get_on_device_or_primary().handle

    def __tf_experimental_restore_capture__(self, function: Any, placeholder: Any) -> Any:
        """A loaded function takes a lone part as it is, and then also works outside of `run`."""
        if len(self.values) > 1:
            return super().__tf_experimental_restore_capture__(function, placeholder)
        function.graph.replace_capture(self.handle, placeholder)
        return self.handle

    def _update_replica(self, update_fn: Callable[..., Any], value: Any, **kwargs: Any) -> Any:
        replica = current_replica()
        if replica and not replica.acts_for_all:
            if self.trainable and self.dtype.is_floating:
                replica.notes.assigned[id(self)] = self
            if self.aggregation != Aggregation.NONE:
                value = self._aggregate(replica, value)
        return update_fn(self._get_on_device_or_primary(), value, **kwargs)

    def _aggregate(self, replica: Replica, value: Any) -> DenseOrSparse:
        label = "the update of a variable"
        if not isinstance(value, tf.IndexedSlices):
            value = tf.convert_to_tensor(value, self.dtype)
        if self.aggregation == Aggregation.ONLY_FIRST_REPLICA:
            if not isinstance(value, tf.IndexedSlices):
                return replica.from_first([value], label)[0]
            count = None if replica.id == 0 else 0
            rows = replica.gather([value.values[:count], value.indices[:count]], label)
            return tf.IndexedSlices(*rows, value.dense_shape)
        return replica.sum([value], label, mean=self.aggregation == Aggregation.MEAN)[0]


class SyncOnReadVariable(VariableMethods, _tf.SyncOnReadVariable):
    """Reading it outside of `strategy.run` is a collective, which all workers must take part in."""

    @property
    def is_whole(self) -> bool:
        """Whether every copy holds its value, so that reading it needs no collective."""
        return bool(self.distribute_strategy.extended.keeps_totals)

    def _is_used_across_replicas(self) -> bool:
        inside = current_replica() is not None or _tf.get_update_replica_id() is not None
        return not inside and not _tf.is_saving_non_distributed()

    def _get_cross_replica(self) -> tf.Tensor:
        if self.is_whole:
            return self._primary.read_value()
        if self.aggregation != Aggregation.ONLY_FIRST_REPLICA:
            return super()._get_cross_replica()
        comm = self.distribute_strategy.extended.comm
        return any_tensor.broadcast(comm, [self._primary.read_value()], "a variable's value")[0]

    def value(self) -> tf.Tensor:
        return self.read_value() if self._is_used_across_replicas() else super().value()

    def assign(
        self, value: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> Any:
        if not self._is_used_across_replicas():
            return super().assign(value, use_locking, name, read_value)
        value = tf.convert_to_tensor(value, self.dtype)
        # A sum goes to one replica: dividing it would round, and lose the remainder of a count.
        is_chief = self.distribute_strategy.extended.comm.rank == 0
        updates = []
        for i, part in enumerate(self.values):
            holds_it = self.is_whole or self.aggregation != Aggregation.SUM or (is_chief and i == 0)
            with tf.device(part.device):
                own = value if holds_it else tf.zeros_like(value)
                updates.append(part.assign(own, read_value=False))
        with tf.control_dependencies([update for update in updates if update is not None]):
            if not read_value:
                return tf.no_op()
            return self if tf.executing_eagerly() else tf.identity(value)

    def assign_add(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_used_across_replicas():
            return super().assign_add(value, *args, **kwargs)
        return self.assign(self.read_value() + value, *args, **kwargs)

    def assign_sub(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return self.assign_add(-tf.convert_to_tensor(value, self.dtype), *args, **kwargs)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": self.read_value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        return self.assign(restored_tensors["VARIABLE_VALUE"], read_value=False)


_CLASSES = {
    tf.VariableSynchronization.ON_WRITE: MirroredVariable,
    tf.VariableSynchronization.ON_READ: SyncOnReadVariable,
}


def create(
    strategy: tf.distribute.Strategy,
    comm: Communicator,
    devices: Sequence[str],
    next_creator: Callable[..., tf.Variable],
    arguments: dict[str, Any],
) -> tf.Variable:
    """A variable with a part on each device, all starting from the chief's initial value."""
    initial = arguments.get("initial_value")  # A SavedModel's variables get theirs later.
    adopted = arguments.pop("crossdev_adopted", None)

    def chiefs_value() -> tf.Tensor:
        value = initial() if callable(initial) else initial
        if isinstance(value, _tf.CheckpointInitialValue):
            value = value.wrapped_value
        tensor = tf.convert_to_tensor(value, arguments.get("dtype"))
        if comm.is_in_transaction:  # A failure would leave its layer half built.
            return tensor
        # No name in the label: workers that have built other things count names differently.
        label = "a new variable's initial value"
        return comm.transact(lambda: any_tensor.broadcast(comm, [tensor], label))[0]

    def create_parts(**options: Any) -> list[tf.Variable]:
        with tf.device(devices[0]):
            first = None if initial is None else chiefs_value()
        parts: list[tf.Variable] = []
        if adopted is not None:
            if checksums.of_tensor(first) != checksums.of_tensor(adopted.read_value()):
                # The copy takes over the old buffer, which the allocator would otherwise keep idle.
                adopted.assign(first)
                adopted.assign(tf.raw_ops.DeepCopy(x=first))
            parts.append(adopted)
        for i, device in list(enumerate(devices))[len(parts) :]:
            if parts:
                options["name"] = f"{parts[0].name.split(':')[0]}/replica_{i}/"
            with tf.device(device):
                own = None if first is None else tf.identity(first)
                parts.append(next_creator(**{**options, "initial_value": own}))
        return parts

    # Made at once, a variable is whole even if the function that is being traced fails later.
    is_symbolic = tf.is_symbolic_tensor(initial)
    with contextlib.nullcontext() if is_symbolic else tf.init_scope():
        variable = _tf.distribute_utils.create_mirrored_variable(
            strategy, create_parts, _CLASSES, {}, **arguments
        )
    _tf.mark_handles(variable)
    return variable


def adopting(plain: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a strategy's new variable has `plain` as its first copy.

    So the functions, checkpoints and attributes that hold `plain` go on seeing its value.
    """
    return _tf.creating_variables_with(lambda create, **x: create(**x, crossdev_adopted=plain))


def adopt(strategy: tf.distribute.Strategy, plain: Any) -> None:
    """Distributes a `tf.Variable`, with the chief's value. See `distributed_or_plain`."""
    with _tf.outside_of_replicas(strategy), adopting(plain):
        plain.crossdev_distributed = tf.Variable(plain.read_value(), plain.trainable)


def distributed_or_plain(variable: Any) -> Any:
    """Returns the distributed variable of which it is a copy, or else itself."""
    is_plain = isinstance(variable, _tf.ResourceVariable)
    owner = _tf.owner_of(variable.handle) if is_plain else None
    return variable if owner is None else owner


def copies_of(variable: Any) -> Sequence[Any]:
    return variable.values if isinstance(variable, _tf.DistributedVariable) else [variable]


def is_replicated(variable: Any) -> bool:
    """Whether it is mirrored or plain, so that a compiled step keeps it the same on all workers."""
    return isinstance(variable, tf.Variable) and not isinstance(variable, _tf.SyncOnReadVariable)
