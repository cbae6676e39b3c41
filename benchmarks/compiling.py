"""The time of a model's first step, and how the compiler's time grows with the graph."""

import json
import subprocess
import sys
import time

_LAYERS = (20, 200)


def first_step(distributes: bool) -> float:
    import contextlib

    import keras
    import numpy as np

    import tf_crossdev

    scope = tf_crossdev.MultiWorkerStrategy().scope if distributes else contextlib.nullcontext
    with scope():
        model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
        model.compile("adam", "sparse_categorical_crossentropy")
    start = time.perf_counter()
    model.train_on_batch(np.ones([8, 32, 32, 3], "float32"), np.arange(8))
    return time.perf_counter() - start


def planning(layers: int) -> list[float]:
    """Returns the ops of a chain with batch normalization, and the seconds to plan and emit it."""
    import tensorflow as tf

    from tests.compiler import simulation

    weight = tf.Variable(tf.ones([4, 4]))

    def chain(x: tf.Tensor) -> tf.Tensor:
        for _ in range(layers):
            x = tf.nn.batch_normalization(x @ weight, *tf.nn.moments(x, 0), None, None, 1e-3)
        return x

    arrays = [tf.ones([6, 4]).numpy()]
    trace = simulation.traced(simulation.with_gradients(chain), arrays, [0])
    start = time.perf_counter()
    simulation.compiled(trace, arrays, 1)
    return [len(trace.graph.get_operations()), time.perf_counter() - start]


def _measured(launcher: list[str], *arguments: str) -> list[float]:
    command = [sys.executable, *launcher, "-m", "benchmarks.compiling", *arguments]
    last = subprocess.check_output(command, text=True).splitlines()[-1]
    return list(json.loads(last[last.rindex("[") :]))


def main() -> None:
    (plain,) = _measured([], "plain")
    (ours,) = _measured(["-m", "tf_crossdev", "run", "-n", "2"], "ours")
    print(f"ResNet-50's first step: {ours:.1f} s on 2 workers, {plain:.1f} s in one process")
    print(f"ours / plain: {ours / plain:.2f}")
    small, large = (_measured([], str(layers)) for layers in _LAYERS)
    for ops, seconds in small, large:
        print(f"{ops:.0f} ops: {seconds:.2f} s, or {1e6 * seconds / ops:.0f} µs an op")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1].isdigit():
        print(json.dumps(planning(int(sys.argv[1]))))
    else:
        print(json.dumps([first_step(sys.argv[1] == "ours")]))
