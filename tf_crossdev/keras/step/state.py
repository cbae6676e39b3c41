"""One replica's view of one step of `fit`, `evaluate` or `predict`.

Code in a step sees only its replica's rows. One rule makes that equal one process: whatever a
replica computes has a **weight**, and the global value is the weighted sum over the replicas.

| a value that | has the weight |
|---|---|
| is the same on all replicas, or is a mean over the rows | the replica's share of the rows |
| has an entry for each row, counts rows, or is a sum over them | 1 |

Of a scalar, `own_loss` says which it is, and Keras's losses are given that weight too, so user
code may add them up. Each backward pass starts from its target's weight. From there on every
gradient is the replica's true part of the global one, be it of a weight or of an input.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import Value, scaled
from tf_crossdev._util.tensors.philox import Rows
from tf_crossdev.compiler.graphs.chance import Draw
from tf_crossdev.compiler.graphs.provenance import Provenance
from tf_crossdev.keras import compat
from tf_crossdev.keras.step.plan import Plan
from tf_crossdev.strategy.replica import Replica, current_replica


class Gradient(enum.Enum):
    """How far a tape has taken the gradient of a variable."""

    WEIGHTED = enum.auto()
    SUMMED = enum.auto()


class Rider(NamedTuple):
    """Tensors that wait for a round that is made anyway, and what takes their sums."""

    values: list[tf.Tensor]
    take: Callable[[list[tf.Tensor]], None]


class Postponed(NamedTuple):
    """An update that waits for the metrics, so that one round serves both."""

    apply: Callable[[list[Any]], Any]
    gradients: list[Any]


def divided_replica() -> Replica | None:
    """The replica whose code is running on its own rows, if any is."""
    replica = current_replica()
    if replica is None or replica.is_in_unison or compat.in_stateless_scope():
        return None  # Keras infers shapes in a stateless scope.
    return replica


def step_of(replica: Replica | None) -> "Step | None":
    return replica.step if replica is not None and isinstance(replica.step, Step) else None


def divided_step() -> "Step | None":
    return step_of(divided_replica())


class Step:
    is_rehearsal = False

    def __init__(self, replica: Replica, model: Any, plan: Plan, batch: Any, sizes: Any) -> None:
        """`sizes` are the global batch's rows, and the weight of an output's loss in the logs."""
        self.replica, self.model, self.plan = replica, model, plan
        self.extended = replica.strategy.extended
        self.graph = tf.compat.v1.get_default_graph()
        self.rows = rows.count_rows(batch)
        self.total, self.logged_rows = tf.unstack(sizes)

        self.one = tf.constant(0.0 if replica.is_idle else 1.0, tf.float64)
        self.share = self.one * tf.cast(self.rows, tf.float64) / self.total
        self.scalar_weight = self.one if self.extended.settings.own_loss == "sum" else self.share
        self.provenance = Provenance(same_widths=plan.same_widths)
        self.provenance.mark([self.share, self.one], common=False)

        self.in_model = self.in_backward = False
        self.xla_graph: tf.Graph | None = None
        self.gradients: dict[int, Gradient] = {}  # By the id of the variable.
        self.scaled_by: dict[Any, Any] = {}  # The optimizer, by the `ref()` of a scaled loss.
        self.gathered: dict[Any, Any] = {}
        self.metric_totals: dict[int, tf.Tensor] = {}
        self.statistics: dict[int, tf.Variable] = {}  # Set from own rows, and to be averaged.
        self.seeds: set[int] = set()  # The ids of the states of the generators that have drawn.
        self.draws_made = 0
        self.rows_by_graph: dict[tf.Graph, Rows] = {}
        self.riders: list[Rider] = []
        self.postponed: Postponed | None = None
        # While an optimizer holds this replica's own gradients: what sums some of them.
        self.unsummed: Callable[..., list[Any]] | None = None
        replica.step = self

    def has_rows(self, value: Any) -> bool:
        if not isinstance(value, tf.Tensor) or not value.shape.rank:
            return isinstance(value, tf.RaggedTensor | tf.SparseTensor)
        is_open = not value.shape.is_fully_defined()
        return is_open or (not self.plan.open_rows and value.shape[0] % self.rows == 0)

    def weight_of(self, value: tf.Tensor) -> tf.Tensor:
        if self.provenance.is_common(value):
            return self.share
        return self.one if self.has_rows(value) or value.dtype.is_integer else self.scalar_weight

    def reweighed(self, value: tf.Tensor, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        """What has, at the weight `new`, the global value that `value` has at the weight `old`."""
        return value if old is new else scaled(value, tf.math.divide_no_nan(old, new))

    def can_meet(self) -> bool:
        """Not in a loop, whose length may differ by replica, nor in another's function."""
        graph = tf.compat.v1.get_default_graph()
        while _tf.is_branch(graph) and len(self.extended.worker_devices) == 1:
            graph = graph.outer_graph
        return graph in (self.graph, self.xla_graph) and not self.in_backward

    def assume_own_loss(self) -> None:
        if self.extended.settings.own_loss is None:
            self.extended.warn_once(
                "the model has a loss that was written by hand. It is taken to be a mean over "
                'the rows of the batch. Say so with MultiWorkerStrategy(own_loss="mean"), or pass '
                '"sum" if it is a sum or is already divided by the global batch size.'
            )

    def with_riders(
        self, add_up: Callable[[list[Value]], list[Value]], values: list[Value]
    ) -> list[Value]:
        """`add_up(values)`, which also sums the riders and averages the layers' statistics."""
        riders: list[Rider] = []
        if tf.compat.v1.get_default_graph() is self.graph:
            riders, self.riders = [*self.riders, self._statistics_as_rider()], []
        sums = iter(add_up([*values, *(x for rider in riders for x in rider.values)]))
        results = [next(sums) for _ in values]
        for rider in riders:
            rider.take([next(sums) for _ in rider.values])
        return results

    def _statistics_as_rider(self) -> Rider:
        variables, self.statistics = list(self.statistics.values()), {}

        def take(averages: list[tf.Tensor]) -> None:
            self.note_common(averages)
            with self.replica.in_unison():
                for variable, average in zip(variables, averages, strict=True):
                    variable.assign(average)

        return Rider([scaled(tf.identity(variable), self.share) for variable in variables], take)

    def catch_up(self) -> None:
        """Makes the postponed update, before anything could tell that it was postponed."""
        postponed, self.postponed = self.postponed, None
        if postponed is not None:
            postponed.apply(postponed.gradients)

    def made_global(self, values: dict[str, Any]) -> dict[str, Any]:
        """Numbers that user code has computed, by a description of each. At most one round."""
        own = {}
        for what, x in values.items():
            is_number = isinstance(x, tf.Tensor) and x.dtype != tf.string
            if is_number and not self.provenance.is_common(x):
                weight = self.one if x.dtype.is_integer else self.scalar_weight
                own[what] = scaled(tf.cast(x, tf.float32) if x.dtype.is_bool else x, weight)
                self.expect_sum(f"the value {what}", own[what], 1)
        sums = self.with_riders(
            lambda numbers: self.replica.sum(numbers, "values of a Keras step"), list(own.values())
        )
        return values | dict(zip(own, sums, strict=True))

    # What the step takes for granted. A rehearsal checks it.

    def expect_sum(self, what: str, value: Any, weight: Any) -> None:
        """The replicas' weighted values add up to that of the whole batch."""

    def expect_rows(self, what: str, value: Any, *, exactly: bool = False) -> None:
        """The replicas' rows, joined, are those of the whole batch."""

    def expect(self, holds: Callable[[], bool], otherwise: str) -> None:
        """Something that the graph can show."""

    def note_draw(self, draw: Draw) -> None:
        """A rehearsal finds out how it follows the rows."""

    # What the strategy tells us.

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        # While we wait, the worker's other replicas run the same layers and replace their losses.
        layers = compat.layers_of(self.model) if len(self.extended.worker_devices) > 1 else []
        losses = [(own, list(own)) for own in map(compat.added_losses, layers)]
        yield
        for own, before in losses:
            own[:] = before

    def note_common(self, values: Sequence[Any]) -> None:
        self.provenance.mark(values, common=True)
