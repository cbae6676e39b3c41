"""Raises one worker's error on all workers, in a save or load in which all take part."""

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError

# A worker that has called by itself sees this label, whichever error it gets.
_LABEL = "saving or loading sync-on-read variables or a sharded table, which every worker must call"
_IS_SHARED = "is_raised_by_all_workers"


def raise_on_all(comm: Communicator, error: Exception | None = None, label: str = _LABEL) -> None:
    """Waits for all workers, and raises on all of them the error of the lowest rank with one."""
    if comm.size == 1:
        if error is not None:
            raise error
    elif comm.count([error is not None], label)[0]:
        reports = any_tensor.share(comm, error and _serialize(error), label)
        common = _deserialize(*next(filter(None, reports)))
        setattr(common, _IS_SHARED, True)
        raise common from error


@contextlib.contextmanager
def raising_on_all(comm: Communicator) -> Iterator[None]:
    """Raises on all workers an error that any of them raises inside the block.

    Inside, `raise_on_all` must precede each collective after code which can fail. The worker
    that has failed skips that collective, so the others must learn of its error first.
    """
    try:
        yield
    except Exception as error:
        if comm.size == 1 or hasattr(error, _IS_SHARED) or comm.failure():
            raise
        raise_on_all(comm, error)
    raise_on_all(comm)


def _error_classes() -> dict[str, type]:
    """Returns the error classes that another worker may name."""
    ours = [CrossDevError]
    for kind in ours:
        ours += kind.__subclasses__()
    known = (*vars(builtins).values(), *vars(tf.errors).values(), *ours)
    kinds = (x for x in known if isinstance(x, type) and issubclass(x, Exception))
    return {x.__name__: x for x in kinds if not x.__name__.startswith(("Unicode", "OpError"))}


def _serialize(error: Exception) -> tuple[str, list[Any]]:
    kinds = _error_classes()
    name = next(x.__name__ for x in type(error).__mro__ if kinds.get(x.__name__) is x)
    if isinstance(error, tf.errors.OpError) and name != "Exception":
        return name, [None, None, error.message]
    if isinstance(error, OSError) and error.errno and error.filename:
        return name, [error.errno, error.strerror, str(error.filename)]
    return name, [str(error)]


def _deserialize(name: str, arguments: list[Any]) -> Exception:
    with contextlib.suppress(KeyError, TypeError):
        error: Exception = _error_classes()[name](*arguments)
        return error
    return CrossDevError(f"{name}: {arguments}")
