"""Lets all workers call `CheckpointManager.save` on one folder. None waits for another's call."""

import contextlib
import copy
import functools
import glob
import inspect
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_crossdev import files
from tf_crossdev.patching import Original, Patch, Patches
from tf_crossdev.tables.checkpoints import left_to_the_chief


def saving_together(is_chief: bool) -> contextlib.AbstractContextManager[None]:
    return _patches(is_chief).applied()


@functools.cache
def _patches(is_chief: bool) -> Patches:
    save = functools.partial(_save, is_chief)
    return Patches(lambda: [Patch(tf.train.CheckpointManager, "save", save)])


def _save(is_chief: bool, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint = manager.checkpoint
    if "://" in str(manager.directory) or not tf.executing_eagerly():
        return original(manager, *args, **kwargs)
    write = checkpoint._write

    def write_beside(prefix: str, options: Any = None, **more: Any) -> Any:
        if getattr(options, "enable_async", False):
            return write(prefix, options, **more)
        plain, path = copy.copy(options), Path(prefix)
        afterwards = [
            *(getattr(options, "experimental_write_callbacks", None) or ()),
            *more.values(),
        ]
        if options is not None:
            plain.experimental_write_callbacks = None
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft:
            with left_to_the_chief() as tables:
                write(str(draft), plain)  # It may make rounds, so it comes before the lock.
            if not tables:
                held.enter_context(files.locked(path.parent))
            if not is_chief and (tables or Path(f"{prefix}.index").exists()):
                for own in draft.parent.glob(f"{glob.escape(path.name)}.*"):
                    own.unlink()
        if tables:  # Only the chief's draft had their rows.
            tables[0].meet("saving")
            held.enter_context(files.locked(path.parent))
        for callback in filter(None, afterwards):  # The manager's notes and sweeps are among them.
            callback(*[prefix][: len(inspect.signature(callback).parameters)])
        return prefix

    with contextlib.ExitStack() as held:
        vars(checkpoint)["_write"] = write_beside
        held.callback(vars(checkpoint).pop, "_write")
        return original(manager, *args, **kwargs)
