"""Lets callbacks work without code that asks for the rank."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.keras import adoption, optimizers
from tf_crossdev.keras.patching import Patch
from tf_crossdev.strategy.extended import Extended

_WRITERS = tuple(
    getattr(keras.callbacks, name)
    for name in (
        "BackupAndRestore",
        "CSVLogger",
        "ModelCheckpoint",
        "OrbaxCheckpoint",
        "ProgbarLogger",
        "RemoteMonitor",
        "TensorBoard",
    )
    if hasattr(keras.callbacks, name)
)
_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")


class KeepInStep(keras.callbacks.Callback):
    """Runs after all other callbacks, and spreads what they did on one worker to all."""

    def __init__(self) -> None:
        super().__init__()
        self._in_fit = False

    @property
    def _comm(self) -> Any:
        return self.model.distribute_strategy.extended.comm

    def on_train_begin(self, logs: Any = None) -> None:
        """The chief may have restored a backup."""
        self._in_fit, model = True, self.model
        built = model.optimizer is not None and model.optimizer.built
        own = tf.constant([model._initial_epoch or 0, int(built)])
        epoch, chief_built = self._comm.broadcast([own], label="first epoch")[0].numpy()
        model._initial_epoch = int(epoch) or None
        if chief_built and not built:
            model.optimizer.build(model.trainable_variables)
        self._copy_weights(model, *optimizers.held_by(model))

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._in_fit:
            self._copy_weights(self.model)

    on_predict_begin = on_test_begin

    def _copy_weights(self, *owners: Any) -> None:
        variables = [variable for owner in owners for variable in owner.variables]
        adoption.copy_from_chief(self.model.distribute_strategy, variables, "the chief's weights")

    def _agree_on_stopping(self, index: int, logs: Any = None) -> None:
        model = self.model
        own = tf.constant([int(bool(getattr(model, flag, False))) for flag in _STOP_FLAGS])
        (votes,) = self._comm.all_reduce([own], label="whether a callback stops the loop")
        for flag, count in zip(_STOP_FLAGS, votes.numpy(), strict=True):
            if count:
                setattr(model, flag, True)

    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _agree_on_stopping
    on_epoch_end = _agree_on_stopping

    def on_train_end(self, logs: Any = None) -> None:
        self._in_fit = False
        self._comm.barrier("end of fit")  # After it, the chief's files are there for all.


def _arrange(callbacks: Any, model: Any) -> None:
    extended = getattr(getattr(model, "_distribute_strategy", None), "extended", None)
    if not isinstance(extended, Extended) or extended.comm.size == 1:
        return
    if any(isinstance(callback, KeepInStep) for callback in callbacks.callbacks[-1:]):
        return
    dropped = (KeepInStep, *(() if extended.comm.rank == 0 else _WRITERS))
    last = KeepInStep()
    last.set_model(model)
    callbacks.callbacks = [*(c for c in callbacks.callbacks if not isinstance(c, dropped)), last]
    callbacks._configure_async_dispatch([last])  # Rounds must come from the loop's own thread.


def _set_model(original: Callable[..., Any], callbacks: Any, model: Any) -> None:
    _arrange(callbacks, model)  # First, since TensorBoard starts writing in `set_model`.
    original(callbacks, model)


def _begin(original: Callable[..., Any], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    _arrange(callbacks, callbacks.model)  # For a list that the user has made.
    original(callbacks, *args, **kwargs)


PATCHES = [
    Patch(keras.callbacks.CallbackList, "set_model", _set_model),
    *(
        Patch(keras.callbacks.CallbackList, f"on_{loop}_begin", _begin)
        for loop in ("train", "test", "predict")
    ),
]
