"""All-reduce on one host: ours, stock, MPICH, Gloo through PyTorch, and one local add."""

import functools
import resource
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, median_seconds

SPARSE_ROWS, SPARSE_WIDTH, SPARSE_HEIGHT = 65536, 64, 1_000_000


def resnet50() -> list[int]:
    """The sizes of its 161 trainable weights: kernels, each with a scale and an offset."""
    kernels, channels = [(49 * 3, 64)], 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        width = 64 << stage
        kernels.append((channels, 4 * width))
        for _ in range(blocks):
            kernels += [(channels, width), (9 * width, width), (width, 4 * width)]
            channels = 4 * width
    return [size for rows, out in kernels for size in (rows * out, out, out)] + [2048_000, 1000]


DENSE = {
    "4 B": [1],
    "4 KiB": [1 << 10],
    "256 KiB": [1 << 16],
    "4 MiB": [1 << 20],
    "64 MiB": [1 << 24],
    "ResNet-50": resnet50(),
}


def _repeats(sizes: Sequence[int]) -> int:
    return 200 if sum(sizes) < 1 << 20 else 30 if sum(sizes) < 1 << 22 else 7


def _reducer(name: str) -> tuple[Callable[[Any], Any], int, int]:
    """An all-reduce of a structure, this worker's rank, and the number of workers."""
    import tensorflow as tf

    import tf_crossdev

    if name == "stock":
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        strategy = tf_crossdev.MultiWorkerStrategy(engine=name)

    def reduce(make: Callable[[], Any]) -> Any:
        return strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", make()))

    return reduce, strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync


def in_tensorflow(name: str, cases: Sequence[str]) -> Figures:
    """Each call is one of a tf.function, and reads variables, whose buffers it cannot reuse."""
    import tensorflow as tf

    reduce, rank, count = _reducer(name)

    def dense(sizes: list[int]) -> float:
        variables = [tf.Variable(tf.fill([size], rank + 1.0)) for size in sizes]
        call = tf.function(
            lambda: reduce(lambda: [v.read_value() for v in variables]), autograph=False
        )
        assert all((np.asarray(total) == count * (count + 1) / 2).all() for total in call())
        return median_seconds(call, _repeats(sizes))

    def sparse() -> float:
        ids = tf.Variable(np.random.default_rng(rank).zipf(1.2, SPARSE_ROWS) % SPARSE_HEIGHT)
        rows = tf.Variable(tf.ones([SPARSE_ROWS, SPARSE_WIDTH]))
        shape = tf.constant([SPARSE_HEIGHT, SPARSE_WIDTH], tf.int64)

        @tf.function(autograph=False)
        def call() -> tf.Tensor:
            total = reduce(lambda: tf.IndexedSlices(rows.read_value(), ids.read_value(), shape))
            distinct, positions = tf.unique(total.indices)  # As an optimizer must, for any peer.
            return tf.math.unsorted_segment_sum(total.values, positions, tf.size(distinct))

        assert np.asarray(call()).sum(dtype="float64") == count * SPARSE_ROWS * SPARSE_WIDTH
        return median_seconds(call, 7)

    return {case: sparse() if case == "sparse" else dense(DENSE[case]) for case in cases}


def on_buffers(name: str) -> Figures:
    """Each case is one buffer that is already packed, and the output is reused."""
    if name == "mpich":
        from mpi4py import MPI

        rank, count, reduce = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, MPI.COMM_WORLD.Allreduce
    elif name == "gloo":
        import torch

        torch.distributed.init_process_group("gloo")
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()

        def reduce(own: Any, total: Any) -> None:  # type: ignore[misc]
            torch.distributed.all_reduce(torch.from_numpy(total).copy_(torch.from_numpy(own)))
    else:
        rank, count = 0, 2
    figures = {}
    for case, sizes in DENSE.items():
        own, total = np.full(sum(sizes), rank + 1, "float32"), np.empty(sum(sizes), "float32")
        call = (
            functools.partial(np.add, own, own + 1, total)
            if name == "add"
            else functools.partial(reduce, own, total)
        )
        figures[case] = median_seconds(call, _repeats(sizes))
        assert (total == count * (count + 1) / 2).all()
    return figures


def limits() -> Figures:
    """How our cost grows. The peak of memory comes first, since it can only rise."""
    import tensorflow as tf

    reduce, _, count = _reducer("auto")

    def chain(sizes: list[int], rounds: int, repeats: int) -> float:
        """Seconds for tensors that are made in the graph, and then reduced in place."""

        @tf.function(autograph=False)
        def call(start: tf.Tensor) -> tf.Tensor:
            values = [tf.fill([size], start + i % 2) for i, size in enumerate(sizes)]
            for _ in range(rounds):
                values = reduce(lambda values=values: values)
            return values[0][-1]

        tiny = tf.constant(2.0**-100)
        assert call(tiny) == 2.0**-100 * count**rounds
        return median_seconds(lambda: call(tiny), repeats)

    def each(sizes: list[int], rounds: int, repeats: int) -> float:
        return (chain(sizes, 1 + rounds, repeats) - chain(sizes, 1, repeats)) / rounds

    def peak_mib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    reduce(lambda: tf.ones([1]))
    before, large = peak_mib(), tf.ones([1 << 28])
    assert reduce(lambda: large)[-1] == count
    extra = peak_mib() - before - 2048
    large = None
    return {
        "MiB beyond input and output, 1 GiB": extra,
        "µs more for a 4 KiB round in a graph": 1e6 * each([1024], 100, 200),
        "640 MiB against 64 MiB": each([10 << 24], 8, 3) / each([1 << 24], 8, 7),
        "1,610 tensors against 161": each([1024] * 1610, 4, 30) / each([1024] * 161, 4, 100),
    }


def main() -> harness.Results:
    def peers(count: int, cases: list[str]) -> dict[str, Callable[[], Figures]]:
        return {
            "tf_crossdev": lambda: harness.run(count, in_tensorflow, "auto", cases),
            "stock": lambda: harness.run(count, in_tensorflow, "stock", cases),
        }

    others = {
        "MPICH": lambda: harness.run(2, on_buffers, "mpich", mpi=True),
        "Gloo": lambda: harness.run(2, on_buffers, "gloo"),
        "one local add": lambda: harness.run(1, on_buffers, "add", of=2),
    }
    results = harness.interleaved(peers(2, [*DENSE, "sparse"]) | others)
    harness.show("All-reduce on 2 workers, µs a call", results, 1e6)
    harness.show("On 4 workers, µs a call", harness.interleaved(peers(4, list(DENSE))), 1e6)
    harness.show("Growth", harness.interleaved({"tf_crossdev": lambda: harness.run(2, limits)}))
    return results


if __name__ == "__main__":
    main()
