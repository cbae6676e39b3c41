"""Gives all workers the same outcome of a save or load in which all take part."""

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError

# Whichever error a worker gets that has come here by itself, it shows this label.
_LABEL = "saving or loading sync-on-read variables or a sharded table, which every worker must call"
_MARK = "is_raised_by_all_workers"


def check(comm: Communicator, error: Exception | None = None) -> None:
    """Waits for all workers, and raises on all the error of the first that has one."""
    if comm.size == 1:
        if error is not None:
            raise error
    elif comm.count([error is not None], _LABEL)[0]:
        reports = any_tensor.share(comm, error and _describe(error), "why a file has failed")
        common = _rebuild(*next(filter(None, reports)))
        setattr(common, _MARK, True)
        raise common from error


@contextlib.contextmanager
def shared(comm: Communicator) -> Iterator[None]:
    """Raises an error of any worker inside on all of them.

    Inside, a collective that follows something that can fail must come after a `check`, which is
    where the others then meet the worker that has failed.
    """
    try:
        yield
    except Exception as error:
        if comm.size == 1 or hasattr(error, _MARK) or comm.failure():
            raise
        check(comm, error)
    check(comm)


def _kinds() -> dict[str, type]:
    """The classes that another worker may name."""
    ours = [CrossDevError]
    for kind in ours:
        ours += kind.__subclasses__()
    known = (*vars(builtins).values(), *vars(tf.errors).values(), *ours)
    kinds = (x for x in known if isinstance(x, type) and issubclass(x, Exception))
    return {x.__name__: x for x in kinds if not x.__name__.startswith(("Unicode", "OpError"))}


def _describe(error: Exception) -> tuple[str, list[Any]]:
    kinds = _kinds()
    name = next(x.__name__ for x in type(error).__mro__ if kinds.get(x.__name__) is x)
    if isinstance(error, tf.errors.OpError) and name != "Exception":
        return name, [None, None, error.message]
    if isinstance(error, OSError) and error.errno and error.filename:
        return name, [error.errno, error.strerror, str(error.filename)]
    return name, [str(error)]


def _rebuild(name: str, arguments: list[Any]) -> Exception:
    with contextlib.suppress(KeyError, TypeError):
        error: Exception = _kinds()[name](*arguments)
        return error
    return CrossDevError(f"{name}: {arguments}")
