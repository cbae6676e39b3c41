"""A replica context for a trace that is only examined."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows, sparse
from tf_crossdev._util.tensors.arithmetic import Value
from tf_crossdev.compiler.graphs import replay
from tf_crossdev.strategy.replica import Replica


class Understudy(Replica):
    """In place of each round it leaves a meeting in the graph, at which replays combine values.

    It traces the same graph on every worker. `position` is a tensor, so that one trace can be
    replayed as any replica.
    """

    crosses_hosts = False

    def __init__(self, strategy: Any, position: tf.Tensor) -> None:
        super().__init__(strategy, 0)
        self.id, self.position = 0, position
        self.meetings: dict[tf.Operation, replay.Meeting] = {}
        # The code has asked who it is, or made a round of its own, so no replay can stand for it.
        self.knows_of_replicas = False

    @property
    def num_replicas_in_sync(self) -> int:
        self.knows_of_replicas |= not self.is_in_unison
        return super().num_replicas_in_sync

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        self.knows_of_replicas |= not self.is_in_unison
        return super().replica_id_in_sync_group

    @_tf.unconverted
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        self.knows_of_replicas |= not self.is_in_unison
        return super().all_reduce(reduce_op, value, options)

    @_tf.unconverted
    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        self.knows_of_replicas |= not self.is_in_unison
        return super().all_gather(value, axis, options)

    def _merge_call(self, merge_fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.knows_of_replicas = True
        return super()._merge_call(merge_fn, args, kwargs)

    def sum(
        self, values: Sequence[Value], label: str, *, mean: bool = False, **options: Any
    ) -> list[Value]:
        def add_up(parts: list[Value]) -> Value:
            if isinstance(parts[0], tf.IndexedSlices):
                return sparse.concatenate(parts)
            return tf.add_n(parts) / len(parts) if mean else tf.add_n(parts)

        return self._leave_meeting(values, add_up, lambda spec: spec)

    def gather(self, tensors: Sequence[Any], label: str) -> list[Any]:
        return self._leave_meeting(tensors, rows.concat_rows, rows.spec_with_unknown_rows)

    def from_first(self, tensors: Sequence[tf.Tensor], label: str) -> list[tf.Tensor]:
        return self._leave_meeting(tensors, lambda parts: parts[0], lambda spec: spec)

    def _leave_meeting(self, values: Sequence[Any], combine: Any, change: Any) -> list[Any]:
        if not values:
            return []
        specs = [change(tf.type_spec_from_value(value)) for value in values]
        with self._meeting():
            return self._common(replay.meet(self.meetings, replay.Meeting(values, combine), specs))
