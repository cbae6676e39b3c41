"""Lets callbacks work without code that asks for the rank."""

import signal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from tf_crossdev._util import log
from tf_crossdev._util.patching import Original
from tf_crossdev.cluster import preemption
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import variables
from tf_crossdev.keras.adapters.gathering import is_built_in
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.backups import Backups
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.chief_only_callback import LoneCallback
from tf_crossdev.strategy.extended import Extended

WRITERS = tuple(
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
_REPORTERS = ("ProgbarLogger", "RemoteMonitor", "TensorBoard")
_SAVERS = tuple(kind for kind in WRITERS if kind.__name__ not in _REPORTERS)
_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")


class KeepInStep(keras.callbacks.Callback):
    """Runs after all other callbacks, and spreads what they did on one worker to all."""

    def __init__(self, others: list[Any]) -> None:
        super().__init__()
        self._others = others
        self._backups: Backups | None = None
        self._epoch, self._has_stepped = 0, False
        self._notice = preemption.Notice()

    @property
    def _comm(self) -> Any:
        return self.model.distribute_strategy.extended.comm

    def before_train_begin(self) -> None:
        if (loop := passes.current_loop()) is not None:
            own = (x for x in self._others if isinstance(x, keras.callbacks.BackupAndRestore))
            self._backups = Backups(self.model, next(own, None), self._others, loop)
            self._ending = loop.ending
            loop.ending.callback(self._leave_fit)

    def _leave_fit(self) -> None:
        self._backups = None

    def on_train_begin(self, logs: Any = None) -> None:
        """The chief may have restored a backup."""
        if self._backups is not None:
            epochs = (self.params or {}).get("epochs") or 0
            self.model.train_function.resumed = self._backups.resume(epochs)
            if self._backups.are_kept:
                self._ending.enter_context(self._notice)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._backups is None:
            variables.copy_from_chief(self.model)

    on_predict_begin = on_test_begin

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._backups is not None and self._backups.first_epoch is None:
            self._backups.on_first_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        function = self.model.train_function
        if self._backups is not None and function.resumed is not None:
            function.resumed = None
            self._backups.restore_again()
            return
        is_first, self._has_stepped = not self._has_stepped, True
        if is_first and self._backups is not None:
            self._backups.prepare()
        self._back_up(self._vote(function, "After the first step" * is_first), batch + 1, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._back_up(self._vote(None, f"After epoch {epoch + 1}"), 0, None)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._vote(self.model.test_function)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._vote(self.model.predict_function)

    def _vote(self, function: Any, occasion: str = "") -> "_Votes":
        """Spreads stops, and prepares the next batches of `function`, in one round.

        On an `occasion` it also compares the variables.
        """
        model = self.model
        check = model.train_function.check() if occasion else None
        backups = self._backups
        news = _Votes(
            self._notice.received, backups and backups.is_due, backups and backups.has_failed
        )
        flags = [*(getattr(model, flag, False) for flag in _STOP_FLAGS), *news]
        own = [*map(bool, flags), *(check.numbers if check else consistency.Check.NOTHING)]
        feeds = function and function.source()
        ahead = feeds.offer() if feeds else []
        votes = self._comm.count([*own, *ahead], "whether a callback stops the loop")
        if check:
            check.judge(votes[len(flags) : len(own)], occasion)
        if ahead:
            feeds.accept(votes[len(own) :])
        for flag, count in zip(_STOP_FLAGS, votes, strict=False):
            if count:
                setattr(model, flag, True)
        return _Votes(*votes[len(_STOP_FLAGS) : len(flags)])

    def _back_up(self, votes: "_Votes", steps: int, logs: Any) -> None:
        """After so many steps of the epoch; with none, after all of it."""
        if (backups := self._backups) is None:
            return
        epoch = self._epoch if steps else self._epoch + 1
        if votes.has_failed:
            backups.raise_failure()
        if votes.is_due or votes.is_preempted:
            backups.save(epoch, steps, logs)
        if votes.is_preempted:
            backups.finish(is_last=False)
            message = f"SIGTERM: saved a backup after {steps} steps of epoch {epoch + 1}."
            log.job_warning(message, self._comm.rank)
            self._comm.barrier("backup after SIGTERM")
            sys.exit(128 + signal.SIGTERM)

    def on_train_end(self, logs: Any = None) -> None:
        """After this round, the chief's files are there for all."""
        if self._backups is not None:
            self._backups.finish(is_last=True)


class _Votes(NamedTuple):
    is_preempted: Any
    is_due: Any  # A backup is.
    has_failed: Any  # The write of one has.


def _flattened(callbacks: Any) -> Iterator[Any]:
    """Yields the user's callbacks, also those of a list inside the list."""
    for callback in callbacks.callbacks:
        if type(callback) is keras.callbacks.CallbackList:
            yield from _flattened(callback)
        else:
            yield callback.callback if isinstance(callback, LoneCallback) else callback


def _arrange(callbacks: Any, model: Any) -> None:
    extended = getattr(compat.strategy_of(model), "extended", None)
    if not isinstance(extended, Extended):
        return
    if any(isinstance(x, KeepInStep) and x.model is model for x in callbacks.callbacks[-1:]):
        return
    own = list(_flattened(callbacks))
    own_backups = [c for c in own if isinstance(c, keras.callbacks.BackupAndRestore)]
    is_lone = extended.comm.size * len(extended.worker_devices) == 1
    if is_lone and extended.should_checkpoint and not own_backups:
        return
    # An evaluator is not the chief, but its progress and its summaries are its own.
    unwanted = WRITERS if extended.comm.rank else () if extended.should_checkpoint else _SAVERS
    dropped = (KeepInStep, *unwanted)
    # All workers must take part in saving a sharded table.
    by_all = (
        (keras.callbacks.ModelCheckpoint,)
        if extended.comm.size > 1 and placeholders.tables_in(model)
        else ()
    )
    kept = [c for c in own if isinstance(c, by_all) or not isinstance(c, dropped)]
    last = KeepInStep(kept)
    last.set_model(model)
    last.set_params(getattr(callbacks, "params", None))
    callbacks.callbacks = [
        LoneCallback(c, extended)
        if isinstance(c, WRITERS) and not (is_built_in(c) or isinstance(c, by_all))
        else c
        for c in [*kept, last]
    ]
    compat.dispatch_in_order(callbacks, last)  # Rounds must come from the loop's own thread.


def set_model(original: Original, callbacks: Any, model: Any) -> None:
    _arrange(callbacks, model)  # First, since TensorBoard starts writing in `set_model`.
    original(callbacks, model)


def begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    # For a list that the user has made, which may know no model.
    loop, model = passes.current_loop(), getattr(callbacks, "model", None)
    _arrange(callbacks, loop.model if loop and model is None else model)
    for last in callbacks.callbacks[-1:] if original.__name__ == "on_train_begin" else ():
        if isinstance(last, KeepInStep):
            last.before_train_begin()
    original(callbacks, *args, **kwargs)
