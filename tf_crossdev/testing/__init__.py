"""Starts small clusters for your own tests."""

from tf_crossdev.testing.in_process import create_in_process_cluster
from tf_crossdev.testing.processes import run_workers

__all__ = ["create_in_process_cluster", "run_workers"]
