"""Lets all the sharded tables that a model looks up share two rounds.

A layer must return its rows before the next layer is even called. So in a graph it gets a promise:
an op whose input is connected later, when the model's call ends or another round is about to come.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.graphs import staging
from tf_crossdev.keras.step.state import step_of
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.exchange import LookupRequest
from tf_crossdev.tables.shard import VALUES


class _Promises:
    def __init__(self, replica: Replica) -> None:
        self.graph, self._replica = tf.compat.v1.get_default_graph(), replica
        self._open: list[tuple[LookupRequest, tf.Tensor]] = []

    def make(self, request: LookupRequest) -> tf.Tensor:
        if staging.depends_on(request.ids, [rows for _, rows in self._open]):
            self.keep()
        blank = request.table.shard.columns[VALUES].blank
        # An input of unknown value and size, or what follows could be folded into a constant.
        unknown = tf.gather(blank, request.ids)
        self._open.append((request, tf.identity(unknown)))
        return self._open[-1][1]

    def keep(self) -> None:
        promised, self._open = self._open, []
        if promised:
            with self.graph.as_default(), _tf.stop_recording():
                found = _of_all_replicas(self._replica, [request for request, _ in promised])
            for (_, promise), rows in zip(promised, found, strict=True):
                _tf.connect(promise.op, rows)


@contextlib.contextmanager
def shared_rounds() -> Iterator[None]:
    """Around the call of a layer. The outermost counts."""
    replica = current_replica()
    if replica is None or replica.postponed is not None or not tf.inside_function():
        yield
        return
    replica.postponed = promises = _Promises(replica)
    try:
        yield
        promises.keep()
    finally:
        replica.postponed = None


def rows_for(request: LookupRequest) -> tf.Tensor:
    replica = current_replica()
    if replica is None:
        return exchange.look_up([request])[0]
    if (step := step_of(replica)) and step.is_rehearsal:  # Any rows will do that follow the ids.
        sample = request.table.sample()
        return tf.gather(sample, request.ids % sample.shape[0])
    promises = replica.postponed
    if isinstance(promises, _Promises) and promises.graph is tf.compat.v1.get_default_graph():
        return promises.make(request)
    return _of_all_replicas(replica, [request])[0]


def _of_all_replicas(replica: Replica, requests: Sequence[LookupRequest]) -> list[tf.Tensor]:
    def combine(parts: list[list[Any]]) -> list[list[Any]]:
        rows = iter(exchange.look_up([request for own in parts for request in own]))
        return [[next(rows) for _ in own] for own in parts]

    return replica.meet(requests, combine, are_common=False)
