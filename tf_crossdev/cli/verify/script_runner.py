"""Runs a user's script, unchanged, with a recorder on its steps.

python -m tf_crossdev.cli.verify.script_runner FOLDER STEPS script.py [args]
"""

import contextlib
import logging
import random
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.patching import Original, Patch, Patches, defining_class
from tf_crossdev._util.tensors import checksums
from tf_crossdev.cli.verify.recorder import Recorder
from tf_crossdev.cluster import find_cluster
from tf_crossdev.errors import MismatchError
from tf_crossdev.launcher.unchanged import script as unchanged
from tf_crossdev.multi_worker_strategy import MultiWorkerStrategy
from tf_crossdev.strategy import variables
from tf_crossdev.strategy.consistency import NamedVariable
from tf_crossdev.strategy.function import StrategyFunction
from tf_crossdev.strategy.saving import writing


class StepDetector:
    """Finds the script's training steps, in `fit` or in a loop of its own, for the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._variables: list[weakref.ref[Any]] = []
        self._is_inside = False

    def patches(self) -> list[Patch]:
        import keras

        trainer, run = (
            defining_class(keras.Model, "fit"),
            defining_class(MultiWorkerStrategy, "run"),
        )
        return [
            Patch(MultiWorkerStrategy, "__init__", self._new_strategy),
            Patch(MultiWorkerStrategy, "per_worker", self._own_data),
            Patch(writing, "save", self._save),
            Patch(tf.train.CheckpointManager, "save", self._save),
            Patch(variables, "create", self._new_variable),
            Patch(trainer, "fit", self._fit),
            Patch(trainer, "train_on_batch", self._call),
            Patch(run, "run", self._call),
            Patch(_tf.Function, "__call__", self._call),
            Patch(StrategyFunction, "__call__", self._call),
        ]

    def _new_strategy(self, original: Original, strategy: Any, *args: Any, **kwargs: Any) -> None:
        original(strategy, *args, **kwargs)
        self._recorder.strategy = strategy

    def _own_data(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._recorder.has_own_data = True
        return original(*args, **kwargs)

    def _save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """What a few steps have trained must neither replace real files, nor reach the next run."""
        strategy = self._recorder.strategy
        return None if strategy and strategy.extended.has_stepped else original(*args, **kwargs)

    def _new_variable(self, original: Original, *args: Any) -> Any:
        variable = original(*args)
        if isinstance(variable, variables.MirroredVariable) and variable.dtype != tf.string:
            self._variables.append(weakref.ref(variable))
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
        from tf_crossdev.cli.verify import keras_fit

        with self._inside():
            keras_fit.fit(original, model, recorder, *args, **kwargs)
        return recorder.finish()

    def _call(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Records a call in the user's own loop as a step, if it has changed a weight."""
        recorder = self._recorder
        if self._is_inside or recorder.strategy is None or not tf.executing_eagerly():
            return original(*args, **kwargs)
        with self._inside():
            before = self._checksums()
            recorder.begin(self._watched)
            recorder.start_clock()
            result = original(*args, **kwargs)
            recorder.stop_clock()
            if isinstance(args[0], StrategyFunction):
                self._note_function(args[0])
            after = self._checksums()
            # This call may also have updated a weight that it created. The next one shows it.
            if any(after.get(key, old) != old for key, old in before.items()):
                if isinstance(args[0], StrategyFunction) and recorder.explanation is None:
                    recorder.explanation = recorder.strategy.explain(args[0])
                is_global = original.__name__ != "run"
                recorder.step(self._watched(), _first_scalar(result) if is_global else {})
        return result

    def _note_function(self, function: StrategyFunction) -> None:
        """It may train variables that no strategy has made."""
        known = {id(variable) for _, variable in self._watched()}
        new = (x for _, x in function.variables() if id(x) not in known and x.dtype != tf.string)
        self._variables += map(weakref.ref, new)

    def _watched(self) -> list[NamedVariable]:
        alive = [x for x in (reference() for reference in self._variables) if x is not None]
        return [NamedVariable(variable.name.removesuffix(":0"), variable) for variable in alive]

    def _checksums(self) -> dict[int, int]:
        weights = [variable for _, variable in self._watched() if variable.trainable]
        return {id(x): checksums.of_tensor(variables.copies_of(x)[0].value()) for x in weights}


def _first_scalar(result: Any) -> dict[str, float]:
    def is_number(x: Any) -> bool:
        is_array = isinstance(x, tf.Tensor | np.ndarray | np.floating | float)
        return is_array and np.ndim(x) == 0 and np.asarray(x).dtype.kind == "f"

    numbers = [float(x) for x in tf.nest.flatten(result) if is_number(x)]
    return {"the step's first result": numbers[0]} if numbers else {}


def main(folder: str, steps: str, script: str, *arguments: str) -> None:
    cluster = find_cluster()
    recorder = Recorder(Path(folder), cluster, int(steps))
    # Worker 0 has the single process's seed. With a strategy of the script's own the others
    # differ, as they would without a seed.
    for seed in (random.seed, np.random.seed, tf.random.set_seed):
        seed(cluster.rank)

    def keep(record: logging.LogRecord) -> bool:
        recorder.notices.append(vars(record)["unwrapped"])
        return True

    log.logger.addFilter(keep)
    try:
        with Patches(StepDetector(recorder).patches).applied():
            unchanged.run([script, *arguments], seed=0, seed_apart=cluster.rank)
    except SystemExit as end:
        recorder.write_report(f"The script exited with {end.code!r}." if end.code else None)
        raise
    except Exception as error:
        is_mismatch = isinstance(error, MismatchError)
        recorder.write_report(f"{type(error).__name__}: {error}", is_mismatch=is_mismatch)
        raise
    recorder.write_report()


if __name__ == "__main__":
    main(*sys.argv[1:])
