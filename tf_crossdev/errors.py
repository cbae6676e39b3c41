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
