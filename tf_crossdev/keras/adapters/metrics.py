"""Makes Keras metrics count every example once.

Keras's own metrics keep sums, so each replica counts its own rows, and the sums are added when
they are read. Of a user's metric we know nothing: every replica keeps the whole state, and
updates it with the rows of all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, override
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import gathering, variables
from tf_crossdev.keras.adapters.gathering import is_built_in
from tf_crossdev.keras.step.plan import Compiled
from tf_crossdev.keras.step.state import Rider, Step, step_of
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.strategy.replica import Replica, current_replica


def init(original: Original, metric: Any, *args: Any, **kwargs: Any) -> None:
    original(metric, *args, **kwargs)
    if current_strategy() is not None:
        _adapt(metric)


def _adapt(metric: Any) -> None:
    override(metric, result=_result)
    if not isinstance(metric, compat.METRIC_LISTS):
        override(metric, update_state=_update_state, add_variable=_add_variable)


def adopt(strategy: tf.distribute.Strategy, metrics: Iterable[Any]) -> bool:
    adopted = False
    for metric in _with_inner(metrics):
        _adapt(metric)
        with _variables_for(metric):
            adopted |= variables.adopt(strategy, compat.own_variables(metric))
    return adopted


def _with_inner(metrics: Iterable[Any]) -> Iterator[Any]:
    for metric in metrics:
        if isinstance(metric, keras.Metric):
            yield metric
            yield from _with_inner(compat.parts_of_metric(metric))


def _variables_for(metric: Any) -> AbstractContextManager[None]:
    def mirrored(next_creator: Original, **kwargs: Any) -> tf.Variable:
        kwargs["synchronization"] = tf.VariableSynchronization.ON_WRITE
        kwargs["aggregation"] = tf.VariableAggregation.NONE
        return next_creator(**kwargs)

    return nullcontext() if is_built_in(metric) else _tf.creating_variables_with(mirrored)


def _add_variable(original: Original, metric: Any, *args: Any, **kwargs: Any) -> Any:
    with _variables_for(metric):
        return original(metric, *args, **kwargs)


def _update_state(original: Original, metric: Any, *args: Any, **kwargs: Any) -> Any:
    replica = current_replica()
    if replica is None or compat.in_stateless_scope():
        return original(metric, *args, **kwargs)
    step, counts = step_of(replica), not replica.is_idle
    if step is not None:
        step.metric_totals.clear()
        if any(metric is tracker for tracker in compat.output_loss_trackers(step.model)):
            kwargs["sample_weight"] = step.logged_rows * (1 if replica.is_in_unison else step.share)
    if replica.is_in_unison:  # All have the same rows, so only the first replica's sums may grow.
        counts = replica.id == 0 or not is_built_in(metric)
    elif step is not None and type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
        args, kwargs = _weighed(metric, step, *args, **kwargs), {}
    elif not _counts_row_by_row(metric, *args, **kwargs):
        return _update_with_all_rows(metric, replica, step, (args, kwargs))
    if counts:
        return original(metric, *args, **kwargs)
    return _undone(metric, lambda: original(metric, *args, **kwargs))


def _counts_row_by_row(
    metric: Any, y_true: Any = None, y_pred: Any = None, *_: Any, **__: Any
) -> bool:
    if is_built_in(metric) and isinstance(metric, keras.metrics.MeanMetricWrapper):
        return gathering.is_row_by_row(metric, y_true, y_pred)
    return is_built_in(metric)


def _undone(metric: Any, update: Callable[[], Any]) -> None:
    before = {id(variable): tf.identity(variable) for variable in compat.own_variables(metric)}
    update()  # It may create variables, which all workers must do together.
    for variable in compat.own_variables(metric):
        variable.assign(before.get(id(variable), tf.zeros_like(variable)))


def _update_with_all_rows(metric: Any, replica: Replica, step: Step | None, arguments: Any) -> None:
    label = "arguments of a metric"
    if step is not None:
        step.catch_up()  # The user's code may look at the weights, or at the optimizer.
    leaves = keras.tree.flatten(gathering.global_batch(replica, arguments, label))
    own = {i: x for i, x in enumerate(leaves) if isinstance(x, tf.Tensor) and x.shape.rank == 0}
    if step is not None:
        names = {f"that the metric {metric.name!r} gets as argument {i}": x for i, x in own.items()}
        turns = [list(step.made_global(names).values())]
    else:  # Nothing says how each replica's numbers came about: the metric is given them in turn.
        columns = replica.gather([x[None] for x in own.values()], label)
        once = not own or any(map(rows.has_rows, leaves))
        turns = [
            [x[i] for x in columns] for i in range(1 if once else replica.num_replicas_in_sync)
        ]
    for scalars in turns:
        given = dict(enumerate(leaves)) | dict(zip(own, scalars, strict=True))
        args, kwargs = keras.tree.pack_sequence_as(arguments, list(given.values()))
        with replica.in_unison():
            metric.update_state(*args, **kwargs)


def _weighed(metric: Any, step: Step, values: Any, sample_weight: Any = None) -> tuple[Any, Any]:
    """A scalar, such as a loss, stands for the whole batch and must count once in all."""
    what, is_mean = f"the value for the metric {metric.name!r}", type(metric) is keras.metrics.Mean
    if isinstance(values, tf.RaggedTensor | tf.SparseTensor):
        return values, sample_weight
    value = keras.ops.convert_to_tensor(values, metric.dtype)
    if sample_weight is not None:
        sample_weight = keras.ops.convert_to_tensor(sample_weight, metric.dtype)
    is_one_weight = sample_weight is not None and sample_weight.shape.rank == 0
    by_row = step.has_rows(value) or not (sample_weight is None or is_one_weight)
    if by_row and not (is_mean and is_one_weight):
        step.expect_sum(what, value, step.one)
        return values, sample_weight
    if not is_mean:
        value = scaled(value, step.share if step.provenance.is_common(value) else step.one)
        step.expect_sum(what, value, 1)
        return value, sample_weight
    weight = step.share if step.has_rows(value) else step.weight_of(value)
    value = step.reweighed(tf.reduce_mean(value), weight, step.share)
    if sample_weight is None or (step.plan.open_rows and step.provenance.is_common(sample_weight)):
        count = tf.cast(tf.size(values), tf.float32) if sample_weight is None else sample_weight
        sample_weight = tf.cast(scaled(count, step.share), metric.dtype)
    step.expect_sum(what, value, sample_weight)
    return value, sample_weight


def _sums_of(candidates: Iterable[Any]) -> dict[int, Any]:
    return {
        id(v): v for v in candidates if isinstance(compat.tf_variable(v), _tf.SyncOnReadVariable)
    }


def _result(original: Original, metric: Any) -> Any:
    """In a step of Keras's loops the result is global. One round serves all the metrics."""
    step = step_of(current_replica())
    if step is None or compat.in_stateless_scope():
        return original(metric)
    graph, own = tf.compat.v1.get_default_graph(), _sums_of(metric.variables)
    if graph is step.xla_graph and step.plan.compiled is Compiled.PASSES:
        return original(metric)  # It is asked for again, outside.
    if not is_built_in(metric):
        step.catch_up()
    totals = step.metric_totals if graph is step.graph else {}
    if not own.keys() <= totals.keys():
        wanted = _sums_of(step.model.metrics_variables) | own

        def take(sums: list[tf.Tensor]) -> None:
            step.note_common(sums)
            totals.update(zip(wanted, sums, strict=True))
            for variable, total in zip(wanted.values(), sums, strict=True):
                # On one replica, so that the chief's own callbacks read them whole.
                variable.assign(total if step.replica.id == 0 else tf.zeros_like(total))

        rider = Rider([tf.convert_to_tensor(variable) for variable in wanted.values()], take)
        step.riders.append(rider)
        step.catch_up()
        if step.riders:  # No round has taken them along.
            take(step.replica.sum(step.riders.pop().values, "Keras's metrics"))
    with keras.StatelessScope([(variable, totals[key]) for key, variable in own.items()]):
        result = original(metric)
    step.note_common(keras.tree.flatten(result))
    return result
