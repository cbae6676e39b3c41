"""Runs the Python in the README and the manual, except what is marked as needing a cluster."""

import os
import re
import runpy
from pathlib import Path

import pytest

import tf_crossdev
from tests import workers

ROOT = Path(__file__).parents[1]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{i}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, tmp_path):
    (script := tmp_path / "train.py").write_text(code)

    def run(_):
        os.chdir(tmp_path)
        return "tf_crossdev" in runpy.run_path(str(script), run_name="__main__")

    count = 1 if re.search(r"launch\(|run_workers\(", code) else 2  # Those start their own workers.
    assert workers.run(run, count, timeout=300) == [True] * count


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"::: tf_crossdev\.([\w.]+)", (ROOT / "docs/api.md").read_text())
    assert set(tf_crossdev.__all__) <= {part for name in listed for part in name.split(".")}
