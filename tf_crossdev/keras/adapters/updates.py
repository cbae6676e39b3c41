"""Hands the update of a built-in optimizer to `update/`, which reads it from Keras's own code."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.compiler.update.expressions import NotFusableError, UpdateRule
from tf_crossdev.compiler.update.fused import FusedUpdate
from tf_crossdev.compiler.update.slots import SharedSlot
from tf_crossdev.cross_device.devices import is_gpu
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters.variables import inner
from tf_crossdev.keras.step.state import step_of
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.replica import Replica, current_replica

_SAMPLE_OF_A_GPU = 4096


def is_known(optimizer: Any) -> bool:
    """One of Keras's own, and no subclass."""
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


def can_fuse(optimizer: Any, replica: Replica) -> bool:
    in_function = tf.inside_function() and _tf.executing_eagerly_outside_functions()
    suits = in_function and not _tf.is_compiling_or_exporting()
    return suits and is_known(optimizer) and _runs_natively(replica.strategy.extended)


def add_slot(
    original: Original,
    optimizer: Any,
    reference_variable: Any,
    name: Any = None,
    initializer: Any = "zeros",
) -> Any:
    """Notes whose slot it is, and lets the host's workers share it."""
    slot = original(optimizer, reference_variable, name, initializer)
    extended, own = compat.strategy_of_optimizer(optimizer).extended, inner(slot)
    # A norm is taken of what has accumulated, so that stays whole.
    is_whole = name == "gradient_accumulator" and (optimizer.clipnorm or optimizer.global_clipnorm)
    if isinstance(own, _tf.MirroredVariable) and not is_whole:
        own.slot_of = _tf.key_of(inner(reference_variable))
        has_floats = own.dtype == tf.float32 and own.shape.num_elements()
        if has_floats and extended.shares_memory and _runs_natively(extended):
            SharedSlot.take_over(own.values[0])
    return slot


def apply(original: Original, optimizer: Any, gradients: Sequence[Any], variables: Any) -> None:
    """Where an optimizer accumulates, clips, decays, updates and averages."""
    replica, gradients = current_replica(), list(gradients)
    step = step_of(replica)
    if step and step.is_rehearsal:  # Most of a trace's time would go here, and show nothing.
        return
    update = None
    if replica is not None and can_fuse(optimizer, replica):
        gradients = [_standing_for(*pair) for pair in zip(gradients, variables, strict=True)]
        update = _read(original, optimizer, gradients, variables)
    checks = []
    if replica is not None and step is None and not _is_checked_natively(replica, update):
        checks = _compare_weights(replica, optimizer, gradients, variables)
    with tf.control_dependencies(checks):
        _apply(original, optimizer, gradients, variables, update)


def _is_checked_natively(replica: Replica, update: FusedUpdate | None) -> bool:
    """The divided update compares the weights among the workers of its host."""
    comm = replica.strategy.extended.comm
    return update is not None and update.can_be_divided() and comm.host is comm


def _compare_weights(
    replica: Replica, optimizer: Any, gradients: list[Any], variables: Any
) -> list[Any]:
    """In a loop of the user's own, nothing else would notice that one worker has set them."""
    extended = replica.strategy.extended
    if replica.local_id or extended.comm.size == 1:
        return []
    values = {f"{optimizer.name}/learning_rate": tf.convert_to_tensor(optimizer.learning_rate)}
    for gradient, variable in zip(gradients, variables, strict=True):
        value, name = inner(variable), getattr(variable, "path", variable.name)
        if isinstance(gradient, tf.IndexedSlices):
            value = tf.gather(value.values[0], gradient.indices)
        if is_gpu(extended.worker_devices[0]):  # Only a sample is copied to the host.
            value = tf.reshape(value, [-1])[:: 1 + tf.size(value) // _SAMPLE_OF_A_GPU]
        values[f"{name} ({len(values)})" if name in values else name] = value
    return consistency.require_same_values(extended.comm, values)


def _apply(
    original: Original,
    optimizer: Any,
    gradients: list[Any],
    variables: Any,
    update: FusedUpdate | None,
) -> None:
    replica = current_replica()
    step = step_of(replica)
    add_up, everything = step and step.unsummed, range(len(gradients))
    if replica is None or update is None:
        original(
            optimizer,
            add_up(gradients, variables, everything, False) if add_up else gradients,
            variables,
        )
        return

    extended = replica.strategy.extended
    host = extended.comm.host if update.can_be_divided() else None
    dense = [i for i, x in enumerate(gradients) if isinstance(x, tf.Tensor)]
    is_one_round = host is extended.comm and not extended.ops.compresses
    sums = bool(add_up and is_one_round and update.can_sum([gradients[i] for i in dense]))
    summed = gradients
    if add_up and is_one_round:  # On one host, a gather of rows beats the three rounds of a sum.
        summed = add_up(summed, variables, [i for i in everything if i not in dense], True)
    if add_up and not sums:
        summed = add_up(summed, variables, dense if is_one_round else everything, False)
    pairs = zip(_parts_of(gradients), _parts_of(summed), strict=True)
    replaced = {old.ref(): new for old, new in pairs}
    if step and sums:
        step.with_riders(lambda riders: update.run(host, replaced, sums=True, riders=riders), [])
    else:
        update.run(host, replaced)


def _parts_of(gradients: list[Any]) -> list[tf.Tensor]:
    return [
        x for g in gradients for x in ([g] if isinstance(g, tf.Tensor) else [g.values, g.indices])
    ]


def _read(
    original: Original, optimizer: Any, gradients: list[Any], variables: Any
) -> FusedUpdate | None:
    """None if Keras's own path has to serve."""
    is_sparse = any(isinstance(x, tf.IndexedSlices) for x in gradients)
    if is_sparse and not getattr(optimizer, "epsilon", 1) > 0:  # Rows without a gradient get 0 / 0.
        return None
    slots: dict[str, list[Any]] = {}
    for slot in map(inner, optimizer.variables):
        slots.setdefault(vars(slot).get("slot_of", ""), []).append(slot)
    weights = map(inner, compat.variables_built_for(optimizer))
    state = {id(x): [x, *slots.get(_tf.key_of(x), ())] for x in weights}
    try:
        with compat.learning_rate_fixed(optimizer):
            rule = UpdateRule(lambda given: original(optimizer, given, variables), gradients)
            return FusedUpdate(rule, list(state.values()), optimizer.learning_rate)
    except NotFusableError:
        return None


def _standing_for(gradient: Any, variable: Any) -> Any:
    """With tensors of its own, even if two weights have one gradient, and with known shapes."""
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
    values = tf.compat.v1.placeholder_with_default(
        gradient.values, with_unknown_rows(variable.shape)
    )
    indices = tf.compat.v1.placeholder_with_default(gradient.indices, [None])
    return tf.IndexedSlices(values, indices, tf.constant(list(variable.shape), indices.dtype))
