"""Adopts a tf_keras model that was made outside of the scope, and feeds it per-worker data.

Its variables stay plain. A compiled step needs no more than that they start equal.
"""

import contextvars
from contextlib import AbstractContextManager
from typing import Any

from tf_crossdev._util import context
from tf_crossdev._util.patching import Original, Patch
from tf_crossdev.data import per_worker
from tf_crossdev.data.config import InputConfig
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import loop_arguments
from tf_crossdev.strategy import adopters
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.replica import current_replica

# In a loop: whether each of its inputs that is yet to be opened is per-worker data.
_unopened = contextvars.ContextVar[list[bool] | None]("unopened", default=None)


def patches() -> list[Patch]:
    from tf_keras.src.engine import training

    names = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"
    return [Patch(training.Model, name, _loop) for name in names]


def _loop(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = model._distribution_strategy is None and _unopened.get() is None
    given = loop_arguments.unwrap(original, args, kwargs)
    if any(given.per_worker) and original.__name__.endswith("_on_batch"):
        raise CrossDevError("Under tf_keras, per-worker data is for fit, evaluate and predict.")
    if is_plain and (strategy := loop_arguments.strategy_of(args, kwargs) or adopters.for_a_loop()):
        model._distribution_strategy = strategy
        model.train_function = model.test_function = model.predict_function = None
    with context.setting(_unopened, list(given.per_worker)):
        return original(model, *given.args, **given.kwargs)


def opens_own_data() -> bool:
    """Whether the input that the current loop opens next is per-worker data."""
    return bool((unopened := _unopened.get()) and unopened.pop(0))


def with_own_data(handler: Any, setting: InputConfig) -> Any:
    """Distributes the dataset of a data handler that has been told not to."""
    adapter, dataset = handler._adapter, handler._dataset
    if adapter.get_samples() is not None:  # The dataset of arrays goes on with the next epoch.
        dataset, adapter.should_recreate_iterator = dataset.take(adapter.get_size()), lambda: True
    steps = handler._inferred_steps = per_worker.longest(handler._inferred_steps, setting)
    handler._dataset, adapter.get_size = per_worker.distributed(dataset, setting), lambda: steps
    return handler


def apply_gradients(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """In a compiled step, an optimizer acts as if it had been made under the scope."""
    if (replica := current_replica()) is None or not replica.is_whole_step:
        return original(optimizer, *args, **kwargs)
    with (
        context.replaced(optimizer, _distribution_strategy=replica.strategy),
        _any_variable_taken(replica.strategy),
    ):
        return original(optimizer, *args, **kwargs)


def validate_compile(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (strategy := current_strategy()) is None:
        return original(model, *args, **kwargs)
    with _any_variable_taken(strategy):
        return original(model, *args, **kwargs)


def _any_variable_taken(strategy: Any) -> AbstractContextManager[None]:
    """tf_keras would refuse those that were made outside of the scope."""
    return context.replaced(strategy.extended, variable_created_in_scope=lambda _: True)
