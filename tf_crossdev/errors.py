"""The errors of this package."""


class CrossDevError(Exception):
    """The base of all our errors."""


class ClusterConfigError(CrossDevError):
    """The description of the cluster is wrong, or asks for something that cannot work."""


class MismatchError(CrossDevError):
    """The workers did not ask for the same operation."""


class WorkerLostError(CrossDevError):
    """A worker that the others need has died or exited."""


class WorkerTimeoutError(CrossDevError):
    """A worker did not come within the timeout."""


def error_named(name: str, default: type[CrossDevError]) -> type[CrossDevError]:
    """The class of an error that another worker has reported."""
    kinds = (ClusterConfigError, MismatchError, WorkerLostError, WorkerTimeoutError)
    return next((kind for kind in kinds if kind.__name__ == name), default)
