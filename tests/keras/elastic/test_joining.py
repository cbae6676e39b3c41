"""Workers join and leave a running fit, which still ends as that of one process."""

import json
import signal

import keras
import pytest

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
        self.epochs = 0

    def on_epoch_end(self, epoch, logs=None):
        self.epochs += 1
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * (
            1 + self.epochs / 99
        )


def waiting_for(count, strategy, folder):
    """Returns a function that hands out a ticket, and waits until so many newcomers are ready."""

    def wait():
        if strategy and strategy.is_chief:
            report = tickets.latest_report
            (folder / "draft").write_text(json.dumps({x: report[x] for x in ("token", "roster")}))
            (folder / "draft").rename(folder / "ticket")
            members = strategy.extended.comm.members
            workers.wait_for(lambda: len(members.newcomers()) == count)

    return wait


def newcomer(work, folder, environment, start=workers.Process, **more):
    workers.wait_for((folder / "ticket").exists)
    ticket = {tickets.TICKET_VARIABLE: (folder / "ticket").read_text()}
    return start(work, 1, environment=environment | ticket | more)


def growing(folder, kind, **compiling):
    """The chief retires two steps after the newcomer has come, and leaves it alone."""

    def script(strategy):
        own = folder / str(bool(strategy))
        own.mkdir(exist_ok=True)
        model, more = model_under(scope_of(strategy), 128, **compiling), []
        batch = 6 * (strategy.num_replicas_in_sync if strategy else 2)
        model.save_weights(own / "latest.weights.h5")
        if strategy and not tickets.ticket():
            steps = 6 // compiling.get("steps_per_execution", 1)
            more = [
                at("on_train_batch_begin", steps, waiting_for(1, strategy, folder)),
                at("on_train_batch_begin", steps + 2, lambda: signal.raise_signal(signal.SIGTERM)),
            ]
        elif strategy:
            assert (
                not strategy.is_chief and (own / "latest.weights.h5").read_bytes() == b"the job's"
            )
        writing = at(
            "on_epoch_end", 1, lambda: (own / "latest.weights.h5").write_bytes(b"the job's")
        )
        more += [Counting(), callbacks.CSVLogger(own / "log.csv"), writing]
        return batch, fitted(model, more, kind, epochs=4), jobs.csv_rows(own / "log.csv")

    return script


@pytest.mark.parametrize(
    ("kind", "compiling"),
    [
        ("a pipeline", {}),
        exhaustive("arrays", {}),
        exhaustive("a generator", {}),
        exhaustive("arrays", {"steps_per_execution": 2}),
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
        processes += [
            newcomer(work_for(script_for(seed)), tmp_path, environment) for seed in (1, 2)
        ]
        assert "its fit differs in: data" in processes[2].outcome(60)[1]
        results = workers.results(processes[:2])
    assert_identical(results)
    assert_close(results[0], jobs.in_one_process(script_for(1)))
