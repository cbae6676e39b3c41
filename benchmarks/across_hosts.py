"""All-reduces and a training step between two network namespaces. Needs root."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import all_reduce, harness, tables, training
from tests.comm import under_mpi
from tests.hosts import Hosts
from tests.workers import environments
from tf_crossdev.cluster import free_ports
from tf_crossdev.launcher.workers import local_workers

CASES = ["4 KiB", "4 MiB", "ResNet-50"]


def peer(
    hosts: Hosts, placement: list[int], setup: Callable[..., Any], *arguments: Any
) -> harness.Peer:
    """`placement` gives each worker's host. They divide this machine's cores."""

    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        workers, ports = local_workers(len(placement)), free_ports(len(placement))
        addresses = [f"{hosts.addresses[h]}:{p}" for h, p in zip(placement, ports, strict=True)]
        for worker, cluster in zip(workers, environments(len(workers), addresses), strict=True):
            worker.environment.update(cluster)
        if arguments == ("mpi",):
            environment = workers[0].environment | under_mpi.environment(hosts) | {"TF_CONFIG": ""}
            command = under_mpi.command(hosts, placement, "env", "-u", "MPI_LOCALNRANKS", *command)
            return [subprocess.Popen(command, env=environment)]
        return [
            w.start(hosts.command_on(h, *command)) for h, w in zip(placement, workers, strict=True)
        ]

    return harness.Peer(len(placement), launch, setup, arguments)


def reductions(hosts: Hosts, engines: list[str]) -> None:
    peers = {x: peer(hosts, [0, 1], all_reduce.in_tensorflow, x) for x in ["stock", *engines]}
    results = harness.compare(peers, CASES)
    ratios = {f"**stock / {name}**": tables.ratios(results, ["stock"], name) for name in engines}
    tables.show("2 hosts, ms a call", results, 1e3, ratios)


def steps(hosts: Hosts) -> None:
    peers = {name: peer(hosts, [0, 1], training.train, name, 2) for name in ("ours", "stock")}
    results = harness.compare(peers, ["dense"])
    ratios = {"**ours / stock**": tables.ratios(results, ["ours"], "stock")}
    tables.show("2 hosts, examples a second", results, derived=ratios)


def two_by_two(all_carry: bool) -> harness.Prepare:
    """With `all_carry`, each worker takes half of its host's sum across, to its opposite."""
    import tensorflow as tf

    from tf_crossdev.cluster import Cluster, find_cluster
    from tf_crossdev.comm.process_group import GroupHandle

    world = find_cluster()
    host, lane = divmod(world.rank, 2)
    if all_carry:
        local = GroupHandle(Cluster(world.addresses[2 * host :][:2], lane, job="host")).comm
        across = GroupHandle(Cluster(world.addresses[lane::2], host, job="lane")).comm
    else:
        everyone = GroupHandle(world).comm

    def prepare(case: str) -> harness.Measure:
        own = tf.Variable(tf.ones([2, sum(all_reduce.DENSE[case]) // 2]))

        @tf.function(autograph=False)
        def call() -> Any:
            if not all_carry:
                return everyone.all_reduce([own.read_value()])[0]
            half = local.all_reduce([own.read_value()])[0][lane : lane + 1]
            return local.all_gather(across.all_reduce([half])).tensors[0]

        assert (call().numpy() == 4).all()
        return harness.timed(call, all_reduce.repeats(all_reduce.DENSE[case]))

    return prepare


def carriers(hosts: Hosts) -> None:
    ways = {"a leader": False, "all workers": True}
    peers = {name: peer(hosts, [0, 0, 1, 1], two_by_two, x) for name, x in ways.items()}
    results = harness.compare(peers, CASES)
    ratios = {"**all workers / a leader**": tables.ratios(results, ["all workers"], "a leader")}
    tables.show("2 hosts of 2 workers, ms a call", results, 1e3, ratios)


def main(engines: list[str] | None = None) -> None:
    with Hosts(2).made() as hosts:
        reductions(hosts, engines or ["collective", "gloo", "mpi"])
        steps(hosts)
        carriers(hosts)


if __name__ == "__main__":
    main(sys.argv[1:])
