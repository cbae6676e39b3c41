import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tf_crossdev
from tests import workers
from tf_crossdev.cluster import find_cluster


@pytest.fixture(autouse=True)
def without_keras(monkeypatch):
    """As in a caller that has not loaded it. The workers then start in a moment."""
    monkeypatch.delitem(sys.modules, "keras", raising=False)


def test_closures_local_classes_and_large_arrays_go_there_and_back(capsys):
    class Box:
        def __init__(self, content):
            self.content = content

        def scale(self):
            return scale

    large, scale, method = np.arange(1 << 20), 3, Box.scale

    def work(box, *, offset):
        rank = find_cluster().rank
        large[:] += rank  # Its own copy.
        print("größe", rank)
        return Box(large * box.scale() + offset)

    boxes = tf_crossdev.launch(work, 2, args=(Box(None),), kwargs={"offset": 5})
    for rank, box in enumerate(boxes):
        assert type(box) is Box and box.content.flags.writeable
        np.testing.assert_array_equal(box.content, (np.arange(1 << 20) + rank) * 3 + 5)
    assert Box.scale is method and large[0] == 0
    assert capsys.readouterr().out == "[0] größe 0\n"


def test_a_restart_follows_a_death_and_the_cause_is_raised_and_not_a_secondary_error(
    tmp_path, capsys
):
    class Odd(Exception):
        pass

    def work():
        if find_cluster().rank == 0:
            (tmp_path / "secondary").touch()
            raise tf_crossdev.MismatchError("any words", ranks=[1])
        while not (tmp_path / "secondary").exists():
            time.sleep(0.01)
        (tmp_path / "secondary").unlink()
        time.sleep(0.3)
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        raise Odd("the cause has given up")

    with pytest.raises(Odd, match="the cause") as raised:
        tf_crossdev.launch(work, 2, max_restarts=1)
    assert 'raise Odd("the cause has given up")' in str(raised.value.__cause__)
    assert "restart 1 of 1, after WorkerLostError: worker 1 ended" in capsys.readouterr().err


def losing_the_chief():
    """Is written for one process."""
    import keras

    keras.utils.set_random_seed(0)
    x, model = np.random.normal(size=(24, 2)), keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    cluster = find_cluster()

    def die(epoch, _):
        if epoch == 1 and (cluster.rank, cluster.size) == (0, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    dying = keras.callbacks.LambdaCallback(on_epoch_begin=die)
    return model.fit(x, x[:, 0], 8, 3, verbose=0, callbacks=[dying]).history["loss"]


@pytest.mark.exhaustive
def test_with_min_workers_the_survivors_return_the_result_of_one_process():
    (losses,) = tf_crossdev.launch(losing_the_chief, 2, min_workers=1)
    np.testing.assert_allclose(losses, workers.run(lambda _: losing_the_chief(), 1)[0], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((print, 0), {}, "num_workers must be a whole number from 1 to 64"),
        ((print, 2.0), {}, "num_workers"),
        ((None, 2), {}, "fn must be a function"),
        ((print, 2), {"args": np.ones(3)}, r"args=\(x,\)"),
        ((print, 2), {"max_restarts": -1}, "max_restarts"),
        ((print, 2), {"args": [threading.Lock()]}, "cannot be sent.*lock"),
    ],
)
def test_bad_arguments_are_explained(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tf_crossdev.launch(*arguments, **options)


def test_a_module_that_launches_as_it_is_imported_is_stopped(tmp_path):
    source = "import tf_crossdev\ndef work(): pass\ntf_crossdev.launch(work, 1)"
    (tmp_path / "careless.py").write_text(source)
    command = [sys.executable, "-c", "import careless"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and '__name__ == "__main__"' in done.stderr
