import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from absl.testing import flagsaver

import tf_crossdev
from tests import workers
from tests.marks import exhaustive
from tf_crossdev._util.patching import Patch, Patches, defining_class

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(name, *arguments):
    sys.argv = [name, *arguments]
    with (
        flagsaver.flagsaver(),  # The next example defines flags of the same names.
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert not end.value.code
    return output.getvalue()


def accuracy_in(output):
    return float(re.search(r"test accuracy: ([\d.]+)%", output)[1])


@pytest.fixture(scope="module")
def on_two_workers():
    """Runs a function on workers of this module's own: examples leave their strategies open."""
    pool = workers.Pool()

    def run(function):
        pool.start(function, workers.environments(2))
        return pool.results()

    yield run
    with contextlib.suppress(AssertionError):  # A failure makes a pool end its processes.
        run(sys.exit)


def needs_data(name):
    is_installed = Path("/usr/share/datasets/fashion-mnist").exists()
    if name in ("fashion_mnist", "image_folder") and not is_installed:
        pytest.skip("needs Debian's dataset-fashion-mnist")


@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("keras_digits", [], 95),
        ("custom_loop", ["--epochs=3"], 90),
        ("kvstore_sparse", ["--epochs=3"], 88),
        exhaustive("fashion_mnist", ["--examples=2000", "--epochs=1", "--batch_size=64"], 55),
        exhaustive("image_folder", ["--examples=1000", "--folder={}/pictures"], 60),
        exhaustive("two_towers", ["--epochs=2"], 25),
        exhaustive("word_embeddings", ["--epochs=1"], 60),
        exhaustive("sharded_embedding", ["--epochs=1", "--export={}/plain.keras"], 65),
    ],
)
def test_an_example_learns_on_two_workers(name, arguments, least, on_two_workers, tmp_path):
    needs_data(name)
    arguments = [argument.format(tmp_path) for argument in arguments]
    chief, other = on_two_workers(lambda _: printed_by(name, *arguments))
    assert accuracy_in(chief) >= least and other == ""


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fashion_mnist", ["--examples=32", "--batch_size=16"]),
        exhaustive("image_folder", ["--examples=64", "--folder={}/pictures"]),
        exhaustive("word_embeddings", []),
        exhaustive("two_towers", ["--export={}/queries"]),
        ("sharded_embedding", ["--export={}/plain.keras"]),
    ],
)
def test_a_larger_example_runs_for_two_steps(name, arguments, on_two_workers, tmp_path):
    needs_data(name)

    def work(_):
        steps = []

        def short_fit(original, model, *args, **kwargs):
            history = original(model, *args, **kwargs, steps_per_epoch=2)
            steps.append(int(model.optimizer.iterations))
            return history

        with Patches(
            lambda: [Patch(defining_class(keras.Model, "fit"), "fit", short_fit)]
        ).applied():
            return printed_by(name, "--epochs=1", *(x.format(tmp_path) for x in arguments)), steps

    (chief, steps), other = on_two_workers(work)
    assert 0 <= accuracy_in(chief) <= 100 and steps == [2] and other == ("", [2])


@pytest.mark.parametrize("arguments", [[], ["--cluster"]], ids=str)
@pytest.mark.exhaustive
def test_the_stock_strategy_with_our_ops(arguments):
    def run():
        return printed_by("mirrored_strategy", "--epochs=1", *arguments)

    with workers.ended([workers.Process(run)]) as (process,):
        assert accuracy_in(process.result()) >= 80


def test_the_kvstore_example_matches_one_plain_process(on_two_workers):
    def work(_):
        with flagsaver.flagsaver():
            example = runpy.run_path(str(EXAMPLES / "kvstore_sparse.py"))
        data = [array[:250] for array in example["load_data"]()]
        return data, example["train"](tf_crossdev.kvstore.create("dist_sync"), *data, epochs=2)

    ((features, labels), weight), (_, other) = on_two_workers(work)
    expected = np.zeros_like(weight, "float64")
    for start in [0, 100, 200] * 2:
        ids, rows = features[start : start + 100], labels[start : start + 100]
        scores = np.exp(expected[ids].sum(1))
        errors = scores / scores.sum(1, keepdims=True) - np.eye(10)[rows]
        np.add.at(expected, ids, -errors[:, None] / 100)
    np.testing.assert_allclose(weight, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(weight, other)
