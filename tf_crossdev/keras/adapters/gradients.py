"""Starts each backward pass from its target's weight, and sums the gradients of variables."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import matmul
from tf_crossdev._util.tensors.arithmetic import as_value, scaled
from tf_crossdev.cross_device.devices import is_gpu
from tf_crossdev.keras.adapters.variables import inner
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.keras.step.state import Gradient, Step, divided_step, step_of
from tf_crossdev.strategy.gradients import summed
from tf_crossdev.strategy.replica import Replica


def of_tape(
    original: Original,
    tape: Any,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The gradient of the global target; for a source that has rows, this replica's rows of it."""
    step = divided_step()
    if step is None or not step.can_meet():
        return original(tape, target, sources, output_gradients, *args, **kwargs)
    targets, flat = tf.nest.flatten(target), [inner(x) for x in tf.nest.flatten(sources)]
    shared = [i for i, x in enumerate(flat) if isinstance(x, tf.Variable) or not step.has_rows(x)]
    given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    starts = [_start(step, *pair, bool(shared)) for pair in zip(targets, given, strict=True)]
    optimizer = step.scaled_by.get(target.ref()) if isinstance(target, tf.Tensor) else None
    # Keras's own step hands them straight to the optimizer, which knows best how to sum them.
    is_left = optimizer is not None and not step.plan.own_step
    stage = Gradient.WEIGHTED if is_left else Gradient.SUMMED
    step.gradients.update({id(flat[i]): stage for i in shared})
    tables = [i for i in shared if placeholders.table_of(flat[i])]  # Their rows stay apart.
    step.gradients.update({id(flat[i]): Gradient.WEIGHTED for i in tables})
    shared = [i for i in shared if i not in tables]
    if is_left and step.is_rehearsal:
        return [tf.zeros(x.shape, x.dtype) for x in flat]
    gradients = as_they_are(original, tape, target, sources, starts, *args, **kwargs)
    if is_left:
        return gradients
    merge = step.extended.settings.merge_rows is True
    add = adder(step.replica, step.replica.differentiable_sum, optimizer)
    own, overlaps = tf.nest.flatten(gradients), step.replica.crosses_hosts
    sums = summed(add, own, flat, shared, step.plan.lookups, merge, overlaps=overlaps)
    return tf.nest.pack_sequence_as(gradients, sums)


def _start(step: Step, target: Any, given: Any, is_loss: bool) -> Any:
    if not isinstance(target, tf.Tensor) or not target.dtype.is_floating:
        return given
    weight = step.weight_of(target)
    if not is_loss and _sums_rows(step, target):  # The usual way to ask for each row's own slope.
        weight = step.one
    elif step.plan.hand_written and not (
        step.has_rows(target) or step.provenance.is_common(target)
    ):
        step.assume_own_loss()
    step.expect_sum("the loss", target, weight)
    return scaled(tf.ones_like(target) if given is None else as_value(given), weight)


def _sums_rows(step: Step, x: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(x) and x.op.type == "Sum" and step.has_rows(x.op.inputs[0])


def as_they_are(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Gradients that are taken inside, as by a rematerialized layer, are part of this one."""
    step = divided_step()
    if step is None:
        return original(*args, **kwargs)
    before, step.in_backward = step.in_backward, True
    try:
        return original(*args, **kwargs)
    finally:
        step.in_backward = before


def mat_mul(original: Original, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    step = divided_step()
    suits = step and step.in_backward and step.graph is tf.compat.v1.get_default_graph()
    if step and suits and not (args or tf.executing_eagerly() or is_gpu(step.replica.devices[0])):
        return matmul.by_transposed(original, a, b, **options)
    return original(a, b, *args, **options)


def adder(replica: Replica, add_up: Original, optimizer: Any) -> Original:
    """A round for gradients whose loss `optimizer` may have scaled. Statistics ride on it."""

    def add(values: list[Any], label: str, gradient_keys: list[Any], **options: Any) -> Any:
        def of_all(everything: list[Any]) -> Any:
            keys = gradient_keys + [None] * (len(everything) - len(values))
            scale = optimizer and (lambda: optimizer.scale_loss(tf.constant(1.0)))
            return add_up(everything, label, gradient_keys=keys, loss_scale=scale, **options)

        step = step_of(replica)
        return step.with_riders(of_all, values) if step else of_all(values)

    return add
