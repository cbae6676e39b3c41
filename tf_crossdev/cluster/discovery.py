"""Finds out which cluster this process belongs to."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from tf_crossdev.cluster.model import JOB_VARIABLE, Cluster
from tf_crossdev.cluster.tf_config import from_jobs, parse_tf_config
from tf_crossdev.errors import ClusterConfigError


def find_cluster(resolver: Any = None, environ: Mapping[str, str] = os.environ) -> Cluster:
    """From a `ClusterResolver` if there is one, else from the environment."""
    if resolver is not None:
        cluster = _from_resolver(resolver)
    else:
        cluster = parse_tf_config(environ.get("TF_CONFIG", ""))
    return dataclasses.replace(cluster, job=environ.get(JOB_VARIABLE, ""))


def _from_resolver(resolver: Any) -> Cluster:
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(
            "cluster_resolver must be a tf.distribute.cluster_resolver.ClusterResolver, "
            f"not {type(resolver).__name__}."
        )
    try:
        return from_jobs(resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id)
    except ClusterConfigError as error:
        raise ClusterConfigError(f"{type(resolver).__name__}: {error}") from None
