"""Has all workers shuffle arrays alike without a seed, so that an epoch can outlive its chief.

The newest Keras does that by itself, and does not call the function that is replaced here.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev.keras import compat


class CommonOrder:
    """Each pass's order follows from the job's random id, which a newcomer knows too."""

    def __init__(self, comm: Any) -> None:
        self._entropy = [comm.job_id, comm.loops]
        self._seed = _tf.ResourceVariable([0, 0], False, dtype=tf.int64)

    @classmethod
    def if_needed(cls, adapter: Any, comm: Any) -> "CommonOrder | None":
        is_needed = comm.is_elastic and compat.shuffles_all_rows(adapter)
        return cls(comm) if is_needed and _tf.global_seed() is None else None

    @contextlib.contextmanager
    def in_new_pipelines(self) -> Iterator[None]:
        def shuffle(_: Original, numbers: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(numbers, self._seed)

        with Patches(lambda: [Patch(tf.random, "shuffle", shuffle)]).applied():
            yield

    def begin_pass(self, number: int) -> None:
        self._seed.assign(np.random.SeedSequence([*self._entropy, number]).generate_state(2))
