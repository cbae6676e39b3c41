"""Lets all workers run one KerasTuner search, whose files only worker 0 writes to its folder."""

import inspect
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original, Patch


def patches(keras_tuner: Any, strategy: Callable[[], Any]) -> list[Patch]:
    """Every other worker's tuner gets a private copy of the project, and so decides alike."""

    def init(original: Original, tuner: Any, *args: Any, **kwargs: Any) -> None:
        if (ours := strategy()) is None:
            return original(tuner, *args, **kwargs)
        call = inspect.signature(original).bind(tuner, *args, **kwargs)
        given = call.arguments
        ours.barrier()  # Worker 0 has finished an earlier search.
        if ours.rank:
            name = given.get("project_name") or "untitled_project"
            project = os.path.join(str(given.get("directory") or "."), name)
            given["directory"] = private = tempfile.mkdtemp(prefix="tf-crossdev-tuner-")
            weakref.finalize(tuner, shutil.rmtree, private, ignore_errors=True)
            if not given.get("overwrite"):
                _copy(project, os.path.join(private, name))
        ours.barrier()
        return original(*call.args, **call.kwargs)

    base = next(x for x in keras_tuner.Tuner.__mro__ if x.__name__ == "BaseTuner")
    return [Patch(base, "__init__", init)]


def _copy(source: str, target: str) -> None:
    """The source may be remote."""
    for folder, _, names in tf.io.gfile.walk(source):
        os.makedirs(own := os.path.join(target, os.path.relpath(folder, source)), exist_ok=True)
        for name in names:
            tf.io.gfile.copy(os.path.join(folder, name), os.path.join(own, name))
