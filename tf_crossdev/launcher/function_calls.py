"""A call and its replies, whatever starts the workers and carries the parcels."""

import itertools
import numbers
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_crossdev.errors import CrossDevError
from tf_crossdev.launcher import serialization
from tf_crossdev.launcher.job import VICTIM
from tf_crossdev.launcher.serialization import Parcel

_is_unpacking = False


class Reply(NamedTuple):
    parcel: Parcel | None  # The result or the exception; None if that could not be packed.
    trace: str | None = None  # Only after an exception.


class Failed(Exception):
    """Of one attempt."""

    def __init__(self, errors: Sequence[BaseException]) -> None:
        """`errors` are in the order seen. Those that a worker has raised have a cause."""

        def is_victim(error: BaseException) -> bool:
            return bool(error.__cause__ and VICTIM.search(f"{type(error).__name__}: {error}"))

        self.error = min(errors, key=is_victim)


class Call:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        *,
        takes_settings: bool = True,
    ) -> None:
        """With `takes_settings`, the workers get Keras's settings and registered objects."""
        if _is_unpacking:
            raise CrossDevError(
                "A worker has imported the function's module, and that starts workers again. Put "
                'the call under `if __name__ == "__main__":`.'
            )
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {type(fn).__name__}: leave out the ().")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, as in args=(x,), not {type(args).__name__}.")
        keras = takes_settings and serialization.keras_support()
        content = keras and keras.Settings(), fn, tuple(args), dict(kwargs or {})
        try:
            self.parcel, self._definitions = serialization.pack(content)
        except Exception as error:
            raise TypeError(
                f"The function cannot be sent to the workers: {error}\nIt takes along its "
                "arguments and the global variables that it names. Make what belongs to one "
                "process, such as a tf.data.Dataset, a strategy or an open file, inside it."
            ) from error

    def error_in(self, rank: int, reply: Reply) -> BaseException:
        """With the worker's traceback as its cause."""
        remote = CrossDevError(f"worker {rank} failed:\n{reply.trace}")
        try:
            error: BaseException = self.content_of(reply)
        except Exception:  # Not every exception survives pickling.
            return remote
        error.__cause__ = remote
        return error

    def content_of(self, reply: Reply) -> Any:
        assert reply.parcel is not None
        return serialization.unpack(reply.parcel, self._definitions).content

    def results(self, attempt: Callable[[], Sequence[Reply]], max_restarts: int) -> list[Any]:
        """`attempt` starts all workers, and returns their replies or raises `Failed`."""
        for restart in itertools.count(1):
            try:
                replies = attempt()
                break
            except Failed as failed:
                error = failed.error
            if restart > max_restarts:
                raise error
            words = f"restart {restart} of {max_restarts}, after {type(error).__name__}: {error}"
            print(f"tf_crossdev: {words}", file=sys.stderr)
        return [self.content_of(reply) for reply in replies]


def answer(call: Parcel) -> Reply:
    """On a worker."""
    global _is_unpacking
    known: list[Any] = []
    try:
        _is_unpacking = True
        try:
            (_, fn, args, kwargs), known = serialization.unpack(call)
        finally:
            _is_unpacking = False
        result = fn(*args, **kwargs)
        try:
            return Reply(serialization.pack(result, known)[0])
        except CrossDevError:
            raise
        except Exception as error:
            raise TypeError(f"The function's result cannot be sent back: {error}") from error
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return Reply(serialization.pack(error, known)[0], trace)
        except Exception:
            return Reply(None, trace)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
