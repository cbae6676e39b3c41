"""Makes Keras metrics count every example once in a loop on `strategy.run`.

Keras's own metrics keep sums, so each replica counts its own rows, and the sums are added when
they are read. Of a user's metric we know nothing: every replica keeps the whole state, and
updates it with the rows of all.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, override
from tf_crossdev._util.tensors.rows import has_rows
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import variables
from tf_crossdev.keras.compat import is_built_in
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.replica import Replica, current_replica

# Keras's losses that look at one example at a time. Its metric functions all do.
_ROW_BY_ROW = frozenset(
    """binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_generalized_cross_entropy categorical_hinge
    cosine_similarity ctc hinge huber kl_divergence log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson
    sparse_categorical_crossentropy sparse_categorical_focal_crossentropy squared_hinge
    """.split()  # noqa: SIM905
)


def init(original: Original, metric: Any, *args: Any, **kwargs: Any) -> None:
    original(metric, *args, **kwargs)
    if current_strategy() is not None:
        _adapt(metric)


def _adapt(metric: Any) -> None:
    if not isinstance(metric, compat.METRIC_LISTS):
        override(metric, update_state=_update_state, add_variable=_add_variable)


def adopt(strategy: tf.distribute.Strategy, metrics: Iterable[Any]) -> bool:
    adopted = False
    for metric in _with_inner(metrics):
        if "update_state" not in vars(metric):  # An earlier trace may add all rows to its state.
            vars(metric)["crossdev_is_whole"] = True
        _adapt(metric)
        with _variables_for(metric):
            adopted |= variables.adopt(strategy, compat.own_variables(metric))
    return adopted


def _with_inner(metrics: Iterable[Any]) -> Iterator[Any]:
    for metric in metrics:
        if isinstance(metric, keras.Metric):
            yield metric
            yield from _with_inner(compat.parts_of_metric(metric))


def _keeps_own_sums(metric: Any) -> bool:
    return is_built_in(metric) and "crossdev_is_whole" not in vars(metric)


def _variables_for(metric: Any) -> AbstractContextManager[None]:
    def mirrored(next_creator: Original, **kwargs: Any) -> tf.Variable:
        kwargs["synchronization"] = tf.VariableSynchronization.ON_WRITE
        kwargs["aggregation"] = tf.VariableAggregation.NONE
        return next_creator(**kwargs)

    return nullcontext() if _keeps_own_sums(metric) else _tf.creating_variables_with(mirrored)


def _add_variable(original: Original, metric: Any, *args: Any, **kwargs: Any) -> Any:
    with _variables_for(metric):
        return original(metric, *args, **kwargs)


def _update_state(original: Original, metric: Any, *args: Any, **kwargs: Any) -> Any:
    replica = current_replica()
    if replica is None or replica.is_whole_step or compat.in_stateless_scope():
        return original(metric, *args, **kwargs)
    if not (replica.acts_for_all or _counts_row_by_row(metric, *args, **kwargs)):
        return _update_with_all_rows(metric, replica, (args, kwargs))
    if not (replica.acts_for_all and replica.id and _keeps_own_sums(metric)):
        return original(metric, *args, **kwargs)
    # All replicas have the same rows, so only the first one's sums may grow. The update must run
    # all the same, for it may create variables, which all workers do together.
    before = {id(variable): tf.identity(variable) for variable in compat.own_variables(metric)}
    original(metric, *args, **kwargs)
    for variable in compat.own_variables(metric):
        variable.assign(before.get(id(variable), tf.zeros_like(variable)))
    return None


def _counts_row_by_row(
    metric: Any, y_true: Any = None, y_pred: Any = None, *_: Any, **__: Any
) -> bool:
    """Whether the metric surely treats each example by itself."""
    if not (_keeps_own_sums(metric) and isinstance(metric, keras.metrics.MeanMetricWrapper)):
        return _keeps_own_sums(metric)
    function, options = compat.wrapped_function(metric)
    is_known = is_built_in(function) and (
        ".metrics." in function.__module__ or getattr(function, "__name__", "") in _ROW_BY_ROW
    )
    if not is_known or not isinstance(y_pred, tf.Tensor) or isinstance(y_true, tf.RaggedTensor):
        return False
    rank = max(y_pred.shape.rank or 0, len(getattr(y_true, "shape", ())))
    axes = tf.nest.flatten(options.get("axis", -1))  # They reduce the last axis unless told.
    return rank >= 2 and all(axis is not None and axis % rank != 0 for axis in axes)


def _update_with_all_rows(metric: Any, replica: Replica, arguments: Any) -> None:
    label, leaves = f"the metric {type(metric).__name__}", keras.tree.flatten(arguments)
    batches = {i: x for i, x in enumerate(leaves) if has_rows(x)}
    masks = {i: y for i, x in batches.items() if (y := compat.get_keras_mask(x)) is not None}
    scalars = {i: x for i, x in enumerate(leaves) if isinstance(x, tf.Tensor) and i not in batches}
    own = [*batches.values(), *masks.values(), *(x[None] for x in scalars.values())]
    joined = iter(replica.gather(own, label))
    given = dict(enumerate(leaves)) | {i: next(joined) for i in batches}
    for i in masks:
        compat.set_keras_mask(given[i], next(joined))
    columns = dict(zip(scalars, joined, strict=True))
    # Nothing says how each replica's scalars came about, so the metric is given them in turn.
    for turn in range(1 if batches or not scalars else replica.num_replicas_in_sync):
        given |= {i: column[turn] for i, column in columns.items()}
        args, kwargs = keras.tree.pack_sequence_as(arguments, list(given.values()))
        with replica.acting_for_all():
            metric.update_state(*args, **kwargs)
