"""Replacements for a tf_keras model's train, test and predict functions."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.program import TracedStep
from tf_crossdev.data.feeds import Feed
from tf_crossdev.strategy.compiled_step import LABELS, CompiledStep
from tf_crossdev.strategy.variables import is_replicated


class _Step(CompiledStep):
    spec: Any = None  # Of the latest dataset, with which tf_keras traces.
    padding: Any = None

    def specs_for(self, feed: Feed, traced: TracedStep | None) -> Any:
        return self.spec if feed.is_global else None

    def padding_for(self, feed: Feed) -> list[Any]:
        return self.padding or super().padding_for(feed)


class StepFunction:
    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind = model, kind
        self._steps: dict[Any, _Step] = {}  # Inside `alone()` the step has other collectives.

    def __call__(self, iterator: Any) -> Any:
        """Makes the next `steps_per_execution` steps."""
        count = self._model._steps_per_execution
        results = [self._next(iterator) for _ in range(1 if count is None else int(count.numpy()))]
        if self._kind != "predict":
            return results[-1]
        from tf_keras.src.engine.training import concat

        return tf.nest.map_structure(lambda *parts: concat(list(parts)), *results)

    def _next(self, iterator: Any) -> Any:
        model, strategy = self._model, self._model.distribute_strategy
        extended, comm = strategy.extended, strategy.extended.comm
        if comm not in self._steps:
            label = LABELS[self._kind]
            self._steps[comm] = _Step(strategy, self._one_step, label, bool(model.jit_compile))
        step, feed = self._steps[comm], iterator.next_feed()
        step.spec, step.padding = iterator.source.spec, iterator.source.padding
        with extended.running_whole_step(), comm.own_errors():
            if model.run_eagerly or tf.config.functions_run_eagerly():
                results = step.run_eagerly(feed, self._mirrored)
            else:
                results = step.run([feed])
        extended.explanations[model] = step.explanation
        return results

    def _one_step(self, batch: Any) -> Any:
        results = _tf.with_autograph(getattr(self._model, f"{self._kind}_step"))(batch)
        getattr(self._model, f"_{self._kind}_counter").assign_add(1)
        return results

    def _mirrored(self) -> list[Any]:
        state = getattr(self._model.optimizer, "variables", list)
        variables = [*self._model.variables, *(state if isinstance(state, list) else state())]
        return list(filter(is_replicated, variables))
