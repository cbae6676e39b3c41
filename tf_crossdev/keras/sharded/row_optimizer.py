"""Applies a Keras optimizer's own arithmetic to just some rows of a table, and to their state."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev.keras import compat
from tf_crossdev.tables.exchange import Rows
from tf_crossdev.tables.shard import VALUES
from tf_crossdev.tables.table import Table


class RowOptimizer:
    """It keeps nothing between two steps: the counts and the rate are those of the original."""

    def __init__(self, optimizer: Any, variable: Any, blank: tf.Tensor, table: str) -> None:
        """`variable` stands for the table in the optimizer, which is built."""
        self._table, self._kind = table, type(optimizer).__name__
        for option in ("use_ema", "gradient_accumulation_steps"):
            if getattr(optimizer, option):
                raise self._refusal(f"{option} would move every row")
        self._scalars = _scalars_of(optimizer)
        # A new thread is outside of every strategy, graph and tape.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            decays = compat.decays(optimizer, variable)
            thread.submit(self._build, optimizer, decays, blank).result()

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"{self._table} is trained row by row, which this {self._kind} cannot do: {why}. Use "
            "an optimizer that treats each element by itself, such as SGD, Adagrad or Adam."
        )

    def _build(self, optimizer: Any, decays: bool, blank: tf.Tensor) -> None:
        config = compat.config_without_rate(optimizer) | ({} if decays else {"weight_decay": 0.0})
        copy, weight = type(optimizer).from_config(config), keras.Variable(blank, name="embeddings")
        copy.build([weight])
        state = [weight, *(x for x in copy.variables if x.ndim)]
        if any(x.shape != weight.shape for x in state):
            raise self._refusal("its state spans rows")
        self.blanks = [tf.constant(x.numpy()) for x in state[1:]]
        spec = tf.TensorSpec([None, *blank.shape[1:]], blank.dtype)
        for x in state:
            compat.redirect(x, tf.Variable(blank, shape=spec.shape))

        def step(rows: Any, gradient: Any, positions: Any, rate: Any, scalars: Any) -> Any:
            own = [copy.learning_rate, *_scalars_of(copy), *state]
            for variable, value in zip(own, [rate, *scalars, *rows], strict=True):
                compat.inner(variable).assign(value)
            shape = tf.stack([tf.shape(rows[0], tf.int64)[0], *blank.shape[1:]])
            copy.apply([tf.IndexedSlices(gradient, positions, shape)], [weight])
            return [compat.inner(x).read_value() for x in state]

        scalars = [tf.TensorSpec([], x.dtype) for x in self._scalars]
        specs = (
            [spec] * len(state),
            spec,
            tf.TensorSpec([None], tf.int64),
            tf.TensorSpec([]),
            scalars,
        )
        try:
            self._step = tf.function(step, autograph=False).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError as error:
            raise self._refusal(
                "the update of a row depends on other rows, by their number"
            ) from error
        self._kept = copy, state
        self._require_rows_apart(blank)

    def _require_rows_apart(self, blank: tf.Tensor) -> None:
        """The first of two rows must move as it does alone. The gradient is too small to clip."""
        values, gradient = np.random.default_rng(0).normal(size=(2, 2, *blank.shape[1:]))
        scalars = [tf.convert_to_tensor(x) for x in _scalars_of(self._kept[0])]

        def first_row(count: int) -> np.ndarray:
            own = [tf.constant(x[:count], blank.dtype) for x in (values, gradient * 1e-6)]
            rows = [own[0], *(tf.repeat(x, count, 0) for x in self.blanks)]
            positions = tf.range(count, dtype=tf.int64)
            return np.array(self._step(rows, own[1], positions, tf.constant(1.0), scalars))[:, 0]

        if not np.allclose(first_row(1), first_row(2), 1e-4, 1e-6):
            raise self._refusal("the update of a row depends on other rows")

    def update(self, table: Table, columns: Sequence[str], gradient: Rows, rate: Any) -> None:
        """Of rows that this worker owns. `columns` hold their state."""
        ids, positions = sparse.sorted_unique(gradient.ids, native=True)
        before = [table.values(ids), *(table.shard.read(name, ids) for name in columns)]
        scalars = [tf.convert_to_tensor(compat.inner(x)) for x in self._scalars]
        rate = tf.cast(tf.convert_to_tensor(rate), tf.float32)
        with _tf.stop_recording():
            after = self._step(before, gradient.values, positions, rate, scalars)
        for name, rows in zip([VALUES, *columns], after, strict=True):
            table.shard.write(name, ids, rows)


def _scalars_of(optimizer: Any) -> list[Any]:
    """Such as its count of steps. Those that are a scalar weight's state are left out."""
    rate, weights = compat.learning_rate_of(optimizer), compat.variables_built_for(optimizer)
    slots = tuple(f"{optimizer.name}/{x.path.replace('/', '_')}_" for x in weights if not x.shape)
    return [
        x
        for x in optimizer.variables
        if not x.ndim and x is not rate and not x.path.startswith(slots)
    ]
