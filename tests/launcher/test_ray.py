"""On a real Ray and a real Spark, each of one node and bound to the loopback address."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_crossdev
from tests.keras.parity import assert_close, assert_identical, data, explanations, network, trained
from tests.launcher import crowded
from tests.launcher.test_launch import losing_the_chief
from tf_crossdev.cluster import find_cluster
from tf_crossdev.launcher import serialization

pytestmark = pytest.mark.integrations
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps to the loopback address.
        import ray

        ray.init("local", num_cpus=3, include_dashboard=False, _temp_dir=folder)
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        yield ray
        ray.shutdown()


def train(scope=contextlib.nullcontext, callbacks=()):
    keras.utils.set_random_seed(0)
    with scope():
        model = network()
        model.compile("adam", "mse")
    result = trained(model, *data(11), batch_size=4, epochs=4, callbacks=list(callbacks))
    return result["weights"], result["optimizer"]


def test_two_workers_equal_one_process_though_one_is_killed(ray, tmp_path, capsys):
    def work(folder):
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)

        def kill(epoch, logs):
            if strategy.rank == 1 and epoch == 2 and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

        backup = keras.callbacks.BackupAndRestore(folder / "backup")
        state = train(strategy.scope, [backup, keras.callbacks.LambdaCallback(on_epoch_end=kill)])
        return state, (strategy.rank, strategy.engine)

    results = tf_crossdev.ray.launch(work, 2, args=(tmp_path,), max_restarts=1)
    states, places = zip(*results, strict=True)
    assert places == ((0, "shm"), (1, "shm"))
    assert "restart 1 of 1, after WorkerLostError: worker 1 ended" in capsys.readouterr().err
    assert_close(states[0], train())
    assert_identical(states)


def test_with_min_workers_the_survivors_go_on(ray, capsys):
    (losses,) = tf_crossdev.ray.launch(losing_the_chief, 2, min_workers=1, max_restarts=1)
    assert "restart" not in capsys.readouterr().err
    assert_close(losses, losing_the_chief())
    with pytest.raises(tf_crossdev.WorkerLostError, match="worker 0 ended"):
        tf_crossdev.ray.launch(losing_the_chief, 2, min_workers=2)


def test_a_function_without_a_strategy_is_divided(ray):
    def work():
        with explanations() as found:
            return train(), found[0].collectives, np.random.default_rng().random()

    results = tf_crossdev.ray.launch(work, 2)
    assert_close(results[0][:2], (train(), 1))
    assert_identical(results)


def test_an_exception_and_a_lack_of_resources_are_named(ray):
    with pytest.raises(ZeroDivisionError) as raised:
        tf_crossdev.ray.launch(lambda: 1 / 0, 1, resources_per_worker={"CPU": 2})
    assert "worker 0 failed" in str(raised.value.__cause__)
    with pytest.raises(tf_crossdev.ClusterConfigError, match="no room for 2 workers"):
        tf_crossdev.ray.launch(print, 2, resources_per_worker={"CPU": 2}, timeout=2)


def test_large_arrays_come_back_writable_and_a_secondary_error_is_passed_over(ray, monkeypatch):
    monkeypatch.setattr(serialization, "keras_support", lambda: None)
    large = np.arange(1 << 20)
    for back in tf_crossdev.ray.launch(lambda: large + 1, 2):
        assert back.flags.writeable and np.array_equal(back, large + 1)

    def work():
        if find_cluster().rank == 0:
            raise tf_crossdev.MismatchError("any words", ranks=[1])
        time.sleep(0.5)
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        tf_crossdev.ray.launch(work, 2)


def test_64_actors_of_one_node_meet(ray, monkeypatch):
    monkeypatch.setattr(serialization, "keras_support", lambda: None)  # Or each loads TensorFlow.
    met = tf_crossdev.ray.launch(crowded.meet, 64, resources_per_worker={"CPU": 0.01})
    assert met == [list(range(64))] * 64


def test_inside_ray_train(ray, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def work():
        strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
        assert strategy.num_workers == 2
        np.savez(tmp_path / str(strategy.rank), *train(strategy.scope)[0])

    scaling, storage = ScalingConfig(num_workers=2), RunConfig(storage_path=str(tmp_path))
    TensorflowTrainer(work, scaling_config=scaling, run_config=storage).fit()
    for rank in (0, 1):
        assert_close(list(np.load(tmp_path / f"{rank}.npz").values()), train()[0])


def test_the_manuals_lines_for_spark(tmp_path):
    script = f"""
import pyspark, tf_crossdev
from tests.launcher import test_ray
sc = pyspark.SparkContext("local[64]", conf=pyspark.SparkConf().set("spark.ui.enabled", "false"))
def train():
    strategy = tf_crossdev.MultiWorkerStrategy(timeout=60)
    return strategy.num_workers, test_ray.train(strategy.scope)
{crowded.SPARK_RECIPE}
test_ray.assert_close(results, [(2, test_ray.train())] * 2)
from tests.launcher.crowded import meet as train
results = sc.parallelize(range(64), 64).barrier().mapPartitions(task).collect()
assert results == [list(range(64))] * 64
"""
    own = {"PYTHONPATH": str(ROOT), "PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | own, check=True, timeout=300
    )
