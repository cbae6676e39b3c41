"""Hands an optimizer's update to the fused update of `compiler/update/`."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util import _tf
from tf_crossdev._util.context import Attributes
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.update import fused, primitive, sharded_slots, shared_variables
from tf_crossdev.compiler.update.expressions import NotFusableError, UpdateRule
from tf_crossdev.compiler.update.fused import FusedUpdate
from tf_crossdev.cross_device.devices import is_gpu
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters.variables import inner
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.strategy.variables import copies_of

_SAMPLE_OF_A_GPU = 4096
_sharded_states = weakref.WeakKeyDictionary[Any, sharded_slots.State]()  # By optimizer.


def _is_built_in(optimizer: Any) -> bool:
    """Whether it is one of Keras's own, and no subclass."""
    return getattr(keras.optimizers, type(optimizer).__name__, None) is type(optimizer)


def _runs_natively(extended: Any) -> bool:
    devices = extended.worker_devices
    if len(devices) > 1 or is_gpu(devices[0]) or _native.why_unavailable("shm"):
        return False
    if not (reaches := bool(_native.load("shm").functions.crossdev_reaches_variables())):
        extended.warn_once(
            f"TensorFlow {tf.__version__} does not let a plugin write to variables, so each worker "
            "runs Keras's own update, which is slower. TensorFlow 2.16 and 2.22 do."
        )
    return reaches


def _can_fuse(optimizer: Any, replica: Replica) -> bool:
    """Inside `strategy.run`, a subclass may make collectives, which must be traced only once."""
    in_function = tf.inside_function() and _tf.executing_eagerly_outside_functions()
    is_plain = _is_built_in(optimizer) and not _tf.is_compiling_or_exporting()
    suits = in_function and (primitives.is_tracing() or is_plain)
    return suits and _runs_natively(replica.strategy.extended)


def add_slot(
    original: Original, optimizer: Any, reference_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    """Notes whose slot it is, and lets the workers share it or shard it."""
    slot = original(optimizer, reference_variable, *args, **kwargs)
    extended = compat.strategy_of_optimizer(optimizer).extended
    if _note_slot(extended, inner(slot), reference_variable) and _can_shard(extended):
        if optimizer not in _sharded_states:
            _sharded_states[optimizer] = sharded_slots.State(extended.sharding_group.current)
        sharded_slots.guard(inner(slot).values[0], _sharded_states[optimizer])
    return slot


def adopt_slots(optimizer: Any) -> None:
    """Notes the slots of an optimizer that was built outside of the scope, and shares them.

    They are not sharded, since a graph may have captured them.
    """
    for slot, weight in compat.slots_of(optimizer):
        if "slot_of" not in vars(inner(slot)):
            _note_slot(compat.strategy_of_optimizer(optimizer).extended, inner(slot), weight)


def _note_slot(extended: Any, slot: Any, weight: Any) -> bool:
    """Returns whether it is one that the fused update can write."""
    if is_fit := isinstance(slot, _tf.MirroredVariable) and slot.shape == weight.shape:
        slot.slot_of = _tf.key_of(inner(weight))
        if (extended.shares_memory or extended.sharding_group) and _runs_natively(extended):
            shared_variables.release_zeros(slot.values[0])
    return bool(is_fit)


def _can_shard(extended: Any) -> bool:
    has_links = extended.sharding_group and not _native.why_unavailable("gloo")
    return bool(has_links) and _runs_natively(extended)


def apply(original: Original, optimizer: Any, gradients: Sequence[Any], variables: Any) -> None:
    """Replaces the method in which an optimizer accumulates, clips, decays and updates."""
    if (replica := current_replica()) is None:
        return original(optimizer, gradients, variables)
    comm, is_compiled = replica.strategy.extended.comm, primitives.is_tracing()
    may_be_one_host = (
        comm.is_one_host or comm.is_elastic
    ) and not replica.strategy.extended.ops.compresses
    gradients, update, checks = list(gradients), None, []
    if _can_fuse(optimizer, replica):
        update = _read(original, optimizer, gradients, variables, may_be_one_host)
    if update is not None and is_compiled:
        state = map(inner, [*compat.variables_built_for(optimizer), *optimizer.variables])
        return primitive.add(update, [copies_of(x)[0] for x in state])
    if not (replica.is_whole_step or (update and comm.is_one_host)):  # Or the update compares.
        checks = _compare_weights(replica, optimizer, gradients, variables)
    with tf.control_dependencies(checks):
        if update is None:
            return original(optimizer, gradients, variables)
        fused.run(comm.host, update.tasks)
        return update.assign_the_rest()


def handle_of(variable: Any) -> tf.Tensor:
    """Returns the handle of a variable's first copy."""
    return copies_of(inner(variable))[0].handle


def _compare_weights(
    replica: Replica, optimizer: Any, gradients: list[Any], variables: Any
) -> list[Any]:
    """In a loop of the user's own, nothing else would notice that one worker has set them."""
    extended = replica.strategy.extended
    if replica.local_id or extended.comm.size == 1:
        return []
    return consistency.require_same_values(
        extended.comm, compared_values(extended, optimizer, gradients, variables)
    )


def compared_values(
    extended: Any, optimizer: Any, gradients: Sequence[Any], variables: Any
) -> dict[str, tf.Tensor]:
    """Returns, by name, the learning rate and what the gradients change of the weights."""
    values = {f"{optimizer.name}/learning_rate": tf.convert_to_tensor(optimizer.learning_rate)}
    for gradient, variable in zip(gradients, variables, strict=True):
        value, name = copies_of(inner(variable))[0], getattr(variable, "path", variable.name)
        if isinstance(gradient, tf.IndexedSlices):
            value = tf.gather(value, gradient.indices)
        if is_gpu(extended.worker_devices[0]):  # Only a sample is copied to the host.
            value = tf.reshape(value, [-1])[:: 1 + tf.size(value) // _SAMPLE_OF_A_GPU]
        values[f"{name} ({len(values)})" if name in values else name] = value
    return values


def _read(
    original: Original, optimizer: Any, gradients: list[Any], variables: Any, may_be_one_host: bool
) -> FusedUpdate | None:
    """Returns the fused form of Keras's update, or None if it has none."""
    slots: dict[str, list[Any]] = {}
    for slot in map(inner, optimizer.variables):
        slots.setdefault(vars(slot).get("slot_of", ""), []).append(slot)
    weights = map(inner, compat.variables_built_for(optimizer))
    state = {id(x): [x, *slots.get(_tf.key_of(x), ())] for x in weights}
    gradients = list(map(_with_known_shape, gradients, variables))
    rate = tf.convert_to_tensor(optimizer.learning_rate)
    attributes = Attributes(optimizer)
    try:
        with compat.learning_rate_fixed(optimizer, rate):
            rule = UpdateRule(
                lambda given: original(optimizer, given, variables),
                gradients,
                divides_safely=_divides_safely(optimizer),
            )
        if any(tf.is_symbolic_tensor(x) and x.graph is rule.graph for x in attributes.items()):
            raise NotFusableError("it keeps a tensor for later")
        return FusedUpdate(
            rule,
            [*state.values()],
            rate,
            is_compiled=primitives.is_tracing(),
            may_be_one_host=may_be_one_host,
        )
    except NotFusableError:
        attributes.restore()  # Its code is going to run again.
        return None


def _divides_safely(optimizer: Any) -> bool:
    """Keras's own rules add their epsilon to every divisor."""
    is_keras_rule = type(optimizer).update_step.__module__.startswith("keras.")
    epsilon = getattr(optimizer, "epsilon", 1)
    return is_keras_rule and isinstance(epsilon, int | float) and epsilon > 0


def _with_known_shape(gradient: Any, variable: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
    values = tf.ensure_shape(gradient.values, with_unknown_rows(variable.shape))
    # Keras would widen them for some of their uses, which then would look unrelated.
    indices = tf.cast(tf.ensure_shape(gradient.indices, [None]), tf.int64)
    return tf.IndexedSlices(values, indices, tf.constant(list(variable.shape), indices.dtype))
