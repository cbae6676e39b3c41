"""Runs Keras's writing callbacks on the chief only, and appends the one that syncs the workers."""

from collections.abc import Iterator
from typing import Any

import keras

from tf_crossdev._util.patching import Original
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.comm import any_tensor
from tf_crossdev.keras import compat
from tf_crossdev.keras.compat import is_built_in
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.standby import Standby
from tf_crossdev.keras.loop.syncing import SyncWorkers
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.chief_only_callback import ChiefOnlyCallback
from tf_crossdev.strategy.extended import Extended


def _stock(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(keras.callbacks, x) for x in names if hasattr(keras.callbacks, x))


_SAVERS = _stock("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint")
WRITERS = _SAVERS + _stock("ProgbarLogger", "RemoteMonitor", "TensorBoard")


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
    With `min_workers`, another worker thus finishes the save of a chief that has died.
    """
    if extended.comm.is_lone:
        return []
    savers = [x for x in callbacks if isinstance(x, keras.callbacks.ModelCheckpoint)]
    if not placeholders.tables_in(model):
        is_wanted = extended.is_automatic or extended.comm.is_elastic
        savers = [x for x in savers if is_built_in(x) and is_wanted]
    logs = [x for x in callbacks if type(x) is keras.callbacks.CSVLogger and extended.is_automatic]
    if not logs or tickets.ticket():
        return savers
    paths = [str(x.filename) for x in logs]
    comm, label = extended.comm, "the files of CSVLogger"
    lower = comm.transact(lambda: any_tensor.share(comm, paths, label)[: comm.rank])
    taken = {path for theirs in lower for path in theirs}
    return savers + [x for x, path in zip(logs, paths, strict=True) if path not in taken]


def _as_run_here(callback: Any, extended: Extended, is_shared: bool) -> Any:
    """Returns the callback, a wrapper around it, or None if this worker must not run it."""
    is_saver = is_shared and isinstance(callback, keras.callbacks.ModelCheckpoint)
    if is_saver or not isinstance(callback, WRITERS):
        return callback
    if extended.comm.is_elastic:
        return Standby(callback, extended, is_active=is_shared or extended.process_group.is_chief)
    # An evaluator is not the chief, but it shows its own progress and writes its own summaries.
    unwanted = WRITERS if extended.comm.rank else () if extended.should_checkpoint else _SAVERS
    if not is_shared and isinstance(callback, unwanted):
        return None
    return callback if is_shared or is_built_in(callback) else ChiefOnlyCallback(callback, extended)


def _adapt(callbacks: Any, model: Any) -> None:
    """Drops from a `CallbackList` what this worker must not run, and appends `SyncWorkers`."""
    extended = getattr(compat.strategy_of(model), "extended", None)
    if not isinstance(extended, Extended):
        return
    if any(isinstance(x, SyncWorkers) and x.model is model for x in callbacks.callbacks[-1:]):
        return
    given = list(_flattened(callbacks))
    has_backups = any(isinstance(x, keras.callbacks.BackupAndRestore) for x in given)
    if extended.input.has_one_replica and extended.should_checkpoint and not has_backups:
        return
    shared = set(map(id, _needed_here(given, model, extended)))
    others = [
        _as_run_here(x, extended, id(x) in shared) for x in given if not isinstance(x, SyncWorkers)
    ]
    last = SyncWorkers(kept := [x for x in others if x is not None], extended)
    last.set_model(model)
    last.set_params(getattr(callbacks, "params", None))
    callbacks.callbacks = [*kept, last]
    compat.dispatch_in_order(callbacks, last)  # Collectives must come from the loop's own thread.


def set_model(original: Original, callbacks: Any, model: Any) -> None:
    _adapt(callbacks, model)  # First, since TensorBoard starts writing in `set_model`.
    original(callbacks, model)


def begin(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps a list's `on_*_begin`. A list that the user has made may not know its model."""
    loop, model = passes.current_loop(), getattr(callbacks, "model", None)
    _adapt(callbacks, loop.model if loop and model is None else model)
    for last in callbacks.callbacks[-1:] if original.__name__ == "on_train_begin" else ():
        if isinstance(last, SyncWorkers):
            last.before_train_begin()
    original(callbacks, *args, **kwargs)
