"""Refuses to save variables that a failed step may have left half updated.

A compiled step is atomic, unless its state is sharded. One on `strategy.run` is not.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError


class FailedSteps:
    """Records whether a strategy's group of workers has failed in the middle of a step."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._process = comm, os.getpid()
        self._cause: CrossDevError | None = None
        self._depth = 0
        self._has_traced_steps = False

    @property
    def is_in_step(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def running(self, *, trains: bool) -> Iterator[None]:
        """Encloses a step, and the tracing of it."""
        self._depth += 1
        try:
            yield
        except BaseException:
            self._cause = self._cause or (self._comm.failure() if trains else None)
            raise
        finally:
            self._depth -= 1

    def running_replicas(self, is_traced: bool) -> contextlib.AbstractContextManager[None]:
        """Encloses `strategy.run`. A traced step may later run and fail unseen by Python."""
        if self.is_in_step:
            return contextlib.nullcontext()
        self._has_traced_steps |= is_traced
        return self.running(trains=True)

    def cause(self) -> CrossDevError | None:
        """Returns the failure that may have interrupted a training step, or None."""
        may_be_unseen = self._has_traced_steps and os.getpid() == self._process
        return self._cause or (self._comm.failure() if may_be_unseen else None)

    def close(self) -> None:
        """Must be called before the group is closed, since that looks like a failure."""
        self._cause, self._has_traced_steps = self.cause(), False


def unwrap(saved: Any) -> Any:
    """Returns the `tf.Variable` inside a Keras variable, and any other object as it is."""
    return getattr(saved, "__dict__", {}).get("_value", saved)


def refuse_half_updated(objects: Iterable[Any]) -> None:
    """Raises if any of the objects is a variable whose last step may not have been finished."""
    variables = map(unwrap, objects)
    strategies = {x.distribute_strategy for x in variables if isinstance(x, _tf.MirroredVariable)}
    for steps in filter(None, (getattr(x.extended, "failed_steps", None) for x in strategies)):
        if cause := steps.cause():
            raise CrossDevError(
                "Nothing was saved, and the earlier file is as it was: a step has failed, so the "
                f"weights may be half updated. Go on from the last save. The failure: {cause}"
            )
