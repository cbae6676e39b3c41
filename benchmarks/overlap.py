"""A step of `fit` on links that are about as slow as the backward pass, against its cost model.

Needs root. The arguments are numbers of hosts.
"""

import sys
import time
from typing import Any

import numpy as np

from benchmarks import across_hosts, harness, tables
from benchmarks.harness import Measure, Prepare
from tests.hosts import Hosts

LAYERS, WIDTH, ROWS = 8, 1024, 1024  # The rows are a worker's.
BYTES = LAYERS * (WIDTH + 1) * WIDTH * 4
_PAYLOAD = 1448 / 1514  # Of an Ethernet frame.


def worker(overlaps: bool) -> Prepare:
    import keras
    import tensorflow as tf

    import tf_crossdev

    if not overlaps:
        from tf_crossdev.compiler import buckets

        buckets.LEAST_BYTES = sys.maxsize
    strategy = tf_crossdev.MultiWorkerStrategy()
    with strategy.scope():
        layers = [keras.layers.Dense(WIDTH, "relu") for _ in range(LAYERS)]
        model = keras.Sequential([keras.Input([WIDTH]), *layers])
        model.compile(keras.optimizers.Adam(1e-5), "mse")
    batch = ROWS * strategy.num_workers
    x = np.random.default_rng(0).standard_normal((5 * batch, WIDTH), np.float32)
    own = tf.constant(x[:ROWS])

    def step() -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        model.fit(x, x, batch, shuffle=False, verbose=0, callbacks=[clock])
        return float(np.median(np.diff(ends[1:])))

    def forward() -> Any:
        return tf.reduce_mean(tf.square(model(own) - own))

    def passes() -> Any:
        with tf.GradientTape() as tape:
            loss = forward()
        return tape.gradient(loss, model.trainable_weights)

    def prepare(case: str) -> Measure:
        functions = {"forward": forward, "passes": passes}
        return step if case == "step" else harness.timed(tf.function(functions[case]), 2)

    return prepare


def shape_like_the_backward_pass(hosts: Hosts, count: int) -> tuple[float, float]:
    """Slows the links until a transfer takes that long. Returns its seconds, and bits a second."""
    lone = harness.unconnected(count, count, worker, True)  # They share the cores as the hosts do.
    first = harness.compare({"lone": lone}, ["forward", "passes"], passes=2)["lone"]
    seconds = min(first["passes"]) - min(first["forward"])
    rate = 8 * BYTES * 2 * (count - 1) / count / _PAYLOAD / seconds
    hosts.shape(rate)
    return seconds, rate


def compare(count: int, further: Any = lambda _: {}) -> None:
    parts, lone = ["forward", "passes"], harness.unconnected(count, count, worker, True)
    with Hosts(count).made() as hosts, Hosts(count).made() as unshaped:
        transfer, rate = shape_like_the_backward_pass(hosts, count)
        ways = [("overlap", hosts, True), ("unshaped", unshaped, False)]
        peers = {
            name: across_hosts.peer(where, list(range(count)), worker, overlaps)._replace(
                without=parts
            )
            for name, where, overlaps in ways + [("no overlap", hosts, False)] * (count == 2)
        }
        results = harness.compare({**peers, **further(hosts), "lone": lone}, ["step", *parts])
    forward, passes, step = (np.array(results["lone"][case]) for case in (*parts, "step"))
    backward = passes - forward
    results["bound"] = {"step": list(step - backward + np.maximum(backward, transfer))}
    sending = np.array(results["unshaped"]["step"]) - step  # It takes the passes' own core.
    results["model"] = {
        "step": list(modelled(step + sending, backward + sending, transfer, LAYERS))
    }
    ratios = {
        f"**{name} / overlap**": tables.ratios(results, [name], "overlap")
        for name in results
        if name not in ("overlap", "lone")
    }
    print(f"\nbackward pass {np.median(backward) * 1e3:.0f} ms, transfer {transfer * 1e3:.0f} ms")
    tables.show(f"{count} hosts at {rate / 1e6:.0f} Mbit/s, ms", results, 1e3, ratios)


def modelled(alone: Any, backward: Any, transfer: Any, buckets: int) -> Any:
    """The longer of the two, and the one bucket of the other that cannot overlap with it."""
    return (
        alone - backward + np.maximum(backward, transfer) + np.minimum(backward, transfer) / buckets
    )


def main(counts: list[int] | None = None) -> None:
    for count in counts or [2, 3, 4]:
        compare(count)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
