"""Lets all workers save a `tf.train.Checkpoint` to one path."""

import contextlib
import contextvars
import copy
import functools
import glob
import inspect
import os
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_crossdev import files
from tf_crossdev.patching import Original, Patch, Patches
from tf_crossdev.tables.checkpoints import left_to_the_first

# Inside a manager's `save`: what keeps the folder's lock until the manager has swept it.
_held: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "", default=None
)


def saving_together(is_chief: bool) -> contextlib.AbstractContextManager[None]:
    return _patches(is_chief).applied()


@functools.cache
def _patches(is_chief: bool) -> Patches:
    write = Patch(tf.train.Checkpoint, "_write", functools.partial(_write, is_chief))
    return Patches(lambda: [write, Patch(tf.train.CheckpointManager, "save", _managed)])


def _managed(original: Original, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as held:
        held.callback(_held.reset, _held.set(held))
        return original(*args, **kwargs)


def _write(
    is_chief: bool,
    original: Original,
    checkpoint: Any,
    file_prefix: Any,
    options: Any = None,
    **more: Any,
) -> Any:
    is_local = isinstance(file_prefix, str | os.PathLike) and "://" not in str(file_prefix)
    if not (is_local and tf.executing_eagerly()) or getattr(options, "enable_async", False):
        return original(checkpoint, file_prefix, options, **more)
    prefix, plain, held = os.fspath(file_prefix), copy.copy(options), _held.get()
    folder, name = os.path.split(prefix)
    afterwards = [*(getattr(options, "experimental_write_callbacks", None) or ()), *more.values()]
    if options is not None:
        plain.experimental_write_callbacks = None
    Path(folder).mkdir(parents=True, exist_ok=True)
    with files.replacing(Path(folder, "draft")) as draft:
        with left_to_the_first(prefix) as turn:  # It may make rounds, so it comes before the lock.
            original(checkpoint, os.path.join(draft.parent, name), plain)
        if held and not turn.tables:
            held.enter_context(files.locked(Path(folder)))
            turn.writes = is_chief or not Path(f"{prefix}.index").exists()
        for own in () if turn.writes else draft.parent.glob(f"{glob.escape(name)}.[di]*"):
            own.unlink()
    if turn.tables:
        turn.tables[0].meet("saving")
        if held:
            held.enter_context(files.locked(Path(folder)))
    for callback in filter(None, afterwards):  # The manager's notes and sweeps are among them.
        callback(*[prefix][: len(inspect.signature(callback).parameters)])
    return prefix
