"""Reads and writes TF_CONFIG, TensorFlow's description of a cluster."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tf_crossdev.cluster.spec import MAX_WORKERS, Address, Cluster
from tf_crossdev.errors import ClusterConfigError

MAX_CHARACTERS = 1 << 20
_FIRST_EPHEMERAL_PORT = 32768


def format_tf_config(addresses: Sequence[object], rank: int) -> str:
    task = {"type": "worker", "index": rank}
    return json.dumps({"cluster": {"worker": [str(a) for a in addresses]}, "task": task})


def parse_tf_config(text: str) -> Cluster:
    try:
        config = _object(_load(text), "its value")
        if "sparsecluster" in config:
            raise ClusterConfigError(
                "sparseCluster lists only some of the workers, and all-reduce training needs all. "
                "In Kubeflow, turn off the job's enableDynamicWorker."
            )
        if config and not config.keys() & {"cluster", "task", "environment"}:
            raise ClusterConfigError(f'it has no field "cluster", only {sorted(config)!r:.300}.')
        task = _object(config.get("task", {}), "task")
        return from_jobs(config.get("cluster", {}), task.get("type"), task.get("index"))
    except ClusterConfigError as error:
        example = format_tf_config(["node-a:2222", "node-b:2222"], 0)
        raise ClusterConfigError(f"TF_CONFIG: {error}\nA correct form: {example}") from None


def from_jobs(jobs: object, task_type: object, task_index: object) -> Cluster:
    """Returns the cluster, given the addresses by job name and this process's task."""
    kind = task_type.strip().lower() if isinstance(task_type, str) else task_type
    if kind == "evaluator":
        return Cluster(is_evaluator=True)
    by_job = {job: _addresses(job, tasks) for job, tasks in _object(jobs, "cluster").items()}
    by_job = {job: tasks for job, tasks in by_job.items() if tasks and job != "evaluator"}
    chief_job = next((job for job in ("chief", "master") if job in by_job), "")
    if {"chief", "master"} <= by_job.keys():
        raise ClusterConfigError("cluster has both a chief and a master; only one can be worker 0.")
    for job in by_job.keys() - {chief_job, "worker"}:
        raise ClusterConfigError(
            f"cluster.{job:.100} is a job that all-reduce training has no use for; "
            'list every process under "worker" (or one under "chief").'
        )
    chiefs = by_job.get(chief_job, [])
    if len(chiefs) > 1:
        raise ClusterConfigError(f"cluster.{chief_job} has {len(chiefs)} addresses, not one.")
    addresses = (*chiefs, *by_job.get("worker", []))
    if len(addresses) > MAX_WORKERS:
        raise ClusterConfigError(
            f"cluster has {len(addresses)} workers; the limit is {MAX_WORKERS}."
        )
    for address, count in Counter(addresses).items():
        # Where each worker has asked the system for a port, as under Ray Train, two may have got
        # the same. That does no harm, since only worker 0's is opened.
        if count > 1 and address.port < _FIRST_EPHEMERAL_PORT:
            raise ClusterConfigError(
                f"cluster lists {address} {count} times; each worker needs a port of its own."
            )
    if not addresses:
        if task_index not in (None, 0, "0"):
            raise ClusterConfigError(f"task.index is {task_index!r:.100}, but cluster is empty.")
        return Cluster()
    if len(addresses) == 1 and not kind and task_index is None:
        return Cluster(addresses, 0, chief_job)
    if not isinstance(kind, str) or kind not in by_job:
        raise ClusterConfigError(
            f"task.type is {task_type!r:.100}, not one of the cluster's jobs {sorted(by_job)}."
        )
    index = _index(task_index, len(by_job[kind]), kind)
    return Cluster(addresses, index + (len(chiefs) if kind == "worker" else 0), chief_job)


def _load(text: str) -> object:
    if len(text) > MAX_CHARACTERS:
        raise ClusterConfigError(f"it has {len(text)} characters; the limit is {MAX_CHARACTERS}.")
    try:
        return json.loads(text.strip("\ufeff \t\r\n") or "{}", object_pairs_hook=_fields)
    except (ValueError, RecursionError) as error:
        hint = " JSON needs double quotes: write it with json.dumps." if "'" in text else ""
        raise ClusterConfigError(f"it is not JSON ({error}).{hint}") from None


def _fields(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in fields:
            raise ClusterConfigError(f"the field {name!r:.100} is given twice.")
        fields[name] = value
    return fields


def _object(value: object, field: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ClusterConfigError(f"{field} is {value!r:.100}, not an object in braces.")
    return value


def _addresses(job: str, tasks: object) -> list[Address]:
    field = f"cluster.{job:.100}"
    if isinstance(tasks, dict):  # TensorFlow also takes addresses by task index.
        by_index = {_index(key, len(tasks), job, field): text for key, text in tasks.items()}
        tasks = [by_index.get(index) for index in range(len(tasks))]
    if not isinstance(tasks, list):
        raise ClusterConfigError(f"{field} is {tasks!r:.100}, not a list of addresses.")
    return [Address.parse(text, f"{field}[{index}]") for index, text in enumerate(tasks)]


def _index(value: object, count: int, job: str, field: str = "task.index") -> int:
    digits = str(value).strip() if isinstance(value, int | str) else ""
    if not re.fullmatch("[0-9]{1,9}", digits) or int(digits) >= count:
        raise ClusterConfigError(
            f"{field} is {value!r:.100}, but the tasks of job {job!r:.100} "
            f"have the indices 0 to {count - 1}."
        )
    return int(digits)
