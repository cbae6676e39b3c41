import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_crossdev
from tests import workers
from tests.cross_device import contract
from tests.keras import parity
from tests.marks import exhaustive
from tests.workers import cpus
from tf_crossdev import AllReduce, HierarchicalAllReduce, MultiWorkerAllReduce, ReductionToOneDevice
from tf_crossdev._util._tf import PerReplica
from tf_crossdev.cross_device import algorithms
from tf_crossdev.cross_device.devices import full_name

HERE = ["/job:localhost/task:0"]
OTHERS = ["/cpu:5", "/cpu:2"]
CLASSES = {
    "one device": ReductionToOneDevice,
    "all-reduce": AllReduce,
    "hierarchical": HierarchicalAllReduce,
    "multi-worker": lambda **options: MultiWorkerAllReduce(HERE, **options),
    "collective": tf_crossdev.CollectiveAllReduce,
}
ALGORITHMS = ["auto", "ring", "halving_doubling", "sharded"]


@pytest.mark.parametrize("counts", [[1, 3, 4], exhaustive([2, 5, 6])], ids=str)
@pytest.mark.parametrize("name", CLASSES)
def test_the_contract_on_1_to_6_devices(name, counts):
    def check():
        for count in counts:
            layout = contract.Layout(CLASSES[name](), cpus(count), OTHERS)
            if count != 4:  # Tracing takes most of the time, and is alike for any count.
                layout.modes = lambda: [lambda function: function]
            contract.check_all(layout)

    with workers.ended([workers.Process(check)]) as job:
        assert workers.results(job) == [None]


@pytest.mark.parametrize("name", CLASSES)
def test_the_contract_in_a_session(name):
    config = tf.compat.v1.ConfigProto(device_count={"CPU": workers.CPUS})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        assert contract.check_all(
            contract.Layout(CLASSES[name](), cpus(3), OTHERS, session=session)
        )


@pytest.mark.parametrize("name", CLASSES)
def test_rows_are_only_concatenated_on_request(name):
    layout = contract.Layout(CLASSES[name](merge_rows=False), cpus(2), OTHERS)
    ((indices, rows),) = layout.reduce(
        "MEAN", [layout.per_replica(lambda r: contract.slices([3, r]))]
    )
    assert indices.tolist() == [3, 0, 3, 1]
    assert rows[:, 0].tolist() == [2, 0.5, 2, 1]


packings = st.fixed_dictionaries(
    {
        "num_packs": st.integers(0, 3),
        "agg_small_grads_max_bytes": st.sampled_from([0, 16]),
        "agg_small_grads_max_group": st.integers(1, 3),
    }
)
specs = st.tuples(
    st.sampled_from(["pscpu", "xring", "pscpu/pscpu"]), st.integers(1, 3), st.just(-1)
)
any_ops = st.one_of(
    *(packings.map(lambda packing, name=name: AllReduce(name, **packing)) for name in ALGORITHMS),
    st.builds(HierarchicalAllReduce, st.none() | st.integers(1, 7), st.integers(0, 2)),
    st.builds(
        lambda spec, packing: MultiWorkerAllReduce(HERE, 0, spec, **packing), specs, packings
    ),
)
kinds = st.tuples(
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(["float32", "int64", "float16"]),
)


@settings(max_examples=150)
@given(any_ops, st.integers(1, 6), st.lists(kinds, min_size=1, max_size=4))
def test_every_algorithm_agrees_with_numpy(ops, count, tensors):
    generator = np.random.default_rng(0)
    arrays = [
        (100 * generator.normal(size=[count, *shape])).astype(dtype) for shape, dtype in tensors
    ]
    layout = contract.Layout(ops, cpus(count), OTHERS)
    layout.modes = lambda: [lambda function: function]
    values = [layout.per_replica(lambda r, array=array: tf.constant(array[r])) for array in arrays]
    for result, array in zip(layout.reduce("SUM", values), arrays, strict=True):
        expected = array.astype("float64").sum(0).astype(array.dtype)
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_arguments_of_a_function_with_unknown_shapes(name):
    ops, layout = AllReduce(name), contract.Layout(None, cpus(3), OTHERS)
    value = layout.per_replica(lambda r: tf.fill([5, 2], r + 1.0))

    @tf.function(input_signature=[tf.TensorSpec([None, None])] * 3)
    def program(*parts):
        return ops.reduce("SUM", PerReplica(parts), PerReplica(parts)).values

    np.testing.assert_array_equal(program(*value.values), np.full([3, 5, 2], 6))
    with pytest.raises(tf.errors.InvalidArgumentError):
        program(tf.ones([2, 5]), *value.values[1:])


@pytest.mark.parametrize(
    ("algorithm", "additions"),
    [
        (algorithms.ring, [3] * 4),
        (algorithms.halving_doubling, [2] * 4),
        (algorithms.sharded(), [1] * 4),
        (
            algorithms.two_level([[0, 1], [2, 3]], algorithms.on_first, algorithms.ring),
            [2, 0, 2, 0],
        ),
    ],
)
def test_each_algorithm_spreads_its_additions_as_it_should(algorithm, additions):
    with tf.Graph().as_default() as graph:
        algorithm([tf.ones([8]) for _ in range(4)], cpus(4))
    devices = [op.device for op in graph.get_operations() if op.type == "AddN"]
    assert [devices.count(f"/device:CPU:{i}") for i in range(4)] == additions


def test_one_device_uses_the_given_device_and_function():
    seen = []

    def largest(tensors):
        seen.append(tf.identity(tensors[0]).device)
        return tf.reduce_max(tensors, 0)

    layout = contract.Layout(ReductionToOneDevice("cpu:4", largest), cpus(3), OTHERS)
    assert layout.ops.reduce("SUM", layout.per_replica(float), "/cpu:0") == 2
    assert seen == [full_name("/cpu:4")]


@pytest.mark.parametrize(
    "spelling",
    ["cpu:1", "/CPU:1", " /cpu:1 ", "/device:CPU:1", "device:cpu:1", "/job:localhost/device:CPU:1"],
)
def test_a_device_in_any_spelling(spelling):
    result = AllReduce().reduce("SUM", 1.0, spelling)
    assert result.device == "/job:localhost/replica:0/task:0/device:CPU:1"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: AllReduce("tree"), "'tree' is unknown.*'ring'"),
        (lambda: AllReduce("nccl"), "needs GPUs.*'sharded'"),
        (lambda: AllReduce(num_packs=-1), "num_packs"),
        (lambda: HierarchicalAllReduce(0), "group_size"),
        (lambda: tf_crossdev.choose_the_best([]), "empty"),
        (lambda: MultiWorkerAllReduce("/job:worker/task:0"), "worker_devices"),
        (lambda: MultiWorkerAllReduce(HERE, 0, "tree"), "unknown.*'pscpu', 'xring', 'pscpu/pscpu'"),
        (lambda: MultiWorkerAllReduce(HERE, 0, "nccl/xring"), "needs GPUs.*'xring'"),
        (lambda: MultiWorkerAllReduce(HERE, 0, ("xring", 0, -1)), "shards"),
        (lambda: MultiWorkerAllReduce(HERE, 0, [("xring", 1, 9)]), "end with -1"),
        (lambda: MultiWorkerAllReduce(HERE, 0, [("xring", 1, n) for n in (9, 3, -1)]), "ascend"),
    ],
)
def test_bad_settings_say_what_would_work(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize("make", [AllReduce, exhaustive(ReductionToOneDevice)])
def test_keras_under_the_stock_mirrored_strategy(make):
    from tests.keras.test_optimizers import embedding_model, repeated_ids

    def script(scope):
        keras.utils.set_random_seed(0)
        with scope():
            model = embedding_model()
            model.compile("adam", "mse")
        return parity.trained(model, *repeated_ids(8), batch_size=4)

    ops, calls = make(merge_rows=False), []
    batch_reduce = ops.batch_reduce
    ops.batch_reduce = lambda *args, **kwargs: calls.append(1) or batch_reduce(*args, **kwargs)
    strategy = tf.distribute.MirroredStrategy(cpus(2), ops)
    parity.assert_close(script(strategy.scope), script(tf.distribute.get_strategy().scope))
    assert calls


@pytest.mark.huge
@pytest.mark.parametrize("name", [*ALGORITHMS[1:], "hierarchical"])
def test_more_than_2_to_the_31_elements(name):
    def work():
        def large(replica):
            values = np.ones(2**31 + 1031, "int8")
            values[[0, -1]] = 10 + replica, 20 + replica
            return tf.constant(values)

        ops = HierarchicalAllReduce() if name == "hierarchical" else AllReduce(name)
        layout = contract.Layout(ops, cpus(2), OTHERS)
        values = [layout.per_replica(large), layout.per_replica(lambda r: np.int8([r, 5]))]
        total, small = ops.batch_reduce("SUM", [(value, "/cpu:1") for value in values])
        total = np.asarray(total)
        return total[[0, 2**31, -1]].tolist(), np.count_nonzero(total != 2), small.numpy().tolist()

    with workers.ended([workers.Process(work)]) as (process,):
        assert process.result(600) == ([21, 2, 41], 2, [1, 10])
