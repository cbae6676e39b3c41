import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.marks import exhaustive

Aggregation = tf.VariableAggregation
ON_READ = tf.VariableSynchronization.ON_READ


@pytest.fixture(params=[(1, 1), exhaustive((2, 1)), exhaustive((3, 1)), (2, 2)], ids=str)
def layout(request):
    return request.param


def replica_id():
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def number():
    """1 on the first replica, 2 on the second, and so on."""
    return tf.cast(replica_id() + 1, tf.float32)


def local(strategy, value):
    return [np.asarray(x).tolist() for x in strategy.experimental_local_results(value)]


def own_ids(strategy):
    count = len(strategy.extended.worker_devices)
    return range(strategy.rank * count, (strategy.rank + 1) * count)


def reduces_and_gathers(strategy):
    n, here = strategy.num_replicas_in_sync, len(own_ids(strategy))
    plain = tf.constant(strategy.rank + 1.0)
    both = lambda x: [strategy.reduce(op, x, None) for op in ("SUM", "MEAN")]  # noqa: E731
    mean = (strategy.num_workers + 1) / 2
    assert both(plain) == tf.function(both)(plain) == [mean * n, mean]

    rows = strategy.experimental_distribute_values_from_function(
        lambda context: tf.fill(
            [context.replica_id_in_sync_group + 1, 2], float(context.replica_id_in_sync_group)
        )
    )
    expected = np.repeat(np.arange(n), np.arange(n) + 1)[:, None] * np.ones(2)
    np.testing.assert_array_equal(strategy.gather(rows, 0), expected)
    np.testing.assert_allclose(strategy.reduce("MEAN", rows, 0), expected.mean(0), rtol=1e-6)
    assert strategy.reduce("SUM", {"x": rows}, (0, -1)) == {"x": expected.sum()}
    copies = strategy.extended.reduce_to("SUM", plain, list(strategy.extended.worker_devices))
    assert local(strategy, copies) == [mean * n] * here


def replicas_run_collectives(strategy):
    n = strategy.num_replicas_in_sync
    total = n * (n + 1) / 2

    def step():
        context = tf.distribute.get_replica_context()
        nested = context.all_reduce("SUM", {"a": number(), "b": [replica_id()]})
        merged = context.merge_call(lambda s, x: s.reduce("MEAN", x, None), (number(),))
        joined = context.all_gather(tf.fill([1, 2], number()), 1)
        assert len(context.devices) == 1
        return tf.concat([[nested["a"], tf.cast(nested["b"][0], tf.float32), merged], joined[0]], 0)

    expected = [[total, total - n, total / n, *np.repeat(np.arange(n) + 1, 2)]] * len(
        own_ids(strategy)
    )
    assert local(strategy, strategy.run(step)) == expected
    assert local(strategy, strategy.run(tf.function(step))) == expected
    assert local(strategy, tf.function(lambda: strategy.run(step))()) == expected


def gradients_flow_through_reductions(strategy):
    n = strategy.num_replicas_in_sync

    def step():
        context, x = tf.distribute.get_replica_context(), number()[None]
        with tf.GradientTape() as tape:
            tape.watch(x)
            rows = context.all_reduce("SUM", tf.IndexedSlices(x, [-replica_id() + n]))
            loss = number() * context.all_reduce("SUM", x) + tf.reduce_sum(
                context.all_gather(x, 0) ** 2
            )
            loss += tf.reduce_sum(rows.values * tf.cast(rows.indices, tf.float32))
        return tape.gradient(loss, x)[0]

    expected = [n * (n + 1) / 2 + 2 * n * (i + 1) + n * (n - i) for i in own_ids(strategy)]
    assert local(strategy, strategy.run(step)) == expected
    assert local(strategy, tf.function(lambda: strategy.run(step))()) == expected


def variables_aggregate(strategy):
    n = strategy.num_replicas_in_sync
    expected = {
        Aggregation.SUM: n * (n + 1) / 2,
        Aggregation.MEAN: (n + 1) / 2,
        Aggregation.ONLY_FIRST_REPLICA: 1,
    }
    for aggregation, value in expected.items():
        with strategy.scope():
            mirrored = tf.Variable(10.0 + strategy.rank, aggregation=aggregation)
            on_read = tf.Variable(0.0, aggregation=aggregation, synchronization=ON_READ)

        def step(variables=(mirrored, on_read)):
            for variable in variables:
                variable.assign_add(number())

        strategy.run(step)
        tf.function(lambda step=step: strategy.run(step))()
        assert local(strategy, mirrored) == [10 + 2 * value] * len(own_ids(strategy))
        assert local(strategy, on_read) == [2 * (i + 1) for i in own_ids(strategy)]
        assert on_read.numpy() == on_read.value() == tf.function(on_read.read_value)() == 2 * value
        on_read.assign(7.0)
        assert on_read.numpy() == pytest.approx(7)
    with strategy.scope():
        unaggregated = tf.Variable(0.0, trainable=False)
        word = tf.Variable(f"worker {'!' * strategy.rank}")
    strategy.run(lambda: unaggregated.assign(number()))
    assert local(strategy, unaggregated) == [i + 1 for i in own_ids(strategy)]
    assert word.numpy() == b"worker "


def variables_can_be_made_while_tracing(strategy):
    made = []

    @tf.function
    def program(x):
        if not made:
            with strategy.scope():
                made.extend([tf.Variable(x), tf.Variable(lambda: tf.constant(strategy.rank + 3.0))])
        return made[0] + made[1]

    assert program(tf.constant(strategy.rank + 1.0)) == 4


def datasets_are_divided(strategy):
    n = strategy.num_replicas_in_sync
    whole = strategy.experimental_distribute_dataset(tf.data.Dataset.range(11).batch(5))
    batches = [strategy.gather(batch, 0).numpy().tolist() for batch in whole]
    assert batches == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]

    def own(context):
        assert (context.num_replicas_in_sync, context.input_pipeline_id) == (n, strategy.rank)
        return (
            tf.data.Dataset.range(11)
            .shard(context.num_input_pipelines, context.input_pipeline_id)
            .batch(2)
        )

    @tf.function
    def sum_of_next(iterator):
        return strategy.reduce("SUM", next(iterator), 0)

    def loop_over(source):
        total = tf.constant(0, tf.int64)
        for batch in source:
            total += strategy.reduce("SUM", batch, 0)
        return total

    for dataset in (whole, strategy.distribute_datasets_from_function(own)):
        assert tf.function(lambda dataset=dataset: loop_over(dataset))() == 55
        iterator, total = iter(dataset), 0
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                total += sum_of_next(iterator)
        assert total == 55
    assert tf.function(loop_over)(iter(whole)) == 55
    signed = tf.function(
        lambda batch: strategy.reduce("SUM", batch, 0), input_signature=[whole.element_spec]
    )
    assert [signed(batch) for batch in whole] == [10, 35, 10]
    with pytest.raises(ValueError, match="Batch it"):
        strategy.experimental_distribute_dataset(tf.data.Dataset.range(3))


def test_the_strategy_interface(layout):
    checks = [
        reduces_and_gathers,
        replicas_run_collectives,
        gradients_flow_through_reductions,
        variables_aggregate,
        variables_can_be_made_while_tracing,
        datasets_are_divided,
    ]

    def work(strategy):
        for check in checks:
            check(strategy)
        strategy.barrier()
        task = strategy.cluster_resolver.task_id
        return strategy.rank, strategy.local_rank, task, strategy.is_chief, strategy.engine

    engine = "shm" if layout[0] > 1 else "local"
    assert workers.run_strategy(work, *layout) == [
        (r, r, r, r == 0, engine) for r in range(layout[0])
    ]


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_reductions_keep_their_order_in_nested_functions_and_conds(count):
    def work(strategy):
        with strategy.scope():
            variables = [tf.Variable(10.0**i) for i in range(3)]
        busy = tf.ones([400, 400] if strategy.rank == 0 else [1, 1])

        def reduced(i, extra=0.0):
            return tf.distribute.get_replica_context().all_reduce(
                "SUM", variables[i] * number() + extra
            )

        slow = tf.function(lambda: reduced(0, 0 * tf.reduce_sum(busy @ busy @ busy)))
        quick = tf.function(lambda: reduced(1))

        def step(yes):
            with tf.GradientTape() as tape:
                sums = [slow(), quick(), tf.cond(yes, lambda: reduced(2), lambda: 0.0)]
                loss = sums[0] + 2 * sums[1] + 3 * sums[2]
            return sums + tape.gradient(loss, variables)

        program = tf.function(lambda yes: strategy.run(step, (yes,)))
        runs = [[float(x) for x in program(tf.constant(True))] for _ in range(20)]

        # The same from one level further out, where TensorFlow orders no gradient ops itself.
        both = tf.function(lambda: [slow(), quick(), reduced(2)])

        def eager_step():
            with tf.GradientTape() as tape:
                sums = both()
                loss = sums[0] + 2 * sums[1] + 3 * sums[2]
            return [float(x) for x in sums + tape.gradient(loss, variables)]

        return runs + [strategy.run(eager_step) for _ in range(20)]

    total = count * (count + 1) / 2
    for rank, runs in enumerate(workers.run_strategy(work, count)):
        gradients = [k * count * (rank + 1) for k in (1, 2, 3)]
        assert runs == [[total, 10 * total, 100 * total, *gradients]] * 40


def test_gradients_flow_through_reductions_in_loops_and_in_functions_in_conds():
    def work(strategy):
        def reduced(x):
            return tf.distribute.get_replica_context().all_reduce("SUM", x)

        def step(yes):
            x = number()
            with tf.GradientTape() as tape:
                tape.watch(x)
                _, y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, reduced(y)), (0, x))
                y = tf.cond(yes, lambda: tf.function(reduced)(y), lambda: y)
            return y, tape.gradient(y, x)

        return [
            float(x) for x in tf.function(lambda yes: strategy.run(step, (yes,)))(tf.constant(True))
        ]

    assert workers.run_strategy(work, 2) == [[12, 8]] * 2


def test_a_checkpoint_of_three_workers_restores_on_any_number(tmp_path):
    def variables():
        count = tf.Variable(0, tf.int32, aggregation=Aggregation.SUM, synchronization=ON_READ)
        return {"weight": tf.Variable([0.0, 0.0]), "count": count}

    def save(strategy):
        with strategy.scope():
            state = variables()
        state["weight"].assign([1, 2])
        strategy.run(lambda: state["count"].assign_add(replica_id() ** 2))
        tf.train.Checkpoint(**state).write(str(tmp_path / str(strategy.rank)))

    def restore(strategy):
        with strategy.scope():
            checkpoint = tf.train.Checkpoint(count=variables()["count"])
            status = checkpoint.read(str(tmp_path / "0"))
            checkpoint.weight = variables()["weight"]  # Restored when it appears.
        status.assert_consumed()
        return checkpoint.weight.numpy().tolist(), checkpoint.count.numpy()

    workers.run_strategy(save, 3)
    assert workers.run_strategy(restore, 2, 2) == [([1, 2], 5)] * 2
    assert restore(tf.distribute.get_strategy()) == ([1, 2], 5)


@pytest.mark.parametrize("make", [tf_crossdev.AllReduce, tf.distribute.ReductionToOneDevice])
def test_the_given_ops_reduce_within_each_worker(make):
    def work(_):
        ops, calls = make(), []
        name = "_sum_dense" if hasattr(ops, "_sum_dense") else "batch_reduce"
        method = getattr(ops, name)
        setattr(ops, name, lambda *args: calls.append(1) or method(*args))
        strategy = tf_crossdev.MultiWorkerStrategy(devices=workers.cpus(3), cross_device_ops=ops)
        return float(strategy.reduce("SUM", strategy.run(number), None)), calls

    assert workers.run(work, 2) == [(21, [1])] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "nccl"},
        {"timeout": 0},
        {"timeout": "5"},
        {"merge_rows": "yes"},
        {"sync_batch_norm": "yes"},
        {"devices": []},
        {"devices": ["/cpu:0", "cpu:0"]},
        {"cross_device_ops": "ring"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tf_crossdev.MultiWorkerStrategy(**options)
