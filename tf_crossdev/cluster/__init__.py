"""Finds this worker's rank and its peers, and connects to them. It loads without TensorFlow."""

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
