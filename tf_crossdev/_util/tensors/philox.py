"""Some rows of what one of TensorFlow's stateless random ops would draw for a whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

_SALT_STRIDE = 2_654_435_761  # Far apart, since users give their layers neighbouring seeds.
_PARAMETERS = ("alpha", "counts", "probs")  # Their last axes are those of the draw.


class Rows(NamedTuple):
    """Of the global batch. All are int64."""

    begin: Any
    own: Any
    total: Any


def shape_of(arguments: dict[str, Any]) -> tf.Tensor:
    if "logits" in arguments:
        return tf.stack(
            [tf.shape(arguments["logits"])[0], tf.cast(arguments["num_samples"], tf.int32)]
        )
    return tf.convert_to_tensor(arguments["shape"])


def salted(arguments: dict[str, Any], salt: Any) -> dict[str, Any]:
    """Arguments that draw other numbers for each `salt`, and the same as before for 0."""
    offset = tf.cast(salt, tf.int64) * _SALT_STRIDE
    if "key" in arguments:
        return arguments | {"key": _plus(arguments["key"], offset)}
    seed = tf.convert_to_tensor(arguments["seed"])
    return arguments | {"seed": seed + tf.cast(offset % 2**31, seed.dtype)}


def by_skipping(
    draw: Callable[..., tf.Tensor], arguments: dict[str, Any], skipped: Any, multiple: int
) -> tf.Tensor:
    """Leaves out `skipped` numbers, which are known to be a multiple of `multiple`.

    For uniform and normal numbers, of which each value of Philox's counter gives equally many.
    """
    dtype = arguments["minval"].dtype if "minval" in arguments else tf.as_dtype(arguments["dtype"])
    group, shape = 2 if dtype.size == 8 else 4, shape_of(arguments)
    counter = _plus(arguments["counter"], skipped // group * tf.constant([1, 0], tf.int64))
    if multiple % group == 0:
        return draw(**arguments | {"counter": counter})
    spare = skipped % group
    length = tf.reduce_prod(tf.cast(shape, tf.int64)) + spare
    return tf.reshape(draw(**arguments | {"counter": counter, "shape": [length]})[spare:], shape)


def by_slicing(
    draw: Callable[..., tf.Tensor], arguments: dict[str, Any], axis: int, rows: Rows
) -> tf.Tensor:
    """Draws for all rows. The `axis` may have several entries for each, side by side."""
    shape = shape_of(arguments)
    own, rank = tf.cast(shape, tf.int64), shape.shape[0]
    each = entries_a_row(own[axis], rows)
    here = tf.one_hot(axis, rank, dtype=tf.int64)
    before, after = here * each * rows.begin, here * (each * (rows.total - rows.begin) - own[axis])
    paddings = tf.stack([before, after], 1)
    whole = dict(arguments)
    if "logits" in whole:
        whole["logits"] = tf.pad(whole["logits"], paddings)
    else:
        whole["shape"] = before + own + after
    if names := [name for name in _PARAMETERS if name in whole]:
        ones = tf.ones_like(whole[names[0]] + whole[names[-1]])
        if (known := ones.shape.rank) >= rank - axis:
            whole |= {
                x: tf.pad(whole[x] * ones, paddings[-known:], constant_values=1) for x in names
            }
    return tf.reshape(tf.slice(draw(**whole), before, own), shape)


def entries_a_row(length: Any, rows: Rows) -> Any:
    return -(-length // tf.maximum(rows.own, 1))


def _plus(words: tf.Tensor, offset: Any) -> tf.Tensor:
    return tf.bitcast(tf.bitcast(words, tf.int64) + offset, tf.uint64)
