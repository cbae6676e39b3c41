import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tf_crossdev
from tests import workers

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as end:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert not end.value.code
    return output.getvalue()


def accuracy_in(output):
    return float(re.search(r"test accuracy: ([\d.]+)%", output)[1])


@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("keras_digits", [], 95),
        ("custom_loop", ["--epochs=3"], 90),
        ("fashion_mnist", ["--examples=2000", "--epochs=1", "--batch_size=64"], 55),
        ("image_folder", ["--examples=1000", "--folder={}/pictures"], 60),
        ("word_embeddings", ["--epochs=1"], 60),
        ("sharded_embedding", ["--epochs=1", "--export={}/plain.keras"], 65),
        ("kvstore_sparse", ["--epochs=3"], 88),
    ],
)
def test_on_two_workers(name, arguments, least, tmp_path):
    arguments = [argument.format(tmp_path) for argument in arguments]
    if (
        name in ("fashion_mnist", "image_folder")
        and not Path("/usr/share/datasets/fashion-mnist").exists()
    ):
        pytest.skip("needs Debian's dataset-fashion-mnist")
    chief, other = workers.run(lambda _: printed_by(name, *arguments), 2)
    assert accuracy_in(chief) >= least and other == ""


@pytest.mark.parametrize("arguments", [[], ["--cluster"]], ids=str)
@pytest.mark.exhaustive
def test_the_stock_strategy_with_our_ops(arguments):
    def run():
        return printed_by("mirrored_strategy", "--epochs=1", *arguments)

    with workers.ended([workers.Process(run)]) as (process,):
        assert accuracy_in(process.result()) >= 80


def test_the_kvstore_example_matches_one_plain_process():
    def work(_):
        example = runpy.run_path(str(EXAMPLES / "kvstore_sparse.py"))
        data = [array[:250] for array in example["load_data"]()]
        return data, example["train"](tf_crossdev.kvstore.create("dist_sync"), *data, epochs=2)

    ((features, labels), weight), (_, other) = workers.run(work, 2)
    expected = np.zeros_like(weight, "float64")
    for start in [0, 100, 200] * 2:
        ids, rows = features[start : start + 100], labels[start : start + 100]
        scores = np.exp(expected[ids].sum(1))
        errors = scores / scores.sum(1, keepdims=True) - np.eye(10)[rows]
        np.add.at(expected, ids, -errors[:, None] / 100)
    np.testing.assert_allclose(weight, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(weight, other)
