"""What all five ops classes must do.

A `Layout` says where the replicas are. With several workers, each runs the same checks.
"""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf

from tf_crossdev._util._tf import Mirrored, PerReplica


@dataclasses.dataclass
class Layout:
    ops: tf.distribute.CrossDeviceOps
    devices: list
    others: list  # Destinations that need not be among `devices`.
    rank: int = 0
    num_workers: int = 1
    session: object = None  # If the checks run in its graph.

    @property
    def replicas(self):
        return len(self.devices) * self.num_workers

    def per_replica(self, make):
        """`make(replica)` on each of this worker's devices."""
        parts = []
        for i, device in enumerate(self.devices):
            with tf.device(device):
                part = make(self.rank * len(self.devices) + i)
                parts.append(tf.nest.map_structure(_placed, part, expand_composites=True))
        return PerReplica(parts)

    def evaluate(self, function):
        """The results, as lists of (device, NumPy value) by destination."""
        result = function()
        devices, arrays = result if isinstance(result, Described) else describe(result)
        if self.session:
            values = self.session.run(arrays)
        else:
            values = tf.nest.map_structure(lambda x: x.numpy(), arrays)
        return [list(zip(*pair, strict=True)) for pair in zip(devices, values, strict=True)]

    def modes(self):
        return [lambda f: f] if self.session else [lambda f: f, traced]

    def reduce(self, op, values):
        """NumPy results of the first device, the same in every mode."""
        results = [
            self.evaluate(
                mode(lambda: self.ops.batch_reduce(op, [(x, self.devices) for x in values]))
            )
            for mode in self.modes()
        ]
        firsts = [copies[0][1] for copies in results[0]]
        for result in results:
            for copies, first in zip(result, firsts, strict=True):
                assert_on(copies, self.devices)
                for _, value in copies:
                    np.testing.assert_equal(value, first)
        return firsts


Described = collections.namedtuple("Described", ["devices", "arrays"])


def describe(results):
    copies = [list(x.values) if isinstance(x, Mirrored) else [x] for x in results]
    for copy in itertools.chain(*copies):
        if isinstance(copy, tf.IndexedSlices):
            assert copy.indices.device == copy.values.device
    devices = [[copy.device for copy in own] for own in copies]
    return Described(devices, [[_arrays(copy) for copy in own] for own in copies])


def traced(function):
    """Looks at the results inside, since a tf.function returns one copy, on its own device."""

    def call(*args):
        devices = []

        def body(*args):
            devices[:], arrays = describe(function(*args))
            return arrays

        return Described(devices, tf.function(body, autograph=False)(*args))

    return call


def _placed(tensor):
    return None if tensor is None else tf.identity(tensor)


def _arrays(value):
    return (value.indices, value.values) if isinstance(value, tf.IndexedSlices) else value


def assert_on(copies, devices):
    assert len(copies) == len(devices)
    for (actual, _), wanted in zip(copies, devices, strict=True):
        actual, wanted = tf.DeviceSpec.from_string(actual), tf.DeviceSpec.from_string(wanted)
        assert actual.make_merged_spec(wanted) == actual


def slices(indices, scale=1.0, height=10, dtype=tf.int32):
    rows = np.float32([[scale * (index % 7 + 1), -scale] for index in indices]).reshape(-1, 2)
    shape = None if height is None else tf.constant([height, 2], tf.int64)
    return tf.IndexedSlices(tf.constant(rows), tf.constant(indices, dtype), shape)


def summed_rows(parts):
    """The oracle for `slices(indices, scale)` of each (indices, scale)."""
    rows = {}
    for indices, scale in parts:
        for index in indices:
            rows[index] = rows.get(index, 0) + np.float32([scale * (index % 7 + 1), -scale])
    return sorted(rows), np.reshape([rows[index] for index in sorted(rows)], (-1, 2))


def every_kind_of_destination(s):
    def on(devices, make):
        parts = []
        for device in devices:
            with tf.device(device):
                parts.append(make())
        return parts

    one = lambda: tf.identity(1.0)  # noqa: E731
    destinations = [
        (Mirrored(on(s.devices, one)), s.devices),
        (Mirrored(on(s.others, one)), s.others),
        (PerReplica(on(s.others, one)), s.others),
        (on(s.others[:1], lambda: tf.Variable(1.0))[0], s.others[:1]),
        (on(s.others[-1:], one)[0], s.others[-1:]),
        (s.others[0], s.others[:1]),
        (s.others, s.others),
        (tuple(s.devices), s.devices),
    ]
    value = s.per_replica(float)
    total = s.replicas * (s.replicas - 1) / 2
    pairs = list(itertools.product(destinations, repeat=2))
    operations = {
        tf.distribute.ReduceOp.SUM: total,
        tf.VariableAggregation.MEAN: total / s.replicas,
    }
    for (op, expected), mode in itertools.product(operations.items(), s.modes()):
        # Tracing is slow, so a trace takes every pair in one batch.
        batches = (
            pairs if mode is not traced and not s.session else [list(itertools.chain(*pairs))[::5]]
        )

        def program(op=op, batches=batches):
            results = [s.ops.reduce(op, value, to) for to, _ in destinations]
            for batch in batches:
                results += s.ops.batch_reduce(op, [(value, to) for to, _ in batch])
            return results

        wanted = [*destinations, *itertools.chain(*batches)]
        for copies, (_, devices) in zip(s.evaluate(mode(program)), wanted, strict=True):
            assert_on(copies, devices)
            assert [number for _, number in copies] == [expected] * len(devices)

    copied = s.evaluate(
        lambda: [s.ops.broadcast(tf.constant(7.0 + s.rank), to) for to, _ in destinations]
    )
    for copies, (_, devices) in zip(copied, destinations, strict=True):
        assert_on(copies, devices)
        assert [number for _, number in copies] == [7 + s.rank] * len(devices)


def bad_arguments_are_named(s):
    value = s.per_replica(float)
    refusals = [(None, "None"), ([], "empty"), ("", "not a device"), ("/gpu:x", "not the name")]
    if not s.session:
        refusals.append(("/cpu:77", "'/cpu:77' does not exist"))
    for destinations, words in refusals:
        with pytest.raises(ValueError, match=words):
            s.ops.reduce("SUM", value, destinations)
        with pytest.raises(ValueError, match=words):
            s.ops.broadcast(tf.constant(1.0), destinations)
    for op in ("MAX", tf.VariableAggregation.NONE, None):
        with pytest.raises(ValueError, match="SUM or MEAN"):
            s.ops.reduce(op, value, s.devices)
    if len(s.devices) > 1:
        with pytest.raises(ValueError, match=r"float32\(2, 3\), float32\(3, 2\)"):
            s.ops.reduce("SUM", PerReplica([tf.ones([2, 3]), tf.ones([3, 2])]), s.devices)
    assert s.ops.batch_reduce("SUM", []) == []


def a_mixed_batch_keeps_shapes_dtypes_and_order(s):
    n = s.replicas
    makers = [
        lambda r: np.float32(r),
        lambda r: np.zeros([0, 3], "float32"),
        lambda r: np.arange(6, dtype="int32").reshape(2, 3) * r,
        lambda r: np.int64(2**53 + 1 if r == 0 else 2),
        lambda r: np.float64([r, 0.5]),
        lambda r: np.complex64([r * 1j]),
        lambda r: np.arange(11, dtype="float32") + r,
    ]
    values = [s.per_replica(lambda r, make=make: tf.constant(make(r))) for make in makers]
    values.insert(2, s.per_replica(lambda r: slices([r])))
    results = s.reduce(" sum ", values)
    np.testing.assert_equal(results.pop(2), summed_rows(([r], 1) for r in range(n)))
    for result, make in zip(results, makers, strict=True):
        np.testing.assert_array_equal(result, sum(map(make, range(1, n)), make(0)), strict=True)

    half, count = s.reduce("MEAN", [s.per_replica(lambda _: np.float16(60000)), s.per_replica(int)])
    np.testing.assert_array_equal(half, np.float16(60000), strict=True)
    assert count == (n - 1) / 2


def sparse_values_of_every_density(s):
    n = s.replicas
    tables = [
        (lambda r: [[5, 1, 5, 3], [3, 9], []][r % 3], {}),
        (lambda r: [], {}),
        (lambda r: list(range(r % 2, 10, 2)), {"dtype": tf.int64}),
        (lambda r: list(range(9, -1, -1)), {}),
        (lambda r: [r, 0], {"height": None}),
        (lambda r: [3] if r % 2 else [2**31 + 5], {"height": 2**32, "dtype": tf.int64}),
    ]
    values = [s.per_replica(lambda r, t=t: slices(t[0](r), r + 1.0, **t[1])) for t in tables]
    for op, divisor in (("SUM", 1), ("MEAN", n)):
        for (indices, rows), (indices_of, options) in zip(
            s.reduce(op, values), tables, strict=True
        ):
            touched, sums = summed_rows((indices_of(r), r + 1.0) for r in range(n))
            assert indices.tolist() == touched
            assert indices.dtype == options.get("dtype", tf.int32).as_numpy_dtype
            np.testing.assert_allclose(rows, sums / divisor, rtol=1e-6)


def dense_and_sparse_replicas_add_up(s):
    def mixed(dense_replica):
        return s.per_replica(lambda r: tf.ones([10, 2]) if r == dense_replica else slices([r, 4]))

    last = s.replicas - 1
    for values in ([mixed(0)], [mixed(last), mixed(0), s.per_replica(lambda r: slices([r]))]):
        results = s.reduce("SUM", values)
        for result, dense_replica in zip(
            results, [0] if len(values) == 1 else [last, 0], strict=False
        ):
            expected = np.ones([10, 2])
            touched, sums = summed_rows(
                ([r, 4], 1) for r in range(s.replicas) if r != dense_replica
            )
            expected[touched] += sums
            if isinstance(result, tuple):
                assert result[0].tolist() == list(range(10))
                result = result[1]
            np.testing.assert_array_equal(result, expected)


def gathers_along_any_axis(s):
    def part(r):
        return np.full([2, r % 3], r, "int32")

    value = s.per_replica(lambda r: tf.constant(part(r)))
    for mode in s.modes():
        (copies,) = s.evaluate(mode(lambda: [s.ops.gather(value, s.others, axis=-1)]))
        assert_on(copies, s.others)
        for _, joined in copies:
            np.testing.assert_array_equal(joined, np.hstack([part(r) for r in range(s.replicas)]))


def an_unwrapped_tensor_is_one_replica(s):
    n = s.num_workers
    with tf.device(s.devices[0]):
        value = tf.identity(s.rank + 1.0)
    for mode in s.modes():
        program = mode(lambda x: [s.ops.reduce(op, x, s.others) for op in ("SUM", "MEAN")])
        total, mean = s.evaluate(lambda program=program: program(value))
        assert_on(total, s.others)
        assert (total[0][1], mean[0][1]) == (n * (n + 1) / 2, (n + 1) / 2)


def gradients_flow_back_to_every_replica(s):
    value = s.per_replica(lambda r: tf.constant([r + 1.0]))

    def program():
        with tf.GradientTape() as tape:
            tape.watch(value.values)
            total = s.ops.reduce("MEAN", value, s.devices[0])
            joined = s.ops.gather(value, s.devices[0], 0)
            loss = tf.reduce_sum(3 * s.replicas * total) + tf.reduce_sum(joined * joined)
        return tape.gradient(loss, list(value.values))

    for mode in s.modes():
        for i, ((_, gradient),) in enumerate(s.evaluate(mode(program))):
            replica = s.rank * len(s.devices) + i
            np.testing.assert_allclose(gradient, s.num_workers * (3 + 2 * (replica + 1)), rtol=1e-6)


CHECKS = [
    every_kind_of_destination,
    bad_arguments_are_named,
    a_mixed_batch_keeps_shapes_dtypes_and_order,
    sparse_values_of_every_density,
    dense_and_sparse_replicas_add_up,
    gathers_along_any_axis,
    an_unwrapped_tensor_is_one_replica,
    gradients_flow_back_to_every_replica,
]


def check_all(layout):
    for check in CHECKS:
        check(layout)
    return len(CHECKS)
