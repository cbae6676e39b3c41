"""With min_workers, the survivors of a loss end with what one undisturbed process does."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.elastic import jobs
from tests.keras.elastic.jobs import (
    assert_survivors_equal_one_process,
    at,
    callbacks,
    dying,
    fitted,
    model_under,
    scope_of,
    work_for,
)
from tests.keras.parity import data, network
from tests.marks import exhaustive
from tf_crossdev.strategy.step_program import StepProgram


def test_the_next_chief_takes_over_the_files_and_nothing_is_traced_or_compiled_again(tmp_path):
    def script(strategy):
        folder = tmp_path / str(bool(strategy))
        folder.mkdir(exist_ok=True)
        model, emitted, seen = model_under(scope_of(strategy), 128), [], []
        emit = StepProgram._emit
        StepProgram._emit = lambda *x, **y: (emitted.append(1), emit(*x, **y))
        more = [
            callbacks.CSVLogger(folder / "log.csv"),
            *dying({2: ("on_train_batch_begin", 7), 0: ("on_epoch_end", 2)}, strategy),
            callbacks.ModelCheckpoint(str(folder / "{epoch}.weights.h5"), save_weights_only=True),
            callbacks.BackupAndRestore(str(folder / "backup"), 3),
            callbacks.LambdaCallback(
                on_epoch_end=lambda *_: seen.append((jobs.Traced.traces, len(emitted)))
            ),
        ]
        with workers.logged() as lines:
            result = fitted(model, more)
        StepProgram._emit = emit
        assert len(set(seen)) == 1
        if strategy:
            assert (strategy.rank, strategy.num_workers, strategy.is_chief) == (0, 1, True)
            first, second = (x for x in lines if x.startswith("lost"))
            assert "worker 2" in first and "2 workers" in first and "former worker 1" in second
        model.load_weights(folder / "2.weights.h5")
        assert sorted(os.listdir(folder)) == [*(f"{i}.weights.h5" for i in (1, 2, 3)), "log.csv"]
        return result, jobs.csv_rows(folder / "log.csv"), model.predict(data(9)[0], verbose=0)

    with workers.started(work_for(script), 3) as processes:
        assert_survivors_equal_one_process(script, processes, {0, 2})


@pytest.mark.parametrize(
    ("kind", "compiling"),
    [
        exhaustive("a pipeline", {}),
        exhaustive("a generator", {}),
        exhaustive("arrays", {"steps_per_execution": 2}),
        exhaustive("arrays", {"run_eagerly": True}),
        exhaustive("arrays", {"jit_compile": True}),
    ],
    ids=str,
)
def test_each_kind_of_input_and_step_outlives_the_chief(kind, compiling):
    def script(strategy):
        model = model_under(scope_of(strategy), **compiling)
        return fitted(model, dying({0: ("on_train_batch_begin", 3)}, strategy), kind)

    with workers.started(work_for(script), 3) as processes:
        assert_survivors_equal_one_process(script, processes, {0})


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"devices": 2}, {"balance": True}], ids=str)
def test_several_devices_and_balanced_shares_outlive_the_chief(options):
    def script(strategy):
        model = model_under(scope_of(strategy))
        return fitted(model, dying({0: ("on_train_batch_begin", 7)}, strategy), "a pipeline")

    with workers.started(work_for(script, **options), 3) as processes:
        assert_survivors_equal_one_process(script, processes, {0})


def test_the_chiefs_host_is_lost_and_then_a_worker_in_predict(hosts):
    plan = {0: ("on_train_batch_begin", 3), 1: ("on_test_batch_begin", 2)}

    def script(strategy):
        model, more = model_under(scope_of(strategy)), dying(plan, strategy)
        last = dying({3: ("on_predict_batch_begin", 2)}, strategy)
        result = fitted(model, more, "a pipeline", epochs=2)
        return result, model.predict(data(30)[0], 10, verbose=0, callbacks=last)

    with hosts.started(work_for(script), [0, 0, 1, 1]) as processes:
        assert_survivors_equal_one_process(script, processes, {0, 1, 3})


def test_a_function_outlives_a_loss_between_its_two_updates():
    def script(strategy):
        keras.utils.set_random_seed(0)
        first_rank, calls = strategy and strategy.rank, []
        with scope_of(strategy)():
            models = network(), network()
            optimizers = keras.optimizers.SGD(0.1, 0.9), keras.optimizers.SGD(0.1)
            mean = keras.metrics.Mean()

        def maybe_die(y):
            calls.append(1)
            if first_rank == 0 and len(calls) == 3:
                jobs.die()
            return y

        def step(x, y):
            for model, optimizer in zip(models, optimizers, strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - y) ** 2)
                optimizer.apply(tape.gradient(loss, model.weights), model.weights)
                if model is models[0]:
                    y = tf.ensure_shape(
                        tf.numpy_function(maybe_die, [model(x)], tf.float32), y.shape
                    )
            mean.update_state(loss)
            return loss

        batches, run = jobs.pipeline(*data(40)).batch(8), tf.function(step)
        if strategy:
            batches, run = (
                strategy.experimental_distribute_dataset(batches),
                strategy.function(step),
            )
        losses = [float(run(*batch)) for batch in batches]
        return losses, float(mean.result()), [model.get_weights() for model in models]

    with workers.started(work_for(script), 3) as processes:
        assert_survivors_equal_one_process(script, processes, {0})


def test_a_worker_that_missed_the_end_of_a_step_takes_it_from_one_that_did_not():
    def script(strategy):
        model, call, calls = model_under(scope_of(strategy)), StepProgram.call, []

        def forgetting(program, *arguments):
            """Is as if the last collective had failed only on the chief."""
            calls.append(1)
            if len(calls) != 3 or strategy.rank:
                return call(program, *arguments)
            before = [x.numpy() for x in program.writes.variables]
            call(program, *arguments)
            for variable, value in zip(program.writes.variables, before, strict=True):
                variable.assign(value)
            strategy.extended.comm.abort(error := tf_crossdev.WorkerLostError("a lost connection"))
            raise error

        if strategy:
            StepProgram.call = forgetting
        return fitted(model, epochs=1)

    with workers.started(work_for(script), 2) as processes:
        assert_survivors_equal_one_process(script, processes, set())


def small_fit(strategy, *more, data=data):
    with strategy.scope():
        model = network()
        model.compile("sgd", "mse")
    model.fit(*data(40), batch_size=4, verbose=0, callbacks=list(more))
    return model


def test_below_min_workers_the_job_stops_and_names_the_lost_worker():
    def script(strategy):
        return workers.error_of(
            small_fit, strategy, *dying({1: ("on_train_batch_end", 2)}, strategy)
        )

    with workers.started(work_for(script, min_workers=2), 2) as processes:
        kind, message = processes[0].result()
    assert kind == "WorkerLostError" and "worker 1" in message and "min_workers is 2" in message


def test_an_error_of_the_script_is_no_lost_worker():
    def script(strategy):
        return workers.error_of(
            small_fit, strategy, at("on_train_batch_end", 2, lambda: 1 / strategy.rank)
        )

    chief, other = workers.run_strategy(script, 2, min_workers=1)
    assert chief[0] == "ZeroDivisionError"
    assert other[0] == "WorkerLostError" and "worker 0" in other[1]


def test_a_worker_that_was_given_up_neither_writes_nor_goes_on(tmp_path):
    def script(strategy):
        def stop():
            strategy.extended.process_group.set_timeout(1)
            if strategy.rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)

        logger, model = callbacks.CSVLogger(tmp_path / "log.csv"), network()
        model.compile("sgd", "mse")
        more = [at("on_epoch_end", 2, stop), logger]
        try:
            model.fit(*data(8), batch_size=4, epochs=4, verbose=0, callbacks=more)
        except tf_crossdev.WorkerLostError as error:
            return str(error), workers.error_of(model.save_weights, tmp_path / "a.weights.h5")
        model.save_weights(tmp_path / "a.weights.h5")
        return strategy.num_workers

    with workers.started(work_for(script), 3) as (stopped, *others):
        assert workers.results(others) == [2, 2]
        files = {path: path.read_bytes() for path in tmp_path.iterdir()}
        os.kill(stopped.pid, signal.SIGCONT)
        message, refusal = stopped.result()
    assert "gone on without worker 0" in message and "gone on without worker 0" in refusal[1]
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert jobs.csv_rows(tmp_path / "log.csv")[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "verdict", ["reject", exhaustive("drop"), exhaustive("reject with tcp reset")]
)
@pytest.mark.parametrize(
    "placement", [[0, 1], exhaustive([0, 0, 1, 1]), exhaustive([0, 1, 1])], ids=str
)
def test_of_a_split_network_one_side_goes_on_and_writes(hosts, tmp_path, placement, verdict):
    def script(strategy):
        def split():
            strategy.extended.process_group.set_timeout(2)
            if first_rank == 0:
                hosts.filter(0, verdict)
                hosts.filter(1, verdict)

        first_rank, model = strategy.rank, network()
        model.compile("sgd", "mse")
        saving = callbacks.ModelCheckpoint(str(tmp_path / f"{first_rank}-{{epoch}}.keras"))
        more = [at("on_train_batch_begin", 4, split), saving]
        try:
            model.fit(*data(8), batch_size=4, epochs=3, verbose=0, callbacks=more)
        except tf_crossdev.CrossDevError as error:
            return str(error), workers.error_of(model.save, tmp_path / "late.keras")[1]
        return strategy.num_workers

    going_on = [r for r, host in enumerate(placement) if host == (placement == [0, 1, 1])]
    for rank, result in enumerate(hosts.run(work_for(script), placement)):
        epochs = sorted(path.name for path in tmp_path.glob(f"{rank}-*"))
        if rank in going_on:
            assert (result, len(epochs)) == (len(going_on), 3)
        else:
            assert all("writes nothing more" in x for x in result) and len(epochs) == 1
    assert not (tmp_path / "late.keras").exists()


def per_worker(strategy):
    model = network()
    model.compile("sgd", "mse")
    model.fit(strategy.per_worker(data(8, seed=strategy.rank)), batch_size=2, verbose=0)


def with_a_table(strategy):
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([], dtype="int64"), tf_crossdev.ShardedEmbedding(9, 1)]
        )
        model.compile("sgd", "mse")
    model.fit(np.arange(8), np.ones(8), batch_size=4, verbose=0)


def on_replicas(strategy):
    with strategy.scope():
        total = keras.metrics.Sum()
    total.update_state(5)
    strategy.run(lambda: total.update_state(1))
    assert total.result() == 7


@pytest.mark.parametrize(
    ("use", "what"),
    [
        (per_worker, "per-worker data"),
        (with_a_table, "sharded table"),
        (on_replicas, "strategy.run"),
    ],
)
def test_what_cannot_go_on_says_so_and_stops_at_a_loss(use, what):
    def script(strategy):
        with workers.logged() as lines:
            use(strategy)
        if strategy.rank:
            strategy.extended.comm.abort(tf_crossdev.WorkerLostError("gone", ranks=[1]))
        return lines, workers.error_of(strategy.barrier)[0]

    lines, kind = workers.run_strategy(script, 2, min_workers=1)[0]
    (line,) = (x for x in lines if "min_workers has no effect" in x)
    assert what in line and kind == "WorkerLostError"


def test_an_engine_that_cannot_go_on_says_so_at_the_start():
    def work(_):
        with workers.logged() as lines:
            tf_crossdev.MultiWorkerStrategy(engine="collective", hierarchical=False, min_workers=1)
        return lines

    assert any("no effect with the collective engine" in x for x in workers.run(work, 2)[0])


def test_min_workers_is_checked():
    for wrong in (0, True, 1.5, "2"):
        with pytest.raises(ValueError, match="min_workers must be a whole number"):
            tf_crossdev.MultiWorkerStrategy(min_workers=wrong)
    with pytest.raises(tf_crossdev.ClusterConfigError, match=r"must start with 2 to \d+ workers"):
        tf_crossdev.MultiWorkerStrategy(min_workers=2)
