"""Sums the replicas' gradients into just the tensors and rows that one process would have."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import Value, as_value
from tf_crossdev.compiler import buckets
from tf_crossdev.compiler.graphs.lookups import Lookup
from tf_crossdev.compiler.overlap import Schedule
from tf_crossdev.strategy.replica import Replica


def summed(
    add_up: Callable[..., list[Value]],
    gradients: Sequence[Any],
    sources: Sequence[Any],
    places: Sequence[int],
    lookups: Mapping[str, Lookup],
    merge_rows: bool,
    *,
    overlaps: bool = False,
) -> list[Any]:
    """`gradients`, with those at `places` summed. `add_up` is like a replica's `sum`.

    With `overlaps`, dense ones leave in buckets while the backward pass goes on.
    """
    results = list(gradients)
    missing = [i for i in places if gradients[i] is None]
    label = f"gradients (None at {missing})" if missing else "gradients"
    own = {i: as_value(gradients[i]) for i in places if gradients[i] is not None}
    keys = {i: _tf.key_of(sources[i]) for i in own if isinstance(sources[i], tf.Variable)}
    tables = [i for i in keys if _is_sparse(own[i]) and not merge_rows]
    shared = [i for i in tables if lookups.get(keys[i]) is Lookup.SHARED]
    distinct = [i for i in tables if lookups.get(keys[i]) is Lookup.DISTINCT]
    early = buckets.lead(own, {i: sources[i] for i in keys}) if overlaps else []
    late = sorted(set(own).difference(distinct, *early))
    later = [own[i].values if _is_sparse(own[i]) else own[i] for i in (*distinct, *late)]
    rounds: list[tuple[list[int], bool, dict[str, Any]]] = [
        (list(itertools.chain(*early)), merge_rows, {"schedule": Schedule(early, later)}),
        (distinct, True, {}),
        (late, merge_rows, {}),
    ]
    for chosen, merge, options in rounds:
        if chosen:
            values = [own[i].values if i in shared else own[i] for i in chosen]
            compressed = [None if i in shared else keys.get(i) for i in chosen]
            sums = add_up(values, label, merge_rows=merge, gradient_keys=compressed, **options)
            for i, total in zip(chosen, sums, strict=True):
                results[i] = total
    for i in shared:
        results[i] = tf.IndexedSlices(results[i], own[i].indices, own[i].dense_shape)
    return results


def by_gathering(replica: Replica) -> Callable[..., list[Value]]:
    """Like the replica's `sum`, in one round, for values that every replica holds in one form."""

    def add_up(values: list[Value], label: str, merge_rows: bool, **_: Any) -> list[Value]:
        own = [sparse.merge(x, native=True) if merge_rows and _is_sparse(x) else x for x in values]
        parts = [[x.values, x.indices] if _is_sparse(x) else [x[None]] for x in own]
        everyones = iter(replica.gather(list(itertools.chain(*parts)), label))
        sums = [
            tf.IndexedSlices(next(everyones), next(everyones), x.dense_shape)
            if _is_sparse(x)
            else tf.reduce_sum(next(everyones), 0)
            for x in own
        ]
        return [sparse.merge(x, native=True) if merge_rows and _is_sparse(x) else x for x in sums]

    return add_up


def _is_sparse(value: Value) -> bool:
    return isinstance(value, tf.IndexedSlices)
