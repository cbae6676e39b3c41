"""What every kind of loop reports when one worker's input fails or is stuck."""

import keras
import pytest
import tensorflow as tf

from tests import workers
from tests.data.divided.test_pipelines import passes, put_together
from tests.data.tf_data.test_mismatches import compiled
from tests.keras.parity import data, trained

Dataset = tf.data.Dataset


def batches_then(action, rank):
    """Returns two batches. Between them, worker 1 calls `action`."""

    def generate():
        yield data(3)
        if rank == 1:
            action()
        yield data(3)

    spec = Dataset.from_tensors(data(3)).element_spec
    return Dataset.from_generator(generate, output_signature=spec)


def test_an_error_in_one_workers_input_is_raised_on_all_with_its_rank():
    def fail():
        raise ValueError("a bad example")

    def work(strategy):
        dataset, model = batches_then(fail, strategy.rank), compiled(strategy.scope)
        global_batches = strategy.experimental_distribute_dataset(dataset)
        per_worker = strategy.distribute_datasets_from_function(lambda _: dataset)
        return [
            workers.error_of(loop, distributed)
            for loop in (list, lambda x: trained(model, x))
            for distributed in (global_batches, per_worker)
        ]

    for errors in workers.run_strategy(work, 2):
        for kind, message in errors:
            assert kind == "InvalidArgumentError" and "a bad example" in message
            assert "worker 1 could not read its input" in message


@pytest.mark.parametrize("loop", ["fit", "the user's"])
def test_a_worker_that_is_stuck_in_its_input_is_reported_so(loop, tmp_path):
    released = tmp_path / "released"

    def work(strategy):
        def shorten_timeout(*_, **__):
            strategy.extended.comm.set_timeout(0.5)

        dataset = batches_then(lambda: workers.wait_for(released.exists), strategy.rank)
        try:
            if loop == "fit":
                hook = keras.callbacks.LambdaCallback(on_train_batch_end=shorten_timeout)
                model = compiled(strategy.scope)
                return workers.error_of(trained, model, dataset, callbacks=[hook])
            batches = strategy.experimental_distribute_dataset(dataset)
            return workers.error_of(list, map(shorten_timeout, batches))
        finally:
            released.touch()

    kind, message = workers.run_strategy(work, 2)[0]
    assert kind == "WorkerTimeoutError" and "worker 1" in message
    assert "next input batch" in " ".join(message.split())


def test_one_worker_may_read_eagerly_while_another_reads_in_a_function():
    dataset = lambda: Dataset.range(7).batch(3)  # noqa: E731

    def work(strategy):
        return passes(strategy.experimental_distribute_dataset(dataset()), 1, strategy.rank == 1)

    assert put_together(workers.run_strategy(work, 2)) == passes(dataset(), 1)
