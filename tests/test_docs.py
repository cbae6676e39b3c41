"""Runs the Python in the README and the manual, except what is marked as needing a cluster."""

import os
import re
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tf_crossdev
from tests import workers
from tests.keras import parity
from tests.marks import exhaustive
from tf_crossdev.launcher.unchanged import worker

ROOT = Path(__file__).parents[1]
STARTS_WORKERS = re.compile(r"launch\(|run_workers\(")  # Those import TensorFlow anew.
SNIPPETS = [
    (exhaustive if STARTS_WORKERS.search(code) else pytest.param)(code, id=f"{page.name}-{i}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


RECIPES = re.findall(
    r'^## ([^\n]*)\n.*?title="before"\n(.*?)```.*?title="after"\n(.*?)```',
    (ROOT / "docs/migrating.md").read_text(),
    re.S | re.M,
)


def running(code, folder):
    """Returns a function that runs the code, and returns the weights of its `model`."""
    (path := folder / f"train{len(code)}.py").write_text(code)

    def run(_):
        os.chdir(folder)
        with (
            worker.helping(compile(code, path, "exec"))
            if "tf_crossdev" not in code
            else nullcontext()
        ):
            model = runpy.run_path(str(path), run_name="__main__").get("model")
        return model and [x.numpy() for x in model.weights]

    return run


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs_and_all_workers_end_with_one_model(code, tmp_path):
    count = 1 if STARTS_WORKERS.search(code) else 2
    results = workers.run(running(code, tmp_path), count, 300)
    np.testing.assert_equal(results[-1], results[0])


def fake_horovod():
    """As much of Horovod as the recipe uses. Equal seeds make its broadcast needless."""
    strategy = tf_crossdev.MultiWorkerStrategy()

    def averaging(tape):
        return SimpleNamespace(gradient=lambda *x: strategy.reduce("MEAN", tape.gradient(*x), None))

    sys.modules["horovod"] = package = SimpleNamespace(__path__=[])
    sys.modules["horovod.tensorflow"] = package.tensorflow = SimpleNamespace(
        init=lambda: None,
        size=lambda: strategy.num_workers,
        rank=lambda: strategy.rank,
        DistributedGradientTape=averaging,
        broadcast_variables=lambda *_, **__: None,
    )


@pytest.mark.parametrize(("title", "before", "after"), RECIPES, ids=[x[0] for x in RECIPES])
def test_a_recipe_gives_the_same_weights_before_and_after(title, before, after, tmp_path):
    for i, count in enumerate([40, 32]):
        rows = np.random.default_rng(i).normal(size=(count, 5))
        np.savetxt(tmp_path / f"part-{i}.csv", rows, delimiter=",")
    (path := tmp_path / "before.py").write_text(before)

    def run_before(_):
        os.chdir(tmp_path)
        if "Horovod" in title:
            fake_horovod()
        return runpy.run_path(str(path))["model"].get_weights()

    expected = workers.run(run_before, 2 if title.startswith("From") else 1)[0]
    assert len(RECIPES) == 4
    for weights in workers.run(running(after, tmp_path), 2):
        parity.assert_close(weights, expected)


def test_the_reference_is_that_of_the_docstrings_and_lists_every_public_name(tmp_path):
    def write(_):
        sys.argv = ["make_api.py", tmp_path / "api.md"]
        runpy.run_path(str(ROOT / "docs/make_api.py"), run_name="__main__")

    workers.run(write, 1)
    page = (ROOT / "docs/api.md").read_text()
    assert (tmp_path / "api.md").read_text() == page, "Run `make docs`."
    listed = re.findall(r"^### `([\w.]+)`", page, re.M)
    assert set(tf_crossdev.__all__) <= {part for name in listed for part in name.split(".")}
