"""The errors of this package, and the codes by which they cross processes and languages."""

import enum
from collections.abc import Iterable


class Fault(enum.IntEnum):
    """The kind of an error. The numbers are those of `Fault` in _native/core/collective.h."""

    MISMATCH = 1
    LOST = 2
    TIMEOUT = 3
    OTHER = 4
    INTERRUPTED = 5  # By Ctrl-C.
    CONFIG = 6
    MALFORMED = 7  # A peer has sent what no healthy worker would.

    def error(self, message: str, ranks: Iterable[int] = ()) -> "CrossDevError":
        """Returns an error of the class that stands for this kind."""
        classes = (ClusterConfigError, MismatchError, WorkerLostError, WorkerTimeoutError)
        error = next((x for x in classes if x.fault is self), CrossDevError)(message, ranks=ranks)
        error.fault = self
        return error


class CrossDevError(Exception):
    """The base of all our errors. `ranks` are the workers that were lost or late, if known."""

    fault = Fault.OTHER

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = tuple(ranks)


class ClusterConfigError(CrossDevError):
    """The description of the cluster is wrong, or asks for something that cannot work."""

    fault = Fault.CONFIG


class MismatchError(CrossDevError):
    """The workers did not ask for the same operation."""

    fault = Fault.MISMATCH


class WorkerLostError(CrossDevError):
    """A worker that the others need has died or exited."""

    fault = Fault.LOST


class WorkerTimeoutError(CrossDevError):
    """A worker did not come within the timeout."""

    fault = Fault.TIMEOUT
