"""The memory that 4 workers take to train 100 million weights under Adam, on one host or two."""

import math
import os
import re
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import tables
from tf_crossdev.testing import run_workers

_WIDTH, _LAYERS = 2000, 25
_ONE_COPY = 4 * 4 * _LAYERS * _WIDTH**2  # Of weights, gradients, and Adam's two moments.


def _proportional_set_size() -> int:
    """A page that several workers map counts in equal parts for each."""
    kibibytes = re.findall(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)
    return int(kibibytes[0]) * 1024


def _beyond_idle(rows: int, shards: bool = True) -> list[float]:
    """Returns the bytes between two steps, the most during a later step, and that step's time."""
    import keras

    import tf_crossdev
    from tf_crossdev.compiler.update import sharded_slots

    if not shards:
        vars(sharded_slots)["LEAST_STATE_BYTES"] = math.inf
    strategy, done = tf_crossdev.MultiWorkerStrategy(), threading.Event()
    x = np.ones([rows, _WIDTH], np.float32)

    def at_rest() -> int:
        strategy.barrier()
        size = _proportional_set_size()
        strategy.barrier()
        return size

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(_proportional_set_size())

    idle = at_rest()
    hidden = [keras.layers.Dense(_WIDTH, use_bias=False) for _ in range(_LAYERS)]
    model = keras.Sequential([keras.Input([_WIDTH]), *hidden])
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    model.train_on_batch(x, x)
    sizes = [at_rest()]
    threading.Thread(target=watch).start()
    model.train_on_batch(x, x)
    done.set()
    between, start = at_rest(), time.perf_counter()
    model.train_on_batch(x, x)
    seconds = time.perf_counter() - start
    slots = filter(None, (sharded_slots.slot_of(x.value) for x in model.optimizer.variables))
    state = sum(x.shard.numpy().nbytes + x.bytes * (not x.is_hollow) for x in slots)
    return [between - idle, max(sizes) - idle, seconds, state]


def one_host() -> None:
    results = {}
    for rows in (128, 1024):  # With the second, a gradient is smaller than its factors.
        between, most, *_ = np.sum(run_workers(_beyond_idle, 4, args=(rows,), timeout=900), 0)
        figures = {"between steps": [between / _ONE_COPY], "within a step": [most / _ONE_COPY]}
        results[f"a batch of {rows}"] = figures
    tables.show("copies of weights, gradients and state", results)


def two_hosts() -> None:
    """Needs root. Each host has 2 workers."""
    from tests import workers
    from tests.hosts import Hosts

    results = {}
    for name, shards in (("sharded", True), ("whole on each host", False)):
        with (
            Hosts(2).made() as hosts,
            hosts.started(lambda _, x=shards: _beyond_idle(128, x), [0, 0, 1, 1]) as processes,
        ):
            by_worker = np.array(workers.results(processes, 900))
        between, most, seconds, state = by_worker.reshape([2, 2, -1]).sum(1).max(0)
        results[name] = {
            "copies between steps": [between / _ONE_COPY],
            "copies within a step": [most / _ONE_COPY],
            "seconds a step": [seconds / 2],
        } | ({"its share of the state": [state / (_ONE_COPY / 2)]} if shards else {})
    tables.show("the larger of two hosts", results)


def main() -> None:
    one_host()
    if os.geteuid() == 0:
        two_hosts()


if __name__ == "__main__":
    main()
