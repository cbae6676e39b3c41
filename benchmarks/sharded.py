"""The speed of a sharded table, and the memory that each worker needs for one of 4 GB."""

import resource
import sys
import tempfile
from typing import Any

import numpy as np

import tf_crossdev
from benchmarks import harness, tables, training

WIDTH, ROWS, _BATCH = 64, 4_000_000_000 // 256, 12_288
_SMALL, _LARGE = "sharded", "sharded, 10 times the rows"


def speed() -> None:
    peers = {
        "2 workers": harness.cluster(2, training.train, "ours", 2),
        "one process": harness.unconnected(1, 1, training.train, "plain", 2)._replace(
            without=[_SMALL, _LARGE]
        ),
    }
    results = harness.compare(peers, ["recommender", _SMALL, _LARGE])
    plain = np.array(results["one process"]["recommender"])
    ratios = {case: list(figures / plain) for case, figures in results["2 workers"].items()}
    tables.show("examples a second", results, derived={"**2 workers / one process**": ratios})


def _peaks(rows: int, path: str, restores: bool) -> list[float]:
    """In MB, after each phase. Training touches every row."""
    import keras

    strategy, peaks = tf_crossdev.MultiWorkerStrategy(), []
    with strategy.scope():
        table = tf_crossdev.ShardedEmbedding(rows, WIDTH, combiner="sum")
        model = keras.Sequential([keras.Input([4], dtype="int64"), table, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adagrad(), "mse")
        model.optimizer.build(model.trainable_weights)

    def batches() -> Any:
        for start in range(0, rows, 4 * _BATCH):
            ids = np.arange(start, start + 4 * _BATCH).reshape(-1, 4) % rows
            yield ids, np.ones(len(ids), np.float32)

    first = model.load_weights if restores else lambda _: model.fit(batches(), verbose=0)
    for phase in (first, model.save_weights):
        phase(path)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        assert rows < ROWS or abs(len(table.table.shard) * strategy.num_workers / rows - 1) < 0.01
    return peaks


def memory() -> None:
    results: harness.Results = {}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for count, first in [(4, "training"), (3, "restoring")]:
            empty, full = (
                np.max(
                    tf_crossdev.launch(
                        _peaks, count, args=(n, f"{folder}/{n}.weights.h5", count == 3)
                    ),
                    0,
                )
                for n in (12, ROWS)
            )
            part = 2 * ROWS * WIDTH * 4 / 1e6 / count
            for phase, base, peak in zip([first, "saving"], empty, full, strict=True):
                figures = {"peak": peak, "empty": base, "part": part, "ratio": (peak - base) / part}
                results[f"{phase}, {count} workers"] = {k: [x] for k, x in figures.items()}
    tables.show("the largest worker, MB", results)


def main(names: list[str] | None = None) -> None:
    for name in names or ["speed", "memory"]:
        {"speed": speed, "memory": memory}[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
