"""Applies a Keras optimizer's own update to some rows of a table, and to their optimizer state."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.threads import outside_of_scopes
from tf_crossdev.keras import compat
from tf_crossdev.tables.portable_shard import PortableShard
from tf_crossdev.tables.shard import VALUES, Shard


class RowOptimizer:
    """Runs a copy of an optimizer on the touched rows. The original gives the count of steps."""

    def __init__(
        self, optimizer: Any, placeholder: Any, shard: Shard | PortableShard, table_name: str
    ) -> None:
        """`optimizer` is built, and knows the table as the variable `placeholder`."""
        self._table_name, self._kind = table_name, type(optimizer).__name__
        for option in ("use_ema", "gradient_accumulation_steps"):
            if getattr(optimizer, option):
                raise self._refusal(f"{option} would move every row")
        self._scalars, self._is_sharded = _scalars_of(optimizer), isinstance(shard, Shard)
        self.columns: dict[str, Any] = {}  # Those of the shard that hold the optimizer state.
        no_decay = {} if compat.has_weight_decay(optimizer, placeholder) else {"weight_decay": 0.0}
        config = compat.config_without_rate(optimizer) | no_decay
        outside_of_scopes(lambda: self._build(type(optimizer), config, shard.blank))

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"{self._table_name} is trained row by row, which this {self._kind} cannot do: {why}. "
            "Use an optimizer that treats each element by itself, such as SGD, Adagrad or Adam."
        )

    def _build(self, kind: Any, config: dict[str, Any], blank: tf.Tensor) -> None:
        with tf.device(blank.device):
            self._copy = copy = kind.from_config(config)
            compat.keep_local(copy)
            weight = keras.Variable(blank, dtype=blank.dtype.name, name="embeddings")
            copy.build([weight])
            state = [weight, *(x for x in copy.variables if x.ndim)]
            if any(x.shape != weight.shape for x in state):
                raise self._refusal("its state spans rows")
            self.blanks = [tf.constant(x.numpy()) for x in state[1:]]
            for x in state:
                compat.redirect(x, tf.Variable(blank, shape=[None, *blank.shape[1:]]))
        self._copy_scalars = _scalars_of(copy)

        def step(inputs: list[tf.Tensor], gradient: Any, positions: Any = None) -> list[tf.Tensor]:
            variables = [copy.learning_rate, *self._copy_scalars, *state]
            for variable, value in zip(map(compat.tf_variable, variables), inputs, strict=True):
                variable.assign(tf.cast(value, variable.dtype))
            if positions is not None:
                gradient = tf.IndexedSlices(gradient, positions, tf.shape(inputs[-1], tf.int64))
            copy.apply([gradient], [weight])
            return [compat.tf_variable(x).read_value() for x in state]

        self._step = step
        if self._is_sharded:
            self._trace(blank, len(state))
            self._require_independent_rows(blank)

    def _trace(self, blank: tf.Tensor, column_count: int) -> None:
        rows = tf.TensorSpec([None, *blank.shape[1:]], blank.dtype)
        scalars = [tf.TensorSpec([], x.dtype) for x in (self._copy.learning_rate, *self._scalars)]
        specs = scalars + [rows] * column_count, rows, tf.TensorSpec([None], tf.int64)
        try:
            self._step = tf.function(self._step, autograph=False).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError as error:
            why = "the update of a row depends on other rows, by their number"
            raise self._refusal(why) from error

    def _require_independent_rows(self, blank: tf.Tensor) -> None:
        """Checks that the first of two rows moves as it does alone, since no worker sees all."""
        values, gradient = np.random.default_rng(0).normal(size=(2, 2, *blank.shape[1:]))
        gradient *= 1e-6  # Too small to be clipped.
        scalars = [tf.convert_to_tensor(x) for x in (self._copy.learning_rate, *self._copy_scalars)]

        def first_row(count: int) -> np.ndarray:
            rows, own = (tf.constant(x[:count], blank.dtype) for x in (values, gradient))
            inputs = [*scalars, rows, *(tf.repeat(x, count, 0) for x in self.blanks)]
            return np.array(self._step(inputs, own, tf.range(count, dtype=tf.int64)))[:, 0]

        if not np.allclose(first_row(1), first_row(2), 1e-4, 1e-6):
            raise self._refusal("the update of a row depends on other rows")

    def allocate_state(self, shard: Shard | PortableShard, *, keep: bool) -> None:
        """Replaces the state of any other optimizer. With `keep`, state of this kind stays."""
        # By the class, since an optimizer's name differs from run to run.
        names = [f"{self._kind}/{i}" for i in range(len(self.blanks))]
        if not (keep and set(names) <= set(shard.columns)):
            for name, blank in zip(names, self.blanks, strict=True):
                shard.add_column(name, blank)
        for name in set(shard.columns) - {VALUES, *names}:
            shard.drop_column(name)
        shard.has_loaded_state = False
        self.columns = {name: shard.columns[name] for name in names}

    def update(self, shard: Shard | PortableShard, gradient: tf.IndexedSlices, rate: Any) -> None:
        """Updates rows that this worker owns. Only a `Shard` takes an id more than once."""
        ids, positions, names = gradient.indices, None, [VALUES, *self.columns]
        if self._is_sharded:
            ids, positions = sparse.sorted_unique(ids, native=True)
        rate = tf.cast(tf.convert_to_tensor(rate), self._copy.learning_rate.dtype)
        inputs = [rate, *(tf.convert_to_tensor(compat.tf_variable(x)) for x in self._scalars)]
        inputs += [shard.read(name, ids) for name in names]
        with _tf.stop_recording():
            updated = self._step(inputs, gradient.values, positions)
        for name, rows in zip(names, updated, strict=True):
            shard.write(name, ids, rows)

    def count_step(self) -> None:
        """Counts the latest `update` in an original that makes no step of its own."""
        for original, copied in zip(self._scalars, self._copy_scalars, strict=True):
            compat.tf_variable(original).assign(compat.tf_variable(copied))


def _scalars_of(optimizer: Any) -> list[Any]:
    """Returns the scalar state that all its weights share, such as the count of steps."""
    rate, weights = compat.learning_rate_of(optimizer), compat.variables_built_for(optimizer)
    slots = tuple(f"{optimizer.name}/{x.path.replace('/', '_')}_" for x in weights if not x.shape)
    scalars = (x for x in optimizer.variables if not x.ndim and x is not rate)
    return [x for x in scalars if not x.path.startswith(slots)]
