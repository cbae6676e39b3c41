"""Who am I, and who else is there. Nothing here imports TensorFlow."""

from tf_crossdev.cluster.discovery import find_cluster
from tf_crossdev.cluster.ports import ReservedPort, free_ports
from tf_crossdev.cluster.spec import ENGINE_VARIABLE, JOB_VARIABLE, Address, Cluster

__all__ = [
    "ENGINE_VARIABLE",
    "JOB_VARIABLE",
    "Address",
    "Cluster",
    "ReservedPort",
    "find_cluster",
    "free_ports",
]
