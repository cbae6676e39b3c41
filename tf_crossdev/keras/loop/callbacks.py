"""Runs Keras's writing callbacks on the chief only, and synchronizes workers after callbacks."""

from collections.abc import Iterator
from typing import Any

import keras

from tf_crossdev._util.patching import Original
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import random_seeds
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import variables
from tf_crossdev.keras.compat import is_built_in
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.backup.training_state import Backups
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.chief_only_callback import ChiefOnlyCallback
from tf_crossdev.strategy.extended import Extended


def _stock(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(keras.callbacks, x) for x in names if hasattr(keras.callbacks, x))


_SAVERS = _stock("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint")
WRITERS = _SAVERS + _stock("ProgbarLogger", "RemoteMonitor", "TensorBoard")
_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")


class _SyncWorkers(keras.callbacks.Callback):
    """Runs after all other callbacks, and applies what they did on one worker to all."""

    def __init__(self, others: list[Any]) -> None:
        super().__init__()
        self._others = others
        self.backups: Backups | None = None  # During `fit`.
        self._has_stepped = False

    def before_train_begin(self) -> None:
        if (loop := passes.current_loop()) is not None:
            self.backups = Backups(self.model, self._others, loop)
            loop.exit_stack.callback(setattr, self, "backups", None)

    def on_train_begin(self, logs: Any = None) -> None:
        if self.backups is not None:
            epochs = (self.params or {}).get("epochs") or 0
            self.model.train_function.resumed = self.backups.resume(epochs)

    def on_test_begin(self, logs: Any = None) -> None:
        if self.backups is None:
            variables.copy_from_chief(self.model)

    on_predict_begin = on_test_begin

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.backups is not None:
            self.backups.begin_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        function = self.model.train_function
        if self.backups is not None and function.resumed is not None:
            function.resumed = None
            self.backups.undo_repeated_callbacks()
            return
        is_first, self._has_stepped = not self._has_stepped, True
        if is_first and self.backups is not None:
            self.backups.allocate_copies()
        sums = self._sync("a training step", function, "After the first step" if is_first else "")
        if self.backups is not None:
            self.backups.save_if_due(sums, batch + 1, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        sums = self._sync("an epoch", None, f"After epoch {epoch + 1}")
        if self.backups is not None:
            self.backups.save_if_due(sums, 0, None)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._sync("an evaluation step", self.model.test_function)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._sync("a prediction step", self.model.predict_function)

    def on_train_end(self, logs: Any = None) -> None:
        if self.backups is not None:
            self.backups.finish(may_delete=True)
            if (extended := self.model.distribute_strategy.extended).is_automatic:
                random_seeds.broadcast_global_states(extended.comm)

    def _sync(self, ended: str, function: Any, when: str = "") -> list[int]:
        """Runs the one all-reduce between two steps. Returns the sums of the backups' flags.

        It stops all workers if a callback has stopped one, and checks the next input batches of
        `function`. With `when`, which opens the error's message, it also compares the variables.
        """
        model = self.model
        check = model.train_function.check() if when else None
        flags = [bool(getattr(model, flag, False)) for flag in _STOP_FLAGS]
        flags += self.backups.flags() if self.backups else []
        own = [*flags, *(check.numbers if check else ())]
        feeds = function and function.feed_iterator()
        ahead = feeds.offer() if feeds else []
        label = f"the end of {ended}" + (" and the next input batch" if ahead else "")
        sums = model.distribute_strategy.extended.comm.count([*own, *ahead], label)
        if check:
            check.raise_if_different(sums[len(flags) : len(own)], when)
        if ahead:
            feeds.accept(sums[len(own) :])
        for flag, count in zip(_STOP_FLAGS, sums, strict=False):
            if count:
                setattr(model, flag, True)
        return list(sums[len(_STOP_FLAGS) : len(flags)])


def _flattened(callbacks: Any) -> Iterator[Any]:
    """Yields the user's callbacks, also those of a list inside the list."""
    for callback in callbacks.callbacks:
        if type(callback) is keras.callbacks.CallbackList:
            yield from _flattened(callback)
        else:
            yield callback.callback if isinstance(callback, ChiefOnlyCallback) else callback


def _needed_here(callbacks: list[Any], model: Any, extended: Extended) -> list[Any]:
    """Returns the callbacks that write, and that this worker runs even if it is not the chief.

    All workers take part in saving a sharded table. A script for one process reads its files back,
    from a path that may be each worker's own, or on its own host; a save is still written once.
    """
    if extended.comm.size == 1:
        return []
    savers = [x for x in callbacks if isinstance(x, keras.callbacks.ModelCheckpoint)]
    if not placeholders.tables_in(model):
        savers = [x for x in savers if is_built_in(x) and extended.is_automatic]
    logs = [x for x in callbacks if type(x) is keras.callbacks.CSVLogger and extended.is_automatic]
    if not logs:
        return savers
    paths = [str(x.filename) for x in logs]
    by_rank = any_tensor.share(extended.comm, paths, "the files of CSVLogger")
    taken = {path for theirs in by_rank[: extended.comm.rank] for path in theirs}
    return savers + [x for x, path in zip(logs, paths, strict=True) if path not in taken]


def _adapt(callbacks: Any, model: Any) -> None:
    """Drops from a `CallbackList` what this worker must not run, and appends `_SyncWorkers`."""
    extended = getattr(compat.strategy_of(model), "extended", None)
    if not isinstance(extended, Extended):
        return
    if any(isinstance(x, _SyncWorkers) and x.model is model for x in callbacks.callbacks[-1:]):
        return
    given = list(_flattened(callbacks))
    has_backups = any(isinstance(x, keras.callbacks.BackupAndRestore) for x in given)
    has_one_replica = extended.comm.size * len(extended.worker_devices) == 1
    if has_one_replica and extended.should_checkpoint and not has_backups:
        return
    # An evaluator is not the chief, but it shows its own progress and writes its own summaries.
    unwanted = WRITERS if extended.comm.rank else () if extended.should_checkpoint else _SAVERS
    shared = set(map(id, _needed_here(given, model, extended)))
    kept = [x for x in given if id(x) in shared or not isinstance(x, (_SyncWorkers, *unwanted))]
    last = _SyncWorkers(kept)
    last.set_model(model)
    last.set_params(getattr(callbacks, "params", None))
    callbacks.callbacks = [
        ChiefOnlyCallback(x, extended)
        if isinstance(x, WRITERS) and not (is_built_in(x) or id(x) in shared)
        else x
        for x in [*kept, last]
    ]
    compat.dispatch_in_order(callbacks, last)  # Collectives must come from the loop's own thread.


def set_model(original: Original, callbacks: Any, model: Any) -> None:
    _adapt(callbacks, model)  # First, since TensorBoard starts writing in `set_model`.
    original(callbacks, model)


def begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps a list's `on_*_begin`. A list that the user has made may not know its model."""
    loop, model = passes.current_loop(), getattr(callbacks, "model", None)
    _adapt(callbacks, loop.model if loop and model is None else model)
    for last in callbacks.callbacks[-1:] if original.__name__ == "on_train_begin" else ():
        if isinstance(last, _SyncWorkers):
            last.before_train_begin()
    original(callbacks, *args, **kwargs)
