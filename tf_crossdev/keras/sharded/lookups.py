"""Lets all the sharded tables that a model looks up share two all-to-alls.

The compiler merges the lookups of a compiled step. Inside `strategy.run`, a layer must return its
rows before the next layer is even called. So in a graph it gets a promise: an op whose input is
connected later, when the model's call ends or another collective is about to come.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev.compiler import execution_order, primitives, sparse_rows
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Facts, Node
from tf_crossdev.compiler.layouts import Choice, Split
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.strategy.replica import Replica, current_replica, divided_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.exchange import LookupRequest
from tf_crossdev.tables.shard import VALUES
from tf_crossdev.tables.table import Table


class _Lookup(Primitive):
    collectives, merges = 2, True

    def __init__(self, table: Table, placeholder: tf.Tensor) -> None:
        self.table, self.reads = table, [placeholder]

    def infer(self, node: Node) -> list[Facts]:
        return [Facts(((node.inputs[0].shape or [None])[0], None))]

    def choose(self, node: Node) -> Choice:
        layout = sparse_rows.layout_of_rows(node.inputs)
        split = layout if isinstance(layout, Split) else None
        return Choice([layout] * len(node.inputs), [layout], split)

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        requests = [
            [LookupRequest(node.primitive.table, *own) for own in zip(*inputs, strict=True)]
            for node, inputs in calls
        ]
        rows = iter(exchange.look_up([request for own in requests for request in own]))
        return [[[next(rows) for _ in own]] for own in requests]


class _PendingLookups:
    def __init__(self, replica: Replica) -> None:
        self.graph, self._replica = tf.compat.v1.get_default_graph(), replica
        self._open: list[tuple[LookupRequest, tf.Tensor]] = []

    def make(self, request: LookupRequest) -> tf.Tensor:
        if execution_order.depends_on(request.ids, [rows for _, rows in self._open]):
            self.flush()
        blank = request.table.shard.columns[VALUES].blank
        # An input of unknown value and size, or what follows could be folded into a constant.
        unknown = tf.gather(blank, request.ids)
        self._open.append((request, tf.identity(unknown)))
        return self._open[-1][1]

    def flush(self) -> None:
        promised, self._open = self._open, []
        if promised:
            with self.graph.as_default(), _tf.stop_recording():
                found = _of_all_replicas(self._replica, [request for request, _ in promised])
            for (_, promise), rows in zip(promised, found, strict=True):
                _tf.connect(promise.op, rows)


def call_layer(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The outermost layer's call keeps the promises that were made inside."""
    replica = divided_replica()
    if replica is None or replica.deferred is not None or not tf.inside_function():
        return original(layer, *args, **kwargs)
    replica.deferred = promises = _PendingLookups(replica)
    try:
        outputs = original(layer, *args, **kwargs)
        promises.flush()
    finally:
        replica.deferred = None
    return outputs


def rows_for(request: LookupRequest, placeholder: tf.Tensor) -> tf.Tensor:
    """`placeholder` is the handle by which a compiled step orders the table's reads and writes."""
    replica = current_replica()
    if primitives.is_tracing():
        blank = request.table.shard.columns[VALUES].blank
        like = tf.TensorSpec([None, *blank.shape[1:]], blank.dtype)
        given = [x for x in (request.ids, request.texts) if x is not None]
        return primitives.call(_Lookup(request.table, placeholder), given, [like])[0]
    if replica is None:
        return exchange.look_up([request])[0]
    promises = replica.deferred
    if isinstance(promises, _PendingLookups) and promises.graph is tf.compat.v1.get_default_graph():
        return promises.make(request)
    return _of_all_replicas(replica, [request])[0]


def _of_all_replicas(replica: Replica, requests: Sequence[LookupRequest]) -> list[tf.Tensor]:
    def combine(parts: list[list[Any]]) -> list[list[Any]]:
        rows = iter(exchange.look_up([request for own in parts for request in own]))
        return [[next(rows) for _ in own] for own in parts]

    return replica.merge(requests, combine)
