"""Lets callbacks work without code that asks for the rank."""

import signal
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from tf_crossdev.keras import adoption, loops, optimizers, preemption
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

    def __init__(self, backup: Any) -> None:
        """`backup` is this worker's `BackupAndRestore`, if it has one."""
        super().__init__()
        self._backup = backup
        self._in_fit, self._epoch = False, 0
        self._no_flags = tf.constant([0] * (len(_STOP_FLAGS) + 1))
        self._notice = preemption.Notice()

    @property
    def _comm(self) -> Any:
        return self.model.distribute_strategy.extended.comm

    def on_train_begin(self, logs: Any = None) -> None:
        """The chief may have restored a backup."""
        self._in_fit, model = True, self.model
        built = model.optimizer is not None and model.optimizer.built
        has_backup = self._backup is not None and self._comm.rank == 0
        steps = preemption.steps_done(self._backup) if has_backup else 0
        own = tf.constant([model._initial_epoch or 0, steps, int(built), int(has_backup)])
        epoch, steps, chief_built, has_backup = self._comm.broadcast([own], label="backup")[
            0
        ].numpy()
        model._initial_epoch = int(epoch) or None
        model.train_function.calls_to_skip = int(steps) // model.steps_per_execution
        if chief_built and not built:
            model.optimizer.build(model.trainable_variables)
        self._copy_weights(model, *optimizers.held_by(model))
        if has_backup:
            loops.until_the_loop_ends(self._notice)

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._in_fit:
            self._copy_weights(self.model)

    on_predict_begin = on_test_begin

    def _copy_weights(self, *owners: Any) -> None:
        variables = [variable for owner in owners for variable in owner.variables]
        adoption.copy_from_chief(self.model.distribute_strategy, variables, "the chief's weights")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._agree_on_stopping() and not self.model.train_function.calls_to_skip:
            self._save_and_exit(self._epoch, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._agree_on_stopping():
            self._save_and_exit(epoch + 1, 0)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._agree_on_stopping()

    on_predict_batch_end = on_test_batch_end

    def _agree_on_stopping(self) -> bool:
        """Returns whether some worker has been pre-empted."""
        model = self.model
        flags = [*(getattr(model, flag, False) for flag in _STOP_FLAGS), self._notice.received]
        own = tf.constant(np.array(flags, bool).astype("int32")) if any(flags) else self._no_flags
        (votes,) = self._comm.all_reduce([own], label="whether a callback stops the loop")
        *stops, preempted = votes.numpy()
        for flag, count in zip(_STOP_FLAGS, stops, strict=True):
            if count:
                setattr(model, flag, True)
        return bool(preempted)

    def _save_and_exit(self, epoch: int, steps_done: int) -> None:
        if self._comm.rank == 0:
            preemption.save(self._backup, epoch, steps_done)
            logging.warning(
                "tf_crossdev: SIGTERM: saved a backup after %d steps of epoch %d.",
                steps_done,
                epoch + 1,
            )
        self._comm.barrier("backup after SIGTERM")
        sys.exit(128 + signal.SIGTERM)

    def on_train_end(self, logs: Any = None) -> None:
        self._in_fit = False
        self._comm.barrier("end of fit")  # After it, the chief's files are there for all.


def _arrange(callbacks: Any, model: Any) -> None:
    extended = getattr(getattr(model, "_distribute_strategy", None), "extended", None)
    if not isinstance(extended, Extended):
        return
    if any(isinstance(callback, KeepInStep) for callback in callbacks.callbacks[-1:]):
        return
    backups = [c for c in callbacks.callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    if extended.comm.size == 1 and not backups:
        return
    dropped = (KeepInStep, *(() if extended.comm.rank == 0 else _WRITERS))
    last = KeepInStep(next(iter(backups), None))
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
