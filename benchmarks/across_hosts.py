"""The ResNet-50 gradient list between two network namespaces. Needs root."""

import functools
import subprocess

from benchmarks import all_reduce, harness, tables
from tests.comm import under_mpi
from tests.hosts import Hosts
from tf_crossdev.cluster.launching import local_workers

CASES = ["4 KiB", "4 MiB", "ResNet-50"]


def _launch(hosts: Hosts, name: str, command: list[str]) -> list["subprocess.Popen[bytes]"]:
    workers = local_workers(2)
    for worker, cluster in zip(workers, hosts.environments([0, 1]), strict=True):
        worker.environment.update(cluster)
    if name == "mpi":
        environment = workers[0].environment | under_mpi.environment(hosts) | {"TF_CONFIG": ""}
        command = under_mpi.command(hosts, [0, 1], "env", "-u", "MPI_LOCALNRANKS", *command)
        return [subprocess.Popen(command, env=environment)]
    return [worker.start(hosts.command_on(host, *command)) for host, worker in enumerate(workers)]


def main() -> None:
    engines = ("collective", "gloo", "mpi")
    with Hosts(2).made() as hosts:
        peers = {
            name: harness.Peer(
                2, functools.partial(_launch, hosts, name), all_reduce.in_tensorflow, [name]
            )
            for name in ("stock", *engines)
        }
        results = harness.compare(peers, CASES)
    ratios = {f"**stock / {name}**": tables.ratios(results, ["stock"], name) for name in engines}
    tables.show("2 hosts, ms a call", results, 1e3, ratios)


if __name__ == "__main__":
    main()
