"""Makes Keras optimizers apply gradients that are summed over all replicas."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, override
from tf_crossdev._util.tensors import sparse
from tf_crossdev.compiler import owned_rows, primitives, sparse_rows
from tf_crossdev.compiler.collectives import Gradient
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import updates, variables
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.gradients import summed
from tf_crossdev.strategy.replica import Replica, current_replica


def init(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if (strategy := current_strategy()) is not None:
        _adapt(optimizer, strategy)


def _adapt(optimizer: Any, strategy: tf.distribute.Strategy) -> None:
    compat.set_strategy(optimizer, strategy)
    override(optimizer, apply=_apply, apply_gradients=_apply_pairs, build=_build)
    override(optimizer, add_variable_from_reference=updates.add_slot)
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        override(optimizer, check_finite=_check_finite)


def held_by(owner: Any) -> list[Any]:
    """Returns the optimizers among an object's attributes, and theirs, in a fixed order."""
    found = []
    for _, value in sorted(vars(owner).items()):
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, keras.Optimizer):
                found += [item, *held_by(item)]
    return found


def adopt(strategy: tf.distribute.Strategy, optimizers: Iterable[Any]) -> bool:
    """Distributes optimizers that were made outside of the scope. Returns whether any was."""
    adopted = False
    for optimizer in optimizers:
        _adapt(optimizer, strategy)
        adopted |= variables.adopt(strategy, optimizer.variables)
        updates.adopt_slots(optimizer)
    return adopted


def merges_rows(optimizer: Any, replica: Replica) -> bool:
    """Whether duplicate rows are summed. Only plain SGD treats their sum as it treats them."""
    if (merges := replica.strategy.extended.settings.merge_rows) != "auto":
        return bool(merges)
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        optimizer = optimizer.inner_optimizer
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return type(optimizer) is keras.optimizers.SGD and not clips


def _build(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The state starts alike everywhere, so it needs no broadcast, and one worker may build it."""
    strategy = compat.strategy_of_optimizer(optimizer)
    with _tf.outside_of_replicas(strategy), strategy.extended.alone(), tf.name_scope(""):
        return original(optimizer, *args, **kwargs)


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

    return _with_sums(apply, optimizer, grads, weights)


def _with_sums(apply: Original, optimizer: Any, grads: Any, weights: Any) -> Any:
    if (replica := current_replica()) is None or compat.in_stateless_scope():
        return apply(grads)
    grads, merges = list(grads), merges_rows(optimizer, replica)
    if replica.is_whole_step:
        variables.adopt(replica.strategy, weights)
    pairs = enumerate(map(variables.inner, weights[: len(grads)]))
    own = {i: weight for i, weight in pairs if not placeholders.table_of(weight)}

    def loss_scale() -> Any:
        return optimizer.scale_loss(tf.constant(1.0))

    if replica.is_whole_step:
        for i, weight in own.items():
            grads[i] = _prepared(grads[i], Gradient(_tf.key_of(weight), loss_scale), merges)
    elif not replica.acts_for_all:
        for weight in own.values():
            if not isinstance(weight, _tf.DistributedVariable):
                raise CrossDevError(
                    f"The variable {weight.name!r} was made outside of strategy.scope(), so the "
                    "workers' copies of it are unrelated. Create it under the scope."
                )
        grads = summed(replica, grads, own, merges, loss_scale)
    with replica.acting_for_all(), tf.name_scope(owned_rows.SCOPE):
        return apply(grads)


def _prepared(gradient: Any, tag: Gradient, merges: bool) -> Any:
    """Applies the strategy's options to the gradient of a whole step."""
    if isinstance(gradient, tf.IndexedSlices) and merges:
        return sparse_rows.merged(gradient) if primitives.is_tracing() else sparse.merge(gradient)
    if isinstance(gradient, tf.Tensor) and primitives.is_tracing():
        primitives.tag(gradient, tag)
    return gradient


def apply_foreign(
    original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Meets an optimizer that was made outside of the scope. A compiled step adopts it."""
    replica = current_replica()
    if replica is None or "apply" in vars(optimizer) or compat.is_local(optimizer):
        return original(optimizer, grads, trainable_variables)
    if replica.is_whole_step:
        adopt(replica.strategy, [optimizer, *held_by(optimizer)])
        return _apply(original, optimizer, grads, trainable_variables)
    if not replica.acts_for_all:
        raise CrossDevError(
            f"The optimizer {optimizer.name!r} was made outside of strategy.scope(), so it would "
            "not sum the workers' gradients in time. Create it under the scope."
        )
    return original(optimizer, grads, trainable_variables)
