"""How much of the transfer the backward pass hides, under our launcher and under TF_CONFIG alone.

Needs root. Two hosts have one worker each, on one core. Under TF_CONFIG, TensorFlow has started
before the strategy is made, so it keeps the single thread that it gives to one core.
"""

import os
import subprocess

import numpy as np

from benchmarks import across_hosts, harness, overlap, tables
from tests.hosts import Hosts
from tf_crossdev.cluster.cores import cores


def worker_that_has_used_tensorflow() -> harness.Prepare:
    import tensorflow as tf

    tf.ones([1])
    return overlap.worker(True)


def by_tf_config(hosts: Hosts) -> harness.Peer:
    def launch(command: list[str]) -> list["subprocess.Popen[bytes]"]:
        cpus = [core[0] for core in cores()]
        return [
            subprocess.Popen(
                hosts.command_on(rank, "taskset", "-c", cpus[rank % len(cpus)], *command),
                env=os.environ | cluster,
            )
            for rank, cluster in enumerate(hosts.environments([0, 1]))
        ]

    return harness.Peer(2, launch, worker_that_has_used_tensorflow)


def main() -> None:
    with Hosts(2).made() as slow, Hosts(2).made() as fast:
        transfer = overlap.shape_like_the_backward_pass(slow, 2)[0]
        peers = {}
        for link, hosts in (("slow", slow), ("fast", fast)):
            peers[f"our launcher, {link}"] = across_hosts.peer(hosts, [0, 1], overlap.worker, True)
            peers[f"TF_CONFIG, {link}"] = by_tf_config(hosts)
        results = harness.compare(peers, ["step"])
    tables.show(
        f"2 hosts, a transfer of {transfer * 1e3:.0f} ms on the slow link, ms", results, 1e3
    )
    for launcher in ("our launcher", "TF_CONFIG"):
        longer, shorter = (results[f"{launcher}, {link}"]["step"] for link in ("slow", "fast"))
        growth = np.median(np.subtract(longer, shorter)) / transfer
        print(f"{launcher}: a step grows by {growth:.2f} of the transfer")


if __name__ == "__main__":
    main()
