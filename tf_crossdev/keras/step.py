"""One replica's view of one step of `fit`, `evaluate` or `predict`.

Code in a step sees only its replica's rows, yet the sum of the replicas' gradients must be the
gradient on the global batch. Two conventions make a loss of any origin fit in:

- Its value is an *estimate*: weighted by the replicas' shares of the rows, the estimates add up
  to the global loss. A mean over the replica's rows is one, and so is the global loss itself.
- Or it is a *contribution*: the plain sum over the replicas is the global loss.

A hand-written loss is one or the other, as `own_loss` says. Our own terms follow suit, so that
user code may add the two. Keras's own step has estimates for values and contributions for
gradients, which keeps float16 gradients in the range that they have in one process.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tf_crossdev import _tf
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import internals
from tf_crossdev.keras.provenance import Provenance
from tf_crossdev.strategy.replica import Replica, current_replica
from tf_crossdev.transforms import rows


@dataclasses.dataclass
class Plan:
    """How a model's step is run. Tracing the step may find that it has to change."""

    own_step: bool  # The model has its own train_step, test_step or predict_step.
    hand_written: bool  # That, or its own compute_loss.
    whole_batch: bool  # Every replica computes the whole global batch.
    compiled: bool  # The forward pass goes through XLA.
    # One trace serves batches of any size, unless it must know the replica's or the global size.
    static_rows: bool = False
    static_total: bool = False

    def stop_compiling(self, reason: str) -> None:
        self.compiled = False
        warn_once(
            f"jit_compile=True is ignored, because {reason}, and XLA cannot compile a reduction "
            "between workers."
        )

    def use_whole_batch(self, reason: str, remedy: str = "") -> None:
        self.whole_batch = True
        warn_once(
            f"{reason}. To get the result of one process, every replica computes the whole "
            f"batch, so more workers are no faster.{remedy}"
        )


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logging.warning("tf_crossdev: %s", message)


def divided_replica() -> Replica | None:
    """The replica whose code is running on its own rows, if any is."""
    replica = current_replica()
    if replica is None or replica.is_in_unison or internals.in_stateless_scope():
        return None  # Keras infers shapes in a stateless scope.
    return replica


def divided_step() -> "Step | None":
    replica = divided_replica()
    return replica.step if replica is not None and isinstance(replica.step, Step) else None


class Step:
    def __init__(
        self, replica: Replica, model: Any, plan: Plan, batch: Any, global_rows: tf.Tensor
    ) -> None:
        """`global_rows` is an empty tensor with as many rows as the global batch."""
        self.replica, self.model, self.plan = replica, model, plan
        self.settings = replica.strategy._keras_settings
        self.graph = tf.compat.v1.get_default_graph()
        self.static_total: int | None = global_rows.shape[0]
        self.total = tf.cast(tf.shape(global_rows, tf.int64)[0], tf.float64)
        self.share = tf.math.divide_no_nan(tf.cast(rows.count_rows(batch), tf.float64), self.total)
        self.has_rows = self.share > 0
        self.provenance = Provenance()
        self.provenance.mark([self.share], common=False)
        self.provenance.mark([self.total], common=True)
        self.in_xla = False
        self.summed: set[int] = set()  # The ids of variables whose gradients are already global.
        self.gathered: dict[Any, Any] = {}
        self.metric_totals: dict[int, tf.Tensor] = {}
        self._statistics: dict[int, tuple[tf.Variable, bool]] = {}
        self._unchecked: dict[int, tf.Variable] = {}

        divided = plan.hand_written and not plan.whole_batch
        self.values_are_contributions = divided and self.settings.own_loss == "sum"
        if self.values_are_contributions:
            self.expect_nan_without_rows()
        elif divided:
            replica.gradient_weight = self.share
        replica.step = self

    def expect_nan_without_rows(self) -> None:
        """A mean of no rows is NaN, and so may be the gradients of a replica that has none."""
        if self.replica.gradient_weight is None:
            self.replica.gradient_weight = tf.cast(self.has_rows, tf.float64)

    def times_share(self, value: tf.Tensor) -> tf.Tensor:
        return tf.math.multiply_no_nan(value, tf.cast(self.share, value.dtype))

    def over_share(self, value: tf.Tensor) -> tf.Tensor:
        return tf.math.divide_no_nan(value, tf.cast(self.share, value.dtype))

    def loss_term(self, estimate: tf.Tensor, contribution: tf.Tensor | None = None) -> tf.Tensor:
        """A loss in this step's convention. Its gradient is that of `contribution`."""

        @tf.custom_gradient
        def term(part: tf.Tensor) -> tuple[tf.Tensor, Any]:
            value = part if self.values_are_contributions else estimate
            return tf.identity(value), self.replica.unweighted

        result = term(self.times_share(estimate) if contribution is None else contribution)
        common = not self.values_are_contributions and self.provenance.is_common(estimate)
        self.provenance.mark([result], common=common)
        return result

    def estimate_of(self, value: tf.Tensor) -> tf.Tensor:
        """Of a number that the step's code has computed; 0 on a replica without rows."""
        if self.values_are_contributions and not self.provenance.is_common(value):
            return self.over_share(value)
        return tf.where(self.has_rows, value, tf.zeros_like(value))

    def assume_own_loss(self) -> None:
        if self.settings.own_loss is None:
            warn_once(
                "the model has a loss that was written by hand. It is taken to be a mean over "
                'the rows of the batch. Say so with MultiWorkerStrategy(own_loss="mean"), or pass '
                '"sum" if it is a sum or is already divided by the global batch size.'
            )

    def note_statistics(self, variables: Sequence[Any], *, common: bool) -> None:
        """These Keras variables are about to be updated; if not `common`, from own rows only."""
        self._statistics.update({id(v.value): (v.value, common) for v in variables})

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """Makes `results` and the layers' statistics global, in at most one round."""
        self._check_assignments()
        own = {
            i: x if x.dtype.is_floating else tf.cast(x, tf.float32)
            for i, x in enumerate(results)
            if isinstance(x, tf.Tensor) and not self.provenance.is_common(x)
        }
        averaged = [variable for variable, common in self._statistics.values() if not common]
        estimates = [*map(self.estimate_of, own.values()), *map(tf.convert_to_tensor, averaged)]
        totals = self.replica.sum([self.times_share(x) for x in estimates], "end of a Keras step")
        for variable, total in zip(averaged, totals[len(own) :], strict=True):
            variable.assign(total)
        combined = dict(zip(own, totals, strict=False))
        return [combined.get(i, result) for i, result in enumerate(results)]

    def _check_assignments(self) -> None:
        if not self._unchecked:
            return
        variables = list(self._unchecked.values())
        own = rows.digest([variable.read_value() for variable in variables])
        (digests,) = self.replica.gather([own[None]], "variables that a Keras step assigned to")
        for variable, column in zip(variables, digests.numpy().T, strict=True):
            if len(set(column)) > 1:
                raise CrossDevError(
                    f"The step has set {variable.name!r} from each replica's own rows, so its "
                    f"copies differ. Compile without run_eagerly.{_AGGREGATION_ADVICE}"
                )

    # What the strategy tells us.

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        if self.in_xla:
            self.plan.stop_compiling("the forward pass combines values of several replicas")
            raise CrossDevError("XLA cannot compile a reduction between workers.")
        if len(self.replica.strategy.extended.worker_devices) == 1:
            yield
            return
        # While we wait, the worker's other replicas run the same layers and replace their losses.
        losses = [(layer, list(layer._losses)) for layer in self.model._flatten_layers()]
        yield
        for layer, own in losses:
            layer._losses[:] = own

    def note_common(self, values: Sequence[Any]) -> None:
        self.provenance.mark(values, common=True)

    def note_assignment(self, variable: _tf.MirroredVariable, value: Any) -> None:
        if id(variable) in self._statistics:
            return
        if tf.executing_eagerly():
            self._unchecked[id(variable)] = variable
            return
        # Inside a cond or a loop, whether it happens at all may depend on the rows.
        conditional = tf.compat.v1.get_default_graph().is_control_flow_graph
        if conditional or not self.provenance.is_common(value):
            self.plan.use_whole_batch(
                f"the step sets {variable.name!r} from the rows of the batch", _AGGREGATION_ADVICE
            )


_AGGREGATION_ADVICE = ' Or create the weight with aggregation="mean" if an average will do.'
