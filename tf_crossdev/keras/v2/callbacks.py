"""Runs tf_keras's writing callbacks on the chief only, and synchronizes workers after them."""

from typing import Any

import tf_keras

from tf_crossdev._util.patching import Original
from tf_crossdev.errors import CrossDevError
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.chief_only_callback import ChiefOnlyCallback
from tf_crossdev.strategy.extended import Extended, current_strategy
from tf_crossdev.strategy.variables import is_replicated

_WRITERS = tuple(
    getattr(tf_keras.callbacks, name)
    for name in ("CSVLogger", "ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
)


class _SyncWorkers(tf_keras.callbacks.Callback):
    """Runs after all other callbacks, and applies what they did on one worker to all."""

    def __init__(self, extended: Extended) -> None:
        super().__init__()
        self._extended, self._supports_tf_logs = extended, True

    def _variables(self) -> list[Any]:
        """Returns the replicated ones. `model.variables` would raise if it is not built."""
        layers = [self.model, *self.model.submodules]
        kinds = ("_trainable_weights", "_non_trainable_weights")
        weights = (x for kind in kinds for layer in layers for x in getattr(layer, kind, ()))
        return list(filter(is_replicated, weights))

    def on_train_begin(self, logs: Any = None) -> None:
        # The chief may have loaded weights.
        consistency.copy_from_chief(self._extended.comm, self._variables(), "the model's weights")

    on_test_begin = on_predict_begin = on_train_begin

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._sync("the end of a training step")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._sync("the end of an epoch", f"After epoch {epoch + 1}")

    def on_train_end(self, logs: Any = None) -> None:
        self._sync("the end of fit")  # Afterwards all workers find the chief's files.

    def _sync(self, label: str, when: str = "") -> None:
        """Stops all workers if a callback has stopped one. With `when`, compares the variables."""
        comm, variables = self._extended.comm, self._variables() if when else []
        check = consistency.VariableCheck(
            comm, [consistency.NamedVariable(x.name, x) for x in variables]
        )
        stops, *sums = comm.count([bool(self.model.stop_training), *check.numbers], label)
        check.raise_if_different(sums, when)
        self.model.stop_training = bool(stops)


def add_defaults(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    original(callbacks, *args, **kwargs)
    if (strategy := current_strategy()) is not None:
        extended = strategy.extended
        callbacks.callbacks = [
            ChiefOnlyCallback(one, extended) if isinstance(one, _WRITERS) else one
            for one in [*callbacks.callbacks, _SyncWorkers(extended)]
            if extended.comm.rank == 0 or not isinstance(one, _WRITERS)
        ]


def begin_training(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if current_strategy() and not any(isinstance(x, _SyncWorkers) for x in callbacks.callbacks):
        raise CrossDevError("Under tf_keras, give fit a list of callbacks, not a CallbackList.")
    original(callbacks, *args, **kwargs)
