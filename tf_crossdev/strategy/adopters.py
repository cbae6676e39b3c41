"""Says which strategy takes a model that was made outside of any scope."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev.strategy.extended import current_strategy

_open: list[weakref.ref[Any]] = []  # The strategies of several workers, the latest last.
_makers: list[Callable[[], Any]] = []


@contextlib.contextmanager
def _listed(entries: list[Any], entry: Any) -> Iterator[None]:
    entries.append(entry)
    try:
        yield
    finally:
        entries[:] = [x for x in entries if x is not entry]


def opened(strategy: Any) -> contextlib.AbstractContextManager[None]:
    """Encloses the life of a strategy of several workers."""
    return _listed(_open, weakref.ref(strategy))


def on_demand(make: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, `make` is called when a model needs a strategy and none is open. It may make none."""
    return _listed(_makers, make)


def latest() -> Any:
    """Returns the latest open strategy of several workers, or None."""
    return next(filter(None, (reference() for reference in reversed(_open))), None)


def in_charge() -> Any:
    """Returns that, if this thread works with its other workers."""
    strategy = latest()
    is_shared = strategy and strategy.extended.is_own_thread and not strategy.extended.is_alone
    return strategy if is_shared else None


def for_a_loop() -> Any:
    """Returns the strategy that takes a plain model whose loop is starting, or None."""
    if tf.distribute.has_strategy():
        return current_strategy()
    if latest() is None:
        return next(filter(None, (make() for make in _makers[-1:])), None)
    return in_charge()


def is_quiet() -> bool:
    """Whether this worker leaves it to worker 0 to print what all would."""
    strategy = latest()
    extended = strategy and strategy.extended
    return bool(extended and extended.process_group.rank and not extended.is_alone)
