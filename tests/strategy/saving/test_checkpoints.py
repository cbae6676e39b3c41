"""A custom training loop that saves its variables and its position in the data."""

import os

import keras
import pytest
import tensorflow as tf

from tests import workers
from tests.marks import exhaustive


def loop(strategy, folder, stop, seed=0):
    """Three passes of 4 steps. Returns the batches that it has trained on, and their total."""
    tf.random.set_seed(seed)
    dataset = tf.data.Dataset.range(22).map(lambda x: x * x).shuffle(22).batch(6)
    batches = strategy.experimental_distribute_dataset(dataset)
    with strategy.scope():
        steps, total = tf.Variable(0), keras.metrics.Sum()
    checkpoint = tf.train.Checkpoint(
        steps=steps, total=total.variables[0].value, iterator=iter(batches)
    )
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    manager.restore_or_initialize()

    @tf.function
    def step(iterator):
        batch = next(iterator)
        strategy.run(total.update_state, [batch])
        return strategy.gather(batch, 0)

    seen = []
    while steps < stop:
        try:
            seen.append(step(checkpoint.iterator).numpy().tolist())
        except tf.errors.OutOfRangeError:
            checkpoint.iterator = iter(batches)
        else:
            steps.assign_add(1)
            assert manager.save() == manager.latest_checkpoint == f"{folder}/ckpt-{int(steps)}"
    return seen, float(total.result())


@pytest.mark.parametrize("seed, last", [exhaustive(0, 2), (None, 2), exhaustive(0, 3)])
def test_a_custom_loop_resumes_on_any_number_of_workers(seed, last, tmp_path):
    seen = []
    for count, stop in [(2, 2), (1, 9), (last, 12)]:
        own, total = workers.run_strategy(lambda s, n=stop: loop(s, tmp_path, n, seed), count)[0]
        seen += own
    squares = [i * i for i in range(22)]
    assert [sorted(sum(seen[i : i + 4], [])) for i in (0, 4, 8)] == [squares] * 3  # noqa: RUF017
    assert total == 3 * sum(squares)
    if seed is not None:
        tf.random.set_seed(seed)
        plain = tf.data.Dataset.from_tensor_slices(squares).shuffle(22).batch(6)
        assert seen == [batch.numpy().tolist() for _ in range(3) for batch in plain]
    kept = [f"ckpt-{i}.{x}" for i in (11, 12) for x in ("data-00000-of-00001", "index")]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", *kept]


def test_restoring_takes_an_iterator_back_and_the_chief_may_save_alone(tmp_path):
    def work(strategy):
        dataset = tf.data.Dataset.range(12).shuffle(12).repeat().batch(4)
        iterator = iter(strategy.experimental_distribute_dataset(dataset))
        take = tf.function(lambda: strategy.gather(next(iterator), 0))
        checkpoint = tf.train.Checkpoint(iterator=iterator)
        next(iterator)
        if strategy.is_chief:
            tf.train.CheckpointManager(checkpoint, tmp_path, 1).save()
        first = [take().numpy().tolist() for _ in range(5)]
        checkpoint.restore(tf.train.latest_checkpoint(tmp_path))
        return first, [take().numpy().tolist() for _ in range(5)]

    for first, again in workers.run_strategy(work, 2):
        assert first == again


def test_an_iterator_resumes_although_the_script_has_looked_at_its_dataset(tmp_path):
    def peeked():
        tf.random.set_seed(0)
        dataset = tf.data.Dataset.range(12).shuffle(12, seed=1).batch(4)
        next(iter(dataset))
        return dataset

    def work(strategy):
        first, second = (iter(strategy.experimental_distribute_dataset(peeked())) for _ in "12")
        next(first)
        tf.train.Checkpoint(iterator=first).write(str(tmp_path / "place"))
        tf.train.Checkpoint(iterator=second).read(str(tmp_path / "place"))
        return [strategy.gather(batch, 0).numpy().tolist() for batch in second]

    expected = [batch.tolist() for batch in peeked().as_numpy_iterator()][1:]
    assert workers.run_strategy(work, 2) == [expected] * 2
