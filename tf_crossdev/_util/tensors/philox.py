"""Draws some rows of what a stateless random op would draw for a whole batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.rows import Share

_SALT_STRIDE = 2_654_435_761  # Far apart, since users give their layers neighbouring seeds.
_PARAMETERS = ("alpha", "counts", "probs")  # Their last axes are those of the draw.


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
    draw: Callable[[Any, tf.Tensor], tf.Tensor],
    shape: tf.Tensor,
    counter: tf.Tensor,
    dtype: tf.DType,
    *,
    skipped: Any,
    multiple: int,
) -> tf.Tensor:
    """Calls `draw(shape, counter)` so that it leaves out `skipped` numbers.

    Those are known to be a multiple of `multiple`. It suits uniform and normal numbers, of which
    each value of Philox's counter gives equally many.
    """
    group = 2 if dtype.size == 8 else 4
    counter = _plus(counter, skipped // group * tf.constant([1, 0], tf.int64))
    if multiple % group == 0:
        return draw(shape, counter)
    spare = skipped % group
    length = tf.reduce_prod(tf.cast(shape, tf.int64)) + spare
    return tf.reshape(draw(tf.cast([length], shape.dtype), counter)[spare:], shape)


def by_slicing(
    draw: Callable[..., tf.Tensor], arguments: dict[str, Any], share: Share
) -> tf.Tensor:
    """Draws for all rows, and keeps a share. The first axis may have several entries for each."""
    shape = shape_of(arguments)
    own, rank = tf.cast(shape, tf.int64), shape.shape[0]
    each, here = entries_per_row(own[0], share), tf.one_hot(0, rank, dtype=tf.int64)
    before, after = here * each * share.begin, here * (each * (share.total - share.begin) - own[0])
    paddings = tf.stack([before, after], 1)
    whole = dict(arguments)
    if "logits" in whole:
        whole["logits"] = tf.pad(whole["logits"], paddings)
    else:
        whole["shape"] = before + own + after
    if names := [name for name in _PARAMETERS if name in whole]:
        ones = tf.ones_like(whole[names[0]] + whole[names[-1]])
        if (known := ones.shape.rank) >= rank:
            whole |= {
                x: tf.pad(whole[x] * ones, paddings[-known:], constant_values=1) for x in names
            }
    return tf.reshape(tf.slice(draw(**whole), before, own), shape)


def entries_per_row(length: Any, share: Share) -> Any:
    return -(-length // tf.maximum(share.length, 1))


def _plus(words: tf.Tensor, offset: Any) -> tf.Tensor:
    return tf.bitcast(tf.bitcast(words, tf.int64) + offset, tf.uint64)
