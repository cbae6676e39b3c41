"""The ResNet-50 gradient list between two network namespaces. Needs root."""

import functools
import subprocess

from benchmarks import all_reduce, harness, tables
from tests.comm import under_mpi
from tests.hosts import Hosts
from tests.workers import environments
from tf_crossdev.cluster.launching import local_workers

CASES = ["4 KiB", "4 MiB", "ResNet-50"]
PEERS = ["stock", "collective", "gloo", "mpi"]


def _launch(hosts: Hosts, name: str, command: list[str]) -> list["subprocess.Popen[bytes]"]:
    workers = local_workers(2)
    port = 2001 + PEERS.index(name)  # All peers are up at once. MPI's workers meet at 2000.
    clusters = environments(2, [f"{address}:{port}" for address in hosts.addresses])
    for worker, cluster in zip(workers, clusters, strict=True):
        worker.environment.update(cluster)
    if name == "mpi":
        environment = workers[0].environment | under_mpi.environment(hosts) | {"TF_CONFIG": ""}
        command = under_mpi.command(hosts, [0, 1], "env", "-u", "MPI_LOCALNRANKS", *command)
        return [subprocess.Popen(command, env=environment)]
    return [worker.start(hosts.command_on(host, *command)) for host, worker in enumerate(workers)]


def main() -> None:
    with Hosts(2).made() as hosts:
        peers = {
            name: harness.Peer(
                2, functools.partial(_launch, hosts, name), all_reduce.in_tensorflow, [name]
            )
            for name in PEERS
        }
        results = harness.compare(peers, CASES)
    ratios = {f"**stock / {name}**": tables.ratios(results, ["stock"], name) for name in PEERS[1:]}
    tables.show("2 hosts, ms a call", results, 1e3, ratios)


if __name__ == "__main__":
    main()
