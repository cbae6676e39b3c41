"""The ResNet-50 gradient list between two network namespaces. Needs root."""

import functools
import subprocess

from benchmarks import all_reduce, harness
from benchmarks.harness import Figures
from tests.comm import under_mpi
from tests.hosts import Hosts
from tf_crossdev.cluster.launching import local_workers

CASES = ["4 KiB", "4 MiB", "ResNet-50"]


def _measure(hosts: Hosts, name: str) -> Figures:
    command = harness.worker_command(all_reduce.in_tensorflow, name, CASES)
    workers = local_workers(2)
    for worker, cluster in zip(workers, hosts.environments([0, 1]), strict=True):
        worker.environment.update(cluster, TF_CPP_MIN_LOG_LEVEL="3")
    if name == "mpi":
        environment = workers[0].environment | under_mpi.environment(hosts) | {"TF_CONFIG": ""}
        command = under_mpi.command(hosts, [0, 1], "env", "-u", "MPI_LOCALNRANKS", *command)
        processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)]
    else:
        processes = [
            worker.start(hosts.command_on(host, *command), stdout=subprocess.PIPE)
            for host, worker in enumerate(workers)
        ]
    return dict(harness.collect(processes))


def main() -> None:
    with Hosts(2).made() as hosts:
        names = ("stock", "collective", "gloo", "mpi")
        results = harness.interleaved(
            {name: functools.partial(_measure, hosts, name) for name in names}
        )
    harness.show("Between two hosts, ms a call", results, 1e3)


if __name__ == "__main__":
    main()
