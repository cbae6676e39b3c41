"""Runs a user's script, unchanged, with a recorder on its steps.

python -m tf_crossdev.verify.probe FOLDER alone|workers STEPS script.py [args]
"""

import contextlib
import logging
import os
import random
import runpy
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.patching import Original, Patch, Patches, definer
from tf_crossdev._util.tensors import checksums
from tf_crossdev.cli.verify.recording import Recorder
from tf_crossdev.cluster import find_cluster
from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy
from tf_crossdev.strategy import variables
from tf_crossdev.strategy.consistency import Named


class Probe:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: list[weakref.ref[Any]] = []
        self._is_inside = self._has_begun = False

    def patches(self) -> list[Patch]:
        import keras

        trainer, run = definer(keras.Model, "fit"), definer(MultiWorkerStrategy, "run")
        return [
            Patch(MultiWorkerStrategy, "__init__", self._new_strategy),
            Patch(variables, "create", self._new_variable),
            Patch(trainer, "fit", self._fit),
            Patch(trainer, "train_on_batch", self._call),
            Patch(run, "run", self._call),
            Patch(_tf.Function, "__call__", self._call),
        ]

    def _new_strategy(self, original: Original, strategy: Any, *args: Any, **kwargs: Any) -> None:
        original(strategy, *args, **kwargs)
        self._recorder.strategy = strategy

    def _new_variable(self, original: Original, *args: Any) -> Any:
        variable = original(*args)
        if isinstance(variable, variables.MirroredVariable) and variable.dtype != tf.string:
            self._made.append(weakref.ref(variable))
        return variable

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = before

    def _fit(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if self._is_inside or model.distribute_strategy is not recorder.strategy:
            return original(model, *args, **kwargs)
        from tf_crossdev.cli.verify import fitting

        with self._inside():
            fitting.fit(original, model, recorder, *args, **kwargs)
        return recorder.finish()

    def _call(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """In a loop of the user's own, a step is a call after which a weight has changed."""
        recorder = self._recorder
        if self._is_inside or recorder.strategy is None or not tf.executing_eagerly():
            return original(*args, **kwargs)
        with self._inside():
            before = self._weights()
            if not self._has_begun:
                recorder.begin(self._watched())
            recorder.start_clock()
            result = original(*args, **kwargs)
            recorder.stop_clock()
            after = self._weights()
            # A weight that this call has made may have been updated too; the next will tell.
            if any(after.get(key, digest) != digest for key, digest in before.items()):
                self._has_begun = True
                is_global = original.__name__ != "run"
                recorder.step(self._watched(), _scalars(result) if is_global else {})
        return result

    def _watched(self) -> list[Named]:
        alive = [x for x in (reference() for reference in self._made) if x is not None]
        return [Named(variable.name.removesuffix(":0"), variable) for variable in alive]

    def _weights(self) -> dict[int, int]:
        weights = [variable for _, variable in self._watched() if variable.trainable]
        return {id(weight): checksums.of_tensor(weight.values[0].value()) for weight in weights}


def _scalars(result: Any) -> dict[str, float]:
    def is_number(x: Any) -> bool:
        is_array = isinstance(x, tf.Tensor | np.ndarray | np.floating | float)
        return is_array and np.ndim(x) == 0 and np.asarray(x).dtype.kind == "f"

    numbers = [float(x) for x in tf.nest.flatten(result) if is_number(x)]
    return {"the step's first result": numbers[0]} if numbers else {}


def main(folder: str, role: str, steps: str, script: str, *arguments: str) -> None:
    recorder = Recorder(Path(folder), role == "alone", int(steps))
    rank = find_cluster(None).rank
    recorder.is_chief = rank == 0
    # The chief starts as the lone run did. The others differ, as they would without a seed.
    random.seed(rank)
    np.random.seed(rank)
    tf.random.set_seed(rank)
    handler = logging.Handler()
    handler.emit = lambda record: recorder.notices.append(vars(record)["unwrapped"])  # type: ignore[method-assign]
    log.logger.addHandler(handler)
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    try:
        with Patches(Probe(recorder).patches).applied():
            runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        recorder.write_report(f"The script exited with {end.code!r}." if end.code else None)
        raise
    except Exception as error:
        recorder.write_report(f"{type(error).__name__}: {error}")
        raise
    recorder.write_report()


if __name__ == "__main__":
    main(*sys.argv[1:])
