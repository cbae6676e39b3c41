"""Calls a function on every worker, with restarts. Local processes and Ray share this part."""

import contextlib
import inspect
import itertools
import numbers
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster import blame
from tf_crossdev.cluster.spec import MIN_WORKERS_VARIABLE
from tf_crossdev.errors import CrossDevError, WorkerLostError
from tf_crossdev.launcher import serialization
from tf_crossdev.launcher.serialization import Pickled
from tf_crossdev.launcher.unchanged import seeds, worker

_is_unpickling = False


class Reply(NamedTuple):
    """How a worker's call has ended."""

    pickled: Pickled | None = None  # The result, or the exception if that can be pickled.
    traceback: str = ""  # After an exception.
    death: str = ""  # How the process has ended, if it did not reply.
    is_secondary: bool = False  # It blames another worker.
    report: Mapping[str, Any] = {}  # Its last, if the job is elastic.

    @property
    def has_failed(self) -> bool:
        return bool(self.traceback or self.death)


class FunctionCall:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        max_restarts: int = 0,
        min_workers: int | None = None,
        *,
        is_plain: bool = False,
    ) -> None:
        """With `is_plain`, the workers get no settings of Keras's, no seed and no strategy."""
        self._max_restarts = checked_integer("max_restarts", max_restarts, 0, 1_000_000)
        self._min_workers = min_workers
        if _is_unpickling:
            raise CrossDevError(
                "A worker has imported the function's module, and that starts workers again. Put "
                'the call under `if __name__ == "__main__":`.'
            )
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {type(fn).__name__}: leave out the ().")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, as in args=(x,), not {type(args).__name__}.")
        keras, seed = not is_plain and serialization.keras_support(), seeds.for_new_job()
        call = (
            keras and keras.GlobalSettings(),
            None if is_plain else seed,
            fn,
            tuple(args),
            dict(kwargs or {}),
        )
        try:
            self.pickled, self._definitions = serialization.dumps(call)
        except Exception as error:
            raise TypeError(
                f"The function cannot be sent to the workers: {error}\nIts arguments and the "
                "global variables that it uses are sent with it. Create what belongs to one "
                "process, such as a tf.data.Dataset, a strategy or an open file, inside it."
            ) from error

    def environment(self, count: int) -> dict[str, str]:
        """Returns the variables that it needs on each of so many workers."""
        if self._min_workers is None:
            return {}
        return {
            MIN_WORKERS_VARIABLE: str(checked_integer("min_workers", self._min_workers, 1, count))
        }

    def run(self, attempt: Callable[[], Mapping[int, Reply]]) -> list[Any]:
        """Returns the results by rank, or raises the error of the worker at fault.

        `attempt` starts all workers, and returns their replies by rank, the first failure first.
        """
        for restart in itertools.count(1):
            replies = attempt()
            if not (failed := [rank for rank in replies if replies[rank].has_failed]):
                break
            rank = min(failed, key=lambda rank: replies[rank].is_secondary)
            error = self._error(rank, replies[rank])
            if restart > self._max_restarts:
                raise error
            why = f"after {type(error).__name__}: {error}"
            print(f"tf_crossdev: restart {restart} of {self._max_restarts}, {why}", file=sys.stderr)
        return [self._value(replies[rank]) for rank in sorted(replies)]

    def _error(self, rank: int, reply: Reply) -> BaseException:
        """Returns the worker's exception, with its traceback as the cause."""
        if reply.death:
            message = f"worker {rank} ended without a result: {reply.death}"
            return WorkerLostError(message, ranks=[rank])
        remote = CrossDevError(f"worker {rank} failed:\n{reply.traceback}", ranks=[rank])
        try:
            error: BaseException = self._value(reply)
        except Exception:  # Not every exception survives pickling.
            return remote
        error.__cause__ = remote
        return error

    def _value(self, reply: Reply) -> Any:
        assert reply.pickled is not None
        return serialization.loads(reply.pickled, self._definitions)[0]


def execute(call: Pickled) -> Reply:
    """Runs a `FunctionCall` on this worker."""
    global _is_unpickling
    known: list[Any] = []
    try:
        _is_unpickling = True
        try:
            (_, seed, fn, args, kwargs), known = serialization.loads(call)
        finally:
            _is_unpickling = False
        code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
        with contextlib.nullcontext() if seed is None else worker.helping(code, seed):
            result = fn(*args, **kwargs)
        try:
            return Reply(serialization.dumps(result, known)[0])
        except CrossDevError:
            raise
        except Exception as error:
            raise TypeError(f"The function's result cannot be sent back: {error}") from error
    except Exception as error:
        blame.record(error)
        text = traceback.format_exc()
        try:
            return Reply(serialization.dumps(error, known)[0], text)
        except Exception:
            return Reply(None, text)


def checked_integer(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
