"""The wall time of a whole `fit` of 3 long epochs, and how much of it lies outside of its steps."""

import functools
import time
from typing import Any

import numpy as np

from benchmarks import harness, tables
from benchmarks.harness import Measure, Prepare

EPOCHS, SECONDS_AN_EPOCH, BATCH = 3, 7.0, 128
_INPUTS = ["arrays", "a mapped dataset"]
_WALL, _LOST = "wall time", "outside of steps, an epoch"


class _Job:
    def __init__(self, strategy: Any, kind: str) -> None:
        self._strategy, self._kind = strategy, kind
        self.lost = self.seconds_a_step = 0.0

    def fit(self, steps: int, epochs: int = EPOCHS) -> float:
        """Returns its seconds, with the first trace. It takes a new model each time."""
        import keras
        import tensorflow as tf

        rng = np.random.default_rng(0)
        x, y = rng.standard_normal((steps * BATCH, 64), np.float32), np.zeros(steps * BATCH)
        with self._strategy.scope():
            hidden = [keras.layers.Dense(1024, "relu") for _ in range(3)]
            model = keras.Sequential([keras.Input([64]), *hidden, keras.layers.Dense(1)])
            model.compile("adam", "mse")
        examples = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda x, y: (x / 2, y))
        data = (x, y, BATCH) if self._kind == "arrays" else (examples.batch(BATCH),)
        begins: list[float] = []
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: begins.append(time.perf_counter()),
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()),
        )
        start = time.perf_counter()
        model.fit(*data, epochs=epochs, shuffle=False, verbose=0, callbacks=[clock])
        seconds = time.perf_counter() - start
        # From an epoch's first step to its last. The first step of all holds the trace.
        self.lost = (seconds - sum(np.subtract(ends[steps - 1 :: steps], begins[::steps]))) / epochs
        self.seconds_a_step = float(np.median(np.diff(ends)))
        return seconds


def fits(name: str, steps: int) -> Prepare:
    import tensorflow as tf

    import tf_crossdev

    strategy = tf_crossdev.MultiWorkerStrategy() if name == "ours" else tf.distribute.get_strategy()
    job = functools.cache(lambda kind: _Job(strategy, kind))

    def prepare(case: str) -> Measure:
        kind, _, figure = case.partition(": ")
        if figure == _WALL:
            return lambda: job(kind).fit(steps)
        if figure == _LOST:
            return lambda: job(kind).lost
        return lambda: (job(kind).fit(steps, 1), job(kind).seconds_a_step)[1]

    return prepare


def main() -> None:
    ours, plain = "tf_crossdev, 2 workers", "one process, all cores"
    trial = harness.compare({ours: harness.cluster(2, fits, "ours", 100)}, ["arrays"], 1)
    steps = round(SECONDS_AN_EPOCH / trial[ours]["arrays"][0])
    peers = {
        ours: harness.cluster(2, fits, "ours", steps),
        plain: harness.unconnected(1, 1, fits, "plain", steps),
    }
    cases = [f"{kind}: {figure}" for kind in _INPUTS for figure in (_WALL, _LOST)]
    results = harness.compare(peers, cases, min(harness.PASSES, 3))
    ratios = {x: own for x, own in tables.ratios(results, [plain], ours).items() if _WALL in x}
    title = f"seconds, {EPOCHS} epochs of {steps} steps"
    tables.show(title, results, derived={"**one process / ours**": ratios})


if __name__ == "__main__":
    main()
