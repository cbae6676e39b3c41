"""What is patched while a strategy is open, for the Keras objects that were made outside its scope.

A model is adopted by its first loop. An optimizer that is applied outside of any step is watched.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, defining_class
from tf_crossdev.keras import compat, loop_arguments
from tf_crossdev.keras.adapters import updates
from tf_crossdev.keras.loop import models, passes
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy import adopters, consistency
from tf_crossdev.strategy.replica import current_replica

_FOREIGN = (
    "a model that was made under a {} cannot be divided among the workers, so each trains its own "
    "copy on all of the data. Make it without that strategy."
)
_OWN_MODELS = (
    "The optimizer was applied outside of any distributed step, so each worker trains its own "
    "model. Put @strategy.function on the training step, in place of @tf.function; if each worker "
    "has its own data, iterate over strategy.per_worker(data). To train apart on purpose, use "
    "strategy.alone()."
)
_LONE_UPDATE = "an optimizer's update; on one worker only, apply it inside strategy.alone()"


def patches(on_adoption: Callable[[], None]) -> list[Patch]:
    return [
        *(
            Patch(
                defining_class(keras.Model, name), name, functools.partial(_loop, name, on_adoption)
            )
            for name in models.LOOPS
        ),
        Patch(*compat.PRINT[:2], _print),
        Patch(*compat.APPLY[:2], _apply),
    ]


def _loop(
    name: str,
    on_adoption: Callable[[], None],
    original: Original,
    model: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A model that a callback or the input uses stays local: not all workers may be calling it.
    if models.is_ours(model) or passes.current_loop() is not None:
        return original(model, *args, **kwargs)
    if (other := compat.strategy_of(model)) is not None:
        if strategy := adopters.in_charge():
            strategy.extended.warn_once(_FOREIGN.format(type(other).__name__))
        return original(model, *args, **kwargs)
    if (strategy := loop_arguments.strategy_of(args, kwargs) or adopters.for_a_loop()) is None:
        return original(model, *args, **kwargs)
    for table in () if strategy.extended.is_alone else placeholders.tables_in(model):
        placeholders.share_out(table, strategy.extended)
    models.adopt(model, strategy)
    on_adoption()
    return models.loop(name, original, model, *args, **kwargs)


def _print(original: Original, *args: Any, **kwargs: Any) -> None:
    if not adopters.is_quiet():
        original(*args, **kwargs)


def _apply(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """Compares the weights that an update outside of any step has changed."""
    strategy = adopters.in_charge()
    is_exempt = current_replica() or compat.is_local(optimizer) or compat.in_stateless_scope()
    is_exempt = is_exempt or _tf.is_compiling_or_exporting() or passes.current_loop()
    # The workers of a script without a strategy all do the same.
    if strategy is None or is_exempt or strategy.extended.is_automatic or _is_foreign_replica():
        return original(optimizer, grads, trainable_variables)
    given = None if trainable_variables is None else list(trainable_variables)
    result = original(optimizer, grads := list(grads), given)
    pairs = zip(
        grads, compat.variables_built_for(optimizer) if given is None else given, strict=False
    )
    changed = [pair for pair in pairs if pair[0] is not None and not placeholders.table_of(pair[1])]
    if changed:
        comm = strategy.extended.comm
        values = updates.compared_values(strategy.extended, optimizer, *zip(*changed, strict=True))
        with comm.own_errors():
            consistency.require_same_values(comm, values, _OWN_MODELS, _LONE_UPDATE)
    return result


def _is_foreign_replica() -> bool:
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())
