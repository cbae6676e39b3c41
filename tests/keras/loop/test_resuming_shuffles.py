"""Validation data whose order depends on how far earlier passes have read, or on training's."""

import contextlib

import keras
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import workers
from tests.keras.loop.resuming import Restartable, interruption
from tests.keras.loop.test_models_and_callbacks import compiled_network
from tests.keras.parity import assert_close, data, trained
from tf_crossdev.data.tf_data.shuffles import counter_of
from tf_crossdev.data.tf_data.stages import Stage


def shuffled(count, seed=0):
    examples = tf.data.Dataset.from_tensor_slices(data(count, seed=seed))
    return examples.map(lambda x, y: (2 * x, y)).shuffle(count)


def repeated_validation(steps, change=lambda dataset: dataset):
    validation = change(shuffled(12, 1)).repeat().batch(4)
    return {"x": shuffled(16).batch(4), "validation_data": validation, "validation_steps": steps}


def shared():
    dataset = shuffled(16).batch(4)
    return {"x": dataset, "validation_data": dataset, "validation_steps": 2}


def take_and_skip(repeats=1, **more):
    dataset = shuffled(48)
    training = dataset.take(16 if repeats == 1 else 40).batch(4).repeat(repeats)
    return {"x": training, "validation_data": dataset.skip(40).batch(4), **more}


INPUTS = {
    "repeated validation": lambda: repeated_validation(3),
    "take and skip": take_and_skip,
    "one long pass that shares": lambda: take_and_skip(-1, steps_per_epoch=4),
    "shared": shared,
    "part of a repetition": lambda: repeated_validation(2),
    "of unknown length": lambda: repeated_validation(3, lambda x: x.filter(lambda *_: True)),
}


@pytest.mark.exhaustive
def test_validation_resumes_with_the_rows_of_an_undisturbed_run(tmp_path):
    def script(scope, root, stops):
        model, results = Restartable(scope), {}
        for kind in ("repeated validation", "take and skip"):
            for stop in stops:
                result = model.fit(root / kind, INPUTS[kind], stop, 9, epochs=5)
            results[kind] = result["weights"], result["history"]["val_loss"]
        return results

    resumed = workers.run_strategy(lambda s: script(s.scope, tmp_path / "a", [9, None]), 2)[0]
    plain = script(contextlib.nullcontext, tmp_path / "b", [None])
    assert_close(resumed, {kind: (x[0], x[1][2:]) for kind, x in plain.items()})


def job(scope, folder, kind, stop=None, inputs=None):
    """Its epochs have 4 steps."""
    keras.utils.set_random_seed(0)
    model = compiled_network(scope)
    hooks = [keras.callbacks.BackupAndRestore(str(folder), 1), interruption(model, stop)]
    with contextlib.suppress(InterruptedError):
        result = trained(model, **inputs or INPUTS[kind](), epochs=7, callbacks=hooks)
        return result["weights"], result["history"]["val_loss"][-4:]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", INPUTS)
def test_each_kind_of_validation_resumes_in_a_new_model(kind, tmp_path):
    workers.run_strategy(lambda s: job(s.scope, tmp_path / "a", kind, 13), 2)
    resumed = workers.run_strategy(lambda s: job(s.scope, tmp_path / "a", kind), 2)[0]
    assert_close(resumed, job(contextlib.nullcontext, tmp_path / "b", kind))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", INPUTS)
def test_validation_resumes_on_the_same_dataset_objects_after_several_stops(kind, tmp_path):
    def work(strategy):
        keras.utils.set_random_seed(0)
        inputs = INPUTS[kind]()
        return [job(strategy.scope, tmp_path / "a", kind, x, inputs) for x in (6, 8, 13, None)][-1]

    resumed = workers.run_strategy(work, 2)[0]
    assert_close(resumed, job(contextlib.nullcontext, tmp_path / "b", kind))


@settings(max_examples=10)
@given(st.integers(0, 5), st.integers(0, 9))
def test_a_shuffle_that_is_set_to_a_count_gives_the_order_of_that_pass(passes, count):
    dataset, twin = (tf.data.Dataset.range(20).shuffle(20, seed=1) for _ in range(2))
    for _ in range(passes):
        iter(dataset)
    counter = counter_of(Stage(dataset))
    assert counter.count == passes
    counter.count = count
    orders = [list(twin.as_numpy_iterator()) for _ in range(count + 1)]
    assert list(dataset.as_numpy_iterator()) == orders[count]
