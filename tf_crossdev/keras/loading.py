"""Has `load_weights` check all of a file before it changes anything.

Keras assigns layer by layer. So it first runs the load with every assignment left out.
"""

import contextlib
import contextvars
import functools
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from tf_crossdev._util import files
from tf_crossdev._util.patching import Original, Patch, Patches, definer
from tf_crossdev.comm import outcomes
from tf_crossdev.keras import compat
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.saving import reading
from tf_crossdev.tables import archive
from tf_crossdev.tables.table import Table


def patches() -> list[Patch]:
    return [
        Patch(compat.LOAD_WEIGHTS.owner, compat.LOAD_WEIGHTS.name, _load_weights),
        *(
            Patch(x.owner, x.name, _load_h5)
            for x in (compat.LOAD_LEGACY, compat.LOAD_LEGACY_BY_NAME)
        ),
    ]


def _assign(original: Original, *args: Any) -> None:
    if not _is_dry.get():
        original(*args)


_is_dry = contextvars.ContextVar("is_dry", default=False)
_ASSIGN = Patch(definer(*compat.ASSIGN[:2]), compat.ASSIGN.name, _assign)
_assignments_watched = Patches(lambda: [_ASSIGN]).applied


def _dry_run(load: Callable[[], Any]) -> None:
    with _assignments_watched(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real load gives them.
        _run_with(_is_dry, True, load)


def _load_h5(original: Original, *args: Any, **kwargs: Any) -> None:
    _dry_run(lambda: original(*args, **kwargs))
    original(*args, **kwargs)


def _load_weights(
    original: Original, model: Any, filepath: Any, skip_mismatch: bool = False, **options: Any
) -> None:
    load = functools.partial(original, model, skip_mismatch=skip_mismatch, **options)
    if placeholders.takes_rows.get() and (tables := placeholders.tables_in(model)):
        return _load_with_tables(load, str(filepath), tables, skip_mismatch)

    def check_and_load() -> None:
        with _checked_archive(str(filepath)) as path:
            _dry_run(lambda: load(path))
            load(path)

    reading.consistently(str(filepath), check_and_load)


@contextlib.contextmanager
def _checked_archive(path: str) -> Iterator[str]:
    """Gives a local path. Keras seeks in a `.keras` file, which bypasses its checksums."""
    with files.local_copy(path) as local:
        if path.endswith(".keras"):
            with zipfile.ZipFile(local) as zipped:
                if name := zipped.testzip():
                    raise OSError(f"{path!r} is damaged: the checksum of {name} differs.")
        yield local


def _load_with_tables(
    load: Callable[[str], None], filepath: str, tables: list[Table], skip_mismatch: bool
) -> None:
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
        archive.take(table, fetch, repr(filepath))

    comm = tables[0].comm
    with contextlib.ExitStack() as stack:
        with outcomes.shared(comm):
            try:
                path = stack.enter_context(_checked_archive(filepath))
                _run_with(placeholders.row_loader, check, lambda: _dry_run(lambda: load(path)))
            except Exception as error:
                if cause := next(filter(None, errors.values()), None):
                    raise cause from cause.__cause__
                if isinstance(error, ValueError) or filepath in str(error):
                    raise
                raise OSError(f"{filepath!r} is damaged: {error}") from error
        for table in tables if skip_mismatch else ():  # All workers skip the same ones.
            try:
                outcomes.check(comm, errors.get(table))
            except archive.TableFileError as error:
                errors[table] = error
        with outcomes.shared(comm):
            _run_with(placeholders.row_loader, take, lambda: load(path))


def _run_with(setting: contextvars.ContextVar[Any], value: Any, load: Callable[[], Any]) -> None:
    context = contextvars.copy_context()
    context.run(setting.set, value)
    context.run(load)
