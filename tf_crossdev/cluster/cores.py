"""Assigns a host's cores to its workers, and pins them there."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tf_crossdev.cluster import cpu_quota

Core = Sequence[int]  # The CPUs that are threads of one core.


def usable_cpus() -> list[int]:
    """Returns the CPUs that this process may run on."""
    return sorted(
        os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    )


def pin(cpus: Sequence[int]) -> None:
    """Confines a new worker to its CPUs, before it has any threads. Only for Linux."""
    os.sched_setaffinity(0, cpus)
    schedule_as_batch()


def schedule_as_batch() -> None:
    """Sets SCHED_BATCH, so that a thread keeps its CPU when it wakes another thread.

    `data/tf_data/autotuning.py` says why. New threads inherit it. A policy that the user has set
    stays.
    """
    for thread in map(int, os.listdir("/proc/self/task")) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # It has ended, or a sandbox forbids this.
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def cores(topology: str = "/sys/devices/system/cpu") -> list[Core]:
    """Returns the cores that this process may use, ordered by socket."""
    found: dict[tuple[int, str], list[int]] = {}
    for cpu in usable_cpus():
        key, folder = (0, str(cpu)), Path(topology, f"cpu{cpu}", "topology")
        with contextlib.suppress(OSError):  # Without it, each CPU counts as a core.
            socket = int((folder / "physical_package_id").read_text())
            key = socket, (folder / "thread_siblings_list").read_text()
        found.setdefault(key, []).append(cpu)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def cpus_of_worker(all_cores: Sequence[Core], index: int, count: int) -> list[int]:
    """Returns a worker's CPUs: whole cores while there are enough, and as many as the others get.

    A spare CPU would gain nothing, since the worker waits for the others in every step.
    """
    cpus = [cpu for core in all_cores for cpu in core]
    units = all_cores if count <= len(all_cores) else [[cpu] for cpu in cpus]
    each = len(units) // count
    return [cpu for unit in units[index * each : (index + 1) * each] for cpu in unit] or cpus


def shares(count: int) -> list[list[int]]:
    """Returns the CPUs of each of `count` workers on this host."""
    all_cores = cores()
    return [cpus_of_worker(all_cores, index, count) for index in range(count)]


def threads_for(count: int) -> int:
    """Returns the threads for each of `count` workers, within a container's CPU quota."""
    limit, own = cpu_quota.find(), len(shares(count)[0])
    return max(1, min(own, len(usable_cpus()) // count, limit.cpus // count if limit else own))
