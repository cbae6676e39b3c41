"""After a failure in a step, the survivors hold the state of a whole step, and may save it."""

import os
import random
import signal
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.elastic import jobs
from tests.keras.parity import assert_close, data, network
from tests.marks import exhaustive


class Counting(keras.Model):
    """Each step adds exactly 1 to every weight and every slot. Its update takes most of a step."""

    def __init__(self):
        super().__init__()
        shapes = [(1024, 1024), (1024, 1024), (7, 3), (4096, 64)]
        self.own = [self.add_weight(shape, "zeros") for shape in shapes]
        self.built = True

    def train_step(self, x):
        with tf.GradientTape() as tape:
            factored = tf.reduce_sum(x @ self.own[0]) / 2
            summed = tf.reduce_mean(
                x[:, 0] * (tf.reduce_sum(self.own[1]) + tf.reduce_sum(self.own[2]))
            )
            loss = -(factored + summed + tf.reduce_sum(tf.gather(self.own[3], tf.range(4096))))
        self.optimizer.apply(tape.gradient(loss, self.own), self.own)
        return {}


class Adding(keras.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.slots = [self.add_variable_from_reference(x, "slot") for x in variables]

    def update_step(self, gradient, variable, _):
        slot, ones = self.slots[self._get_variable_index(variable)], -tf.convert_to_tensor(gradient)
        for _ in range(9):
            ones = tf.sqrt(ones)
        self.assign_add(variable, ones)
        self.assign_add(slot, ones)


def survivors_steps(number, seed, folder):
    """Sends worker 1 that signal at a random instant. Returns the values that the chief saves."""

    def work(strategy):
        def start():
            strategy.extended.process_group.set_timeout(0.5)
            (folder / f"started {seed}").touch()

        with strategy.scope():
            model = Counting()
            model.compile(Adding(1.0))
        batches = tf.data.Dataset.from_tensors(tf.ones([2, 1024])).repeat()
        more = [jobs.at("on_train_batch_end", 2, start)]
        _, message = workers.error_of(
            model.fit, batches, steps_per_epoch=10**6, verbose=0, callbacks=more
        )
        model.save_weights(folder / "a.weights.h5")
        model.load_weights(folder / "a.weights.h5")
        state = [*model.own, *model.optimizer.slots, model.optimizer.iterations]
        return {float(x) for own in state for x in np.unique(own.numpy())}, message

    with workers.started(workers.with_strategy(work, 1, {}), 2) as (chief, victim):
        workers.wait_for((folder / f"started {seed}").exists)
        time.sleep(random.Random(seed).uniform(0.01, 0.05))
        os.kill(victim.pid, number)
        return chief.result()


@pytest.mark.parametrize(
    ("number", "seeds"),
    [(signal.SIGKILL, 2), exhaustive(signal.SIGKILL, 12), exhaustive(signal.SIGSTOP, 6)],
    ids=str,
)
def test_the_survivor_finishes_the_update_of_a_worker_that_is_lost_in_it(number, seeds, tmp_path):
    for seed in range(seeds):
        values, message = survivors_steps(number, seed, tmp_path)
        print(message.partition(";")[0])
        assert len(values) == 1 and min(values) >= 2 and "worker 1" in message


@pytest.mark.parametrize("how", ["death", exhaustive("Ctrl-C")])
def test_what_a_step_has_written_before_its_last_collective_is_undone(how, tmp_path):
    def script(strategy):
        keras.utils.set_random_seed(0)
        with jobs.scope_of(strategy)():
            model = network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
            optimizer, calls, chief = keras.optimizers.SGD(0.1, 0.9), [], tmp_path / "chief"
        if strategy and strategy.is_chief:
            chief.write_text(str(os.getpid()))

        def disturb(y):
            calls.append(1)
            if strategy and strategy.rank and len(calls) == 6 and how == "death":
                jobs.die()
            if strategy and strategy.rank and len(calls) == 6:
                time.sleep(0.5)
                os.kill(int(chief.read_text()), signal.SIGINT)
                time.sleep(5)
            return y

        def step(x, y):
            for _ in range(2):
                y = tf.ensure_shape(tf.numpy_function(disturb, [y + model(x)], tf.float32), y.shape)
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
                optimizer.apply(
                    tape.gradient(loss, model.trainable_weights), model.trainable_weights
                )

        run = strategy.function(step) if strategy else tf.function(step)
        for _ in range(2):
            run(*data(6))
        if strategy:
            kind, _ = workers.error_of(run, *data(6))
            assert kind == ("WorkerLostError" if how == "death" else "KeyboardInterrupt")
            model.save_weights(tmp_path / "a.weights.h5")
        return [x.numpy() for x in (*model.variables, *optimizer.variables)]

    with workers.started(workers.with_strategy(script, 1, {}), 2) as processes:
        expected = jobs.in_one_process(script)
        assert_close(processes[0].result(), expected)


def test_two_independent_updates_share_one_collective_and_need_no_copy():
    def work(strategy):
        with strategy.scope():
            model = network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
            optimizers = keras.optimizers.Adam(global_clipnorm=1), keras.optimizers.SGD()

        @strategy.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
            pairs = list(
                zip(
                    tape.gradient(loss, model.trainable_weights),
                    model.trainable_weights,
                    strict=True,
                )
            )
            optimizers[0].apply_gradients(pairs[:2])
            optimizers[1].apply_gradients(pairs[2:])

        step(*data(6))
        ((compiled,),) = (x._compiled.values() for x in step._steps.values())
        kinds = [op.type for op in compiled.function.trace.graph.get_operations()]
        return kinds.count("CrossDevShmUpdate"), compiled.writes.early

    assert workers.run_strategy(work, 2) == [(1, [])] * 2


def test_between_hosts_the_update_follows_every_collective(hosts):
    def spread(_, y):
        """Needs all-reduces after that of the gradients."""
        for _ in range(3):
            y = tf.abs(y - tf.reduce_mean(y))
        return y

    def work(strategy):
        model = network()
        model.compile("sgd", "mse", metrics=[spread])
        model.fit(*data(8), verbose=0)
        (program,) = model.train_function.step._compiled.values()
        ops = program.function.trace.graph.get_operations()
        (update,) = (op for op in ops if op.type == "CrossDevShmUpdate")
        before, open_ops = set(), [update]
        while open_ops:
            before.add(op := open_ops.pop())
            open_ops += {*(x.op for x in op.inputs), *op.control_inputs} - before
        return [op in before for op in ops if "CrossDev" in op.type]

    precede = hosts.run(workers.with_strategy(work, 1, {}), [0, 1])[0]
    assert len(precede) > 3 and all(precede)
