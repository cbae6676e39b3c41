"""The callback that runs after all others, and applies what they did on one worker to all."""

import itertools
from typing import Any, NamedTuple

import keras

from tf_crossdev._util import log
from tf_crossdev.data import random_seeds
from tf_crossdev.keras.adapters import variables
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.backup.training_state import Backups, from_chief
from tf_crossdev.keras.loop.joining import Joining, saving_nothing_after_an_exit
from tf_crossdev.keras.loop.standby import Standby, Succession
from tf_crossdev.keras.loop.time_summaries import TimeSummaries
from tf_crossdev.strategy.chief_only_callback import ChiefOnlyCallback

_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")
_ALL_STOP = "the job cannot go on without the workers that have got a SIGTERM, so all stop."


class _Sums(NamedTuple):
    """The parts of the all-reduce between two steps."""

    stops: list[int]
    backups: list[int]  # Their flags. The first counts the workers that have got a SIGTERM.
    newcomers: list[int]
    variables: list[int]
    batches: list[int]
    pace: list[int]


class _Outcome(NamedTuple):
    sums: _Sums
    generation: int
    is_terminated: bool  # Whether this worker has said that it has got a SIGTERM.
    can_retire: bool  # Whether enough would stay without those that have.
    standbys: Any  # The state of the chief's callbacks, if it was shared.


class SyncWorkers(keras.callbacks.Callback):
    def __init__(self, others: list[Any], extended: Any) -> None:
        """`others` are the callbacks before it, as the list holds them."""
        super().__init__()
        self._extended, self._comm = extended, extended.comm
        self._others = [x.callback if isinstance(x, ChiefOnlyCallback) else x for x in others]
        self._everyones = [x for x in others if not isinstance(x, Standby)]
        self._succession = Succession(others, extended)
        self.backups: Backups | None = None  # During `fit`.
        self._joining: Joining | None = None  # During `fit`, with `min_workers`.
        self._has_stepped = False

    def before_train_begin(self) -> None:
        if (loop := passes.current_loop()) is not None:
            self.backups = backups = Backups(self.model, self._others, loop)
            loop.exit_stack.callback(setattr, self, "backups", None)
            self._has_stepped = False
            if self._comm.is_elastic:
                self._joining = Joining(
                    self.model, self._everyones, loop, backups, self._succession
                )

    def on_train_begin(self, logs: Any = None) -> None:
        if self.backups is None:
            return
        epochs, function = (self.params or {}).get("epochs") or 0, self.model.train_function
        function.resumed = self.backups.resume(epochs, self._take_over)
        self._extended.pace.discard_window()
        pace = self._extended.pace
        pace.accept(
            self._comm.transact(lambda: self._sum(pace.offer(is_forced=True), "the start of fit"))
        )
        self._summaries = TimeSummaries(self._others, pace.workers)
        if self._joining is not None and self._comm.is_newcomer:
            with saving_nothing_after_an_exit():
                function.resumed = self._joining.enter(epochs)

    def _sum(self, numbers: list[int], label: str) -> list[int]:
        return list(self._comm.count(numbers, label)) if numbers else []

    def on_test_begin(self, logs: Any = None) -> None:
        if self.backups is None:
            variables.copy_from_chief(self.model)
            self._extended.pace.discard_window()

    on_predict_begin = on_test_begin

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.backups is not None:
            self.backups.begin_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        function, backups, joining = self.model.train_function, self.backups, self._joining
        if backups is not None and function.resumed is not None:
            function.resumed = None
            if joining is not None and joining.is_entering:
                self._has_stepped = True
                return joining.finish_entering()
            return backups.undo_repeated_callbacks(self._take_over)
        is_first, self._has_stepped = not self._has_stepped, True
        if is_first and backups is not None:
            backups.allocate_copies()
        outcome = self._sync(
            "a training step", function, "After the first step" if is_first else ""
        )
        if backups is not None:
            self._save_if_due(backups, outcome, batch + 1, logs)
        if backups is None or joining is None or self._comm.is_newcomer:
            return None
        if is_first:
            joining.advertise()
        if (outcome.can_retire or any(outcome.sums.newcomers)) and not any(outcome.sums.stops):
            retires = outcome.can_retire and outcome.is_terminated
            if retires:
                backups.wait()
            with saving_nothing_after_an_exit():
                self._comm.resize(outcome.generation, retires=retires)
            joining.hand_over(batch + 1, logs)
        return None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        outcome = self._sync("an epoch", None, f"After epoch {epoch + 1}")
        if self.backups is None:
            return
        self._save_if_due(self.backups, outcome, 0, None)
        if workers := self._extended.pace.workers:
            self._summaries.write(epoch, workers, is_chief=self._extended.process_group.is_chief)
        if self._joining is not None and not self._comm.is_newcomer:
            self._joining.advertise()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._sync("an evaluation step", self.model.test_function)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._sync("a prediction step", self.model.predict_function)

    def on_train_end(self, logs: Any = None) -> None:
        if self.backups is not None:
            self.backups.finish(may_delete=True, take_over=self._take_over)
            if self._extended.is_automatic:
                random_seeds.broadcast_global_states(self._comm)

    def _save_if_due(self, backups: Backups, outcome: _Outcome, steps: int, logs: Any) -> None:
        terminated, *flags = outcome.sums.backups
        if self._comm.is_elastic and not outcome.can_retire and 0 < terminated < self._comm.size:
            log.job_warning(_ALL_STOP, self._comm.rank)
        backups.save_if_due([terminated and not outcome.can_retire, *flags], steps, logs)

    def _take_over(self) -> None:
        """Starts the chief's callbacks, if this worker has become the chief."""
        if self._comm.is_elastic and (loop := passes.current_loop()) is not None:
            first = self.backups.take_over if self.backups else lambda: None
            self._succession.take_over((self.backups or loop).exit_stack, first)

    def _sync(self, ended: str, function: Any, when: str = "") -> _Outcome:
        """Runs the one all-reduce between two steps.

        It stops all workers if a callback has stopped one, and checks the next input batches of
        `function`. With `when`, which opens the error's message, it also compares the variables.
        """
        feeds, pace = function and function.feed_iterator(), self._extended.pace
        outcome: _Outcome = self._comm.transact(lambda: self._all_reduce(ended, feeds, when))
        if outcome.sums.batches:
            feeds.accept(outcome.sums.batches)
        for flag in itertools.compress(_STOP_FLAGS, outcome.sums.stops):
            setattr(self.model, flag, True)
        if self._comm.is_elastic:
            self._succession.note_chief_has_come(outcome.standbys)
            self._take_over()
        pace.accept(outcome.sums.pace, may_warn=self.backups is not None)
        return outcome

    def _all_reduce(self, ended: str, feeds: Any, when: str) -> _Outcome:
        model, comm = self.model, self._comm
        self._take_over()
        check = model.train_function.check() if when else None
        own = _Sums(
            [bool(getattr(model, flag, False)) for flag in _STOP_FLAGS],
            [*self.backups.flags()] if self.backups else [],
            [self._joining.has_newcomers()] if self.backups and self._joining else [],
            [*check.numbers] if check else [],
            feeds.offer() if feeds else [],
            self._extended.pace.offer(is_forced=bool(when)),
        )
        label = f"the end of {ended}" + (" and the next input batch" if own.batches else "")
        flat = iter(comm.count(list(itertools.chain(*own)), label))
        sums = _Sums(*(list(itertools.islice(flat, len(part))) for part in own))
        if check:
            check.raise_if_different(sums.variables, when)
        if not comm.is_elastic:
            return _Outcome(sums, 0, False, False, None)
        terminated = sum(sums.backups[:1])
        can_retire = 0 < terminated <= comm.size - comm.min_workers and not comm.obstacle
        state = self._succession.state() if when and comm.rank == 0 else None
        standbys = from_chief(comm, state, label) if when else None
        return _Outcome(sums, comm.generation, any(own.backups[:1]), can_retire, standbys)
