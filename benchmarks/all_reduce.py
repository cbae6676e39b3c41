"""All-reduce on one host: ours, stock, MPICH, Gloo through PyTorch, and one local add."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import harness, tables
from benchmarks.harness import Measure, Peer, Prepare, timed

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


def repeats(sizes: Sequence[int]) -> int:
    return 150 if sum(sizes) < 1 << 20 else 50 if sum(sizes) < 1 << 22 else 3


def reducer(name: str) -> tuple[Callable[[Any], Any], int, int]:
    """An all-reduce of a structure, this worker's rank, and the number of workers."""
    import tensorflow as tf

    import tf_crossdev

    if name == "stock":
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        strategy = tf_crossdev.MultiWorkerStrategy(engine=name)

    def reduce(make: Callable[[], Any]) -> Any:
        return strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", make()))

    return reduce, strategy.cluster_resolver.task_id or 0, strategy.num_replicas_in_sync


def in_tensorflow(name: str) -> Prepare:
    """Each call is one of a tf.function, and reads variables, whose buffers it cannot reuse."""
    import tensorflow as tf

    reduce, rank, count = reducer(name)

    def dense(sizes: list[int]) -> Measure:
        variables = [tf.Variable(tf.fill([size], rank + 1.0)) for size in sizes]
        call = tf.function(
            lambda: reduce(lambda: [v.read_value() for v in variables]), autograph=False
        )
        assert all((np.asarray(total) == count * (count + 1) / 2).all() for total in call())
        return timed(call, repeats(sizes))

    def sparse() -> Measure:
        ids = tf.Variable(np.random.default_rng(rank).zipf(1.2, SPARSE_ROWS) % SPARSE_HEIGHT)
        rows = tf.Variable(tf.ones([SPARSE_ROWS, SPARSE_WIDTH]))
        shape = tf.constant([SPARSE_HEIGHT, SPARSE_WIDTH], tf.int64)

        @tf.function(autograph=False)
        def call() -> tf.Tensor:
            total = reduce(lambda: tf.IndexedSlices(rows.read_value(), ids.read_value(), shape))
            distinct, positions = tf.unique(total.indices)  # As an optimizer must, for any peer.
            return tf.math.unsorted_segment_sum(total.values, positions, tf.size(distinct))

        assert np.asarray(call()).sum(dtype="float64") == count * SPARSE_ROWS * SPARSE_WIDTH
        return timed(call, 5)

    return lambda case: sparse() if case == "sparse" else dense(DENSE[case])


def on_buffers(name: str) -> Prepare:
    """Each case is one buffer that is already packed, and the output is reused."""
    rank, count = 0, 2
    if name == "mpich":
        from mpi4py import MPI

        rank, count, reduce = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, MPI.COMM_WORLD.Allreduce
    elif name == "gloo":
        import torch

        torch.distributed.init_process_group("gloo")
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()

        def reduce(own: Any, total: Any) -> None:  # type: ignore[misc]
            torch.distributed.all_reduce(torch.from_numpy(total).copy_(torch.from_numpy(own)))

    def prepare(case: str) -> Measure:
        own, total = (np.full(sum(DENSE[case]), rank + 1, "float32") for _ in range(2))
        call = (
            functools.partial(np.add, own, own + 1, total)
            if name == "add"
            else functools.partial(reduce, own, total)
        )
        call()
        assert (total == count * (count + 1) / 2).all()
        return timed(call, repeats(DENSE[case]))

    return prepare


def _in_tensorflow(count: int, start: Callable[..., Peer] = harness.cluster) -> dict[str, Peer]:
    return {
        "tf_crossdev": start(count, in_tensorflow, "auto"),
        "stock": start(count, in_tensorflow, "stock"),
    }


def two_workers() -> harness.Results:
    dense_only = {
        "MPICH": harness.under_mpiexec(2, on_buffers, "mpich"),
        "Gloo": harness.cluster(2, on_buffers, "gloo"),
        "one local add": harness.unconnected(1, 2, on_buffers, "add"),
        "the `tf.function` alone": harness.unconnected(2, 2, in_tensorflow, "auto"),
    }
    peers = {name: peer._replace(without=["sparse"]) for name, peer in dense_only.items()}
    results = harness.compare(_in_tensorflow(2) | peers, [*DENSE, "sparse"])
    ratios = {
        "**stock / ours**": tables.ratios(results, ["stock"], "tf_crossdev"),
        "**best of MPICH, Gloo / ours**": tables.ratios(results, ["MPICH", "Gloo"], "tf_crossdev"),
    }
    tables.show("2 workers, µs a call", results, 1e6, ratios)
    return results


def sharing_cores() -> None:
    for title, peers, cases in [
        ("2 workers, unpinned", _in_tensorflow(2, harness.by_hand), [*DENSE, "sparse"]),
        ("4 workers", _in_tensorflow(4), list(DENSE)),
    ]:
        results = harness.compare(peers, cases)
        ratios = {"**stock / ours**": tables.ratios(results, ["stock"], "tf_crossdev")}
        tables.show(f"{title}, µs a call", results, 1e6, ratios)


if __name__ == "__main__":
    two_workers()
    sharing_cores()
