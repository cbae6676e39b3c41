"""`tf-crossdev verify` on scripts that are right, and on some with a planted fault."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.marks import exhaustive
from tf_crossdev.cli.verify import judging

START = """
    import sys, keras, numpy as np, tensorflow as tf, tf_crossdev
    from keras import layers

    strategy, fault = tf_crossdev.MultiWorkerStrategy(), sys.argv[1]
    x, y = np.random.default_rng(0).normal(size=(2, 70, 4)).astype("float32")
    if fault == "split":
        chosen = np.random.permutation(70)[:60]
        x, y = x[chosen], y[chosen]
    middle = {
        "norm": lambda: layers.BatchNormalization(),
        "mixing": lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)),
        "noise": lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))),
    }.get(fault, lambda: layers.Dropout(0.2))
    with strategy.scope():
        first = keras.Input([4]), layers.Dense(8, "tanh")
        model = keras.Sequential([*first, middle(), layers.Dense(4)])
        model.compile("adam", "mse")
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

    strategy = tf_crossdev.MultiWorkerStrategy(sync_batch_norm=sys.argv[2] == "True")
    with strategy.scope():
        make = getattr(keras.applications, sys.argv[1])
        model = make(weights=None, input_shape=(32, 32, 3), classes=10)
        model.compile("adam", "sparse_categorical_crossentropy")
    generator = np.random.default_rng(0)
    model.fit(generator.random((44, 32, 32, 3)), generator.integers(10, size=44), batch_size=16)
"""


def verify(folder, source, *arguments, options=("--json",)):
    (folder / "my script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "tf_crossdev", "verify", *options, "my script.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    print(done.stderr[-3000:])
    return done.returncode, json.loads(done.stdout) if "--json" in options else done.stdout


def test_a_right_script_passes_with_both_speeds_and_writes_nothing(tmp_path):
    status, text = verify(tmp_path, START + FIT, "none", options=["--steps", "7"])
    assert status == 0 and "SAME, but for rounding, over 7 steps on 2 workers" in text
    assert "largest difference" in text and "ms alone" in text
    assert [path.name for path in tmp_path.iterdir()] == ["my script.py"]


@pytest.mark.exhaustive
def test_a_right_loop_of_ones_own_passes(tmp_path):
    status, result = verify(tmp_path, START + OWN_LOOP, "none", options=["--json", "-n", "3"])
    assert (status, result["ok"], result["steps"]) == (0, True, 10)
    assert result["largest_difference"]["difference"] < 1e-4 and result["speedup"] > 0


@pytest.mark.parametrize(
    ("loop", "fault", "cause", "step"),
    [
        exhaustive(FIT, "norm", "unsynchronized batch normalization", 1, id="norm"),
        exhaustive(FIT, "split", "an unseeded split", None, id="split"),
        exhaustive(
            FIT, "mixing", "mixes examples: the output of the layer 'lambda'", None, id="mixing"
        ),
        exhaustive(FIT, "noise", "do not come from keras.random", 1, id="noise"),
        exhaustive(OWN_LOOP, "mixing", "mixes examples", 1, id="mixing in a loop"),
        exhaustive(OWN_LOOP, "scale", "not divided by the global batch", 1, id="scale in a loop"),
    ],
)
def test_a_planted_fault_fails_and_is_named(loop, fault, cause, step, tmp_path):
    status, result = verify(tmp_path, START + loop, fault)
    assert (status, result["ok"]) == (1, False) and cause in result["cause"]
    assert (result["first_difference"] or {}).get("step") == step


@pytest.mark.exhaustive
def test_a_script_that_trains_nothing_does_not_pass(tmp_path):
    status, result = verify(tmp_path, START, "none")
    assert status == 1 and "trains nothing" in result["error"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0"])
def test_a_stock_application_passes_with_sync_batch_norm(name, tmp_path):
    status, result = verify(tmp_path, APPLICATION, name, "True")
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
        found.append(judging.change_of(f"weight {i}", "weight", True, ones, *steps))
        found.append(judging.change_of(f"momentum {i}", "slot", False, 0 * ones, alone, ours))
    return found


def test_a_gradient_of_pure_rounding_is_no_fault_but_one_of_another_scale_is():
    generator = np.random.default_rng(0)
    real, dust, other = generator.normal(size=500), *generator.normal(size=(2, 8)) * 1e-8
    assert judging.faulty(changes([real, dust], [real * 1e-6, other]), False) is None
    assert judging.faulty(changes([real, dust], [real * 0.2, other]), False).name == "momentum 0"
    assert judging.faulty(changes([real], [real * np.nan]), False) is not None
