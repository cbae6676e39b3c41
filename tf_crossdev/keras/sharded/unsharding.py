"""Makes a model of stock layers from one with sharded tables."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.keras import compat
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.keras.sharded.embedding import ShardedEmbedding
from tf_crossdev.tables import archive, exchange
from tf_crossdev.tables.shard import VALUES

_ROWS_PER_READ = 1 << 16


def unshard(model: Any) -> Any:
    """Returns an uncompiled copy of the model in which stock Keras layers hold the whole tables.

    All workers call it together, and each gets a plain model. With `input_dim=None`, an id that
    has no row gets zeros there.

    Args:
      model: Any model or layer, or one `ShardedEmbedding`.
    """
    for table in placeholders.tables_in(model)[:1]:
        table.barrier("unsharding a model with")
    copies: dict[int, Any] = {}
    pairs: list[tuple[Any, Any]] = []  # The layers without tables, each with its copy.

    def plain(layer: Any, is_in_code: bool = False) -> Any:
        if id(layer) not in copies:
            copies[id(layer)] = copy_of(layer, is_in_code)
        return copies[id(layer)]

    def copy_of(layer: Any, is_in_code: bool) -> Any:
        """A layer that `is_in_code` is an attribute of a subclassed one, and may have no config."""
        if isinstance(layer, ShardedEmbedding):
            return _as_stock_layers(layer, is_in_code)
        by_config = not is_in_code or (
            compat.is_built_in(layer) and not isinstance(layer, keras.layers.Lambda)
        )
        if by_config and not placeholders.tables_in(layer):
            pairs.append((layer, type(layer).from_config(layer.get_config())))
            return pairs[-1][1]
        if not compat.is_made_of_layers(layer):
            copies[id(layer)] = compat.blank_like(layer)  # Its sublayers may refer to it.
            return _with_attributes(layer, copies[id(layer)], lambda x: plain(x, True))
        return keras.models.clone_model(layer, clone_function=plain)

    result = plain(model)
    for layer, copy in pairs:
        if isinstance(layer, keras.Layer):
            if layer.weights and not copy.built:
                copy.build_from_config(layer.get_build_config())
            compat.copy_state(layer, copy)
    return result


def _with_attributes(layer: Any, copy: Any, plain: Callable[[Any], Any]) -> Any:
    """Fills the blank copy of a layer that calls its sublayers from code of its own."""
    variables = {}
    for old in compat.own_weights(layer):
        options = {name: getattr(old, name) for name in ("dtype", "trainable", "name")}
        new = variables[id(old)] = copy.add_weight(old.shape, "zeros", **options)
        new.assign(old.numpy())

    def copied(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return plain(value)
        if isinstance(value, keras.Metric):
            return type(value).from_config(value.get_config())
        if isinstance(value, keras.random.SeedGenerator):
            return keras.random.SeedGenerator(**value.get_config())
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, copied(value.__self__))
        if isinstance(value, _tf.Function):
            return tf.function(copied(value.python_function))
        if isinstance(value, types.FunctionType) and value.__closure__:
            return _with_closure(value, copied)
        if isinstance(value, dict):
            return {key: copied(x) for key, x in value.items()}
        if isinstance(value, list) or type(value) is tuple:
            return (list if isinstance(value, list) else tuple)(map(copied, value))
        return variables.get(id(value), value)

    for name, value in compat.added_attributes(layer, copy).items():
        setattr(copy, name, copied(value))
    copy.built = layer.built
    return copy


def _with_closure(function: Any, copied: Callable[[Any], Any]) -> Any:
    """Copies a function, such as a lambda, so that it sees the copies of the layers around it."""
    cells = [
        types.CellType(copied(x.cell_contents)) if isinstance(x.cell_contents, keras.Layer) else x
        for x in function.__closure__
    ]
    parts = function.__code__, function.__globals__, function.__name__, function.__defaults__
    copy = types.FunctionType(*parts, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _as_stock_layers(layer: ShardedEmbedding, is_in_code: bool) -> Any:
    lookup, rows = _lookup_and_rows(layer) if layer.input_dim is None else (None, _all_rows(layer))
    options = {"dtype": layer.dtype_policy, "trainable": layer.trainable}
    is_one_layer = lookup is None and layer.combiner is None
    embedding = keras.layers.Embedding(
        *rows.shape,
        embeddings_initializer="zeros",
        mask_zero=layer.mask_zero and layer.combiner is None,
        name=layer.name if is_one_layer else f"{layer.name}_rows",
        **options,
    )
    embedding.build()
    embedding.set_weights([rows])
    if is_one_layer:
        return embedding
    steps = _Steps(lookup, embedding, layer)
    if is_in_code:
        return steps
    like = compat.first_input_of(layer)
    if like is None:
        dtype = "string" if layer.table.has_texts else "int64"
        given = keras.Input(batch_shape=(None, None), dtype=dtype)
    elif like.sparse:
        raise ValueError(f"No stock layer takes the sparse ids of {layer.table.name}; use ragged.")
    else:
        given = keras.Input(batch_shape=like.shape, dtype=like.dtype, ragged=like.ragged)
    return keras.Model(given, steps.call(given), name=layer.name)


class _Steps(keras.Layer):
    """Numbers ids, looks them up, and combines the rows. Unlike a model, it takes any rank."""

    def __init__(self, lookup: Any, embedding: Any, like: ShardedEmbedding) -> None:
        super().__init__(name=like.name, dtype=like.dtype_policy, trainable=like.trainable)
        self.lookup, self.embedding, self.combiner = lookup, embedding, like.combiner
        self.padding = 0 if like.mask_zero else -1
        self.supports_masking, self.built = like.combiner is None, True

    def call(self, given: Any) -> Any:
        ids, ops = given if self.lookup is None else self.lookup(given), keras.ops
        rows = self.embedding(ids)
        if self.combiner is None:
            return rows
        counted = ops.expand_dims(ops.cast(ops.not_equal(ids, self.padding), rows.dtype), -1)
        sums, counts = ops.sum(rows * counted, -2), ops.maximum(ops.sum(counted, -2), 1)
        if self.combiner == "sum":
            return sums
        return sums / (counts if self.combiner == "mean" else ops.sqrt(counts))


def _all_rows(layer: ShardedEmbedding) -> np.ndarray:
    """Returns the whole table. Only written rows travel: any worker can compute initial values."""
    table, height = layer.table, layer.num_rows()
    rows = np.empty([height, layer.output_dim], layer.variable_dtype)
    for first in range(0, height, _ROWS_PER_READ):
        ids = tf.range(first, min(height, first + _ROWS_PER_READ), dtype=tf.int64)
        rows[first : first + _ROWS_PER_READ] = table.shard.read(VALUES, ids)
    for piece in archive.pieces(table, [VALUES])[1]:
        rows[piece["ids"].numpy()] = piece["0"]
    return rows


def _lookup_and_rows(layer: ShardedEmbedding) -> tuple[Any, np.ndarray]:
    """Returns a layer that numbers the known ids, and the rows in the order of those numbers."""
    pieces, like = list(archive.pieces(layer.table, [VALUES])[1]), compat.first_input_of(layer)
    by_text = any("letters" in x for x in pieces) or getattr(like, "dtype", None) == "string"
    known: dict[Any, np.ndarray] = {}
    for x in pieces:
        keys = exchange.decode_texts(x["lengths"], x["letters"]) if by_text else x["ids"]
        known.update(zip(keys.numpy().tolist(), x["0"].numpy(), strict=True))
    padding = b"" if by_text else 0
    candidates = (b"[UNK%d]" % i if by_text else -1 - i for i in itertools.count())
    unknown, spare = itertools.islice((x for x in candidates if x not in known), 2)
    first = [layer.get_rows([padding])[0]] if layer.mask_zero else []
    # Keras takes no empty vocabulary.
    vocabulary = sorted(known.keys() - ({padding} if layer.mask_zero else set())) or [spare]
    zeros = np.zeros(layer.output_dim, layer.variable_dtype)
    rows = np.array([*first, zeros, *(known.get(key, zeros) for key in vocabulary)])
    as_key: Any = bytes.decode if by_text else int
    kind = keras.layers.StringLookup if by_text else keras.layers.IntegerLookup
    lookup = kind(
        vocabulary=list(map(as_key, vocabulary)),
        mask_token=as_key(padding) if layer.mask_zero else None,
        oov_token=as_key(unknown),
        name=f"{layer.name}_ids",
    )
    return lookup, rows
