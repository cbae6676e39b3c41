"""Feeds Keras's loops from `strategy.per_worker`."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.data import per_worker
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop.passes import Passes


def init_epochs(epochs: Any, strategy: Any, x: Any, **options: Any) -> None:
    """Keras reads this worker's data as in one process. Only the number of steps is shared."""
    x, is_empty = _peeked(x)
    if is_empty:  # Keras refuses most kinds of empty data.
        x = tf.data.Dataset.range(0)
        options |= dict.fromkeys(["y", "sample_weight", "class_weight"]) | {"shuffle": False}
    elif isinstance(x, Iterator) and options.get("class_weight"):  # Keras weighs only a dataset.
        x = compat.dataset_of(x)
    compat.init_epoch_iterator(epochs, strategy, x=x, **options)
    adapter, setting = epochs.data_adapter, strategy.extended.input
    data = per_worker.distributed(None if is_empty else adapter.get_tf_dataset(), setting)
    compat.set_adapter(epochs, _LongestAdapter(adapter, setting))
    compat.set_batches(epochs, Passes(epochs, adapter, data, is_by_index=False, is_own=True))


def _peeked(x: Any) -> tuple[Any, bool]:
    """Returns the same data, and whether it is known to be empty. A dataset has a spec anyway."""
    if isinstance(x, keras.utils.PyDataset):
        return x, x.num_batches == 0
    if isinstance(x, Iterator):
        first = list(itertools.islice(x, 1))
        return (batch for batch in itertools.chain(first, x)), not first
    shapes = [getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(x)]
    return x, any(tuple(shape[:1]) == (0,) for shape in shapes)


class _LongestAdapter:
    """Wraps Keras's adapter, and has as many batches as the worker that has most."""

    def __init__(self, adapter: Any, setting: Any) -> None:
        self.adapter, self._setting = adapter, setting
        self.on_epoch_begin, self.on_epoch_end = adapter.on_epoch_begin, adapter.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        """It is a collective, which Keras makes at the start of a loop."""
        return per_worker.longest(self.adapter.num_batches, self._setting)
