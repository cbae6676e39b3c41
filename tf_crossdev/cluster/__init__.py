"""Who am I, and who else is there. Nothing here imports TensorFlow."""

from tf_crossdev.cluster.discovery import find_cluster
from tf_crossdev.cluster.model import JOB_VARIABLE, Address, Cluster, free_ports

__all__ = ["JOB_VARIABLE", "Address", "Cluster", "find_cluster", "free_ports"]
