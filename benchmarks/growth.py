"""What a collective costs by itself, and how its time and memory grow."""

import resource

from benchmarks import all_reduce, harness, tables
from benchmarks.harness import Measure, Prepare, timed

_CASES = (
    "MiB beyond input and output, 1 GiB",  # First, since the peak of memory can only rise.
    "µs for 4 KiB inside a graph",
    "640 MiB / 64 MiB",
    "1,610 tensors / 161",
)


def growth() -> Prepare:
    import tensorflow as tf

    reduce, _, count = all_reduce.reducer("auto")

    def chain(sizes: list[int], length: int, repeats: int) -> Measure:
        """Of tensors that are made in the graph, and then reduced in place."""

        @tf.function(autograph=False)
        def call(start: tf.Tensor) -> tf.Tensor:
            values = [tf.fill([size], start * (i + 1)) for i, size in enumerate(sizes)]
            for _ in range(length):
                values = reduce(lambda values=values: values)
            return values[0][-1]

        tiny = tf.constant(2.0**-100)
        assert call(tiny) == 2.0**-100 * count**length
        return timed(lambda: call(tiny), repeats)

    def one_collective(sizes: list[int], length: int, repeats: int) -> Measure:
        many, one = chain(sizes, 1 + length, repeats), chain(sizes, 1, repeats)
        return lambda: (many() - one()) / length

    def memory() -> Measure:
        def peak_mib() -> float:
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        reduce(lambda: tf.ones([1]))
        before, large = peak_mib(), tf.ones([1 << 28])
        assert reduce(lambda: large)[-1] == count
        extra = peak_mib() - before - 2048
        return lambda: extra

    def latency() -> Measure:
        seconds = one_collective([1024], 100, 100)
        return lambda: 1e6 * seconds()

    def ratio(above: Measure, below: Measure) -> Measure:
        return lambda: above() / below()

    makers = [
        memory,
        latency,
        lambda: ratio(one_collective([10 << 24], 8, 1), one_collective([1 << 24], 8, 5)),
        lambda: ratio(one_collective([1024] * 1610, 4, 20), one_collective([1024] * 161, 4, 50)),
    ]
    return lambda case: makers[_CASES.index(case)]()


def main() -> None:
    tables.show("2 workers", harness.compare({"tf_crossdev": harness.cluster(2, growth)}, _CASES))


if __name__ == "__main__":
    main()
