"""The memory that 4 workers of a host take to train 100 million weights under Adam."""

import re
import threading
from pathlib import Path

import numpy as np

from benchmarks import tables
from tf_crossdev.testing import run_workers

_WIDTH, _LAYERS, _WORKERS = 2000, 25, 4
_ONE_COPY = 4 * 4 * _LAYERS * _WIDTH**2  # Of weights, gradients, and Adam's two moments.


def _proportional_set_size() -> int:
    """A page that several workers map counts in equal parts for each."""
    kibibytes = re.findall(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)
    return int(kibibytes[0]) * 1024


def _beyond_idle(rows: int) -> list[int]:
    """Returns the bytes between two steps, and the most during a step that is not the first."""
    import keras

    import tf_crossdev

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
    return [at_rest() - idle, max(sizes) - idle]


def main() -> None:
    results = {}
    for rows in (128, 1024):  # With the second, a gradient is smaller than its factors.
        between, most = np.sum(run_workers(_beyond_idle, _WORKERS, args=(rows,), timeout=900), 0)
        figures = {"between steps": [between / _ONE_COPY], "within a step": [most / _ONE_COPY]}
        results[f"a batch of {rows}"] = figures
    tables.show("copies of weights, gradients and state", results)


if __name__ == "__main__":
    main()
