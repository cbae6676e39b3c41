"""Replacements for a model's `train_function`, `test_function` and `predict_function`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util.tensors import rows
from tf_crossdev.data.feed_iterator import FeedIterator
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.sources import GlobalSource, Source, WorkerBatchSource
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.backup.training_state import EpochProgress
from tf_crossdev.keras.loop.inputs import SlowInputMonitor
from tf_crossdev.keras.loop.model_step import ModelStep
from tf_crossdev.strategy import consistency


class _Function:
    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind = model, kind
        self._extended = model.distribute_strategy.extended
        self._steps: dict[Any, ModelStep] = {}  # Inside `alone()` the step has other collectives.
        self._sources: dict[Any, GlobalSource] = {}
        self._checks: dict[Any, consistency.PeriodicCheck] = {}  # Of `_on_batch` methods.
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
        if (
            comm not in self._checks or self._checks[comm].is_stale
        ):  # No callback does these things for it.
            self._sources[comm] = GlobalSource(None, self._extended.input)
            variables.copy_from_chief(self._model, optimizers.held_by(self._model))
            self._checks[comm] = consistency.PeriodicCheck(comm, self._named)
        batch, loop = keras.tree.map_structure(_as_tensor, given[0]), passes.current_loop()
        source: Source = self._sources[comm]
        if loop is not None and loop.is_per_worker(0):
            source = WorkerBatchSource(None, self._extended.input, None)
        results = step([next(FeedIterator(source, iter([batch]), 1, 1))])
        if self._kind == "train" or not self._checks[comm].steps:
            self._checks[comm].after_step()
        return results

    def check(self) -> consistency.VariableCheck:
        return consistency.VariableCheck(self._extended.comm, self._named())

    def _named(self) -> list[consistency.NamedVariable]:
        """Returns all variables that must be the same everywhere."""
        model = self._model
        seeds = compat.seed_states(model)
        free = {id(variables.inner(variable)) for variable in [*seeds, *model.metrics_variables]}
        used = [variable for step in self._steps.values() for variable in step.variables.values()]
        named = variables.mirrored([model, *optimizers.held_by(model)], used)
        return [one for one in named if id(one.variable) not in free]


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
        self.feed_iterator = feeds[0].iterator or self.feed_iterator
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
