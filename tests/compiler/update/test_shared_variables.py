"""Large weights and their state lie once on a host, and still behave as each worker's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, data, trained
from tests.marks import exhaustive


def wide(scope, optimizer=None, **options):
    with scope():
        layers = [keras.layers.Dense(130, "tanh", **options), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([131]), *layers])
        model.compile(optimizer or keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def place_of(variable):
    """The file and the offset behind a variable's buffer, and its address."""
    address = np.asarray(variable.value.values[0].value()).ctypes.data
    with open("/proc/self/maps") as maps:
        for span, flags, offset, _, inode, *_ in map(str.split, maps):
            begin, end = (int(x, 16) for x in span.split("-"))
            if begin <= address < end:
                return flags.endswith("s") and (inode, int(offset, 16) + address - begin), address


def test_the_workers_weights_and_state_are_the_same_memory_and_are_updated_in_place():
    def work(strategy):
        model, places = wide(strategy.scope), []

        def note(*_, **__):
            places.append(
                [place_of(x) for x in [model.weights[0], *model.optimizer.variables[2:4]]]
            )

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
        trained(model, *data(8, 131), batch_size=4, callbacks=callbacks)
        assert all(x == places[0] for x in places)
        return [place for place, _ in places[0]]

    first, second = workers.run_strategy(work, 2)
    assert first == second and len(set(filter(None, first))) == 3


def test_what_one_worker_writes_reaches_no_other_and_is_named_by_the_next_update():
    def work(strategy):
        model = wide(strategy.scope)
        model.train_on_batch(*data(4, 131))
        kernel, differences = model.weights[0].value, []
        for write in (
            lambda: kernel.assign_add(tf.ones(kernel.shape)),
            lambda: kernel[3, 4].assign(9.0),
            lambda: kernel.scatter_add(tf.IndexedSlices(tf.ones([1, 130]), [129])),
            tf.function(lambda: kernel.assign(kernel * 2), jit_compile=True),
        ):
            before = kernel.numpy()
            if strategy.rank == 1:
                write()
            strategy.barrier()
            differences.append(bool((kernel.numpy() != before).any()))
            if len(differences) < 4:
                kernel.assign(before)
                model.train_on_batch(*data(4, 131))
        return differences, workers.error_of(model.train_on_batch, *data(4, 131))

    for rank, (differences, (kind, message)) in enumerate(workers.run_strategy(work, 2)):
        assert differences == [rank == 1] * 4
        assert kind == "MismatchError" and "different values of" in message and "kernel" in message


def old_values_and_assignments(scope):
    model, kept = wide(scope), []
    with scope():
        target = keras.Variable(np.zeros([131, 130], "float32"), trainable=False)
    size = tf.function(lambda: tf.norm(model.weights[0].value))

    def interfere(batch, logs):
        kernel, momentum = model.weights[0], model.optimizer.variables[2]
        kept.append([target.numpy(), size(), tf.gather(kernel.value, [batch])])
        if batch in (0, 1):
            kept.append([kernel.value.read_value(), momentum.value.read_value()])
        if batch == 2:
            target.assign(kernel.value)  # TensorFlow lets both share a buffer.
        if batch == 3:
            kernel.assign(kernel * 0.5)
            momentum.assign_add(momentum)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=interfere)]
    result = trained(model, *data(24, 131), batch_size=4, epochs=1, callbacks=callbacks)
    return result, tf.nest.map_structure(np.array, kept)


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_old_values_stay_as_they_were_and_assignments_count(count):
    assert_equals_one_process(old_values_and_assignments, (count, 1))


def old_value_within_a_step(scope):
    class Reporting(keras.Sequential):
        def train_step(self, batch):
            old = self.weights[0].value.read_value()
            logs = super().train_step(batch)
            return {**logs, "change": tf.norm(self.weights[0].value - old)}

    with scope():
        model = Reporting(wide(scope, kernel_constraint="max_norm").layers)
        model.compile("sgd", "mse")
    return trained(model, *data(8, 131), batch_size=4)


def test_a_step_may_compare_a_weight_before_and_after_its_update_and_constrain_it():
    assert min(assert_equals_one_process(old_value_within_a_step, (2, 1))["history"]["change"]) > 0
