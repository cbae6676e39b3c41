"""Lets Keras's own ways to save hold sharded tables whole, and refuses those that cannot.

The rows lie in the file of weights, as the layer's variables. All workers pass each piece around,
and of those that would write the same file, the first does.
"""

import os
from pathlib import Path
from typing import Any

from tf_crossdev import files
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat, stand_ins
from tf_crossdev.patching import Original
from tf_crossdev.tables import archive


def save(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    if not (tables := stand_ins.tables_in(model)):
        return original(model, filepath, *args, **kwargs)
    if not isinstance(filepath, str | os.PathLike) or "://" in str(filepath):
        return original(model, filepath, *args, **kwargs)
    if archive.is_first_at(tables[0], filepath):
        with files.replacing(Path(filepath)) as draft:
            original(model, str(draft), *args, **kwargs)
    else:
        compat.pretend_to_save(model)
    tables[0].meet("saving")  # Now the file is there for all.
    return None


def load(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(model, filepath, *args, **kwargs)
    except OSError as error:
        if stand_ins.tables_in(model) and str(filepath) not in str(error):
            raise OSError(f"{str(filepath)!r} is damaged: {error}") from error
        raise


def fits_in_memory(original: Original, model: Any) -> bool:
    """Keras would put the whole file together in memory."""
    return not stand_ins.tables_in(model) and original(model)


def refusing(what: str, advice: str, position: int = 0) -> Original:
    """For a function that has a model as its argument at `position`."""

    def refuse(original: Original, *args: Any, **kwargs: Any) -> Any:
        for table in stand_ins.tables_in(args[position]):
            raise CrossDevError(f"{what} would leave out the rows of {table.name}. {advice}")
        return original(*args, **kwargs)

    return refuse


def watch_early_stopping(original: Original, callback: Any, *args: Any, **kwargs: Any) -> Any:
    for table in stand_ins.tables_in(callback.model) if callback.restore_best_weights else ():
        raise CrossDevError(
            f"restore_best_weights would leave out the rows of {table.name}. Use "
            "ModelCheckpoint(save_best_only=True), and load its file afterwards."
        )
    return original(callback, *args, **kwargs)
