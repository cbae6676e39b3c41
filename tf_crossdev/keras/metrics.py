"""Makes Keras metrics count every example once.

Keras's own metrics keep sums, so each replica counts its own rows, and the sums are added when
they are read. Of a user's metric we know nothing: every replica keeps the whole state, and
updates it with the rows of all.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.keras import adoption, gathering, internals
from tf_crossdev.keras.hooks import current_strategy
from tf_crossdev.keras.patching import Patch, wrap
from tf_crossdev.keras.step import Step
from tf_crossdev.strategy.replica import Replica, current_replica

Original = Callable[..., Any]


def _is_built_in(metric: Any) -> bool:
    return bool(type(metric).__module__.startswith("keras."))


def _adapt(metric: Any) -> None:
    if "result" in vars(metric):
        return
    replacements = {"result": _result}
    if not isinstance(metric, internals.CompileMetrics | internals.MetricsList):
        replacements |= {"update_state": _update_state, "add_variable": _add_variable}
    for name, replacement in replacements.items():
        method = wrap(getattr(metric, name), functools.partial(replacement, metric))
        internals.override(metric, name, method)


def adopt(strategy: tf.distribute.Strategy, metrics: Iterable[Any]) -> bool:
    adopted = False
    for metric in _with_inner(metrics):
        _adapt(metric)
        with _variables_for(metric):
            adopted |= adoption.adopt(strategy, metric._variables)
    return adopted


def _with_inner(metrics: Iterable[Any]) -> Iterator[Any]:
    for metric in metrics:
        if isinstance(metric, keras.Metric):
            yield metric
            given = [
                getattr(metric, f"_user_{kind}", None) for kind in ("metrics", "weighted_metrics")
            ]
            yield from _with_inner([*metric._metrics, *keras.tree.flatten(given)])


def _variables_for(metric: Any) -> AbstractContextManager[None]:
    def mirrored(next_creator: Original, **kwargs: Any) -> tf.Variable:
        kwargs["synchronization"] = tf.VariableSynchronization.ON_WRITE
        kwargs["aggregation"] = tf.VariableAggregation.NONE
        return next_creator(**kwargs)

    return nullcontext() if _is_built_in(metric) else _outermost_creator(mirrored)


def _outermost_creator(creator: Original) -> AbstractContextManager[None]:
    """Runs `creator` before the strategy's, also if the scope is entered later."""
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=200)


def _add_variable(metric: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    with _variables_for(metric):
        return original(*args, **kwargs)


def _update_state(metric: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    replica = current_replica()
    if replica is None or internals.in_stateless_scope():
        return original(*args, **kwargs)
    step = replica.step if isinstance(replica.step, Step) else None
    if step is not None:
        step.metric_totals.clear()
    if replica.is_in_unison:
        return _update_once(metric, replica, lambda: original(*args, **kwargs))
    if step is not None and type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
        return original(*_weigh_scalar(metric, step, *args, **kwargs))
    if _counts_row_by_row(metric, *args, **kwargs):
        return original(*args, **kwargs)
    return _update_with_all_rows(metric, replica, step, (args, kwargs))


def _counts_row_by_row(
    metric: Any, y_true: Any = None, y_pred: Any = None, *_: Any, **__: Any
) -> bool:
    if _is_built_in(metric) and isinstance(metric, keras.metrics.MeanMetricWrapper):
        return gathering.is_row_by_row(metric._fn, metric._fn_kwargs, y_true, y_pred)
    return _is_built_in(metric)


def _update_once(metric: Any, replica: Replica, update: Callable[[], Any]) -> None:
    """All replicas have the same rows, so of sums only the first replica's may grow."""
    if replica.id == 0 or not _is_built_in(metric):
        update()
        return
    before = {id(variable): tf.identity(variable) for variable in metric._variables}
    update()  # It may create variables, which all workers must do together.
    for variable in metric._variables:
        variable.assign(before.get(id(variable), tf.zeros_like(variable)))


def _update_with_all_rows(metric: Any, replica: Replica, step: Step | None, arguments: Any) -> None:
    def update(leaves: list[Any]) -> None:
        args, kwargs = keras.tree.pack_sequence_as(arguments, leaves)
        with replica.in_unison():
            metric.update_state(*args, **kwargs)

    leaves = keras.tree.flatten(gathering.global_batch(replica, arguments, "arguments of a metric"))
    scalars = {
        i: leaf[None]
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, tf.Tensor)
        and leaf.shape.rank == 0
        and not (step is not None and step.provenance.is_common(leaf))
    }
    if not scalars:
        update(leaves)
        return
    # A number that each replica has computed from its rows: the metric is given them in turn.
    has_rows = tf.constant(True) if step is None else step.has_rows
    *columns, counted = replica.gather([*scalars.values(), has_rows[None]], "arguments of a metric")
    turns = 1 if any(map(gathering.has_rows, leaves)) else replica.num_replicas_in_sync
    for turn in range(turns):
        theirs = {i: column[turn] for i, column in zip(scalars, columns, strict=True)}
        given = [theirs.get(i, leaf) for i, leaf in enumerate(leaves)]
        tf.cond(counted[turn] | (turns == 1), functools.partial(update, given), lambda: None)


def _weigh_scalar(
    metric: Any, step: Step, values: Any, sample_weight: Any = None
) -> tuple[Any, Any]:
    """A scalar, such as a loss, stands for the whole batch and must count once in all."""
    is_mean = isinstance(metric, keras.metrics.Mean)
    if any(metric is tracker for tracker in getattr(step.model._compile_loss, "metrics", ())):
        # Keras weighs an output's loss by the batch size only where its trace knows that size.
        step.plan.static_total = True
        sample_weight = step.static_total and step.share * step.static_total
    if _rank(values) > 0:
        if is_mean and sample_weight is not None and _rank(sample_weight) == 0:
            mean = tf.reduce_mean(tf.cast(values, metric.dtype))  # As Keras would take.
            return tf.where(step.has_rows, mean, 0), tf.cast(sample_weight, metric.dtype)
        return values, sample_weight
    value = tf.cast(tf.convert_to_tensor(values, dtype_hint=metric.dtype), metric.dtype)
    if is_mean:
        weight = step.share if sample_weight is None else sample_weight
        return step.estimate_of(value), tf.cast(weight, metric.dtype)
    if step.provenance.is_common(value):
        return step.times_share(value), sample_weight
    return tf.where(step.has_rows, value, 0), sample_weight


def _rank(value: Any) -> int:
    return 1 if keras.tree.is_nested(value) else len(getattr(value, "shape", ()))


def _sums_of(variables: Iterable[Any]) -> dict[int, Any]:
    return {id(v): v for v in variables if isinstance(v._value, _tf.SyncOnReadVariable)}


def _result(metric: Any, original: Original) -> Any:
    """In a step of Keras's loops the result is global. One round serves all the metrics."""
    replica = current_replica()
    step = replica and replica.step
    if not isinstance(step, Step) or internals.in_stateless_scope():
        return original()
    own = _sums_of(metric.variables)
    in_step_graph = tf.compat.v1.get_default_graph() is step.graph
    totals = step.metric_totals if in_step_graph else {}
    if not own.keys() <= totals.keys():
        wanted = _sums_of(step.model.metrics_variables) | own
        values = [tf.convert_to_tensor(variable) for variable in wanted.values()]
        totals.update(zip(wanted, step.replica.sum(values, "Keras's metrics"), strict=True))
    with keras.StatelessScope([(variable, totals[key]) for key, variable in own.items()]):
        result = original()
    step.note_common(keras.tree.flatten(result))
    return result


def _init(original: Original, metric: Any, *args: Any, **kwargs: Any) -> None:
    original(metric, *args, **kwargs)
    if current_strategy() is not None:
        _adapt(metric)


PATCHES = [Patch(keras.Metric, "__init__", _init)]
