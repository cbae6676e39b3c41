"""What takes the place of a model's `train_function`, `test_function` and `predict_function`."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.keras import internals
from tf_crossdev.keras.runner import Runner
from tf_crossdev.strategy.batches import Feed, GlobalReader, feed_of_shares
from tf_crossdev.strategy.datasets import DistributedIterator
from tf_crossdev.transforms import rows


class _Function:
    def __init__(self, model: Any, method: str) -> None:
        self._model, self._method = model, method
        self._extended = model.distribute_strategy.extended
        self._runners: dict[Any, Runner] = {}  # Inside `alone()` the step has other rounds.

    def _run(self, feed: Feed) -> Any:
        comm = self._extended.comm
        if comm not in self._runners:
            self._runners[comm] = Runner(self._model, self._method)
        return self._runners[comm](feed)

    def _divide(self, batch: Any) -> Feed:
        def as_tensor(leaf: Any) -> Any:
            return leaf if leaf is None or rows.is_tensor(leaf) else tf.convert_to_tensor(leaf)

        reader = GlobalReader(None, self._extended.comm, self._extended.worker_devices)
        return reader.divide(True, keras.tree.map_structure(as_tensor, batch))


class StepFunction(_Function):
    """Trains or tests on the next `steps_per_execution` batches, and returns the last logs."""

    calls_to_skip = 0  # Their batches were trained on before the job was pre-empted.

    def __call__(self, iterator: Iterator[Any]) -> Any:
        skips, self.calls_to_skip = self.calls_to_skip > 0, max(0, self.calls_to_skip - 1)
        logs: list[Any] = []
        for _ in range(self._model.steps_per_execution):
            if isinstance(iterator, DistributedIterator):
                feed = iterator.next_feed()
                if not feed.exists:
                    break
            elif (batch := next(iterator, None)) is not None:  # From `train_on_batch`.
                feed = self._divide(batch)
            else:
                break
            logs = [{} if skips else self._run(feed)]
        if not logs:
            raise StopIteration
        return logs[0]


class PredictFunction(_Function):
    def __init__(self, model: Any, method: str) -> None:
        super().__init__(model, method)
        self.gets_divided_batches = False  # As from `predict`, unlike from `predict_on_batch`.

    def __call__(self, batches: list[Any]) -> Any:
        feed = self._feed_of if self.gets_divided_batches else self._divide
        outputs = [self._run(feed(batch)) for batch in batches]
        if len(outputs) == 1:
            return outputs[0]
        return keras.tree.map_structure(lambda *parts: internals.concat_outputs(parts), *outputs)

    def _feed_of(self, divided: Any) -> Feed:
        replicas = range(len(self._extended.worker_devices))
        taken = [(True, _tf.distribute_utils.select_replica(i, divided)) for i in replicas]
        return feed_of_shares(self._extended.comm, taken, "rows to predict")
