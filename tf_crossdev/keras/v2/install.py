"""The table of all that is patched in tf_keras inside our scope, and of what is refused."""

import contextlib
import functools
import importlib.util
import os
import sys
from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original, Patch, Patches, override
from tf_crossdev.data import random_seeds
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras.v2 import adoption, functions, saving
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.replica import current_replica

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
    from tf_keras.src import losses
    from tf_keras.src.callbacks import CallbackList
    from tf_keras.src.engine import base_layer, data_adapter, training
    from tf_keras.src.optimizers.legacy.optimizer_v2 import OptimizerV2
    from tf_keras.src.optimizers.optimizer import Optimizer
    from tf_keras.src.utils import io_utils

    from tf_crossdev.keras.v2 import callbacks

    return [
        *(
            Patch(training.Model, f"make_{kind}_function", functools.partial(_make_function, kind))
            for kind in _KINDS
        ),
        Patch(data_adapter, "get_data_handler", _data_handler),
        *(Patch(x, "apply_gradients", adoption.apply_gradients) for x in (Optimizer, OptimizerV2)),
        Patch(training.Model, "_validate_compile", adoption.validate_compile),
        Patch(losses.Loss, "_get_reduction", _reduction),
        Patch(base_layer.Layer, "add_weight", _add_weight),
        Patch(CallbackList, "_add_default_callbacks", callbacks.add_defaults),
        Patch(CallbackList, "on_train_begin", callbacks.begin_training),
        Patch(io_utils, "print_msg", _print),
    ]


_applied = Patches(_patches).applied
_saves = Patches(lambda: saving.patches() if _is_used() else [])
saves_served = _saves.applied
_adoption = Patches(lambda: adoption.patches() if _is_used() else [])
adopting = _adoption.applied


def refresh() -> None:
    _saves.refresh()
    _adoption.refresh()


def _refuse(what: str, advice: str) -> None:
    raise CrossDevError(f"Under tf_keras, MultiWorkerStrategy does not take {what}. {advice}")


def _data_handler(original: Original, *args: Any, **kwargs: Any) -> Any:
    if (strategy := current_strategy()) is None:
        return original(*args, **kwargs)
    kind = type(kwargs["model"])
    for name in (f"make_{one}_function" for one in _KINDS):
        if not getattr(kind, name).__module__.startswith("tf_keras."):
            _refuse(f"{kind.__name__}'s own {name}", "Override the step instead.")
    if adoption.opens_own_data():
        handler = original(*args, **kwargs, distribute=False)
        return adoption.with_own_data(handler, strategy.extended.input)
    if kwargs.get("shuffle") and hasattr(kwargs["x"], "on_epoch_end"):  # A Sequence.
        random_seeds.broadcast_python_random_state(strategy.extended.comm)
    is_users = isinstance(kwargs["x"], tf.data.Dataset)
    with contextlib.nullcontext() if is_users else strategy.extended.input_undivided():
        return original(*args, **kwargs)


def _make_function(kind: str, original: Original, model: Any, force: bool = False) -> Any:
    if (strategy := current_strategy()) is None:
        return original(model, force)
    extended, name = strategy.extended, f"{kind}_function"
    extended.comm.rule_out("tf_keras")
    if extended.ops.compresses:
        _refuse("compression", "Leave it out, or use Keras 3.")
    normalizes = any("BatchNormalization" in type(x).__name__ for x in model.submodules)
    if normalizes and not extended.settings.sync_batch_norm:
        _refuse("sync_batch_norm=False", "Leave it out, or use Keras 3.")
    override(model, save=_served, save_weights=_served)
    if force or getattr(model, name) is None:
        vars(model)[name] = functions.StepFunction(model, kind)
    return getattr(model, name)


def _served(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model that outlives its strategy."""
    with model.distribute_strategy.extended.scope_hook():
        return original(model, *args, **kwargs)


def _reduction(original: Original, loss: Any) -> Any:
    """Under a strategy tf_keras refuses the default, which a whole step needs as it is."""
    if (replica := current_replica()) is None or not replica.is_whole_step:
        return original(loss)
    return "sum_over_batch_size" if loss.reduction == "auto" else loss.reduction


def _add_weight(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Moving statistics become the same on all replicas, and so can be read by one."""
    if current_strategy() and kwargs.get("aggregation") == tf.VariableAggregation.MEAN:
        kwargs.pop("synchronization", None)
    return original(layer, *args, **kwargs)


def _print(original: Original, *args: Any, **kwargs: Any) -> None:
    if (strategy := current_strategy()) is None or strategy.extended.comm.rank == 0:
        original(*args, **kwargs)
