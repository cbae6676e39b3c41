"""Hands the update of a built-in optimizer to the fused update of `compiler/update/`."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.collectives import Collectives, Parts, Term
from tf_crossdev.compiler.graph import SHAPE_OPS, Node
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Choice
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.compiler.update.expressions import NotFusableError, UpdateRule
from tf_crossdev.compiler.update.fused import FusedUpdate
from tf_crossdev.compiler.update.slots import SharedSlot
from tf_crossdev.cross_device.devices import is_gpu
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters.variables import inner
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.strategy.variables import copies_of

_SAMPLE_OF_A_GPU = 4096


def is_built_in(optimizer: Any) -> bool:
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


def can_fuse(optimizer: Any, replica: Replica) -> bool:
    in_function = tf.inside_function() and _tf.executing_eagerly_outside_functions()
    suits = in_function and (primitives.is_tracing() or not _tf.is_compiling_or_exporting())
    return suits and is_built_in(optimizer) and _runs_natively(replica.strategy.extended)


def add_slot(
    original: Original,
    optimizer: Any,
    reference_variable: Any,
    name: Any = None,
    initializer: Any = "zeros",
) -> Any:
    """Notes whose slot it is, and lets the host's workers share it."""
    slot = original(optimizer, reference_variable, name, initializer)
    _note_slot(optimizer, slot, reference_variable, may_be_captured=False)
    return slot


def adopt_slots(optimizer: Any) -> None:
    """Does the same for the slots of a built-in optimizer that was built outside of the scope."""
    for slot, weight in compat.slots_of(optimizer):
        if "slot_of" not in vars(inner(slot)):
            _note_slot(optimizer, slot, weight, may_be_captured=True)


def _note_slot(optimizer: Any, slot: Any, weight: Any, *, may_be_captured: bool) -> None:
    extended, own = compat.strategy_of_optimizer(optimizer).extended, inner(slot)
    # A norm is taken of what has accumulated, so that stays whole.
    is_clipped = optimizer.clipnorm or optimizer.global_clipnorm
    if isinstance(own, _tf.MirroredVariable) and not (is_clipped and _accumulates(slot)):
        own.slot_of = _tf.key_of(inner(weight))
        has_floats = own.dtype == tf.float32 and own.shape.num_elements()
        if has_floats and extended.shares_memory and _runs_natively(extended):
            SharedSlot.take_over(own.values[0], is_pinned=may_be_captured)


def _accumulates(slot: Any) -> bool:
    return bool(slot.name.endswith("_gradient_accumulator"))


def apply(original: Original, optimizer: Any, gradients: Sequence[Any], variables: Any) -> None:
    """Replaces the method in which an optimizer accumulates, clips, decays and updates."""
    replica, gradients, update = current_replica(), list(gradients), None
    if replica is not None and can_fuse(optimizer, replica):
        rate = tf.convert_to_tensor(optimizer.learning_rate)
        if primitives.is_tracing():
            primitive = _Update(original, optimizer, gradients, variables)
            primitives.call(primitive, [rate, *_parts_of(gradients)])
            return
        gradients = list(map(_with_own_tensors, gradients, variables))
        update = _read(original, optimizer, gradients, variables, rate)
    checks, host = [], None
    if replica is not None:
        comm = replica.strategy.extended.comm
        host = comm.host if update and update.can_be_divided() else None
        if not replica.is_whole_step and host is not comm:  # The divided update compares them.
            checks = _compare_weights(replica, optimizer, gradients, variables)
    with tf.control_dependencies(checks):
        if update is None:
            original(optimizer, gradients, variables)
        else:
            update.run(host, {})


class _Update(Primitive):
    """An optimizer's update in a compiled step. On one host it also sums the dense gradients."""

    def __init__(self, original: Original, optimizer: Any, gradients: Any, variables: Any) -> None:
        self._original, self._optimizer, self._variables = original, optimizer, list(variables)
        self._is_sparse = [isinstance(x, tf.IndexedSlices) for x in gradients]
        state = [*compat.variables_built_for(optimizer), *optimizer.variables]
        self.writes = [handle_of(variable) for variable in state]

    def choose(self, node: Node) -> Choice:
        extended = compat.strategy_of_optimizer(self._optimizer).extended
        is_dense = [False, *(x for y in self._is_sparse for x in ([False] * 2 if y else [True]))]
        has_sums = any(
            x.layout == PARTIAL_SUM and all(y is node or y.type in SHAPE_OPS for y in x.users)
            for x in itertools.compress(node.inputs, is_dense)
        )
        sums = has_sums and extended.comm.host is extended.comm and not extended.ops.compresses
        self.collectives = 1  # At least, it must be scheduled as one. `emit` knows how many.
        return Choice([PARTIAL_SUM if sums and dense else REPLICATED for dense in is_dense], [])

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        ((node, inputs),), optimizer, variables = calls, self._optimizer, self._variables
        given = (parts[0] for parts in inputs)
        rate, pairs = next(given), zip(self._is_sparse, given, strict=False)
        gradients = [tf.IndexedSlices(x, next(given)) if is_sparse else x for is_sparse, x in pairs]
        gradients = list(map(_with_own_tensors, gradients, variables))
        update = _read(self._original, optimizer, gradients, variables, rate)
        host = group.comm.host if update and update.can_be_divided() else None
        dense = [x for x in gradients if isinstance(x, tf.Tensor)]
        unsummed = dense if PARTIAL_SUM in node.choice.inputs else []
        self.collectives = int(host is not None)
        assert group.carry is not None
        if unsummed and update and host and update.can_sum(dense):
            group.carry(lambda others: update.run(host, {}, sums=True, extras=others))
            return [[]]
        sums: dict[Any, tf.Tensor] = {}

        def add(others: list[tf.Tensor]) -> list[tf.Tensor]:
            totals = group.all_reduce([Term([x], 0, None) for x in [*unsummed, *others]])
            sums.update((x.ref(), total) for x, total in zip(unsummed, totals, strict=False))
            return totals[len(unsummed) :]

        if unsummed:
            group.carry(add)
            self.collectives += 1
        if update is not None:
            update.run(host, sums)
            return [[]]
        with compat.learning_rate_fixed(optimizer, rate):
            summed = [sums.get(x.ref(), x) if isinstance(x, tf.Tensor) else x for x in gradients]
            self._original(optimizer, summed, variables)
        return [[]]


def handle_of(variable: Any) -> tf.Tensor:
    """Returns the handle of a variable's first copy, without touching state in shared memory."""
    first = copies_of(inner(variable))[0]
    return first.bare_handle if isinstance(first, SharedSlot) else first.handle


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


def _parts_of(gradients: list[Any]) -> list[tf.Tensor]:
    return [
        tf.convert_to_tensor(x)
        for g in gradients
        for x in ([g.values, g.indices] if isinstance(g, tf.IndexedSlices) else [g])
    ]


def _read(
    original: Original, optimizer: Any, gradients: list[Any], variables: Any, rate: tf.Tensor
) -> FusedUpdate | None:
    """Returns the fused form of Keras's update, or None if it has none."""
    is_sparse = any(isinstance(x, tf.IndexedSlices) for x in gradients)
    if is_sparse and not getattr(optimizer, "epsilon", 1) > 0:  # Rows without a gradient get 0 / 0.
        return None
    slots: dict[str, list[Any]] = {}
    for slot in map(inner, optimizer.variables):
        slots.setdefault(vars(slot).get("slot_of", ""), []).append(slot)
    weights = map(inner, compat.variables_built_for(optimizer))
    state = {id(x): [x, *slots.get(_tf.key_of(x), ())] for x in weights}
    try:
        with compat.learning_rate_fixed(optimizer, rate):
            rule = UpdateRule(lambda given: original(optimizer, given, variables), gradients)
            return FusedUpdate(rule, list(state.values()), rate)
    except NotFusableError:
        return None


def _with_own_tensors(gradient: Any, variable: Any) -> Any:
    """Copies a gradient, since two weights may share one, and gives it the variable's shape."""
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
    values = tf.compat.v1.placeholder_with_default(
        gradient.values, with_unknown_rows(variable.shape)
    )
    indices = tf.compat.v1.placeholder_with_default(gradient.indices, [None])
    return tf.IndexedSlices(values, indices, tf.constant(list(variable.shape), indices.dtype))
