"""Sums the gradients before an optimizer can use them."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, override
from tf_crossdev._util.tensors.arithmetic import as_value, scaled
from tf_crossdev.comm import any_tensor
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import gradients, updates, variables
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.keras.step.state import (
    Gradient,
    Postponed,
    Step,
    divided_replica,
    divided_step,
    step_of,
)
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.gradients import by_gathering, summed
from tf_crossdev.strategy.replica import Replica, current_replica


def init(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if (strategy := current_strategy()) is not None:
        _adapt(optimizer, strategy)


def _adapt(optimizer: Any, strategy: tf.distribute.Strategy) -> None:
    compat.set_strategy(optimizer, strategy)
    override(optimizer, apply=_apply, apply_gradients=_apply_pairs, scale_loss=_scale_loss)
    override(optimizer, build=_build)
    if updates.is_known(optimizer):
        override(optimizer, add_variable_from_reference=updates.add_slot)
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        override(optimizer, check_finite=_check_finite)


def held_by(owner: Any) -> list[Any]:
    """The optimizers among an object's attributes, and theirs, in an order that workers share."""
    found = []
    for _, value in sorted(vars(owner).items()):
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, keras.Optimizer):
                found += [item, *held_by(item)]
    return found


def adopt(strategy: tf.distribute.Strategy, optimizers: Iterable[Any]) -> bool:
    adopted = False
    for optimizer in optimizers:
        _adapt(optimizer, strategy)
        adopted |= variables.adopt(strategy, optimizer.variables)
    return adopted


def is_linear(optimizer: Any) -> bool:
    """Other optimizers, and clipping, treat each duplicate row of a sparse gradient by itself."""
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        optimizer = optimizer.inner_optimizer
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return type(optimizer) is keras.optimizers.SGD and not clips


def merges_rows(optimizer: Any, replica: Replica) -> bool:
    merges = replica.strategy.extended.settings.merge_rows
    return is_linear(optimizer) if merges == "auto" else bool(merges)


def needs_norms(optimizer: Any) -> bool:
    """Whether what it does to one row of a gradient depends on the others."""
    wraps = hasattr(optimizer, "inner_optimizer")
    return bool(wraps or optimizer.clipnorm or optimizer.global_clipnorm)


def _build(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Slots start alike everywhere, so they need no round, and one worker may restore them."""
    strategy = compat.strategy_of_optimizer(optimizer)
    with _tf.outside_of_replicas(strategy), strategy.extended.alone():
        return original(optimizer, *args, **kwargs)


def _scale_loss(original: Original, optimizer: Any, loss: Any) -> Any:
    result = original(optimizer, loss)
    if (step := divided_step()) is not None and isinstance(result, tf.Tensor):
        step.scaled_by[result.ref()] = optimizer
    return result


def _check_finite(original: Original, optimizer: Any, grads: Any) -> Any:
    """Keras would make a sparse gradient dense for it."""
    return original(optimizer, [x.values if isinstance(x, tf.IndexedSlices) else x for x in grads])


def _apply(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    given = None if trainable_variables is None else list(trainable_variables)
    weights = compat.variables_built_for(optimizer) if given is None else given
    return _with_sums(lambda sums: original(optimizer, sums, given), optimizer, grads, weights)


def _apply_pairs(original: Original, optimizer: Any, grads_and_vars: Any) -> Any:
    """A subclass may change the gradients here, before it reaches `apply`."""
    pairs = list(grads_and_vars)
    grads, weights = [gradient for gradient, _ in pairs], [variable for _, variable in pairs]

    def apply(sums: list[Any]) -> Any:
        return original(optimizer, list(zip(sums, weights, strict=True)))

    step = divided_step()
    if step and step.plan.postpones and optimizer is step.model.optimizer and not step.in_model:
        step.postponed = Postponed(lambda own: _with_sums(apply, optimizer, own, weights), grads)
        return None
    return _with_sums(apply, optimizer, grads, weights)


def _with_sums(apply: Original, optimizer: Any, grads: Any, weights: Any) -> Any:
    replica, step = divided_replica(), step_of(current_replica())
    if replica is None:
        is_whole = step is not None and step.plan.whole_batch
        return apply(_chiefs(step, optimizer, list(grads)) if step and is_whole else grads)
    own, weights = list(grads), [variables.inner(variable) for variable in weights]
    for variable in weights:
        if not isinstance(variable, _tf.DistributedVariable):
            raise CrossDevError(
                f"The variable {variable.name!r} was made outside of strategy.scope(), so the "
                "workers' copies of it are unrelated. Create it under the scope."
            )
    merge = merges_rows(optimizer, replica)
    tables = {i for i, weight in enumerate(weights) if placeholders.table_of(weight)}

    def add_up(given: list[Any], sources: Any, places: Any, gathers: bool) -> list[Any]:
        add = by_gathering(replica) if gathers else gradients.adder(replica, replica.sum, optimizer)
        lookups = step.plan.lookups if step else {}
        sources, overlaps = [variables.inner(x) for x in sources], replica.crosses_hosts
        return summed(add, given, sources, places, lookups, merge, overlaps=overlaps)

    places = list(range(min(len(own), len(weights))))
    if step is not None:
        stages = [step.gradients.get(id(weights[i])) for i in places]
        own[: len(places)] = [_weighted(step, own[i], weights[i]) for i in places]
        places = [i for i in places if stages[i] is not Gradient.SUMMED]
        is_needed = tables and needs_norms(optimizer)
        if set(stages) == {Gradient.WEIGHTED} and _only_passes_on(optimizer) and not is_needed:
            places, step.unsummed = [], add_up
    sums = add_up(own, weights, [i for i in places if i not in tables], False)
    with replica.in_unison():
        result = apply(sums)
    if step is not None:
        step.unsummed = None
    return result


def _only_passes_on(optimizer: Any) -> bool:
    """Whether `apply` leaves the gradients alone until the update, which may then sum them."""
    wraps = bool(held_by(optimizer)) or type(optimizer).apply is not keras.Optimizer.apply
    overwrites = any(
        getattr(x, "overwrite_with_gradient", False) for x in compat.variables_built_for(optimizer)
    )
    return (
        updates.is_known(optimizer)
        and optimizer.built
        and not (wraps or overwrites or optimizer.loss_scale_factor)
    )


def _chiefs(step: Step, optimizer: Any, own: list[Any]) -> list[Any]:
    """Unseeded random numbers make them differ, and a divided update cannot be undone after."""
    comm = step.extended.comm
    if (
        comm.size == 1
        or not updates.can_fuse(optimizer, step.replica)
        or step.provenance.is_common(own)
    ):
        return own
    flat = tf.nest.flatten([x for x in own if x is not None], expand_composites=True)
    chiefs = iter(any_tensor.from_worker(comm, [x for x in flat if x is not None], "gradients"))
    own = tf.nest.map_structure(
        lambda x: x if x is None else next(chiefs), own, expand_composites=True
    )
    step.note_common(own)
    return own


def _weighted(step: Step, gradient: Any, variable: Any) -> Any:
    stage, what = step.gradients.get(id(variable)), f"the gradient of {variable.name!r}"
    if gradient is None or stage is Gradient.WEIGHTED:
        return gradient
    if stage is Gradient.SUMMED:
        changed = f"the step changes {what} by chance, or by the rows of the batch"
        step.expect(lambda: step.provenance.is_common(gradient), changed)
        return gradient
    # No tape of ours has seen it, so it is that of a scalar like any other.
    step.expect(step.can_meet, "the step applies gradients inside a loop")
    step.assume_own_loss()
    step.expect_sum(what, gradient, step.scalar_weight)
    return scaled(as_value(gradient), step.scalar_weight)


def refuse_foreign(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if divided_replica() is not None and "apply" not in vars(optimizer):
        raise CrossDevError(
            f"The optimizer {optimizer.name!r} was made outside of strategy.scope(), so it would "
            "not sum the workers' gradients in time. Create it under the scope."
        )
    return original(optimizer, *args, **kwargs)
