"""What `tf-crossdev run` does for a script without a strategy, and what it leaves to one with."""

import json
import os
import re
import subprocess
import sys
import tarfile
import textwrap

import keras
import numpy as np
import pytest

import tf_crossdev
from tests import workers
from tests.keras import parity
from tf_crossdev.errors import ClusterConfigError
from tf_crossdev.launcher.unchanged import script, seeds

COMMAND = [sys.executable, "-m", "tf_crossdev", "run"]
RANK = "import json, os, sys\nrank = json.loads(os.environ['TF_CONFIG'])['task']['index']\n"
DRAWS = """
import random, numpy as np
drawn = [random.random(), np.random.rand(), np.random.default_rng().random()]
"""
NOTE = "print(json.dumps(drawn), file=open(f'drawn{rank}', 'a'), flush=True)\n"


def written(tmp_path, code):
    (path := tmp_path / "train.py").write_text(RANK + textwrap.dedent(code))
    return str(path)


def run(tmp_path, code, *options, **environment):
    command = [*COMMAND, "-n", "2", *options, written(tmp_path, code)]
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def drawn(tmp_path):
    """By rank, what each start has drawn."""
    texts = [(tmp_path / f"drawn{rank}").read_text() for rank in range(2)]
    return np.array([list(map(json.loads, text.splitlines())) for text in texts])


def in_workers(tmp_path, code):
    """Runs a script on two workers that have loaded TensorFlow. Returns their output."""
    path = written(tmp_path, code)
    with workers.started(lambda _: (os.chdir(tmp_path), script.run([path])), 2) as processes:
        workers.results(processes)
        return [process.output() for process in processes]


def test_the_seed_is_common_new_for_each_job_and_kept_across_restarts(tmp_path):
    assert run(tmp_path, DRAWS + NOTE + "sys.exit(3)", "--max-restarts", "1").returncode == 3
    assert run(tmp_path, DRAWS + NOTE).returncode == 0
    for _ in range(2):
        assert run(tmp_path, DRAWS + NOTE, TF_CROSSDEV_SEED=" 7 ").returncode == 0
    chief, other = drawn(tmp_path)
    assert (chief == other).all() and (chief[0] == chief[1]).all() and (chief[1] != chief[2]).all()
    assert (chief[3] == chief[4]).all() and chief[3, 1] == np.random.RandomState(7).rand()


@pytest.mark.parametrize("text", ["-1", "4294967296", "1.5", "seven", "9" * 5000])
def test_a_seed_that_is_no_seed_is_refused(text, monkeypatch):
    monkeypatch.setenv(seeds.VARIABLE, text)
    with pytest.raises(ClusterConfigError, match="not a whole number from 0 to 4294967295"):
        seeds.for_new_job()


@pytest.mark.parametrize("way", ["--plain", "a strategy"])
def test_a_plain_run_or_a_script_that_names_a_strategy_gets_no_help(way, tmp_path):
    code = DRAWS + NOTE + "print('hello')\n"
    unused = "def make(): return tf_crossdev.MultiWorkerStrategy()"
    done = run(tmp_path, code, way) if way == "--plain" else run(tmp_path, code + unused)
    assert sorted(done.stdout.splitlines()) == ["[0] hello", "[1] hello"]
    assert np.not_equal(*drawn(tmp_path)).all()
    assert ("nothing was distributed" in done.stderr) == (way != "--plain")


def test_output_shows_once_and_the_script_runs_as_under_python(tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'found'")
    code = """
    import beside
    print(__name__, beside.NAME, sys.argv[1:], 'tensorflow' in sys.modules, 'numpy' in sys.modules)
    print('a warning', file=sys.stderr)
    os.system('echo from a child')
    """
    done = run(tmp_path, code)
    assert done.stdout == "[0] __main__ found [] False False\n[0] from a child\n"
    assert done.stderr.count("a warning") == done.stderr.count("nothing was distributed") == 1


@pytest.mark.parametrize("end", ["1 / 0", "sys.exit(3)", "os._exit(3)", "os.kill(os.getpid(), 9)"])
def test_the_output_of_a_worker_that_fails_is_shown(end, tmp_path):
    done = run(tmp_path, f"print('so far', rank)\nif rank: {end}")
    assert done.returncode and done.stdout == "[0] so far 0\n" and "[1] so far 1" in done.stderr
    assert "tf-crossdev: worker 1" in done.stderr and "runpy" not in done.stderr
    assert ('train.py", line 4' in done.stderr) == (end == "1 / 0")


def test_under_another_launcher_the_command_without_n_is_one_worker(tmp_path):
    command = [*COMMAND, written(tmp_path, DRAWS + NOTE + "print('hello')")]
    for _ in range(2):
        started = [
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | x, stdout=subprocess.PIPE)
            for x in workers.environments(2)
        ]
        assert [process.communicate(timeout=60)[0] for process in started] == [b"hello\n", b""]
    chief, other = drawn(tmp_path)
    assert (chief == other).all() and (chief[0] != chief[1]).all()


def test_a_strategy_from_another_module_takes_the_help_away(tmp_path):
    (tmp_path / "setup.py").write_text("import tf_crossdev\ntf_crossdev.MultiWorkerStrategy()")
    code = "import random, numpy; random.seed(1); numpy.random.default_rng()\n"
    code += "print('before'); import setup; print('after')\n"
    code += DRAWS + "import tensorflow as tf; drawn.append(float(tf.random.normal([])))\n" + NOTE
    for output in in_workers(tmp_path, code):
        assert re.findall("before$|after$|nothing was", output, re.M) == ["before", "after"]
        assert "draws the same numbers" in output
    assert np.equal(*drawn(tmp_path)).tolist() == [[True, False, False, False]]


def test_a_script_without_any_seed_trains_one_model_and_is_told_of_its_own_loop(tmp_path):
    code = """
    import keras, numpy as np, tensorflow as tf
    from sklearn.model_selection import train_test_split
    x = train_test_split(np.random.default_rng().normal(size=(40, 2)))[0]
    model = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    on_the_chief = type("Logger", (keras.callbacks.TensorBoard,), {
        "__init__": keras.callbacks.Callback.__init__, "set_model": lambda *_: None,
        **dict.fromkeys((x for x in vars(keras.callbacks.TensorBoard) if x[:3] == "on_"),
                        lambda *_, **__: np.random.rand())})
    model.fit(x + tf.random.normal(x.shape).numpy(), x[:, 0], callbacks=[on_the_chief()])
    model.optimizer.apply([tf.ones_like(x) for x in model.trainable_weights])
    drawn = [*model.get_weights()[0].ravel().tolist(), np.random.rand()]
    """
    chief, other = in_workers(tmp_path, textwrap.dedent(code) + NOTE)
    assert np.equal(*drawn(tmp_path)).all() and "tf_crossdev" not in other
    assert "applied outside of fit" in chief and "nothing was distributed" not in chief


def test_the_common_seed_leaves_unseeded_draws_as_varied_as_in_one_process(tmp_path):
    code = """
    import multiprocessing, keras, numpy as np, tensorflow as tf
    def in_a_child():
        ours, theirs = multiprocessing.Pipe()
        if not os.fork():
            theirs.send(np.random.default_rng().random())
            os._exit(0)
        return ours.recv()
    def drawing(draw):
        return [float(draw()), float(draw())]
    drawn = drawing(in_a_child) + drawing(lambda: tf.random.normal([]))
    drawn += drawing(lambda: (keras.backend.clear_session(False), tf.random.normal([]))[1])
    drawn += drawing(lambda: next(iter(tf.data.Dataset.range(10**4).shuffle(10**4))) / 1)
    drawn += drawing(lambda: tf.random.Generator.from_non_deterministic_state().normal([]))
    noisy = tf.data.Dataset.range(1).map(lambda _: tf.random.normal([]))
    in_graphs = drawing(lambda: next(iter(noisy)))
    in_graphs += drawing(lambda: tf.function(lambda: tf.random.normal([]))())
    assert len({*drawn, *in_graphs}) == 14, (drawn, in_graphs)
    """
    in_workers(tmp_path, textwrap.dedent(code) + NOTE)
    assert np.equal(*drawn(tmp_path)).all()


def test_a_save_before_any_loop_is_written_once_and_nothing_counts_as_distributed(tmp_path):
    code = """
    import keras
    class Noting(keras.layers.Dense):
        def save_own_variables(self, store):
            print(file=open("writes", "a"))
            super().save_own_variables(store)
    model = keras.Sequential([keras.Input([2]), Noting(1)])
    for _ in range(5):
        model.save_weights("first.weights.h5")
        model.load_weights("first.weights.h5")
    """
    chief, _ = in_workers(tmp_path, code)
    assert (tmp_path / "writes").read_text() == "\n" * 5 and "nothing was distributed" in chief


@pytest.mark.exhaustive
def test_an_archive_is_fetched_and_unpacked_once(tmp_path):
    (tmp_path / "data.txt").write_text("contents")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(tmp_path / "data.txt", "data.txt")
    code = f"""
    import keras
    from keras.src.utils import file_utils
    unpack = file_utils.extract_archive
    file_utils.extract_archive = lambda *x: (open("unpacked", "a").write("x"), unpack(*x))[1]
    folder = keras.utils.get_file(origin="file://{tmp_path}/data.tar", extract=True, cache_dir=".")
    assert open(folder + "/data.txt").read() == "contents"
    """
    done = run(tmp_path, code, KERAS_HOME=str(tmp_path))
    assert done.returncode == 0 and (tmp_path / "unpacked").read_text() == "x", done.stderr


@pytest.mark.exhaustive
def test_launch_takes_a_function_without_a_strategy(capfd):
    x, y = parity.data(12)
    model = parity.network()
    model.compile("sgd", "mse")

    def train():
        print("training")
        model.fit(x, y, verbose=0)
        return model, model.distribute_strategy.explain(model).divided, np.random.rand()

    (chiefs, *first), (_, *second) = tf_crossdev.launch(train, 2)
    model.fit(x, y, verbose=0)
    parity.assert_close(chiefs.get_weights(), model.get_weights())
    assert isinstance(chiefs, keras.Model) and first == second and first[0] == 1
    assert capfd.readouterr().out == "[0] training\n"
