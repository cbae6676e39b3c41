"""`tf-crossdev verify` on scripts that are right, and on some with a planted fault."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests import workers
from tests.marks import exhaustive
from tf_crossdev import cli
from tf_crossdev.cli.verify import command, script_runner, tolerances, verdict
from tf_crossdev.launcher.supervisor import JobResult

START = """
    import sys, keras, numpy as np, tensorflow as tf, tf_crossdev
    from keras import layers

    fault = sys.argv[1]
    strategy = tf_crossdev.MultiWorkerStrategy(sync_batch_norm=fault != "norm")
    x, y = np.random.default_rng(0).normal(size=(2, 70, 4)).astype("float32")
    if fault == "split":
        chosen = np.random.permutation(70)[:60]
        x, y = x[chosen], y[chosen]
    middle = {
        "norm": lambda: layers.BatchNormalization(),
        "mixing": lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)),
    }.get(fault, lambda: layers.Dropout(0.2))
    with strategy.scope():
        first = keras.Input([4]), layers.Dense(8, "tanh")
        model = keras.Sequential([*first, middle(), layers.Dense(4)])
        model.compile("adam", "mse", run_eagerly=fault == "eager")
"""
SCALED_RATE = """
    import keras, numpy as np, tf_crossdev

    strategy, x = tf_crossdev.MultiWorkerStrategy(), np.random.default_rng(0).normal(size=(9, 2))
    with strategy.scope():
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, name="only")])
        model.compile(keras.optimizers.SGD(lambda: 0.1 * strategy.num_workers), "mse")
    model.fit(x, x, batch_size=5)
"""
FIT = """
    hooks = [keras.callbacks.ModelCheckpoint("m.keras", save_freq=1)]
    hooks.append(keras.callbacks.BackupAndRestore("backup", 1))
    try:
        model.fit(x, y, 16, 9, callbacks=hooks)
    finally:
        fault == "split" or model.save("last.keras")
"""
OWN_LOOP = """
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / 16
            loss *= strategy.num_replicas_in_sync if fault == "scale" else 1
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(on_replica, batch), None))
    batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(70).repeat().batch(16)
    for batch in strategy.experimental_distribute_dataset(batches):
        step(batch)
"""
APPLICATION = """
    import sys, keras, numpy as np, tf_crossdev

    strategy = tf_crossdev.MultiWorkerStrategy()
    with strategy.scope():
        make = getattr(keras.applications, sys.argv[1])
        model = make(weights=None, input_shape=(32, 32, 3), classes=10)
        model.compile("adam", "sparse_categorical_crossentropy")
    generator = np.random.default_rng(0)
    model.fit(generator.random((44, 32, 32, 3)), generator.integers(10, size=44), batch_size=16)
"""


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """Runs the command with forked workers, which need not import TensorFlow again."""

    def run_script(arguments):
        os.chdir(tmp_path)
        script_runner.main(*arguments)

    def supervise(program, specs):
        assert program[1:3] == ["-m", script_runner.__name__]
        forked = [
            workers.Process(run_script, program[3:], environment=x.environment) for x in specs
        ]
        with workers.ended(forked):
            for process in forked:
                process.outcome(900)
        return JobResult(0, False)

    def run(source, *arguments, options=("--json",)):
        (tmp_path / "my script.py").write_text(textwrap.dedent(source))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(["verify", *options, "my script.py", *arguments])
        return status, json.loads(output.getvalue()) if "--json" in options else output.getvalue()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "supervise", supervise)
    return run


def test_the_command_finds_a_learning_rate_that_follows_the_number_of_workers(tmp_path):
    (tmp_path / "my script.py").write_text(textwrap.dedent(SCALED_RATE))
    program = [sys.executable, "-m", "tf_crossdev", "verify", "--json", "my script.py"]
    done = subprocess.run(program, cwd=tmp_path, stdout=subprocess.PIPE, timeout=300)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["error"]) == (1, False, None)
    assert result["first_difference"]["step"] == 1
    assert "only/kernel" in result["first_difference"]["variable"]
    assert "learning rate" in result["cause"]


def test_notices_are_shown_and_their_words_decide_nothing():
    report = {"steps": 3, "error": None, "has_strategy": True, "seconds_a_step": None}
    notices = ["several workers are no faster", "the workers have built different models"]
    result = verdict.verdict(2, report, report | {"notices": notices})
    assert (result["ok"], result["cause"], result["notices"]) == (True, None, notices)
    assert verdict.as_text(result).splitlines()[1:] == [f"Notice: {x}" for x in notices]


def test_a_right_script_passes_with_both_speeds_and_writes_nothing(verify, tmp_path):
    status, text = verify(START + FIT, "none", options=["--steps", "7"])
    assert status == 0 and "SAME, but for rounding, over 7 steps on 2 workers" in text
    assert "largest difference" in text and "ms alone" in text
    assert "100% of the step's arithmetic is divided" in text
    assert [path.name for path in tmp_path.iterdir()] == ["my script.py"]


@pytest.mark.exhaustive
def test_a_right_loop_of_ones_own_passes(verify):
    status, result = verify(START + OWN_LOOP, "none", options=["--json", "-n", "3"])
    assert (status, result["ok"], result["steps"]) == (0, True, 10)
    assert result["largest_difference"]["difference"] < 1e-4 and result["speedup"] > 0


@pytest.mark.parametrize(
    ("loop", "fault", "cause", "step"),
    [
        exhaustive(FIT, "norm", "sync_batch_norm=False", 1, id="norm"),
        exhaustive(FIT, "split", "an unseeded split", None, id="split"),
        exhaustive(OWN_LOOP, "mixing", "mixes examples", 1, id="mixing in a loop"),
        exhaustive(OWN_LOOP, "scale", "not divided by the global batch", 1, id="scale in a loop"),
    ],
)
def test_a_planted_fault_fails_and_is_named(loop, fault, cause, step, verify):
    status, result = verify(START + loop, fault)
    assert (status, result["ok"]) == (1, False)
    assert cause in result["cause"]
    assert (result["first_difference"] or {}).get("step") == step


@pytest.mark.exhaustive
def test_a_step_that_is_not_divided_at_all_agrees_but_does_not_pass(verify):
    status, result = verify(START + FIT, "eager")
    assert (status, result["first_difference"], result["divided"]) == (1, None, 0)
    assert "run_eagerly" in result["explanation"] and "whole batch" in result["cause"]


@pytest.mark.exhaustive
def test_a_script_that_trains_nothing_does_not_pass(verify):
    status, result = verify(START, "none")
    assert status == 1 and "trains nothing" in result["error"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0"])
def test_a_stock_application_passes(name, verify):
    status, result = verify(APPLICATION, name)
    assert (status, result["steps"]) == (0, 3), result


def changes(gradients, noise):
    """Of weights and their momentum, under an optimizer that steps by the gradient's sign."""
    found = []
    for i, (gradient, error) in enumerate(zip(gradients, noise, strict=True)):
        alone, ours, ones = (
            np.float32(gradient),
            np.float32(gradient + error),
            np.ones(len(gradient), "f"),
        )
        steps = [ones - np.float32(0.01) * np.sign(x) for x in (alone, ours)]
        found.append(tolerances.change_of(f"weight {i}", "weight", True, ones, *steps))
        found.append(tolerances.change_of(f"momentum {i}", "slot", False, 0 * ones, alone, ours))
    return found


def test_a_gradient_of_pure_rounding_is_no_fault_but_one_of_another_scale_is():
    generator = np.random.default_rng(0)
    real, rounding, other = generator.normal(size=500), *generator.normal(size=(2, 8)) * 1e-8
    assert tolerances.first_fault(changes([real, rounding], [real * 1e-6, other]), False) is None
    assert (
        tolerances.first_fault(changes([real, rounding], [real * 0.2, other]), False).name
        == "momentum 0"
    )
    assert tolerances.first_fault(changes([real], [real * np.nan]), False) is not None


UNCHANGED = """
    import keras, numpy as np, tensorflow as tf

    x = np.random.default_rng().normal(size=(12, 2)) + tf.random.normal([12, 2]).numpy()
    noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(2,))
    model = keras.Sequential([keras.Input([2]), noise, keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    model.fit(x, x, batch_size=4)
"""
FUNCTION = """
    import numpy as np, tensorflow as tf, tf_crossdev

    strategy, weight = tf_crossdev.MultiWorkerStrategy(), tf.Variable(tf.random.normal([2, 2]))

    checkpoint = tf.train.Checkpoint(weight=weight)
    manager = tf.train.CheckpointManager(checkpoint, "checkpoints", 1)
    checkpoint.restore(manager.latest_checkpoint)

    @strategy.function
    def step(x):
        weight.assign_sub(0.1 * tf.transpose(x) @ (x @ weight))

    for x in np.random.default_rng(0).normal(size=(4, 6, 2)).astype("float32"):
        step(x)
        manager.save()
        checkpoint.save("others/last")
"""


@pytest.mark.parametrize("source", [UNCHANGED, FUNCTION], ids=["unchanged", "function"])
def test_a_script_without_a_strategy_or_with_a_function_is_the_same(source, verify, tmp_path):
    status, result = verify(source)
    assert (status, result["steps"], result["divided"]) == (0, 3, 1), result["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["my script.py"]


@pytest.mark.exhaustive
def test_per_worker_data_is_named_as_the_reason_for_a_difference(verify):
    status, result = verify(FUNCTION.replace("  step(x)\n", "  step(strategy.per_worker(x))\n"))
    assert status == 1 and "per_worker" in result["cause"]
