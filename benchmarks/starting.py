"""Starts a job across two hosts again and again. Needs root. The argument is the number of starts.

Each worker is a new interpreter, pinned to one core, that imports Keras, makes a strategy, checks a
sum and exits. Every other start fills new memory with a drawn byte, which shows any use of
uninitialized memory, and every tenth comes right after a shaper has been taken off the link.
"""

import contextlib
import os
import random
import subprocess
import sys
import time

from tests.hosts import Hosts
from tf_crossdev.cluster.cores import cores

STARTS = 200
_WORKER = """
import keras, tensorflow as tf, tf_crossdev
strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
total = strategy.reduce("SUM", tf.fill([100_000], strategy.rank + 1), None)
assert strategy.engine == "gloo" and (total.numpy() == 3).all()
"""


def start(hosts: Hosts, settings: dict[str, str]) -> list[str]:
    """Runs one job, and returns the exit code and output of each worker that failed."""
    cpus = [core[0] for core in cores()]
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, cluster in enumerate(hosts.environments([0, 1])):
            pinned = ["taskset", "-c", cpus[rank % len(cpus)], sys.executable, "-c", _WORKER]
            worker = subprocess.Popen(
                hosts.command_on(rank, *pinned),
                env=os.environ | settings | cluster,
                stderr=subprocess.PIPE,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        outputs = [worker.communicate(timeout=300)[1] for worker in workers]
    return [
        f"worker {rank} exited with {worker.returncode}:\n{outputs[rank][-2000:]}"
        for rank, worker in enumerate(workers)
        if worker.returncode
    ]


def main(starts: int = STARTS) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    rng, failed, began = random.Random(0), 0, time.monotonic()
    with Hosts(2).made() as hosts:
        for number in range(starts):
            if number % 10 == 0:
                hosts.shape(50e6)
                for host in range(2):
                    remove = hosts.command_on(host, "tc", "qdisc", "del", "dev", "eth0", "root")
                    subprocess.run(remove, check=True)
            settings = {"MALLOC_PERTURB_": str(rng.randrange(1, 256))} if number % 2 else {}
            if errors := start(hosts, settings):
                failed += 1
                print(f"Start {number + 1}, with {settings}:", *errors, sep="\n", flush=True)
    seconds = (time.monotonic() - began) / starts
    print(f"{starts - failed} of {starts} starts across two hosts succeeded, {seconds:.1f} s each.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
