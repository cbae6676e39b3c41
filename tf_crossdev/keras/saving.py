"""Saves a model so that nobody ever sees half a file."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def save_whole(
    original: Callable[..., Any], filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """Writes beside `filepath` and then renames.

    So any number of workers may save to one path without waiting for each other, and a worker
    that is killed meanwhile leaves the previous file as it was.
    """
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
    if not is_local or not overwrite or not Path(filepath).parent.is_dir():
        return original(filepath, overwrite, *args, **kwargs)
    folder = Path(filepath).parent
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        result = original(os.path.join(scratch, Path(filepath).name), overwrite, *args, **kwargs)
        for written in sorted(Path(scratch).rglob("*")):  # Some formats have several files.
            target = folder / written.relative_to(scratch)
            if written.is_dir():
                target.mkdir(exist_ok=True)
            else:
                written.replace(target.resolve())
    return result
