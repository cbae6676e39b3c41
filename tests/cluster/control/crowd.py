"""Many workers that load no TensorFlow: they meet, stand still, lose one, and leave.

Run with their number, it prints the seconds of each phase and what the survivors were told.
"""

import json
import multiprocessing
import os
import sys
import threading
import time

from tf_crossdev.cluster import Address, Cluster, free_ports
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.control.watchdog import Progress, Watchdog


class Waiting:
    """In place of a Communicator whose collective does not finish."""

    def __init__(self):
        self.error, self.failed = None, threading.Event()

    def progress(self):
        return Progress(busy=True, place="collective 1")

    def failure(self):
        return self.error

    def abort(self, error):
        self.error = self.error or error
        self.failed.set()


def work(address, rank, size, together, reports):
    together.wait()
    times = [time.monotonic()]
    rendezvous = Rendezvous(Cluster((address,), rank, size=size), 300)
    rendezvous.finish()
    times.append(time.monotonic())
    comm = Waiting()
    watchdog = Watchdog(rendezvous, comm, comm)
    together.wait()
    time.sleep(3 * rendezvous.heartbeat_period + 0.5)  # Until all have heard that all stand still.
    before = time.process_time()
    time.sleep(size / 128)
    load = (time.process_time() - before) / (size / 128)
    together.wait()
    times.append(time.monotonic())
    if rank == size // 2:
        os._exit(1)
    comm.failed.wait(120)
    times.append(time.monotonic())
    watchdog.leave()
    reports.put((rank, [*times, time.monotonic()], load, comm.error))


def main(size):
    context = multiprocessing.get_context("fork")
    address, together, reports = (
        Address("127.0.0.1", *free_ports(1)),
        context.Barrier(size),
        context.Queue(),
    )
    for rank in range(size):
        context.Process(
            target=work, args=(address, rank, size, together, reports), daemon=True
        ).start()
    _, times, loads, errors = zip(
        *sorted(reports.get(timeout=300) for _ in range(size - 1)), strict=True
    )
    last = [max(column) for column in zip(*times, strict=True)]
    return {
        "meeting": last[1] - min(own[0] for own in times),
        "naming": last[3] - min(own[2] for own in times),
        "leaving": last[4] - last[3],
        "load of worker 0": loads[0],
        "named": sum(
            f"worker {size // 2} (127.0.0.1) died" in str(error) and error.ranks == (size // 2,)
            for error in errors
        ),
        "loaded TensorFlow": "tensorflow" in sys.modules,
    }


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
