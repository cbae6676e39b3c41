"""What is replaced in tf_keras inside our scope, and what is refused there."""

import contextlib
import functools
import importlib.util
import os
import sys
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches, override
from tf_crossdev.data import random_seeds
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras.v2 import saving, step
from tf_crossdev.strategy.extended import current_strategy

_KINDS = ("train", "test", "predict")


def _is_used() -> bool:
    """With that variable, `tf.keras` would load tf_keras only when it is first used."""
    is_wanted = os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")
    return bool("tf_keras" in sys.modules or (is_wanted and importlib.util.find_spec("tf_keras")))


def active() -> contextlib.AbstractContextManager[None]:
    if not _is_used():
        return contextlib.nullcontext()
    _saves.refresh()
    return _applied()


def _patches() -> list[Patch]:
    from tf_keras.src import backend, losses
    from tf_keras.src.callbacks import CallbackList
    from tf_keras.src.engine import base_layer, data_adapter, training
    from tf_keras.src.layers.normalization.batch_normalization import BatchNormalizationBase
    from tf_keras.src.metrics.base_metric import Reduce
    from tf_keras.src.utils import io_utils, losses_utils

    from tf_crossdev.keras.v2 import callbacks

    return [
        *(Patch(training.Model, f"make_{kind}_function", _make_function) for kind in _KINDS),
        Patch(training, "reduce_per_replica", _first),
        Patch(data_adapter, "get_data_handler", _data_handler),
        Patch(_tf.Function, "__call__", step.call_function),
        Patch(tf.GradientTape, "gradient", step.gradient),
        Patch(tf.nn, "compute_average_loss", step.average_loss),
        Patch(
            tf.compat.v2.__internal__.distribute,
            "variable_sync_on_read_context",
            step.reading_metrics,
        ),
        Patch(losses_utils, "reduce_weighted_loss", step.reduce_loss),
        Patch(losses_utils, "apply_valid_mask", step.apply_valid_mask),
        Patch(losses.Loss, "_get_reduction", _reduction),
        Patch(Reduce, "update_state", step.update_mean),
        Patch(base_layer.Layer, "add_weight", _add_weight),
        Patch(BatchNormalizationBase, "call", _normalize),
        Patch(BatchNormalizationBase, "_sync_calculate_mean_and_var", _global_moments),
        Patch(backend.RandomGenerator, "_maybe_init", _draw),
        Patch(CallbackList, "_add_default_callbacks", callbacks.add_defaults),
        Patch(CallbackList, "on_train_begin", callbacks.begin_training),
        Patch(io_utils, "print_msg", _print),
    ]


_applied = Patches(_patches).applied
_saves = Patches(lambda: saving.patches() if _is_used() else [])
saves_served = _saves.applied


def _refuse(what: str, advice: str) -> None:
    raise CrossDevError(f"Under tf_keras, MultiWorkerStrategy does not take {what}. {advice}")


def _warn(message: str) -> None:
    if (extended := current_strategy().extended).all_replicas > 1:
        extended.warn_once(f"under tf_keras, {message}")


def _data_handler(original: Original, *args: Any, **kwargs: Any) -> Any:
    if (strategy := current_strategy()) is None:
        return original(*args, **kwargs)
    kind = type(kwargs["model"])
    for name in (f"make_{one}_function" for one in _KINDS):
        if not getattr(kind, name).__module__.startswith("tf_keras."):
            _refuse(f"{kind.__name__}'s own {name}", "Override the step instead.")
    if kwargs.get("shuffle") and hasattr(kwargs["x"], "on_epoch_end"):  # A Sequence.
        random_seeds.broadcast_python_random_state(strategy.extended.comm)
    is_users = isinstance(kwargs["x"], tf.data.Dataset)
    with contextlib.nullcontext() if is_users else strategy.extended.input_undivided():
        return original(*args, **kwargs)


def _make_function(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (strategy := current_strategy()) is not None:
        _require_supported(strategy.extended, model)
        steps = {f"{kind}_step": functools.partial(step.run, kind) for kind in _KINDS}
        override(model, save=_served, save_weights=_served, **steps)
    return original(model, *args, **kwargs)


def _require_supported(extended: Any, model: Any) -> None:
    if model.jit_compile:
        _refuse("jit_compile=True", "Leave it out, or use Keras 3.")
    if extended.settings.sync_batch_norm:
        _refuse("sync_batch_norm=True", "Write BatchNormalization(synchronized=True).")
    if extended.settings.own_loss == "sum":
        _refuse('own_loss="sum"', 'Write the loss as a mean, or as a Keras loss with "sum".')
    if extended.residuals is not None:
        _refuse("compression", "Leave it out, or use Keras 3.")
    for layer in model.submodules if extended.all_replicas > 1 else ():
        if type(layer).__module__ == "tensorflow_recommenders.tasks.retrieval":
            _refuse(f"{layer.name!r}, whose negatives are the rest of the batch", "Use Keras 3.")
    has_own_step = not type(model).train_step.__module__.startswith("tf_keras.")
    has_own_loss = not type(model).compute_loss.__module__.startswith("tf_keras.")
    if (has_own_step or has_own_loss) and extended.settings.own_loss is None:
        _warn(
            f"what {type(model).__name__} adds to its loss without a Keras loss is taken for a "
            'mean over the examples, each by itself. If it is one, pass own_loss="mean".'
        )


def _served(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model that outlives its strategy."""
    with model.distribute_strategy.extended.scope_hook():
        return original(model, *args, **kwargs)


def _first(original: Original, values: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    """Each replica has the whole result."""
    if strategy is not current_strategy():
        return original(values, strategy, *args, **kwargs)
    return strategy.experimental_local_results(values)[0]


def _reduction(original: Original, loss: Any) -> Any:
    if step.current() is None:
        return original(loss)
    return "sum_over_batch_size" if loss.reduction == "auto" else loss.reduction


def _add_weight(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Moving statistics become the same on all replicas, and so can be read by one."""
    if current_strategy() and kwargs.get("aggregation") == tf.VariableAggregation.MEAN:
        kwargs.pop("synchronization", None)
    return original(layer, *args, **kwargs)


def _normalize(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if (now := step.current()) is None:
        return original(layer, *args, **kwargs)
    if layer.trainable and not layer.synchronized:
        _warn(
            "batch normalization takes the statistics of each replica's rows, so the result is "
            "not that of one process. For that, give it synchronized=True."
        )
    with now.together():
        return original(layer, *args, **kwargs)


def _global_moments(
    original: Original, layer: Any, x: Any, axes: Any, keep_dims: bool, mask: Any = None
) -> Any:
    if now := step.current():
        x, mask = now.own_rows((x, mask))
    return original(layer, x, axes, keep_dims, mask)


def _draw(original: Original, generator: Any) -> Any:
    if step.current() and not tf.executing_eagerly():  # Initializers draw eagerly.
        _warn("dropout and other random layers draw other numbers than in one process.")
    return original(generator)


def _print(original: Original, *args: Any, **kwargs: Any) -> None:
    if (strategy := current_strategy()) is None or strategy.extended.comm.rank == 0:
        original(*args, **kwargs)
