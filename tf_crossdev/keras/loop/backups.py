"""What a `BackupAndRestore` must hold for a job to go on as if nothing had happened.

Keras's callback, on the chief, still decides when to save. The saving comes after all callbacks.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm import any_tensor, outcomes
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop import fingerprints, passes
from tf_crossdev.keras.loop.backup_files import Folder, load_with_rows, pack, unpack
from tf_crossdev.keras.loop.backup_slots import BackupError, Slot
from tf_crossdev.keras.loop.csv_logs import Logs
from tf_crossdev.keras.sharded import placeholders


class Place(NamedTuple):
    """What the last step before a backup has left."""

    logs: dict[str, Any]
    metrics: list[Any]  # The values of the model's `metrics_variables`.


class Backups:
    """For one `fit`, on every worker."""

    def __init__(self, model: Any, callback: Any, callbacks: list[Any], loop: passes.Loop) -> None:
        """`callback` is the chief's `BackupAndRestore`, and None on the others."""
        self._model, self._callbacks, self._loop = model, callbacks, loop
        self._extended = model.distribute_strategy.extended
        self._comm = self._extended.comm
        self.first_epoch: int | None = None
        self.is_due = self.are_kept = False
        self._state: Any = None  # As restored.
        self._folder: Folder | None = None
        self._error: str | None = None
        self._logs = Logs(callbacks)
        if callback is not None:
            self._root, self._deletes = str(callback.backup_dir), callback.delete_checkpoint
            callback.delete_checkpoint = False  # It would delete other fits' backups too.
            loop.ending.callback(setattr, callback, "delete_checkpoint", self._deletes)
            loop.ending.enter_context(compat.taken_over(callback, self._load, self._ask))
            with self._noting_errors():
                self._open(callback.double_checkpoint)
            if self._folder is None or self._folder.slot.logs or self._folder.slot.has_backup():
                loop.ending.enter_context(self._logs.kept())

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """`resume` raises them on all workers."""
        try:
            yield
        except BackupError as error:
            self._error = str(error)

    def _open(self, keeps_previous: bool) -> None:
        slot = Slot(self._root, self._loop.inputs[0].fingerprint(self._model, self._root))
        self._folder = Folder(slot, keeps_previous)
        self._loop.ending.callback(self._folder.close)
        if not slot.has_backup() and (logs := self._logs.record_at_start()):
            slot.claim(logs)

    def _ask(self) -> None:
        self.is_due = True

    def _load(self) -> None:
        with self._noting_errors():
            self._state = self._folder and self._folder.restore(self._model)

    def on_first_epoch(self, epoch: int) -> None:
        """Is called without a backup. A log may have lines of a run that died before its first."""
        self.first_epoch = epoch
        if self._folder is not None and self._folder.slot.logs:
            self._logs.go_to(self._folder.slot.logs, epoch)

    def resume(self, epochs: int) -> Place | None:
        """After the chief has loaded. Returns the place in an epoch, if that is unfinished."""
        model, optimizer = self._model, self._model.optimizer
        own = {
            "are_kept": self._folder is not None,
            "error": self._error,
            "state": self._state,
            "file": self._folder and self._folder.restored,
            "epoch": compat.epoch_to_resume(model),
            "is_built": optimizer is not None and optimizer.built,
        }
        packed = tf.constant(pack(own if self._comm.rank == 0 else None))
        chiefs = unpack(any_tensor.from_worker(self._comm, [packed], "backup")[0])
        if chiefs["error"]:
            raise BackupError(chiefs["error"])
        self.are_kept, self._state = chiefs["are_kept"], (state := chiefs["state"])
        if self.are_kept:
            self._loop.inputs[0].back_up(self._loop)
        if chiefs["is_built"] and not optimizer.built:
            optimizer.build(model.trainable_variables)
        variables.copy_from_chief(model, optimizers.held_by(model))
        if state is not None and placeholders.tables_in(model):
            load_with_rows(model, chiefs["file"])
        if state is None:
            compat.resume_at(model, chiefs["epoch"])
            return None
        self.first_epoch = state.get("first_epoch", state["epoch"])
        if self._folder is not None:
            self._logs.go_to(state.get("csv_logs"), state["epoch"])
        self._take_state()
        self._loop.validation = state.get("validation")
        record = state.get("training", {"served": [], "order": None})
        self._loop.inputs[0].go_to(record, state["epoch"] - self.first_epoch, state["steps"])
        has_stopped = any(getattr(one, "stopped_epoch", 0) for _, one, _ in self._stateful())
        compat.resume_at(model, max(epochs, state["epoch"]) if has_stopped else state["epoch"])
        self._loop.ending.callback(compat.resume_at, model, 0)
        if not state["steps"]:
            self._state = None
        return Place(state["logs"], state["metrics"]) if state["steps"] else None

    def restore_again(self) -> None:
        """Callbacks have seen the epoch's start and one step twice. What they did is undone."""
        if self._folder is not None:
            self._folder.restore(self._model)
        variables.copy_from_chief(self._model, optimizers.held_by(self._model))
        self._take_state()
        self._state, self.is_due = None, False

    def prepare(self) -> None:
        """After the first step, which has made the optimizer's state."""
        if self._folder is not None:
            self._folder.prepare(self._model)

    def save(self, epoch: int, steps: int, logs: Any) -> None:
        self.is_due = False
        metrics = [variable.numpy() for variable in self._model.metrics_variables if steps]
        residuals, has_tables = self._everyones_residuals(), placeholders.tables_in(self._model)
        with outcomes.shared(self._comm) if has_tables else contextlib.nullcontext():
            if self._folder is not None:
                place = {"epoch": epoch, "steps": steps, "logs": dict(logs or {})}
                more = {"metrics": metrics, "residuals": residuals}
                self._folder.save(self._model, place | more | self._own_state())
            elif has_tables:
                compat.pretend_to_save(self._model)

    def _own_state(self) -> dict[str, Any]:
        """Returns the part of a backup that needs no other worker."""
        inputs = self._loop.inputs
        callbacks = {
            key: {name: getattr(callback, name) for name in names if hasattr(callback, name)}
            for key, callback, names in self._stateful()
        }
        shared = compat.global_seed_state()
        return {
            "first_epoch": self.first_epoch,
            "generators": [np.array(state) for state in compat.seed_states(self._model)],
            "global_generator": None if shared is None else np.array(shared),
            "callbacks": callbacks,
            "csv_logs": self._logs.record(),
            "training": inputs[0].record(),
            "validation": inputs[1].record() if inputs[1:] else self._loop.validation,
        }

    @property
    def has_failed(self) -> bool:
        return self._folder is not None and self._folder.failure() is not None

    def raise_failure(self) -> None:
        own = self._folder and self._folder.failure()
        if message := any_tensor.share(self._comm, own, "whether the backup is written")[0]:
            raise BackupError(message)

    def finish(self, *, is_last: bool) -> None:
        """Waits for the write. It does not matter if it has failed and is deleted anyway."""
        if self._folder is not None:
            self._folder.wait()
            if is_last and self._deletes:
                self._folder.slot.delete()
                fingerprints.note_finished(self._root, self._folder.slot.fingerprint)
                self._folder = None
        self.raise_failure()

    def _take_state(self) -> None:
        state = self._state
        for generator, value in zip(
            compat.seed_states(self._model), state.get("generators", ()), strict=False
        ):
            generator.assign(value)
        if state.get("global_generator") is not None:
            compat.global_seed_generator().state.assign(state["global_generator"])
        for key, callback, _ in self._stateful():
            vars(callback).update(state.get("callbacks", {}).get(key, {}))
        self._take_residuals(state.get("residuals", []))

    def _stateful(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """The stock callbacks, by a key that does not depend on which others this worker has."""
        seen: collections.Counter[str] = collections.Counter()
        for callback in self._callbacks:
            for kind, names in compat.CALLBACK_STATE.items():
                if isinstance(callback, getattr(keras.callbacks, kind)):
                    seen[kind] += 1
                    yield f"{kind} {seen[kind]}", callback, names

    def _weight_keys(self) -> list[str]:
        return [_tf.key_of(variables.inner(weight)) for weight in self._model.weights]

    def _everyones_residuals(self) -> list[Any]:
        """By rank, pairs of a weight's index and what compression has left of its gradients."""
        if (residuals := self._extended.residuals) is None:
            return []
        kept = residuals.values()
        own = [(i, kept[key]) for i, key in enumerate(self._weight_keys()) if key in kept]
        (packed,), lengths = self._comm.all_gather([tf.constant(pack(own))], label="residuals")
        return [unpack(theirs) for theirs in tf.split(packed, lengths[0])]

    def _take_residuals(self, by_rank: list[Any]) -> None:
        """On another number of workers, the chief takes all that was left over."""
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
