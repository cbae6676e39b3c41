import contextlib
import os
import sys
import traceback

import keras
import pytest
import tensorflow as tf

import tf_crossdev
from tests import workers
from tests.keras.parity import data, network
from tf_crossdev._util import patching

PACKAGE = os.path.dirname(tf_crossdev.__file__) + os.sep
LEFT_BY_PYTHON = ["wrapper"] if sys.version_info < (3, 11) else []


def ours_in(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [frame.name for frame in frames if frame.filename.startswith(PACKAGE)]


def fail(*_):
    raise KeyError("the user's") from ValueError("its cause")


class Failing(keras.layers.Layer):
    def call(self, x, training=False):
        return fail() if training else x


class FailingData(keras.utils.PyDataset):
    num_batches, __getitem__ = 2, fail


def error_under_fit(strategy, where):
    with strategy.scope():
        model = network(*[Failing()] * (where == "layer"))
        model.compile("sgd", fail if where == "loss" else "mse")
    hooks = [keras.callbacks.LambdaCallback(on_epoch_begin=fail)] * (where == "callback")
    with pytest.raises(KeyError) as raised:
        model.fit(*[FailingData()] if where == "dataset" else data(8), callbacks=hooks, verbose=0)
    return raised.value


@pytest.mark.parametrize("where", ["layer", "loss", "callback", "dataset"])
def test_an_error_under_fit_shows_the_users_frames_and_not_ours(where):
    def work(strategy):
        error = error_under_fit(strategy, where)
        return ours_in(error), traceback.extract_tb(error.__traceback__)[-1].name

    assert workers.run_strategy(work, 2) == [(LEFT_BY_PYTHON, "fail")] * 2


@pytest.mark.parametrize("switch", [tf.debugging, keras.config], ids=["tensorflow", "keras"])
def test_either_switch_shows_our_frames_also_those_of_a_replicas_thread(switch):
    strategy = tf_crossdev.MultiWorkerStrategy(devices=workers.cpus(2))
    nested = patching.wrap(patching.wrap(fail, lambda inner: inner()), lambda inner: inner())
    run = patching.wrap(strategy.run, lambda original: original(nested))
    with contextlib.closing(strategy), contextlib.ExitStack() as restore:
        restore.callback(switch.enable_traceback_filtering)
        switch.disable_traceback_filtering()
        with pytest.raises(KeyError) as raised:
            run()
    assert ours_in(raised.value).count("wrapper") == 3


def test_our_frame_stays_if_it_has_raised_and_so_does_a_cause():
    with pytest.raises(StopIteration) as raised:
        patching.wrap(patching.defining_class, lambda inner: inner(int, "no such name"))()
    assert ours_in(raised.value) == [*LEFT_BY_PYTHON, "defining_class"]
    with pytest.raises(KeyError) as raised:
        patching.wrap(fail, lambda inner: inner())()
    assert ours_in(raised.value) == LEFT_BY_PYTHON and str(raised.value.__cause__) == "its cause"
