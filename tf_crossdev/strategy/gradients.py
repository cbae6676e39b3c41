"""Sums the replicas' gradients in a loop of the user's own."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.arithmetic import as_value
from tf_crossdev.compiler import buckets
from tf_crossdev.compiler.overlap import BucketPlan
from tf_crossdev.strategy import position_ids
from tf_crossdev.strategy.replica import Replica


def summed(
    replica: Replica,
    gradients: Sequence[Any],
    variables: dict[int, Any],
    merge_rows: bool,
    loss_scale: Callable[[], Any],
) -> list[Any]:
    """Returns `gradients`, with those summed that have one of `variables` at their position.

    Between hosts, dense ones leave in buckets while the backward pass goes on.
    """
    results, missing = list(gradients), [i for i in variables if gradients[i] is None]
    label = "the optimizer's update" + f"\tno gradients at {missing}" * bool(missing)
    own = {i: as_value(gradients[i]) for i in variables if gradients[i] is not None}
    early = (
        buckets.of_variables(own, {i: variables[i] for i in own}) if replica.crosses_hosts else []
    )
    count = replica.num_replicas_in_sync
    late = sorted(set(own).difference(*early))
    schedule = BucketPlan(early, [getattr(own[i], "values", own[i]) for i in late])
    for chosen, overlap in (list(itertools.chain(*early)), schedule), (late, None):
        keys = [_tf.key_of(variables[i]) for i in chosen]
        sums = replica.sum(
            [own[i] for i in chosen],
            label,
            merge_rows=merge_rows,
            gradient_keys=keys,
            loss_scale=loss_scale,
            schedule=overlap,
        )
        for i, total in zip(chosen, sums, strict=True):
            results[i] = total
            is_joined = isinstance(total, tf.IndexedSlices) and not merge_rows
            if is_joined and count > 1 and not position_ids.depends_on_data(own[i].indices):
                results[i] = position_ids.summed_if_shared(total, count)
    return results
