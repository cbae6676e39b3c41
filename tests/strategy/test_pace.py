"""Where each worker's time goes: stats, TensorBoard, the timeline, and shares that follow it."""

import json
import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests import workers
from tests.keras.elastic import jobs
from tests.keras.parity import assert_close, data, network
from tests.marks import exhaustive
from tf_crossdev.strategy import pace


@given(st.lists(st.tuples(st.floats(0.1, 1), st.floats(1, 10)), min_size=2, max_size=8))
def test_balanced_shares_follow_the_speeds(pairs):
    weights, speeds = np.transpose(pairs)
    better, gain = pace.balanced(weights, weights / speeds)
    np.testing.assert_allclose(better, speeds / speeds.sum())
    assert np.isclose(1 + gain, max(weights / speeds) / (weights.sum() / speeds.sum()))


def sleeping(strategy, seconds):
    def sleep(*_, **__):
        time.sleep(seconds if strategy and strategy.rank == 1 else 0)

    return keras.callbacks.LambdaCallback(on_train_batch_begin=sleep)


def test_a_slow_worker_is_named_once_and_shown_in_the_stats_and_the_timeline(tmp_path):
    def work(strategy):
        model = network()
        model.compile("sgd", "mse")
        with workers.logged() as lines:
            more = [sleeping(strategy, 0.1)]
            model.fit(*data(24), batch_size=4, epochs=2, verbose=0, callbacks=more)
        return [x for x in lines if "waiting for" in x], strategy.stats()

    timeline = {"TF_CROSSDEV_TIMELINE": str(tmp_path / "trace.json")}
    work = workers.with_strategy(work, 1, {})
    started = [
        workers.Process(work, r, environment=x | timeline)
        for r, x in enumerate(workers.environments(2))
    ]
    with workers.ended(started):
        ((line,), stats), (_, theirs) = workers.results(started)
    assert line.startswith("worker 1 keeps the others waiting")
    chief, slow = stats["workers"]
    assert theirs["workers"] == [chief, slow] and set(chief) == set(pace.KINDS) < set(stats)
    assert chief["seconds_waiting"] > 0.5 and slow["seconds_computing"] > 1.2

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = [
        [
            x
            for x in events
            if (x["pid"], x["name"], x.get("cat")) == (rank, "a training step", "loop")
        ]
        for rank in (0, 1)
    ]
    assert {"input", "process_name", "the optimizer's update"} <= {x["name"] for x in events}
    assert len(steps[0]) == 12
    for pair in zip(*steps, strict=True):  # They have a collective in common, so they overlap.
        assert max(x["ts"] for x in pair) < min(x["ts"] + x["dur"] for x in pair)


@pytest.mark.integrations
def test_tensorboard_gets_each_workers_seconds(tmp_path):
    def work(strategy):
        model = network()
        model.compile("sgd", "mse")
        model.fit(*data(8), epochs=2, verbose=0, callbacks=[keras.callbacks.TensorBoard(tmp_path)])

    workers.run_strategy(work, 2)
    (name,) = os.listdir(tmp_path / "workers")
    events = tf.compat.v1.train.summary_iterator(str(tmp_path / "workers" / name))
    found = {(x.step, value.tag) for x in events for value in x.summary.value}
    assert found == {
        (i, f"{kind}/worker {r}") for i in (0, 1) for kind in pace.KINDS for r in (0, 1)
    }


@pytest.mark.parametrize("kind", ["a pipeline", exhaustive("arrays"), exhaustive("a generator")])
def test_a_slow_worker_gets_fewer_rows_and_the_answer_stays(kind):
    def script(strategy):
        model = jobs.model_under(jobs.scope_of(strategy))
        result = jobs.fitted(model, [sleeping(strategy, 0.1)], kind, epochs=3)
        return result, strategy and (strategy.extended.shares.bounds(12), strategy.stats())

    (result, (bounds, stats)), _ = workers.run_strategy(script, 2, balance=True)
    assert bounds[1] > 8 and stats["shares"][0] > 2 / 3
    assert_close(result, jobs.in_one_process(script)[0])
