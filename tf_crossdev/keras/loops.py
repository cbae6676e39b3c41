"""The lifetime of the running `fit`, `evaluate` or `predict`, which Keras's callbacks cannot see.

They are told when a loop ends well, but not when it raises.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from contextlib import AbstractContextManager

_cleanup: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("cleanup")


@contextlib.contextmanager
def running() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_cleanup.reset, _cleanup.set(stack))
        yield


def until_the_loop_ends(context: AbstractContextManager[None]) -> None:
    if (stack := _cleanup.get(None)) is not None:
        stack.enter_context(context)
