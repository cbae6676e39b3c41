"""The entry into Keras: what is replaced inside our scope and our models' loops.

Keras tells a strategy neither of new models and optimizers, nor of the losses and layers that a
step calls. So a few of its methods are wrapped, only for as long as a scope or a loop lasts. Each
wrapper acts only for a thread under our strategy, or for a model made there.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches, defining_class
from tf_crossdev.errors import CrossDevError
from tf_crossdev.strategy.extended import Extended, current_strategy
from tf_crossdev.strategy.saving import checkpoints

_FOREIGN = (
    "This model was made outside of strategy.scope(), so it is not distributed. Create or load "
    "it under the scope, or use it outside."
)
_UNDISTRIBUTED = (
    "a model that was made outside of strategy.scope() is being fitted, so each worker trains its "
    "own copy on all of its data. Create it under the scope, or fit it inside strategy.alone()."
)


def why_unsupported() -> str | None:
    import keras

    try:
        if keras.backend.backend() != "tensorflow":
            return f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow."
        from tf_crossdev.keras import compat

        if unknown := compat.changed_symbols():
            raise ImportError(f"these have changed: {', '.join(unknown)}")
    except ImportError as error:
        return (
            f"tf_crossdev does not recognise the inside of Keras {keras.__version__} ({error}), "
            "and will not risk a wrong result. Install a Keras that its README lists."
        )
    return None


_cannot_be_served = functools.cache(why_unsupported)


@functools.cache
def _keras_patches() -> list[Patch]:
    import keras

    if message := why_unsupported():
        return [_refusal(kind, "__init__", message) for kind in (keras.Model, keras.Optimizer)]
    from tf_crossdev.keras import compat
    from tf_crossdev.keras.adapters import (
        draws,
        gradients,
        layers,
        losses,
        metrics,
        optimizers,
        updates,
    )
    from tf_crossdev.keras.loop import callbacks, inputs, models

    def new_model(original: Original, model: Any) -> None:
        _saves.refresh()  # Its class may have ways to save of its own.
        models.init(original, model)

    replacements: dict[Any, Original] = {
        compat.MODEL_INIT: new_model,
        compat.EARLY_BUILD: models.build_early,
        compat.FORBIDS_XLA: models.forbids_xla,
        compat.IS_DATASET: inputs.is_dataset,
        compat.EPOCH_ITERATOR_INIT: inputs.init_epochs,
        (keras.callbacks.CallbackList, "set_model"): callbacks.set_model,
        **{(keras.callbacks.CallbackList, f"on_{k}_begin"): callbacks.begin for k in models.KINDS},
        (keras.Layer, "__call__"): layers.call,
        compat.MOMENTS: layers.moments,
        (keras.random.SeedGenerator, "next"): draws.next_seed,
        **dict.fromkeys(draws.OPS, draws.draw),
        draws.KEY_OP: draws.as_compiled,
        (_tf.Function, "__call__"): layers.call_function,
        (keras.Loss, "__call__"): losses.call,
        compat.REDUCE: losses.reduce_rows,
        compat.SCALE: losses.scale_for_distribution,
        compat.UNSCALE: losses.scale_for_distribution,
        compat.ADDED_LOSS: losses.added_loss,
        (keras.Metric, "__init__"): metrics.init,
        (tf.GradientTape, "gradient"): gradients.of_tape,
        (tf.GradientTape, "jacobian"): gradients.as_they_are,
        (tf.GradientTape, "batch_jacobian"): gradients.as_they_are,
        (_tf.gen_math_ops, "mat_mul"): gradients.mat_mul,
        (compat.APPLY.owner, "__init__"): optimizers.init,
        compat.APPLY: optimizers.refuse_foreign,
        compat.UPDATE: updates.apply,
    }
    return [
        *(Patch(x[0], x[1], new) for x, new in replacements.items() if hasattr(x[0], x[1])),
        *(_refusal(compat.Trainer, f"make_{kind}_function", _FOREIGN) for kind in models.KINDS),
    ]


def _refusal(owner: Any, name: str, message: str) -> Patch:
    def refuse(original: Original, *args: Any, **kwargs: Any) -> Any:
        if current_strategy() is not None:
            raise CrossDevError(message)
        return original(*args, **kwargs)

    return Patch(defining_class(owner, name), name, refuse)


def _fit_patches() -> list[Patch]:
    import keras

    def fit(original: Original, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(args[0].distribute_strategy.extended, Extended):
            for extended in [one for one in _watching if not one.is_alone][:1]:
                extended.warn_once(_UNDISTRIBUTED)
        return original(*args, **kwargs)

    def say(original: Original, *args: Any, **kwargs: Any) -> None:
        """Every worker would say the same."""
        if all(one.is_alone or not one.process_group.rank for one in _watching):
            original(*args, **kwargs)

    if why_unsupported():
        return []
    from tf_crossdev.keras import compat

    return [Patch(defining_class(keras.Model, "fit"), "fit", fit), Patch(*compat.PRINT[:2], say)]


def _saving_patches() -> list[Patch]:
    if _cannot_be_served():
        return []
    from tf_crossdev.keras import loading, saving

    return [*saving.patches(), *loading.patches()]


def _table_patches() -> list[Patch]:
    import keras

    from tf_crossdev.keras import compat
    from tf_crossdev.keras.sharded import saving, training

    replacements: dict[Any, Original] = {
        compat.APPLY: training.apply,
        (keras.optimizers.LossScaleOptimizer, "apply"): training.apply,
        compat.FITS_IN_MEMORY: saving.fits_in_memory,
        (keras.Layer, "get_weights"): saving.refuse_if_sharded(
            "get_weights", "Use get_rows, save_weights, or tf_crossdev.unshard."
        ),
        (keras.Layer, "set_weights"): saving.refuse_if_sharded(
            "set_weights", "Use load_weights, or set_rows."
        ),
        (keras.Model, "get_state_tree"): saving.refuse_if_sharded(
            "get_state_tree", "Use save_weights."
        ),
        (keras.Model, "set_state_tree"): saving.refuse_if_sharded(
            "set_state_tree", "Use load_weights."
        ),
        (keras.callbacks.EarlyStopping, "on_train_begin"): saving.check_early_stopping,
    }
    return [Patch(seam[0], seam[1], replacement) for seam, replacement in replacements.items()]


def for_tables(layer: Any) -> None:
    """A sharded table needs no strategy, so these stay for as long as its layer lives."""
    if message := why_unsupported():
        raise CrossDevError(message)
    stack = contextlib.ExitStack()
    for served in (_tables_served, saves_served, checkpoints.patched):
        stack.enter_context(served())
    weakref.finalize(layer, stack.close).atexit = False


_tables_served = Patches(_table_patches).applied
_saves = Patches(_saving_patches)
saves_served = _saves.applied
active = Patches(_keras_patches).applied
_fit_watched = Patches(_fit_patches).applied
_watching: weakref.WeakSet[Extended] = weakref.WeakSet()


@contextlib.contextmanager
def watching_fit(extended: Extended) -> Iterator[None]:
    """For as long as a strategy of several workers is open."""
    _watching.add(extended)
    try:
        with _fit_watched():
            yield
    finally:
        _watching.discard(extended)
