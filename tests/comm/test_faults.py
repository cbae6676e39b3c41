"""Dead, late and disagreeing workers, on one host and on each engine between hosts."""

import contextlib
import os
import re
import signal
import time

import keras
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.comm import under_mpi
from tests.keras import parity
from tests.marks import exhaustive
from tf_crossdev.errors import Fault

# The engine that is asked for, and each worker's host. Without hosts, all are on this one.
SETUPS = {
    "shm, 2": ("auto", 2),
    "shm, 3": ("auto", 3),
    "gloo": ("gloo", [0, 1, 2]),
    "collective": ("collective", [0, 1]),
    "shm+gloo": ("gloo", [0, 0, 1]),
    "shm+collective": ("collective", [0, 1, 1]),
}


def new_strategy(engine, timeout):
    strategy = tf_crossdev.MultiWorkerStrategy(engine=engine, timeout=60)
    strategy.extended.process_group.set_timeout(timeout)
    return strategy


def ranks_at_fault(strategy):
    return strategy.extended.comm.failure().ranks


class Setup:
    def __init__(self, request, name):
        self.engine, where = SETUPS[name]
        self.on_one_host = isinstance(where, int)
        self.placement = [0] * where if self.on_one_host else where
        self.hosts = None if self.on_one_host else request.getfixturevalue("hosts")
        self.size = len(self.placement)

    def started(self, function, timeout=60):
        """Runs `function(strategy)` in each worker. The timeout holds once all have started."""
        engine = self.engine
        return self.started_bare(lambda _: function(new_strategy(engine, timeout)))

    def started_bare(self, function, ranks=None):
        if self.on_one_host:
            return workers.started(function, self.size, ranks=ranks)
        return self.hosts.started(function, self.placement, ranks)


@pytest.fixture(params=[exhaustive(x) if x == "shm, 2" or "+" in x else x for x in SETUPS])
def setup(request):
    return Setup(request, request.param)


def quick_only_on(*names):
    setups = [x if x in names else exhaustive(x) for x in SETUPS]
    return pytest.mark.parametrize("setup", setups, indirect=True)


def but_worker_1(processes):
    return workers.results(processes[:1] + processes[2:], 40)


def total(strategy, value=1.0, op="SUM"):
    return strategy.reduce(op, value, None)


def test_a_killed_worker_is_named_at_once(setup, tmp_path):
    death = tmp_path / "death"

    noticed = tmp_path / "noticed"

    def work(strategy):
        def die():
            death.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

        def reduce_until_it_fails():
            while True:
                assert total(strategy, ones)[-1] == strategy.num_workers

        ones = tf.ones([2_000_000])
        if strategy.rank == 1:
            if os.fork() == 0:  # A data loader outlives it.
                with contextlib.suppress(AssertionError):
                    workers.wait_for(noticed.exists, 30)
                os._exit(0)
            started = strategy.stats()["rounds"]
            workers.when(lambda: strategy.stats()["rounds"] > started + 5, die)
        first = workers.error_of(reduce_until_it_fails)
        seconds = time.monotonic() - float(death.read_text())
        noticed.touch()
        assert ranks_at_fault(strategy) == (1,)
        in_function = workers.error_of(tf.function(lambda: total(strategy)))
        return first, seconds, workers.error_of(strategy.barrier), in_function

    with setup.started(work) as processes:
        for (kind, message), seconds, later, in_function in but_worker_1(processes):
            assert kind == "WorkerLostError" and "worker 1 (" in message and ") died" in message
            assert seconds < (1 if setup.on_one_host else 10)
            assert later == (kind, message) and message in in_function[1]


def all_have_come(folder, strategy):
    """Waits through files. After a barrier, another worker might still be inside of it."""
    (folder / f"came {strategy.rank}").touch()
    workers.wait_for(lambda: len(list(folder.glob("came *"))) == strategy.num_workers)


def test_a_stopped_worker_is_named_in_a_warning_and_at_the_timeout(setup, tmp_path):
    def work(strategy):
        all_have_come(tmp_path, strategy)
        if strategy.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        start = time.monotonic()
        return workers.error_of(total, strategy), time.monotonic() - start, ranks_at_fault(strategy)

    with setup.started(work, timeout=2.4) as processes:
        for (kind, message), seconds, ranks in but_worker_1(processes):
            assert kind == "WorkerTimeoutError" and "\n  worker 1 (" in message
            assert message.count("\n  worker") == 1 and seconds > 2.1 and ranks == (1,)
            assert setup.on_one_host or "stopped, or cut off" in message
        assert "has waited 1." in processes[0].output() and "  worker 1 (" in processes[0].output()


@pytest.mark.parametrize("engine", ["gloo", "collective"])
def test_a_partition_is_named(hosts, engine, tmp_path):
    def work(rank):
        strategy = new_strategy(engine, 2.4)
        all_have_come(tmp_path, strategy)
        if rank == 1:
            hosts.cut_off(1)
        return workers.error_of(total, strategy)

    for rank, (kind, message) in enumerate(hosts.run(work, [0, 1])):
        assert kind == "WorkerTimeoutError"
        assert (
            f"worker {1 - rank} (10.77.0.{2 - rank}:200{1 - rank}), which does not answer"
            in message
        )


def test_a_worker_that_has_exited_is_named_with_its_last_operation(setup):
    def work(strategy):
        total(strategy, op="MEAN")
        if strategy.rank != 1:
            error = workers.error_of(
                strategy.run, lambda: tf.distribute.get_replica_context().all_reduce("SUM", 1)
            )
            assert ranks_at_fault(strategy) == (1,)
            return error

    with setup.started(work) as processes:
        for kind, message in but_worker_1(processes):
            assert kind == "WorkerLostError" and "worker 1 (" in message
            assert "has exited" in message and " for a MEAN over replicas)" in message


DISAGREEMENTS = [
    (lambda s: total(s, tf.ones([3, 2])), "float32[3, 2]", "float32[2, 3]"),
    (lambda s: total(s, tf.ones([2, 3], tf.int32)), "int32[2, 3]", "float32[2, 3]"),
    (lambda s: total(s, tf.ones([2, 3]), "MEAN"), "MEAN", "SUM"),
    (lambda s: s.gather(tf.ones([2, 3]), 0), "all-gather", "all-reduce"),
    (lambda s: total(s, [tf.ones([2, 3])] * 2), "tensor 2 of 2", "no such tensor"),
]


def test_disagreeing_workers_each_show_their_version(setup):
    engine = setup.engine

    def work(rank):
        errors = []
        for odd_one, _, _ in DISAGREEMENTS:
            with contextlib.closing(
                tf_crossdev.MultiWorkerStrategy(engine=engine, timeout=30)
            ) as strategy:
                usual = lambda s: total(s, tf.ones([2, 3]))  # noqa: E731
                errors.append(workers.error_of(odd_one if rank == 1 else usual, strategy))
        return errors

    with setup.started_bare(work) as processes:
        for errors in workers.results(processes):
            for (kind, message), (_, *versions) in zip(errors, DISAGREEMENTS, strict=True):
                assert kind == "MismatchError", message
                assert all(words in message for words in [*versions, "  worker 1 ("]), message


@quick_only_on("shm, 3", "gloo")
def test_a_slow_chief_is_waited_for_without_using_the_processor(setup, tmp_path):
    def work(strategy):
        total(strategy)
        before = time.process_time()
        time.sleep(2 * strategy.is_chief)
        result = float(total(strategy))
        used = time.process_time() - before
        stats = strategy.stats()
        if not strategy.is_chief:  # They finish first.
            strategy.close()
        all_have_come(tmp_path, strategy)
        return result, used, stats

    with setup.started(work) as processes:
        results = workers.results(processes)
    assert [result for result, _, _ in results] == [setup.size] * setup.size
    assert all(used < 0.3 and stats["seconds_waiting"] > 1.5 for _, used, stats in results[1:])
    if setup.on_one_host:
        assert results[1][2]["seconds_waiting_for"][0] > 1.5


@quick_only_on("shm, 2", "collective")
def test_a_worker_that_never_starts_is_named(setup):
    engine, last = setup.engine, setup.size - 1
    timeout = 1 if last == 1 else 3  # The others must all start in that time.

    def work(_):
        with pytest.raises(tf_crossdev.WorkerTimeoutError) as raised:
            tf_crossdev.MultiWorkerStrategy(engine=engine, timeout=timeout)
        return raised.value

    with setup.started_bare(work, range(last)) as processes:
        for error in workers.results(processes):
            assert f"worker {last} (" in str(error).split(" for", 1)[1] and error.ranks == (last,)


def test_a_worker_that_never_joins_a_collective_is_named(setup, tmp_path):
    last = setup.size - 1

    def work(strategy):
        all_have_come(tmp_path, strategy)
        if strategy.rank == last:
            return time.sleep(30)
        return *workers.error_of(total, strategy), ranks_at_fault(strategy)

    with setup.started(work, timeout=1.5) as processes:
        for kind, message, ranks in workers.results(processes[:last]):
            assert kind == "WorkerTimeoutError" and ranks == (last,)
            assert f"worker {last} (" in message.split(" for:", 1)[1]
            assert "alive and last seen at collective" in message


def test_a_worker_that_is_lost_in_the_update_is_reported_in_the_users_terms():
    def work(_):
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
        with strategy.scope():
            model = parity.network()
            model.compile("adam", "mse")
        die = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: batch and strategy.rank and os._exit(1)
        )
        with pytest.raises(tf_crossdev.WorkerLostError) as raised:
            model.fit(*parity.data(12), batch_size=4, callbacks=[die], verbose=0)
        return raised.value

    with workers.started(work, 2) as processes:
        error = processes[0].result()
    update = r"collective \d+ \(all-reduce for the optimizer's update\)\.\n"
    assert re.match(rf"worker 1 \S+ died .*; worker 0 \S+ needs it for {update}", str(error)), error
    assert error.ranks == (1,)


def test_ctrl_c_ends_a_wait(setup):
    def work(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        strategy = tf_crossdev.MultiWorkerStrategy(engine=engine, timeout=60)
        if rank == 1:
            return time.sleep(30)
        start = time.monotonic()
        if rank == 0:

            def interrupt():
                time.sleep(0.2)  # A wait watches for the signal only once it has stopped spinning.
                os.kill(os.getpid(), signal.SIGINT)

            workers.when(lambda: strategy.extended.comm.progress().busy, interrupt)
        kind, seconds = workers.error_of(total, strategy)[0], time.monotonic() - start
        return kind, seconds, strategy.extended.comm.failure().fault

    engine = setup.engine
    with setup.started_bare(work) as processes:
        kind, seconds, fault = processes[0].result(20)
    assert kind == "KeyboardInterrupt" and seconds < 2 and fault is Fault.INTERRUPTED


def test_errors_keep_their_type_in_keras_loops():
    def work(strategy):
        with strategy.scope():
            model = parity.network()
            model.compile("sgd", "mse")
        model.train_on_batch(*parity.data(4))
        if strategy.rank == 1:  # It dies between reading its rows and the step's first collective.
            model.train_function._run = lambda _: os._exit(1)
        return workers.error_of(parity.trained, model, *parity.data(4))

    with workers.started(lambda _: work(tf_crossdev.MultiWorkerStrategy()), 2) as processes:
        kind, message = processes[0].result()
    assert kind == "WorkerLostError" and message.startswith("worker 1 (")


@pytest.mark.parametrize("count", [2, exhaustive(3)])
def test_strategies_come_and_go_and_jobs_share_a_host(count):
    def work(offset):
        earlier = tf.Variable(offset + 0.0)
        first, ops = tf_crossdev.MultiWorkerStrategy(), tf_crossdev.CollectiveAllReduce()
        sums = [total(first, earlier)]
        first.close()
        first.close()
        refusal = workers.error_of(total, first)[1]
        sums.append(ops.reduce("SUM", earlier, "/cpu:0"))  # They shared one group.
        collectives = ops.stats()["rounds"]
        ops.close()
        second = tf_crossdev.MultiWorkerStrategy()
        sums.append(total(second, earlier))
        return [float(x) for x in sums], "closed" in refusal, collectives, second.stats()["rounds"]

    addresses = [f"localhost:{2000 + rank}" for rank in range(count)]
    jobs = [
        workers.Process(work, offset, environment=environment)
        for offset in (1, 100)
        for environment in workers.environments(count, addresses)
    ]
    with workers.ended(jobs):
        expected = [([offset * count] * 3, True, 3, 2) for offset in (1, 100) for _ in range(count)]
        assert workers.results(jobs) == expected


def test_a_worker_that_runs_twice_is_refused():
    cluster = workers.environments(3)
    make = lambda: workers.error_of(tf_crossdev.MultiWorkerStrategy, timeout=3)  # noqa: E731
    with workers.ended([workers.Process(make, environment=cluster[r]) for r in (0, 1, 1)]) as job:
        kinds = sorted(kind for kind, _ in workers.results(job))
    assert kinds == ["ClusterConfigError", "WorkerTimeoutError", "WorkerTimeoutError"]


@pytest.mark.exhaustive
def test_mpi_names_a_disagreeing_a_late_and_an_exited_worker(hosts, tmp_path):
    def work():
        errors = []
        for fault in ("disagrees", "is late", "exits"):
            with contextlib.closing(tf_crossdev.MultiWorkerStrategy(timeout=20)) as strategy:
                strategy.extended.process_group.set_timeout(2)
                if strategy.rank == 0 or fault == "disagrees":
                    errors.append(workers.error_of(total, strategy, tf.ones([1 + strategy.rank])))
                elif fault == "is late":
                    workers.wait_for((tmp_path / fault).exists)
                if strategy.rank == 0:
                    (tmp_path / fault).touch()
        if strategy.rank:  # mpiexec ends the job when the first worker exits after a failure.
            workers.wait_for(lambda: (tmp_path / "0").exists() and (tmp_path / "0").stat().st_size)
        return errors

    (errors,) = under_mpi.run(hosts, [0, 1], work, tmp_path, ranks=[0])
    assert [kind for kind, _ in errors] == [
        "MismatchError",
        "WorkerTimeoutError",
        "WorkerLostError",
    ]
    assert all("worker 1 (10.77.0.2)" in message for _, message in errors)


@pytest.mark.parametrize("options", [{}, {"engine": "gloo", "hierarchical": False}], ids=str)
def test_a_timeout_shows_the_python_stack_of_the_late_worker(options):
    def stuck_in_here():
        time.sleep(2.5)

    def work(strategy):
        strategy.extended.process_group.set_timeout(1.5)
        return stuck_in_here() if strategy.rank else workers.error_of(strategy.barrier)

    (kind, message), _ = workers.run_strategy(work, 2, **options)
    assert kind == "WorkerTimeoutError" and "in stuck_in_here\n" in message
    assert "Its Python stack" in message and "in work\n" in message
