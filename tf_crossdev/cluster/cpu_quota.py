"""Reads the CPU quota of this process's control group, which a container or systemd sets."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class CpuQuota(NamedTuple):
    cpus: int
    group: int  # The control group's inode, the same for all processes that share the quota.


def find(proc: Path = Path("/proc/self")) -> CpuQuota | None:
    """Returns the smallest quota of the process's group and of the groups above it."""
    quotas = []
    with contextlib.suppress(FileNotFoundError):  # Off Linux.
        for folder in _group_folders(proc):
            if cpus := _cpus_of(folder):
                quotas.append(CpuQuota(cpus, folder.stat().st_ino))
    return min(quotas, default=None)


def _group_folders(proc: Path) -> Iterator[Path]:
    """Yields the folders of the process's control group and its parents, in cgroup v1 or v2."""
    paths = {}
    for line in (proc / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in (proc / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = [re.sub(r"\\(\d{3})", lambda x: chr(int(x[1], 8)), x) for x in line.split(" ")]
        (root, mount), (kind, _, options) = fields[3:5], fields[-3:]
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else "cpu")
            if own is not None and own.is_relative_to(root):
                below = own.relative_to(root)
                yield from (Path(mount, folder) for folder in (below, *below.parents))


def _cpus_of(folder: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None
    return None
