"""Runs a step of tf_keras on each replica as if it were alone, and makes the parts add up.

The rule is that of Keras 3's step: a scalar that a replica computes is an estimate of the global
one, and counts by the replica's share of the rows.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.compiler.graphs import inlining
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.strategy.variables import SyncOnReadVariable


class Step:
    def __init__(self, replica: Replica, model: Any, batch: Any) -> None:
        """A replica without rows borrows one, and what it makes of that is left out."""
        self.replica, self._model = replica, model
        own = tf.cast(rows.count_rows(batch), tf.int64)
        parts = tf.nest.flatten(rows.tensors_of(rows.slice_rows(batch, 0, 1)), True)
        texts = tf.stack([tf.io.serialize_tensor(x) for x in parts])
        counts, texts = replica.gather([own[None], texts[None]], "rows of the batch")
        self.share, self.has_rows = own / tf.reduce_sum(counts), own > 0

        def borrowed() -> list[Any]:
            theirs = texts[tf.argmax(counts)]
            return [tf.io.parse_tensor(theirs[i], x.dtype) for i, x in enumerate(parts)]

        tensors = rows.tensors_of(batch)
        given = tf.nest.flatten(tensors, True)
        chosen = tf.cond(self.has_rows, lambda: given, borrowed, name="batch")
        chosen = tf.nest.flatten(chosen)
        for one, like in zip(chosen, given, strict=True):
            one.set_shape(rows.with_unknown_rows(like.shape) if like.shape.rank else like.shape)
        self.batch = rows.replace_tensors(batch, tf.nest.pack_sequence_as(tensors, chosen, True))
        self._before = {id(x): x.read_value() for x in self._metric_variables()}

    def meeting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def note_common(self, values: Sequence[Any]) -> None:
        pass

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For the parts of tf_keras that know of replicas."""
        before, self.replica.is_in_unison = self.replica.is_in_unison, False
        try:
            yield
        finally:
            self.replica.is_in_unison = before

    def own_rows(self, value: Any) -> Any:
        """Without a borrowed one."""
        return rows.slice_rows(value, 0, tf.where(self.has_rows, 2**31 - 1, 0))

    def total(self, *values: Any) -> list[tf.Tensor]:
        """Of numbers that count the rows' elements."""
        own = tf.stack([tf.cast(x, tf.float64) for x in values]) * tf.cast(self.has_rows, "float64")
        return list(tf.unstack(self.replica.sum([tf.stop_gradient(own)], "a loss's divisor")[0]))

    def estimate(self, part: tf.Tensor, divisor: Any = 1.0) -> tf.Tensor:
        """From this replica's part of a sum."""
        factor = tf.math.divide_no_nan(tf.constant(1.0, tf.float64), self.share * divisor)
        return scaled(part, factor)

    def forget_borrowed(self) -> None:
        for x in self._metric_variables():
            now = x.read_value()
            x.assign(tf.where(self.has_rows, now, self._before.get(id(x), tf.zeros_like(now))))

    def _metric_variables(self) -> list[Any]:
        found = (x for metric in self._model.metrics for x in metric.variables)
        return [x for x in found if isinstance(x, SyncOnReadVariable)]


def current() -> Step | None:
    replica = current_replica()
    return replica.step if replica is not None and isinstance(replica.step, Step) else None


def run(kind: str, original: Original, model: Any, batch: Any) -> Any:
    """In place of a model's `train_step`, `test_step` or `predict_step`."""
    method = getattr(type(model), f"{kind}_step")
    method = _tf.with_autograph(getattr(method, "python_function", method))
    if (replica := current_replica()) is None or replica.step is not None:
        return method(model, batch)
    step = replica.step = Step(replica, model, batch)
    try:
        with replica.in_unison():
            outputs = method(model, step.batch)
        step.forget_borrowed()
        if kind == "predict":
            own = rows.tensors_of(step.own_rows(outputs))
            return rows.replace_tensors(outputs, replica.gather(own, "predictions"))
        return _mean_logs(step, outputs)
    finally:
        replica.step = None


def _mean_logs(step: Step, logs: Any) -> Any:
    """A metric's result is the same on all already."""
    leaves = tf.nest.flatten(logs)
    floats = {i: x for i, x in enumerate(leaves) if tf.is_tensor(x) and x.dtype.is_floating}
    weighed = [tf.cast(x, tf.float64) * step.share for x in floats.values()]
    for i, mean in zip(floats, step.replica.sum(weighed, "logs"), strict=True):
        leaves[i] = tf.cast(mean, floats[i].dtype)
    return tf.nest.pack_sequence_as(logs, leaves)


def call_function(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kept trace would hold the share of another step."""
    if current() is None or not inlining.is_users(function):
        return original(function, *args, **kwargs)
    return inlining.call_inline(original, function, *args, **kwargs)


def gradient(
    original: Original,
    tape: Any,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Starts from the target's weight, and sums the gradients of variables."""
    if (step := current()) is None:
        return original(tape, target, sources, output_gradients, *args, **kwargs)
    targets = tf.nest.flatten(target)
    seeds = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    weighed = [
        scaled(
            tf.ones_like(x) if seed is None else seed, step.has_rows if x.shape.rank else step.share
        )
        for x, seed in zip(targets, seeds, strict=True)
    ]
    found = original(tape, targets, sources, weighed, *args, **kwargs)
    leaves = tf.nest.flatten(found)
    pairs = enumerate(zip(tf.nest.flatten(sources), leaves, strict=True))
    wanted = {i: x for i, (source, x) in pairs if isinstance(source, tf.Variable) and x is not None}
    sums = step.replica.differentiable_sum(list(wanted.values()), "gradients", merge_rows=False)
    for i, total in zip(wanted, sums, strict=True):
        leaves[i] = total
    return tf.nest.pack_sequence_as(found, leaves)


def reduce_loss(original: Original, losses: Any, reduction: str = "sum_over_batch_size") -> Any:
    has_no_rows = losses.shape.is_fully_defined() and not tf.executing_eagerly()
    if (step := current()) is None or reduction == "none" or has_no_rows:
        return original(losses, reduction)
    divisor = 1.0 if reduction == "sum" else step.total(tf.size(losses))[0]
    return step.estimate(tf.reduce_sum(losses), divisor)


def apply_valid_mask(
    original: Original, losses: Any, weights: Any, mask: Any, reduction: str
) -> Any:
    if (step := current()) is None or mask is None or reduction in ("none", "sum"):
        return original(losses, weights, mask, reduction)
    mask = tf.cast(mask, losses.dtype)
    size, valid = step.total(tf.size(mask), tf.reduce_sum(mask))
    return original(losses, weights, scaled(mask, size / valid), "none")


def average_loss(
    original: Original,
    per_example_loss: Any,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> Any:
    loss = original(per_example_loss, sample_weight, global_batch_size)
    return loss if (step := current()) is None or global_batch_size is None else step.estimate(loss)


def update_mean(original: Original, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    """One number for each step, such as its loss, counts once."""
    step = current()
    is_mean = metric.reduction.value == "weighted_mean"
    if step and is_mean and sample_weight is None and getattr(values, "shape", ()) == ():
        sample_weight = step.share
    return original(metric, values, sample_weight)


@contextlib.contextmanager
def reading_metrics(original: Original) -> Iterator[None]:
    if step := current():
        step.forget_borrowed()
    with step.together() if step else contextlib.nullcontext(), original():
        yield
