"""Seeds TensorFlow's eager random ops alike on all workers, without setting its global seed.

That seed would change what an unseeded script does: a random map would draw the same numbers in
every epoch, and two `tf.function`s the same as each other. Graphs need none, since the workers take
the chief's seeds for a step, and the chief's batches from a random pipeline.
"""

import collections
import contextlib
import os
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches

_FRAMEWORK = ("tensorflow.", "tf_crossdev.")


def give(seed: int) -> Callable[[int | None], None]:
    """Returns the function that ends this. It takes the global seed to set, if one was set."""
    if _tf.global_seed() is not None:  # By `verify`, whose two runs must draw the same in graphs.
        tf.random.set_seed(seed)
        return lambda own: tf.random.set_seed(own) if _tf.global_seed() == seed else None
    sites, stack = _SeedsBySite(seed), contextlib.ExitStack()
    patches = [
        Patch(*_tf.OP_SEEDS, sites.op_seeds),
        Patch(*_tf.CLEAR_KERNELS, sites.clear_kernels),
        Patch(*_tf.GENERATOR_ENTROPY, sites.generator_state),
    ]
    stack.enter_context(Patches(lambda: patches).applied())
    return lambda _: stack.close()


class _SeedsBySite:
    """An op's seed follows from the line that calls it.

    TensorFlow keeps a kernel for each seed, which goes on with its numbers at the next call. A new
    seed for each call would leak kernels.
    """

    def __init__(self, seed: int) -> None:
        self._seed, self._clearings = seed, 0
        self._datasets, self._entropy = collections.Counter[str](), random.Random(seed)

    def op_seeds(self, original: Original, op_seed: Any) -> Any:
        if (seeds := original(op_seed)) != (None, None) or not tf.executing_eagerly():
            return seeds
        frame, site = sys._getframe(), ""
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_FRAMEWORK):
            frame = frame.f_back
            name = frame.f_globals.get("__name__", "")
            site += f"{name}:{frame.f_lineno} " if name.startswith("tensorflow.python.") else ""
        site += f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if ".data." in site:  # A dataset keeps no kernel, and starts from its seed.
            self._datasets[site] += 1
        text = f"{site} {self._datasets[site]} {self._clearings}"
        return self._seed + 1, zlib.crc32(text.encode())

    def clear_kernels(self, original: Original, context: Any) -> None:
        self._clearings += 1
        original(context)

    def generator_state(self, _: Original, shape: Any, dtype: Any = tf.int64) -> tf.Tensor:
        numbers = [self._entropy.getrandbits(63) for _ in range(int(tf.reduce_prod(shape)))]
        return tf.cast(tf.reshape(tf.constant(numbers, tf.int64), shape), dtype)
