"""Workers join and leave a running fit, which still ends as that of one process."""

import collections
import json
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.elastic import jobs
from tests.keras.elastic.jobs import at, callbacks, fitted, model_under, scope_of, work_for
from tests.keras.parity import assert_close, assert_identical, data, network
from tests.marks import exhaustive
from tf_crossdev.cluster.elastic import tickets


class Counting(callbacks.Callback):
    """Has a state of its own, on which the weights depend."""

    def __init__(self):
        super().__init__()
        self.epochs, self.seen = tf.Variable(0.0), collections.deque(maxlen=2)

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.assign_add(1)
        self.seen.append((epoch, self.model.predict_on_batch(data(4)[0]).mean()))
        change = (self.epochs + sum(x + y for x, y in self.seen)) / 99
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * (1 + change)


def waiting_for(count, strategy, folder):
    """Returns a function that hands out a ticket, and waits until so many newcomers are ready."""

    def wait():
        if strategy and strategy.is_chief:
            (folder / "draft").write_text(json.dumps(tickets.ticket_from(tickets.latest_report)))
            (folder / "draft").rename(folder / "ticket")
            members = strategy.extended.comm.members
            workers.wait_for(lambda: len(members.newcomers()) == count)

    return wait


def newcomer(work, folder, environment, start=workers.Process, **more):
    workers.wait_for((folder / "ticket").exists)
    ticket = {tickets.TICKET_VARIABLE: (folder / "ticket").read_text()}
    return start(work, 1, environment=environment | ticket | more)


def growing(folder, kind, **compiling):
    """The first workers retire in the epoch after the newcomer has come, and leave it alone."""

    def script(strategy):
        own = folder / str(bool(strategy))
        own.mkdir(exist_ok=True)
        model, more = model_under(scope_of(strategy), 128, **compiling), []
        batch = 6 * (strategy.num_replicas_in_sync if strategy else 2)
        model.save_weights(own / "latest.weights.h5")
        if is_first := bool(strategy and not tickets.ticket()):
            steps = 3 if "steps_per_execution" in compiling else 6
            more = [
                at("on_train_batch_begin", steps, waiting_for(1, strategy, folder)),
                at(
                    "on_train_batch_begin",
                    steps * 3 // 2 + 1,
                    lambda: signal.raise_signal(signal.SIGTERM),
                ),
            ]
        elif strategy:
            assert (
                not strategy.is_chief and (own / "latest.weights.h5").read_bytes() == b"the job's"
            )
        writing = at(
            "on_epoch_end", 1, lambda: (own / "latest.weights.h5").write_bytes(b"the job's")
        )
        more += [Counting(), callbacks.CSVLogger(own / "log.csv"), writing]
        try:
            result = fitted(model, more, kind, epochs=4)
        finally:  # Of a worker that retires, this neither writes nor raises.
            model.save_weights(own / f"{is_first}.weights.h5")
        assert not (strategy and (own / "True.weights.h5").exists())
        return batch, result, jobs.csv_rows(own / "log.csv")

    return script


@pytest.mark.parametrize(
    ("kind", "compiling"),
    [
        ("a pipeline", {}),
        exhaustive("arrays", {}),
        exhaustive("a generator", {}),
        exhaustive("arrays", {"steps_per_execution": 2}),
        exhaustive("a pipeline", {"steps_per_execution": 3}),
        exhaustive("arrays", {"run_eagerly": True}),
    ],
    ids=str,
)
def test_a_newcomer_takes_the_job_over_from_workers_that_retire(tmp_path, kind, compiling):
    script, cluster = growing(tmp_path, kind, **compiling), workers.environments(2)
    first = [workers.Process(work_for(script), rank, environment=cluster[rank]) for rank in (0, 1)]
    with workers.ended(first) as processes:
        expected = jobs.in_one_process(script)
        processes.append(newcomer(work_for(script), tmp_path, cluster[1]))
        assert_close(processes[2].result(), expected)
        assert all("SystemExit: 143" in x.outcome(9)[1] for x in processes[:2])


@pytest.mark.parametrize("placement", [exhaustive([0, 1])], ids=str)
def test_a_newcomer_joins_from_a_further_host(hosts, tmp_path, placement):
    script, cluster = growing(tmp_path, "arrays"), hosts.environments(placement)
    first = [hosts.process(x, work_for(script), x, environment=cluster[x]) for x in placement]
    with workers.ended(first) as processes:
        expected = jobs.in_one_process(script)
        start = lambda *x, **y: hosts.process(2, *x, **y)  # noqa: E731
        processes.append(
            newcomer(work_for(script), tmp_path, cluster[1], start, TF_CROSSDEV_INTERFACE="eth0")
        )
        assert_close(processes[2].result(), expected)


def test_a_newcomer_catches_up_on_earlier_fits_and_one_with_other_data_is_refused(tmp_path):
    def script_for(seed):
        def script(strategy):
            keras.utils.set_random_seed(0)
            model = network()
            model.compile("sgd", "mse")
            model.fit(*data(4), verbose=0)
            more = (
                []
                if tickets.ticket()
                else [at("on_train_batch_begin", 2, waiting_for(1, strategy, tmp_path))]
            )
            model.fit(*data(16, seed=seed), batch_size=4, verbose=0, callbacks=more)
            return model.get_weights(), strategy.num_workers if strategy else 2

        return script

    (environment,) = workers.environments(1)
    with workers.ended(
        [workers.Process(work_for(script_for(1)), 0, environment=environment)]
    ) as processes:
        processes.append(newcomer(work_for(script_for(2)), tmp_path, environment))
        assert "its fit differs in: data" in processes[1].outcome(60)[1]
        processes.append(newcomer(work_for(script_for(1)), tmp_path, environment))
        results = workers.results(processes[::2])
    assert_identical(results)
    assert_close(results[0], jobs.in_one_process(script_for(1)))


def test_a_newcomer_follows_an_unseeded_shuffle_and_saves_nothing_before_it_has_the_state(tmp_path):
    x = np.arange(24.0)[:, None]

    def script(strategy):
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        path = str(tmp_path / f"{int(bool(tickets.ticket()))}-{{epoch}}-{{batch}}.weights.h5")
        more = [callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1)]
        if not tickets.ticket():
            more += [
                at("on_train_batch_begin", 8, waiting_for(1, strategy, tmp_path)),
                at("on_train_batch_begin", 10, jobs.die),
            ]
        return model.fit(x, x, 4, 3, verbose=0, callbacks=more).history["loss"]

    (environment,) = workers.environments(1)
    with workers.ended([workers.Process(work_for(script), 0, environment=environment)]) as first:
        first.append(newcomer(work_for(script), tmp_path, environment))
        assert_close(first[1].result(), [np.mean(x**2)] * 3)  # Each example has come once.
    assert min(path.name for path in tmp_path.glob("1-*")) == "1-2-3.weights.h5"
