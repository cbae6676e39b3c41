"""Replacements for a model's `train_function`, `test_function` and `predict_function`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util.tensors import rows
from tf_crossdev.data.feed_iterator import FeedIterator
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.sources import GlobalSource
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop.backup.training_state import EpochProgress
from tf_crossdev.keras.loop.inputs import SlowInputMonitor
from tf_crossdev.keras.loop.model_step import ModelStep
from tf_crossdev.strategy import consistency

_WEIGHTS_PER_CALL = 1 << 20  # On average, so that a large table does not slow each step.


class _Function:
    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind = model, kind
        self._extended = model.distribute_strategy.extended
        self._steps: dict[Any, ModelStep] = {}  # Inside `alone()` the step has other collectives.
        self._sources: dict[Any, GlobalSource] = {}
        self._calls: dict[Any, int] = {}  # Of `_on_batch` methods.
        self.feed_iterator: Callable[[], FeedIterator | None] = lambda: None  # Of the latest feed.

    @property
    def step(self) -> ModelStep:
        if (comm := self._extended.comm) not in self._steps:
            self._steps[comm] = ModelStep(self._model, self._kind)
        return self._steps[comm]

    def _run(self, given: list[Any]) -> Any:
        """Runs on feeds of one of the loops, or on the batch of an `_on_batch` method."""
        comm, step = self._extended.comm, self.step
        if isinstance(given[0], Feed):
            self.feed_iterator = given[0].iterator
            return step(given)
        if comm not in self._sources:  # No callback does these two things for it.
            self._sources[comm] = GlobalSource(None, self._extended.input)
            variables.copy_from_chief(self._model, optimizers.held_by(self._model))
        batch = keras.tree.map_structure(_as_tensor, given[0])
        feed = next(FeedIterator(self._sources[comm], iter([batch]), 1, 1))
        results = step([feed])
        calls = self._calls[comm] = self._calls.get(comm, 0) + 1
        if calls == 1 or (self._kind == "train" and calls % self._calls_per_check == 0):
            check = self.check()
            when = "After the first step" if calls == 1 else f"After step {calls}"
            check.raise_if_different(comm.count(check.numbers, "the check of the variables"), when)
        return results

    @functools.cached_property
    def _calls_per_check(self) -> int:
        return 1 + sum(math.prod(x.shape) for x in self._model.weights) // _WEIGHTS_PER_CALL

    def check(self) -> consistency.VariableCheck:
        """Returns a check of all variables that must be the same everywhere."""
        model = self._model
        seeds = compat.seed_states(model)
        free = {id(variables.inner(variable)) for variable in [*seeds, *model.metrics_variables]}
        used = [variable for step in self._steps.values() for variable in step.variables.values()]
        named = variables.mirrored([model, *optimizers.held_by(model)], used)
        return consistency.VariableCheck(
            self._extended.comm, [one for one in named if id(one.variable) not in free]
        )


def _as_tensor(leaf: Any) -> Any:
    return leaf if leaf is None or rows.is_tensor(leaf) else tf.convert_to_tensor(leaf)


class StepFunction(_Function):
    """Trains or tests on the next `steps_per_execution` batches, and returns the last logs."""

    resumed: EpochProgress | None = None  # While the loop repeats the last step before a backup.

    def __call__(self, iterator: Iterator[Any]) -> Any:
        given = list(itertools.islice(iterator, self._model.steps_per_execution))
        if not given:
            raise StopIteration
        if self.resumed is not None:
            return self._skip(self.resumed, given)
        logs = self._run(given)
        if self._kind == "train" and isinstance(given[0], Feed):
            self._input_monitor.note_step(given[0].iterator)
        return logs

    @functools.cached_property
    def _input_monitor(self) -> SlowInputMonitor:
        return SlowInputMonitor(self._extended)

    def _skip(self, progress: EpochProgress, feeds: list[Feed]) -> Any:
        if len(self._model.metrics_variables) != len(progress.metrics):
            compat.build_metrics(self._model, feeds[0].batches[0])
        if len(self._model.metrics_variables) == len(progress.metrics):
            for variable, value in zip(
                self._model.metrics_variables, progress.metrics, strict=True
            ):
                variable.assign(value)
        return dict(progress.logs)


class PredictFunction(_Function):
    def __call__(self, batches: list[Any]) -> Any:
        outputs = [self._run([batch]) for batch in batches]
        if len(outputs) == 1:
            return outputs[0]
        return keras.tree.map_structure(lambda *parts: compat.concat_outputs(parts), *outputs)
