"""What Adam's state for 100 million weights takes on a host of 4 workers."""

import ctypes
import re
from pathlib import Path

import numpy as np

from benchmarks import tables
from tf_crossdev.testing import run_workers

_WIDTH, _LAYERS, _WORKERS = 2000, 25, 4


def _proportional_set_size(kind: str) -> int:
    """After a few steps. A page that several workers map counts in equal parts for each."""
    import keras

    import tf_crossdev

    class Undivided(keras.optimizers.Adam):
        """A subclass takes Keras's own path."""

    kinds = {"none": keras.optimizers.SGD, "divided": keras.optimizers.Adam, "Keras's": Undivided}
    strategy = tf_crossdev.MultiWorkerStrategy()
    with strategy.scope():
        hidden = [keras.layers.Dense(_WIDTH, use_bias=False) for _ in range(_LAYERS)]
        model = keras.Sequential([keras.Input([_WIDTH]), *hidden])
        model.compile(kinds[kind](1e-6), "mse")
    x = np.ones([24, _WIDTH], np.float32)
    model.fit(x, x, batch_size=8, verbose=0)
    ctypes.CDLL(None).malloc_trim(0)
    strategy.barrier()
    kibibytes = re.findall(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)
    strategy.barrier()
    return int(kibibytes[0]) * 1024


def main() -> None:
    sizes = {
        kind: sum(run_workers(_proportional_set_size, _WORKERS, args=(kind,), timeout=900))
        for kind in ("none", "divided", "Keras's")
    }
    without, one_copy = sizes.pop("none"), 2 * 4 * _LAYERS * _WIDTH**2
    results = {
        f"{kind} update": {
            "MiB": [(size - without) / 2**20],
            "copies": [(size - without) / one_copy],
        }
        for kind, size in sizes.items()
    }
    tables.show("memory beyond that under SGD", results)


if __name__ == "__main__":
    main()
