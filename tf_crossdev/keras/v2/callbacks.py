"""Lets tf_keras's callbacks work without code that asks for the rank."""

from typing import Any

import tf_keras

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev.errors import CrossDevError
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.chief_only_callback import LoneCallback
from tf_crossdev.strategy.extended import Extended, current_strategy

_WRITERS = tuple(
    getattr(tf_keras.callbacks, name)
    for name in ("CSVLogger", "ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
)


class _KeepInStep(tf_keras.callbacks.Callback):
    """Runs after all other callbacks."""

    def __init__(self, extended: Extended) -> None:
        super().__init__()
        self._extended, self._supports_tf_logs = extended, True

    def _variables(self) -> list[Any]:
        """Those that must be the same on all. A model that is not built refuses `variables`."""
        layers = [self.model, *self.model.submodules]
        own = (x for one in layers for x in getattr(one, "_trainable_weights", ()))
        rest = (x for one in layers for x in getattr(one, "_non_trainable_weights", ()))
        return [x for x in (*own, *rest) if isinstance(x, _tf.MirroredVariable)]

    def on_train_begin(self, logs: Any = None) -> None:
        """The chief may have loaded weights."""
        consistency.copy_from_chief(self._extended.comm, self._variables(), "the model's weights")

    on_test_begin = on_predict_begin = on_train_begin

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._vote([], "")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._vote(self._variables(), f"After epoch {epoch + 1}")

    def on_train_end(self, logs: Any = None) -> None:
        """After this round, the chief's files are there for all."""
        self._vote([], "")

    def _vote(self, variables: list[Any], occasion: str) -> None:
        comm = self._extended.comm
        check = consistency.Check(comm, [consistency.Named(x.name, x) for x in variables])
        own = [int(bool(self.model.stop_training)), *check.numbers]
        stops, *sums = comm.count(own, "whether a callback stops the loop")
        check.judge(sums, occasion)
        self.model.stop_training = bool(stops)


def add_defaults(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    original(callbacks, *args, **kwargs)
    if (strategy := current_strategy()) is not None:
        extended = strategy.extended
        callbacks.callbacks = [
            LoneCallback(one, extended) if isinstance(one, _WRITERS) else one
            for one in [*callbacks.callbacks, _KeepInStep(extended)]
            if extended.comm.rank == 0 or not isinstance(one, _WRITERS)
        ]


def begin_training(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if current_strategy() and not any(isinstance(x, _KeepInStep) for x in callbacks.callbacks):
        raise CrossDevError(
            "Under tf_keras, give fit a plain list of callbacks, not a CallbackList."
        )
    original(callbacks, *args, **kwargs)
