"""The entry into Keras: what is in force inside our scope and our models' loops.

Keras tells a strategy neither of new models and optimizers, nor of the losses and layers that a
step calls. So a few of its methods are wrapped, only for as long as a scope or a loop lasts. Each
wrapper acts only for a thread under our strategy, or for a model made there.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras.patching import Patch, Patches
from tf_crossdev.strategy.extended import Extended

OLDEST_KERAS = (3, 16)  # Older ones weigh some losses and logs differently.


class Settings(NamedTuple):
    """The strategy's arguments that concern Keras. It keeps them as `_keras_settings`."""

    merge_rows: bool | str
    own_loss: str | None


def current_strategy() -> Any:
    """The strategy of this thread if it is one of ours, else None."""
    strategy = tf.distribute.get_strategy()
    return strategy if isinstance(strategy.extended, Extended) else None


def active() -> AbstractContextManager[None]:
    return _patches.applied()


def refusal(owner: Any, name: str, message: str) -> Patch:
    def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if current_strategy() is not None:
            raise CrossDevError(message)
        return original(*args, **kwargs)

    return Patch(owner, name, refuse)


def why_unsupported() -> str | None:
    import keras

    try:
        if tuple(map(int, keras.__version__.split(".")[:2])) < OLDEST_KERAS:
            raise ImportError("it is older than Keras {}.{}".format(*OLDEST_KERAS))
        if keras.backend.backend() != "tensorflow":
            return f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow."
        from tf_crossdev.keras import internals

        if unknown := internals.unrecognised():
            raise ImportError(f"these have changed: {', '.join(unknown)}")
    except ImportError as error:
        return (
            f"tf_crossdev does not recognise the inside of Keras {keras.__version__} ({error}), "
            "and will not risk a wrong result. Install a Keras that its README lists."
        )
    return None


@functools.cache
def _keras_patches() -> list[Patch]:
    import keras

    if message := why_unsupported():
        return [
            refusal(next(c for c in kind.__mro__ if "__init__" in vars(c)), "__init__", message)
            for kind in (keras.Model, keras.optimizers.Optimizer)
        ]
    from tf_crossdev.keras import callbacks, layers, losses, metrics, models, optimizers

    modules = (callbacks, layers, losses, metrics, models, optimizers)
    return [patch for module in modules for patch in module.PATCHES]


def _all_patches() -> list[Patch]:
    legacy = sys.modules.get("tf_keras.src.engine.data_adapter")
    if legacy is None:
        return _keras_patches()
    message = (
        "The fit, evaluate and predict of the legacy tf_keras do not work under "
        "MultiWorkerStrategy. Use Keras 3, or write a loop with strategy.run."
    )
    names = ("get_data_handler", "single_batch_iterator")
    return [*_keras_patches(), *(refusal(legacy, name, message) for name in names)]


_patches = Patches(_all_patches)
