"""Makes `load_weights` check all of a file before it changes anything.

Keras assigns layer by layer. So each load is preceded by a dry run, which skips the assignments.
"""

import contextlib
import contextvars
import functools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from tf_crossdev._util import context, files
from tf_crossdev._util.patching import Original, Patch, Patches, defining_class
from tf_crossdev.comm import shared_errors
from tf_crossdev.keras import compat
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.saving import load_retries
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table


def patches() -> list[Patch]:
    return [
        Patch(*compat.LOAD_WEIGHTS[:2], _load_weights),
        Patch(*compat.LOAD_LEGACY[:2], _check_and_load),
        Patch(*compat.LOAD_LEGACY_BY_NAME[:2], _check_and_load),
    ]


def _assign(original: Original, *args: Any) -> None:
    if not _is_dry_run.get():
        original(*args)


_is_dry_run = contextvars.ContextVar("is_dry_run", default=False)
_ASSIGN = Patch(defining_class(*compat.ASSIGN[:2]), compat.ASSIGN.name, _assign)
_assign_patched = Patches(lambda: [_ASSIGN]).applied


def _dry_run(load: Original, *args: Any, **kwargs: Any) -> None:
    with _assign_patched(), context.setting(_is_dry_run, True), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real load gives the same warnings.
        load(*args, **kwargs)


def _check_and_load(load: Original, *args: Any, **kwargs: Any) -> None:
    _dry_run(load, *args, **kwargs)
    load(*args, **kwargs)


def _load_weights(
    original: Original, model: Any, filepath: Any, skip_mismatch: bool = False, **options: Any
) -> None:
    load = functools.partial(original, model, skip_mismatch=skip_mismatch, **options)
    if placeholders.includes_rows.get() and (tables := placeholders.tables_in(model)):
        return _load_with_tables(load, str(filepath), tables, skip_mismatch)

    def attempt() -> None:
        with _verified_copy(str(filepath)) as path:
            _check_and_load(load, path)

    load_retries.until_unchanged(str(filepath), attempt)


@contextlib.contextmanager
def _verified_copy(path: str) -> Iterator[str]:
    """Gives a local path. Verifies a `.keras` file's checksums, which Keras's seeking bypasses."""
    with files.local_copy(path) as local:
        if path.endswith(".keras"):
            with zipfile.ZipFile(local) as zipped:
                if name := zipped.testzip():
                    raise OSError(f"{path!r} is damaged: the checksum of {name} differs.")
        yield local


def _load_with_tables(
    load: Callable[[str], None], filepath: str, tables: list[Table], skip_mismatch: bool
) -> None:
    """Loads a model with sharded tables on all workers, or raises the same error on all."""
    errors: dict[Table, Exception | None] = {}

    def check(table: Table, fetch: archive.Fetch, _: str, beside: Any) -> None:
        try:
            archive.check(table, fetch, repr(filepath), beside)
            errors[table] = None
        except archive.TableFileError as error:
            errors.setdefault(table, error)  # Keras tries each path that leads to a layer.
            raise

    def take(table: Table, fetch: archive.Fetch, *_: Any) -> None:
        if error := errors[table]:
            raise error
        archive.load_checked(table, fetch, repr(filepath))

    comm = tables[0].comm
    with contextlib.ExitStack() as stack:
        with shared_errors.raising_on_all(comm), context.setting(placeholders.row_loader, check):
            try:
                path = stack.enter_context(_verified_copy(filepath))
                _dry_run(load, path)
            except Exception as error:
                if cause := next(filter(None, errors.values()), None):
                    raise cause from cause.__cause__
                if isinstance(error, ValueError) or filepath in str(error):
                    raise
                raise OSError(f"{filepath!r} is damaged: {error}") from error
        for table in tables if skip_mismatch else ():  # All workers skip the same tables.
            try:
                shared_errors.raise_on_all(comm, errors.get(table))
            except archive.TableFileError as error:
                errors[table] = error
        with shared_errors.raising_on_all(comm), context.setting(placeholders.row_loader, take):
            load(path)
