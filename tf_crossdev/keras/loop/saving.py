"""Saves a model so that nobody ever sees half a file."""

import os
from pathlib import Path
from typing import Any

from tf_crossdev import files
from tf_crossdev.keras import stand_ins
from tf_crossdev.keras.loop.models import is_ours
from tf_crossdev.patching import Original


def save(
    original: Original, model: Any, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """For Keras's own `save` and `save_weights`, also where a model's own `save` calls them."""
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
    if stand_ins.tables_in(model):  # It is saved by all workers together.
        return original(model, filepath, overwrite, *args, **kwargs)
    if not (is_ours(model) and is_local and overwrite and Path(filepath).resolve().parent.is_dir()):
        return original(model, filepath, overwrite, *args, **kwargs)
    with files.replacing(Path(filepath)) as draft:
        return original(model, str(draft), overwrite, *args, **kwargs)
