"""Sums the gradients before an optimizer, or a model's own `train_step`, can use them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import adoption, internals
from tf_crossdev.keras.hooks import current_strategy
from tf_crossdev.keras.patching import Patch, wrap
from tf_crossdev.keras.step import Step, divided_replica, divided_step
from tf_crossdev.strategy.replica import Replica
from tf_crossdev.transforms.numbers import Value, as_value

Original = Callable[..., Any]


def _adapt(optimizer: Any, strategy: tf.distribute.Strategy) -> None:
    internals.override(optimizer, "_distribution_strategy", strategy)
    if "apply" in vars(optimizer):
        return
    replacements: dict[str, Original] = {
        "apply": _apply,
        "apply_gradients": _apply_gradients,
        "build": _build,
    }
    for name, replacement in replacements.items():
        method = wrap(getattr(optimizer, name), functools.partial(replacement, optimizer))
        internals.override(optimizer, name, method)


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
        adopted |= adoption.adopt(strategy, optimizer.variables)
    return adopted


def _build(optimizer: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Slots start alike everywhere, so they need no round, and one worker may restore them."""
    strategy = optimizer._distribution_strategy
    in_scope = tf.distribute.has_strategy()
    with contextlib.nullcontext() if in_scope else strategy.scope(), strategy.extended.alone():
        return original(*args, **kwargs)


def _apply(optimizer: Any, original: Original, grads: Any, trainable_variables: Any = None) -> Any:
    replica = divided_replica()
    if replica is None:
        return original(grads, trainable_variables)
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    variables = (
        optimizer._trainable_variables if trainable_variables is None else trainable_variables
    )
    sums = _sum_for(optimizer, replica, list(grads), variables)
    with replica.in_unison():
        return original(sums, trainable_variables)


def _apply_gradients(optimizer: Any, original: Original, grads_and_vars: Any) -> Any:
    """A subclass may change the gradients here, before it reaches `apply`."""
    replica = divided_replica()
    if replica is None:
        return original(grads_and_vars)
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]
    sums = _sum_for(optimizer, replica, [gradient for gradient, _ in pairs], variables)
    with replica.in_unison():
        return original(list(zip(sums, variables, strict=True)))


def _sum_for(optimizer: Any, replica: Replica, gradients: list[Any], variables: Any) -> list[Any]:
    for variable in variables:
        if not isinstance(_inner(variable), _tf.DistributedVariable):
            raise CrossDevError(
                f"The variable {variable.name!r} was made outside of strategy.scope(), so the "
                "workers' copies of it are unrelated. Create it under the scope."
            )
    done = replica.step.summed if isinstance(replica.step, Step) else set()
    places = [i for i, variable in enumerate(variables) if id(_inner(variable)) not in done]
    merge_rows = replica.strategy._keras_settings.merge_rows
    if merge_rows == "auto":
        merge_rows = _is_linear(optimizer)
    return _sum(replica, replica.sum, gradients, variables, places, merge_rows)


def _is_linear(optimizer: Any) -> bool:
    """Other optimizers, and clipping, treat each duplicate row of a sparse gradient by itself."""
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        optimizer = optimizer.inner_optimizer
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return type(optimizer) is keras.optimizers.SGD and not clips


def _sum(
    replica: Replica,
    add_up: Original,
    gradients: list[Any],
    variables: Sequence[Any],
    places: Sequence[int],
    merge: bool,
) -> list[Value]:
    """`gradients`, with those at `places` summed over the replicas."""
    places = [i for i in places if i < len(gradients)]
    missing = [i for i in places if gradients[i] is None]
    present = [i for i in places if gradients[i] is not None]
    label = f"gradients (None at {missing})" if missing else "gradients"
    own = [replica.weighted(as_value(gradients[i])) for i in present]
    keys = [_inner(variables[i])._unique_id for i in present]
    sums = dict(zip(present, add_up(own, label, merge_rows=merge, gradient_keys=keys), strict=True))
    return [sums.get(i, gradient) for i, gradient in enumerate(gradients)]


def _inner(variable: Any) -> Any:
    return variable._value if isinstance(variable, keras.Variable) else variable


def _tape_gradient(
    original: Original, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    """A model's own `train_step` may clip its gradients, or apply them by hand."""
    gradients, step = original(tape, target, sources, *args, **kwargs), divided_step()
    if step is None or not step.plan.hand_written:
        return gradients
    variables = [_inner(source) for source in tf.nest.flatten(sources)]
    places = [i for i, one in enumerate(variables) if isinstance(one, _tf.MirroredVariable)]
    if places and not step.provenance.is_common(target):
        step.assume_own_loss()
    if not step.plan.own_step or tf.compat.v1.get_default_graph() is not step.graph:
        return gradients  # They are summed when they reach the optimizer.
    step.summed.update(id(variables[i]) for i in places)
    replica, merge = step.replica, step.settings.merge_rows is True
    sums = _sum(
        replica, replica.differentiable_sum, tf.nest.flatten(gradients), variables, places, merge
    )
    return tf.nest.pack_sequence_as(gradients, sums)


def _init(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if (strategy := current_strategy()) is not None:
        _adapt(optimizer, strategy)


def _refuse_foreign(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if divided_replica() is not None and "apply" not in vars(optimizer):
        raise CrossDevError(
            f"The optimizer {optimizer.name!r} was made outside of strategy.scope(), so it would "
            "not sum the workers' gradients in time. Create it under the scope."
        )
    return original(optimizer, *args, **kwargs)


PATCHES = [
    Patch(internals.BaseOptimizer, "__init__", _init),
    Patch(internals.BaseOptimizer, "apply", _refuse_foreign),
    Patch(tf.GradientTape, "gradient", _tape_gradient),
]
