"""Collects the training state for a backup, and restores it on all workers.

Keras's `BackupAndRestore`, on the chief, still decides when to save. The save itself comes after
all other callbacks, so that it holds their state too.
"""

import collections
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.files import staging
from tf_crossdev.cluster import preemption
from tf_crossdev.comm import any_tensor, shared_errors
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.backup import fingerprints
from tf_crossdev.keras.loop.backup.csv_logs import CsvLogs
from tf_crossdev.keras.loop.backup.folders import BackupFolder
from tf_crossdev.keras.loop.backup.storage import BackupStorage, load_weights, pack, unpack
from tf_crossdev.keras.sharded import placeholders


class EpochProgress(NamedTuple):
    """The logs and metrics of an unfinished epoch, as of the last step before its backup."""

    logs: dict[str, Any]
    metrics: list[Any]  # The values of the model's `metrics_variables`.


def from_chief(comm: Any, value: Any, label: str) -> Any:
    """Returns the chief's value, which suits JSON except that it may hold arrays."""
    packed = tf.constant(pack(value if comm.rank == 0 else None))
    return unpack(any_tensor.from_worker(comm, [packed], label)[0])


class Backups:
    """Saves and restores the backups of one `fit`. All workers call it, and the chief writes."""

    def __init__(self, model: Any, callbacks: list[Any], loop: passes.Loop) -> None:
        self._model, self._callbacks, self._loop = model, callbacks, loop
        self._extended = model.distribute_strategy.extended
        self._comm, self.exit_stack = self._extended.comm, loop.exit_stack
        self._first_epoch: int | None = None
        self._epoch, self._is_due = 0, False
        self._restored: Any = None
        # Only on the chief, and with a `BackupAndRestore`.
        self._storage: BackupStorage | None = None
        self._error: Exception | None = None
        self._csv_logs, self._preemption = CsvLogs(callbacks), preemption.SigtermHandler()
        found = [x for x in callbacks if isinstance(x, keras.callbacks.BackupAndRestore)]
        self._callback, self._has_begun = next(iter(found), None), False
        self._root = str(found[0].backup_dir) if found else ""
        self.fingerprint: fingerprints.Fingerprint = {}
        if found or self._comm.is_elastic:  # Later, callbacks may have changed the learning rate.
            with self._deferring_errors():
                self.fingerprint = loop.inputs[0].fingerprint(model, self._root)
        if not self._comm.is_elastic or self._extended.process_group.is_chief:
            self.take_over()

    def take_over(self) -> None:
        """Makes this worker the one that writes, before the callback's `on_train_begin`."""
        (callback, self._callback), ending = (self._callback, None), self._loop.exit_stack
        if callback is None:
            return
        # Keras would delete the whole folder, with other fits' backups.
        self._deletes, callback.delete_checkpoint = callback.delete_checkpoint, False
        ending.callback(setattr, callback, "delete_checkpoint", self._deletes)
        ending.enter_context(compat.backup_io_replaced(callback, self._load, self._request_save))
        folder = None
        with self._deferring_errors():
            folder = BackupFolder(self._root, self.fingerprint)
            self._storage = BackupStorage(folder, callback.double_checkpoint)
            ending.callback(self._storage.close)
            is_first = not (self._has_begun or folder.has_backup())
            if is_first and (csv_logs := self._csv_logs.snapshot_at_start()):
                folder.claim(csv_logs)
        if folder is None or folder.csv_logs or folder.has_backup():
            ending.enter_context(self._csv_logs.appending())

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Keeps an error of the chief for `resume`, which raises it on all workers."""
        try:
            yield
        except Exception as error:
            self._error = error

    def _request_save(self) -> None:
        self._is_due = True

    def _load(self) -> None:
        if self._storage is not None and not (self._has_begun or self._error):
            with self._deferring_errors():
                self._restored = self._storage.restore(self._model)

    def resume(self, epochs: int, take_over: Callable[[], None]) -> EpochProgress | None:
        """Gives all workers the chief's state. Returns an epoch's progress, if it is unfinished.

        `take_over` starts the chief's callbacks on a worker that has become the chief.
        """
        model, comm = self._model, self._comm
        has_backups, state, epoch = comm.transact(lambda: self._from_chief(take_over))
        self._has_begun, csv_logs = True, self._restored and self._restored.get("csv_logs")
        if has_backups or comm.is_elastic:
            self._loop.inputs[0].start_recording(self._loop)
        if state is None:
            compat.resume_at(model, epoch)
        else:
            self._resume_from(state, csv_logs, epochs)
        if has_backups or comm.is_elastic:
            self._loop.exit_stack.enter_context(self._preemption)
        self._restored = state if state and state["steps"] else None
        return EpochProgress(state["logs"], state["metrics"]) if self._restored else None

    def _from_chief(self, take_over: Callable[[], None]) -> list[Any]:
        take_over()
        model, optimizer = self._model, self._model.optimizer
        shared_errors.raise_on_all(self._comm, self._error, "the start of fit")
        state = self._restored and self._restored | {"csv_logs": None}  # Only the chief logs.
        is_built = optimizer is not None and optimizer.built
        own = [self._storage is not None, state, compat.epoch_to_resume(model), is_built]
        *found, is_built = from_chief(self._comm, own, "the start of fit")
        if is_built and not optimizer.built:
            optimizer.build(model.trainable_variables)
        variables.copy_from_chief(model, optimizers.held_by(model))
        return found

    def _resume_from(self, state: dict[str, Any], csv_logs: Any, epochs: int) -> None:
        model, epoch = self._model, state["epoch"]
        if placeholders.tables_in(model):
            load_weights(model, state["file"], with_tables=True)
        if self._storage is not None:
            self._csv_logs.roll_back(csv_logs, epoch)
        self._set_state(state)
        self.go_to(state, epochs)

    def position(self, steps: int, logs: Any) -> dict[str, Any]:
        """Returns how far the job has come, after so many `steps` of the epoch, or 0 at its end."""
        inputs = self._loop.inputs
        return {
            "epoch": self._epoch if steps else self._epoch + 1,
            "steps": steps,
            "logs": dict(logs or {}),
            "first_epoch": self._first_epoch,
            "training": inputs[0].record(),
            "validation": inputs[1].record() if inputs[1:] else self._loop.validation,
        }

    def go_to(self, state: dict[str, Any], epochs: int) -> None:
        """Takes the input and Keras's loop to a `position`."""
        model, epoch = self._model, state["epoch"]
        self._first_epoch = state.get("first_epoch", epoch)
        self._loop.validation = state.get("validation")
        record = state.get("training", {"served": [], "order": None})
        self._loop.inputs[0].resume_at(record, epoch - self._first_epoch, state["steps"])
        has_stopped = any(getattr(x, "stopped_epoch", 0) for _, x, _ in self._stateful_callbacks())
        compat.resume_at(model, max(epochs, epoch) if has_stopped else epoch)
        self._loop.exit_stack.callback(compat.resume_at, model, 0)

    def undo_repeated_callbacks(self, take_over: Callable[[], None]) -> None:
        """Restores the backup again, since callbacks saw its epoch's start and last step twice."""

        def attempt() -> None:
            take_over()
            if self._storage is not None:
                load_weights(self._model, self._restored["file"], with_tables=False)
            variables.copy_from_chief(self._model, optimizers.held_by(self._model))

        self._comm.transact(attempt)
        self._set_state(self._restored)
        self._restored, self._is_due = None, False

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._first_epoch is None:
            self._first_epoch = epoch
            # There was no backup, but a run that died before its first may have logged lines.
            if self._storage is not None and (csv_logs := self._storage.folder.csv_logs):
                self._csv_logs.roll_back(csv_logs, epoch)

    def allocate_copies(self) -> None:
        """Must follow the first step, which creates the optimizer's state."""
        if self._storage is not None:
            self._storage.allocate_copies(self._model)

    def flags(self) -> list[bool]:
        """Returns this worker's flags, which the caller all-reduces for `save_if_due`."""
        has_failed = self._storage is not None and self._storage.failure() is not None
        return [self._preemption.received, self._is_due, has_failed]

    def save_if_due(self, sums: Sequence[int], steps: int, logs: Any) -> None:
        """Follows so many `steps` of the epoch, or with 0 its end. Exits after a SIGTERM."""
        is_preempted, is_due, has_failed = sums
        if has_failed:
            self.finish(may_delete=False)
        if is_due or is_preempted:
            self._save(steps, logs)
        if is_preempted:
            self.finish(may_delete=False)
            epoch, did = self._epoch + (not steps), "saved a backup" if self._storage else "stopped"
            log.job_warning(
                f"SIGTERM: {did} after {steps} steps of epoch {epoch + 1}.", self._comm.rank
            )
            self._comm.transact(lambda: self._comm.barrier("the backup after SIGTERM"))
            sys.exit(128 + signal.SIGTERM)

    def wait(self) -> None:
        """Returns when this worker is writing no backup."""
        if self._storage is not None:
            self._storage.wait()

    def finish(self, *, may_delete: bool, take_over: Callable[[], None] = lambda: None) -> None:
        """Waits for the chief's write, and raises its error on all, unless the backup is deleted.

        It is a collective, so afterwards all workers find the files that the chief has written.
        """

        def attempt() -> None:
            take_over()
            self.wait()
            if self._storage is not None and may_delete and self._deletes:
                staging.require_leave_to_write()
                self._storage.folder.delete()
                self._storage = None
            failure = self._storage.failure() if self._storage else None
            shared_errors.raise_on_all(self._comm, failure, "the end of fit")

        self._comm.transact(attempt)

    def _save(self, steps: int, logs: Any) -> None:
        self._is_due = False
        metrics = [variable.numpy() for variable in self._model.metrics_variables if steps]
        state = {"metrics": metrics, "residuals": self._comm.transact(self._gather_residuals)}
        has_tables = placeholders.tables_in(self._model)
        with shared_errors.raising_on_all(self._comm) if has_tables else contextlib.nullcontext():
            if self._storage is not None:
                self._storage.save(
                    self._model, state | self.position(steps, logs) | self._local_state()
                )
            elif has_tables:
                compat.dry_run_save(self._model)

    def _local_state(self) -> dict[str, Any]:
        """Returns the part of a backup that needs no other worker."""
        global_seed = compat.global_seed_state()
        return {
            "generators": [np.array(state) for state in compat.seed_states(self._model)],
            "global_generator": None if global_seed is None else np.array(global_seed),
            "random_ops": {
                kind: function.step.random_state()
                for kind in ("train", "test")
                if (function := getattr(self._model, f"{kind}_function")) is not None
            },
            "callbacks": {
                key: {name: getattr(callback, name) for name in names if hasattr(callback, name)}
                for key, callback, names in self._stateful_callbacks()
            },
            "csv_logs": self._csv_logs.snapshot(),
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        """Restores the random generators, the callbacks and the residuals of compression."""
        generators = compat.seed_states(self._model)
        for generator, value in zip(generators, state.get("generators", ()), strict=False):
            generator.assign(value)
        if state.get("global_generator") is not None:
            compat.global_seed_generator().state.assign(state["global_generator"])
        for kind, counters in state.get("random_ops", {}).items():
            if counters:
                getattr(self._model, f"make_{kind}_function")()
                getattr(self._model, f"{kind}_function").step.restore_random_state(counters)
        for key, callback, _ in self._stateful_callbacks():
            vars(callback).update(state.get("callbacks", {}).get(key, {}))
        self._set_residuals(state.get("residuals", []))

    def _stateful_callbacks(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """Yields a key that is equal on all workers, a stock callback, and its state's names."""
        for kind, names in compat.CALLBACK_STATE.items():
            found = (x for x in self._callbacks if isinstance(x, getattr(keras.callbacks, kind)))
            yield from ((f"{kind} {i}", callback, names) for i, callback in enumerate(found, 1))

    def _weight_keys(self) -> list[str]:
        return [_tf.key_of(variables.inner(weight)) for weight in self._model.weights]

    def _gather_residuals(self) -> list[Any]:
        """Returns, by rank, pairs of a weight's index and its residual of gradient compression."""
        if (residuals := self._extended.residuals) is None:
            return []
        kept = residuals.values()
        own = pack([(i, kept[key]) for i, key in enumerate(self._weight_keys()) if key in kept])
        (packed,), lengths = self._comm.all_gather([tf.constant(own)], label="saving a backup")
        return [unpack(theirs) for theirs in tf.split(packed, lengths[0])]

    def _set_residuals(self, by_rank: list[Any]) -> None:
        """Restores each worker's own. On another number of workers, the chief gets their sum."""
        if (residuals := self._extended.residuals) is None:
            return
        if len(by_rank) == self._comm.size:
            by_rank = [by_rank[self._comm.rank]]
        elif self._comm.rank:
            return
        totals: dict[int, Any] = collections.defaultdict(int)
        for i, residual in (pair for pairs in by_rank for pair in pairs):
            totals[i] = totals[i] + residual
        keys = self._weight_keys()
        for i, total in totals.items():
            residuals.kept(keys[i], tf.constant(total)).assign(total)
