"""Keeps `tf.data`'s autotuner out of a worker that has only one CPU.

To destroy an iterator, TensorFlow wakes the autotuner's thread, then marks it as cancelled, and
then waits for it. Without a second CPU the woken thread runs at once, finds no mark, and sleeps for
another of its periods. Those double up to a minute, so the wait can be as long as the epoch was.
With one CPU there is nothing to tune, and `AUTOTUNE` then means as many calls as there are threads.
"""

from typing import Any

import tensorflow as tf

from tf_crossdev.patching import Original, Patch, Patches


def _untuned(original: Original, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    if dataset._options_attr.autotune.enabled is None:
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = dataset.with_options(options)
    return original(dataset, *args, **kwargs)


# A context, for all iterators of the process: the user's own stall just as ours.
turned_off = Patches(
    lambda: [Patch(tf.data.Dataset, name, _untuned) for name in ("__iter__", "reduce")]
).applied
