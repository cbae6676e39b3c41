"""Divides a host's processors among its workers."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tf_crossdev.cluster import cpu_quota

Core = Sequence[int]  # The CPUs that are threads of one core.


def usable() -> list[int]:
    """Returns the CPUs that this process may run on."""
    return sorted(
        os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    )


def pin(cpus: Sequence[int]) -> None:
    """Confines a new worker to its CPUs, before it has any threads. Only for Linux."""
    os.sched_setaffinity(0, cpus)
    schedule_as_batch()


def schedule_as_batch() -> None:
    """Lets each thread run on when it wakes another, for the reason in `input/autotuning.py`.

    New threads inherit that. A policy that the user has chosen stays.
    """
    for thread in map(int, os.listdir("/proc/self/task")) if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # It has ended, or a sandbox forbids this.
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def cores(topology: str = "/sys/devices/system/cpu") -> list[Core]:
    """Those that this process may use, with the cores of a socket side by side."""
    found: dict[tuple[int, str], list[int]] = {}
    for cpu in usable():
        key, folder = (0, str(cpu)), Path(topology, f"cpu{cpu}", "topology")
        with contextlib.suppress(OSError):  # Without it, each CPU counts as a core.
            socket = int((folder / "physical_package_id").read_text())
            key = socket, (folder / "thread_siblings_list").read_text()
        found.setdefault(key, []).append(cpu)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def share_of(all_cores: Sequence[Core], index: int, count: int) -> list[int]:
    """A worker's CPUs: whole cores while there are enough, and no more than the others get.

    In step with the others, a worker gains nothing from a spare one.
    """
    cpus = [cpu for core in all_cores for cpu in core]
    units = all_cores if count <= len(all_cores) else [[cpu] for cpu in cpus]
    each = len(units) // count
    return [cpu for unit in units[index * each : (index + 1) * each] for cpu in unit] or cpus


def threads_for(count: int) -> int:
    """Of each of so many workers. A container's quota may allow fewer CPUs than it can see."""
    limit, own = cpu_quota.find(), len(share_of(cores(), 0, count))
    return max(1, min(own, len(usable()) // count, limit.cpus // count if limit else own))
