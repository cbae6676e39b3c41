"""Keeps a worker from waiting for `tf.data`'s autotuner.

To destroy an iterator, TensorFlow wakes the autotuner's thread, then marks it as cancelled, and
then waits for it. Without a free CPU the woken thread runs at once, finds no mark, and sleeps for
another of its periods. Those double up to a minute, so the wait can be as long as the epoch was.

With one CPU there is nothing to tune, so our iterators then have no autotuner. The user's own must
stay as they are, or their checkpoints would not fit; `cores.schedule_as_batch` serves those.
"""

import tensorflow as tf

from tf_crossdev.data.tf_data.stages import ends_with_prefetch


def for_worker(dataset: tf.data.Dataset, cpus: int) -> tf.data.Dataset:
    """Returns the dataset to iterate over. It prefetches as it would with an autotuner."""
    if cpus > 1:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    return (dataset if ends_with_prefetch(dataset) else dataset.prefetch(1)).with_options(options)
