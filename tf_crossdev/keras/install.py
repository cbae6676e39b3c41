"""The table of all that is patched in Keras, inside our scope and our models' loops.

Keras tells a strategy nothing of new models and optimizers. So a few of its methods are wrapped,
only for as long as a scope or a loop lasts. Each wrapper acts only for a thread under our strategy,
or for a model made there.
"""

import contextlib
import functools
import weakref
from typing import Any

from tf_crossdev._util.patching import Original, Patch, Patches, defining_class
from tf_crossdev.errors import CrossDevError
from tf_crossdev.strategy import adopters
from tf_crossdev.strategy.extended import Extended, current_strategy
from tf_crossdev.strategy.saving import checkpoints

_FOREIGN = (
    "This model was made under another strategy, or its step is run outside of its loops. Create "
    "or load it under this strategy's scope, or without any."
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
        batch_norm,
        losses,
        metrics,
        optimizers,
        random_ops,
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
        compat.AUTO_XLA: models.auto_xla,
        compat.IS_DATASET: inputs.is_dataset,
        compat.EPOCH_ITERATOR_INIT: inputs.init_epochs,
        (keras.callbacks.CallbackList, "set_model"): callbacks.set_model,
        **{(keras.callbacks.CallbackList, f"on_{k}_begin"): callbacks.begin for k in models.KINDS},
        compat.NORMALIZE: batch_norm.call,
        # The next five are for loops on `strategy.run`.
        compat.REDUCE_LOSS: losses.reduce,
        compat.MOMENTS: batch_norm.moments,
        (keras.random.SeedGenerator, "next"): random_ops.next_seed,
        **dict.fromkeys(random_ops.OPS, random_ops.draw),
        (keras.Metric, "__init__"): metrics.init,
        (compat.APPLY.owner, "__init__"): optimizers.init,
        compat.APPLY: optimizers.apply_foreign,
        (keras.optimizers.LossScaleOptimizer, "apply"): optimizers.apply_foreign,
        compat.UPDATE: updates.apply,
    }
    return [
        *(
            Patch(defining_class(owner, name), name, new)
            for (owner, name, *_), new in replacements.items()
            if hasattr(owner, name)
        ),
        *(_refusal(compat.Trainer, f"make_{kind}_function", _FOREIGN) for kind in models.KINDS),
    ]


def _refusal(owner: Any, name: str, message: str) -> Patch:
    def refuse(original: Original, *args: Any, **kwargs: Any) -> Any:
        if current_strategy() is not None:
            raise CrossDevError(message)
        return original(*args, **kwargs)

    return Patch(defining_class(owner, name), name, refuse)


def _adoption_patches() -> list[Patch]:
    import keras

    if message := why_unsupported():

        def refuse(original: Original, *args: Any, **kwargs: Any) -> Any:
            if adopters.for_a_loop() is not None:
                raise CrossDevError(message)
            return original(*args, **kwargs)

        return [Patch(defining_class(keras.Model, "fit"), "fit", refuse)]
    from tf_crossdev.keras import adoption

    return adoption.patches(_saves.refresh)


def before_a_function(extended: Extended, name: str) -> None:
    """Prepares what Keras would otherwise create inside the trace of a `strategy.function`."""
    if not _cannot_be_served():
        from tf_crossdev.keras.adapters import random_ops

        random_ops.agree_on_global_seed(extended.comm, name)


def _saving_patches() -> list[Patch]:
    if _cannot_be_served():
        return []
    from tf_crossdev.keras import loading, saving

    return [*saving.patches(), *loading.patches()]


def _table_patches() -> list[Patch]:
    import keras

    from tf_crossdev.keras import compat
    from tf_crossdev.keras.sharded import guards, lookups, training

    replacements: dict[Any, Original] = {
        (keras.Layer, "__call__"): lookups.call_layer,
        compat.APPLY: training.apply,
        (keras.optimizers.LossScaleOptimizer, "apply"): training.apply,
        compat.FITS_IN_MEMORY: guards.fits_in_memory,
        (keras.Layer, "get_weights"): guards.refuse_if_sharded(
            "get_weights", "Use get_rows, save_weights, or tf_crossdev.unshard."
        ),
        (keras.Layer, "set_weights"): guards.refuse_if_sharded(
            "set_weights", "Use load_weights, or set_rows."
        ),
        (keras.Model, "get_state_tree"): guards.refuse_if_sharded(
            "get_state_tree", "Use save_weights."
        ),
        (keras.Model, "set_state_tree"): guards.refuse_if_sharded(
            "set_state_tree", "Use load_weights."
        ),
        (keras.callbacks.EarlyStopping, "on_train_begin"): guards.check_early_stopping,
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
saves_served, refresh = _saves.applied, _saves.refresh
active = Patches(_keras_patches).applied
adopting = Patches(_adoption_patches).applied
