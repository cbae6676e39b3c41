"""An embedding layer whose table is divided among the workers."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat, install
from tf_crossdev.keras.adapters.updates import handle_of
from tf_crossdev.keras.sharded import compiled_update, initialization, lookups, placeholders
from tf_crossdev.strategy.extended import current_strategy
from tf_crossdev.tables import archive, checkpoints, exchange
from tf_crossdev.tables.exchange import LookupRequest
from tf_crossdev.tables.shard import VALUES
from tf_crossdev.tables.table import Table, id_of

_COMBINERS = (None, "sum", "mean", "sqrtn")
_MAX_IDS = 2**63 - 1
_IDS_PER_PIECE = 1 << 20


@keras.saving.register_keras_serializable("tf_crossdev")
class ShardedEmbedding(keras.Layer):
    """A `keras.layers.Embedding` in which each row and its optimizer state lie on one worker.

    A step moves only the rows of its batch. It takes dense, ragged and sparse ids.

    Args:
      input_dim: The number of ids, from 0; or None for any int64, or for strings.
      output_dim: The length of a row.
      embeddings_initializer: Gives the distribution of the rows' initial values.
      mask_zero: Whether the id 0, or the empty string, is padding.
      combiner: "sum", "mean" or "sqrtn" makes one row of the ids along the last axis.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        mask_zero: bool = False,
        combiner: str | None = None,
        **kwargs: Any,
    ) -> None:
        if input_dim is not None and not _is_count(input_dim):
            raise ValueError(f"input_dim must be None or from 1 to 2^63 - 1, not {input_dim!r}.")
        if not _is_count(output_dim):
            raise ValueError(f"output_dim must be a positive whole number, not {output_dim!r}.")
        if combiner not in _COMBINERS:
            raise ValueError(f"combiner must be one of {_COMBINERS}, not {combiner!r}.")
        super().__init__(**{"autocast": False, **kwargs})
        self.input_dim, self.output_dim = input_dim and int(input_dim), int(output_dim)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero, self.combiner = mask_zero, combiner
        self.supports_masking, self.supports_jit = mask_zero, False
        install.for_tables(self)
        checkpoints.register()
        self.build()  # Now, so that it is there for a checkpoint, and in the strategy's scope.

    def build(self, input_shape: Any = None) -> None:
        if hasattr(self, "table"):
            return
        with tf.init_scope():
            sample = initialization.draw_sample(
                self.embeddings_initializer, self.input_dim, self.output_dim, self.variable_dtype
            )
            blank = tf.zeros([1, self.output_dim], self.variable_dtype)
        # The table's placeholder among the weights. Saved files know it by this name.
        self.stand_in = self.add_weight([1], "zeros", name="stand_in", autocast=False)
        self.sample = self.add_weight(
            sample.shape, lambda *_, **__: sample, trainable=False, name="sample", autocast=False
        )
        self.table = Table(f"the layer {self.name!r}", blank, self.input_dim, _comm_for(self.name))
        variable = self.sample  # The table must not refer to the layer, which would keep it alive.
        self.table.shard.sample = lambda: tf.convert_to_tensor(compat.tf_variable(variable))
        placeholders.register(self.stand_in, self.table)

    def call(self, inputs: Any, training: Any = None) -> Any:
        if isinstance(inputs, tf.SparseTensor) and self.combiner is None:
            inputs = tf.sparse.to_dense(tf.sparse.reorder(inputs))
        if isinstance(inputs, tf.SparseTensor):
            shape = inputs.dense_shape[:-1]
            strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
            bags = tf.reduce_sum(inputs.indices[:, :-1] * strides, 1)
            rows = self._combine_bags(inputs.values, bags, tf.reduce_prod(shape), training)
            rows = tf.reshape(rows, tf.concat([shape, [self.output_dim]], 0))
            return tf.ensure_shape(rows, self.compute_output_shape(inputs.shape))
        if not isinstance(inputs, tf.RaggedTensor):
            rows = self._look_up(inputs, training)
            if self.combiner is None:
                return rows
            counted = tf.cast(self._is_not_padding(inputs), rows.dtype)[..., None]
            return self._normalize(tf.reduce_sum(rows * counted, -2), tf.reduce_sum(counted, -2))
        if self.combiner is None or inputs.flat_values.shape.rank > 1:
            return inputs.with_flat_values(self.call(inputs.flat_values, training))
        if isinstance(inputs.values, tf.RaggedTensor):
            return inputs.with_values(self.call(inputs.values, training))
        return self._combine_bags(inputs.values, inputs.value_rowids(), inputs.nrows(), training)

    def _combine_bags(self, ids: Any, bags: Any, count: Any, training: Any) -> tf.Tensor:
        """Returns `count` rows. Each combines the ids for which `bags` has its number."""
        rows = self._look_up(ids, training)
        counted = tf.cast(self._is_not_padding(ids), rows.dtype)[:, None]
        sums = tf.math.unsorted_segment_sum(rows * counted, bags, count)
        return self._normalize(sums, tf.math.unsorted_segment_sum(counted, bags, count))

    def _normalize(self, sums: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        if self.combiner == "sum":
            return sums
        counts = tf.maximum(counts, 1)
        return sums / (counts if self.combiner == "mean" else tf.sqrt(counts))

    def _is_not_padding(self, ids: Any) -> Any:
        padding = "" if ids.dtype == tf.string else tf.zeros([], ids.dtype)
        return tf.not_equal(ids, padding) | (not self.mask_zero)

    def _look_up(self, given: tf.Tensor, training: Any) -> tf.Tensor:
        request = self._request(given, keeps_texts=bool(training) or _tf.could_possibly_record())
        with _tf.stop_recording():
            rows = lookups.rows_for(request, handle_of(self.stand_in))
        shape = [self.input_dim or _MAX_IDS, self.output_dim]

        def backward(upstream: Any) -> list[tf.IndexedSlices]:
            upstream = tf.convert_to_tensor(upstream)
            if tf.is_symbolic_tensor(upstream):
                compiled_update.note_lookup(upstream, request.ids)
            return [tf.IndexedSlices(upstream, request.ids, tf.constant(shape, tf.int64))]

        placeholder = tf.convert_to_tensor(compat.tf_variable(self.stand_in))
        (rows,) = _tf.identity_with_gradient([rows], [placeholder], backward)
        rows = tf.reshape(rows, tf.concat([tf.shape(given), [self.output_dim]], 0))
        return tf.cast(tf.ensure_shape(rows, given.shape + [self.output_dim]), self.compute_dtype)  # noqa: RUF005

    def _request(self, given: tf.Tensor, *, keeps_texts: bool) -> LookupRequest:
        flat = tf.reshape(given, [-1])
        if flat.dtype != tf.string:
            return LookupRequest(self.table, tf.cast(flat, tf.int64))
        if self.input_dim is not None:
            raise TypeError(f"To look up strings, {self.table.name} needs input_dim=None.")
        return LookupRequest(self.table, id_of(flat), flat if keeps_texts else None)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if not self.mask_zero or self.combiner or isinstance(inputs, tf.RaggedTensor):
            return None
        if isinstance(inputs, keras.KerasTensor):
            return keras.ops.not_equal(inputs, "" if inputs.dtype == "string" else 0)
        if isinstance(inputs, tf.SparseTensor):
            inputs = tf.sparse.to_dense(tf.sparse.reorder(inputs))
        return self._is_not_padding(inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*tuple(input_shape)[: -1 if self.combiner else None], self.output_dim)

    def compute_output_spec(self, inputs: Any, training: Any = None) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=inputs.ragged and len(shape) > 2)

    def get_rows(self, ids: Any) -> np.ndarray:
        """Returns a row for each id. All workers call it together, each with any ids."""
        given = _as_ids(ids)
        (rows,) = exchange.look_up([self._request(given, keeps_texts=False)])
        return np.reshape(rows, [*given.shape, self.output_dim])

    def set_rows(self, ids: Any, values: Any) -> None:
        """Gives each id its row. All workers call it together, with the same ids or with others.

        Where several give the same id, the worker with the lowest rank wins.
        """
        given, values = _as_ids(ids), tf.cast(values, self.variable_dtype)
        if values.shape != (wanted := (*given.shape, self.output_dim)):
            raise ValueError(f"These ids need values of the shape {wanted}, not {values.shape}.")
        request, comm = self._request(given, keeps_texts=True), self.table.comm
        exchange.look_up([request])  # This checks the ids, and sends their strings to the owners.
        # The last write of an id wins, hence the reversals.
        rows = tf.IndexedSlices(tf.reshape(values, [-1, self.output_dim])[::-1], request.ids[::-1])
        (own,) = exchange.to_owners(comm, [rows], "set_rows")
        self.table.shard.write(VALUES, own.indices[::-1], own.values[::-1])

    def num_rows(self) -> int:
        """Returns `input_dim`, or else the number of rows trained or set. All workers call it."""
        label = "counting the rows of a sharded table"
        return self.input_dim or self.table.comm.count([len(self.table.shard)], label)[0]

    def ids(self) -> Iterator[np.ndarray]:
        """Yields all ids that have rows, in pieces. All workers iterate together, to the end.

        They are int64, or `str` if the rows were trained or set by strings.
        """
        if self.input_dim is not None:
            for first in range(0, self.input_dim, _IDS_PER_PIECE):
                yield np.arange(first, min(first + _IDS_PER_PIECE, self.input_dim), dtype=np.int64)
            return
        for piece in archive.pieces(self.table, [])[1]:
            if "letters" in piece:
                texts = exchange.decode_texts(piece["lengths"], piece["letters"]).numpy()
                yield np.array([x.decode() for x in texts], object)
            else:
                yield piece["ids"].numpy()

    def save_own_variables(self, store: Any) -> None:
        values = {name: variable.numpy() for name, variable in self._saved_variables().items()}
        for name, value in values.items():
            store[name] = value
        if placeholders.includes_rows.get():
            for part in archive.arrays(self.table, values):
                for name, tensor in part.items():
                    store[name] = tensor.numpy()

    def load_own_variables(self, store: Any) -> None:
        variables = self._saved_variables()
        if placeholders.includes_rows.get():
            load = placeholders.row_loader.get()
            load(self.table, store.__getitem__, compat.file_of(store), variables)
        for name, variable in variables.items():
            variable.assign(store[name])

    def _saved_variables(self) -> dict[str, Any]:
        return {"0": self.stand_in, "1": self.sample}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.mask_zero,
            "combiner": self.combiner,
        }


def _is_count(value: Any) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and 0 < int(value) <= _MAX_IDS


def _as_ids(ids: Any) -> tf.Tensor:
    given = tf.convert_to_tensor(ids, dtype_hint=tf.int64)
    if given.dtype.is_floating and given.shape.num_elements():
        raise TypeError(f"Ids must be integers or strings, not {given.dtype.name}.")
    return given


def _comm_for(name: str) -> Callable[[], Communicator]:
    """Returns the function that gives the communicator of a layer made in the current scope."""
    own, alone = current_strategy(), LocalCommunicator()
    if own is not None and not own.extended.is_alone:
        return lambda: own.extended.comm

    def without_strategy() -> Communicator:
        if (strategy := current_strategy()) is not None and strategy.extended.comm.size > 1:
            raise CrossDevError(
                f"The layer {name!r} was made outside of strategy.scope(), so its rows are not "
                "divided among the workers. Create it under the scope."
            )
        return alone

    return without_strategy
