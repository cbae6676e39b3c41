"""Gives Keras's loops their batches, from whatever the user has passed to them."""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev.data import distributing, randomness
from tf_crossdev.data.arrays import Column, DividedArrays
from tf_crossdev.data.datasets import DistributedDataset
from tf_crossdev.data.round_robin import Turns
from tf_crossdev.data.setting import Setting
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop.passes import Passes
from tf_crossdev.strategy.extended import Extended

_BY_INDEX = (
    "a PyDataset may keep state. If each of its batches depends on its index alone, pass "
    "divide_input=True."
)
_TOO_OLD = "this Keras cannot load a part of a PyDataset's batches. The newest can."
_SLOW = (
    "this worker spends over a third of each step waiting for its input. Add prefetch and "
    "num_parallel_calls to the pipeline, see to it that it is divided, or store the examples in a "
    "form that is quicker to read."
)
_STEPS_TO_JUDGE, _SECONDS_TO_JUDGE = 4, 0.2


def is_dataset(original: Original, x: Any) -> bool:
    """Keras knows distributed datasets only by the names of TensorFlow's own."""
    return isinstance(x, DistributedDataset) or original(x)


def init_epochs(
    original: Original, epochs: Any, distribute_strategy: Any = None, *args: Any, **kwargs: Any
) -> None:
    if not isinstance(extended := getattr(distribute_strategy, "extended", None), Extended):
        original(epochs, distribute_strategy, *args, **kwargs)
        return
    compat.start_epochs(epochs, distribute_strategy, *args, **kwargs)
    setting, adapter = extended.input, epochs.data_adapter
    source: Any = _arrays(adapter, setting) if setting.divide else None
    if compat.arrays_of(adapter) is not None:  # Keras's pipeline for other arrays has no work.
        setting = setting._replace(is_users=False)
    if hasattr(adapter, "py_dataset") and setting.comm.size > 1 and setting.divide:
        if setting.divide is True and compat.can_shard(adapter):
            epochs.data_adapter = _ByTurns(adapter, setting)
            source = epochs.data_adapter.turns
        else:
            distributing.not_divided(setting, _BY_INDEX if compat.can_shard(adapter) else _TOO_OLD)
            setting = setting._replace(is_users=False)
    if hasattr(adapter, "py_dataset") and adapter.shuffle and not compat.can_shard(adapter):
        randomness.take_chiefs_python_state(setting.comm)  # An older Keras shuffles with that.
    if source is None:
        source = adapter.get_tf_dataset()
        if hasattr(adapter, "py_dataset") or hasattr(adapter, "generator"):
            source = distributing.from_python(source, setting)
        elif not isinstance(source, tf.distribute.DistributedDataset):
            source = distributing.from_global(source, setting)
        compat.count_batches_of(epochs, source)
    is_by_index = hasattr(adapter, "py_dataset") or compat.arrays_of(adapter) is not None
    compat.read_from(epochs, Passes(epochs, source, is_by_index))


def _arrays(adapter: Any, setting: Setting) -> DividedArrays | None:
    """If the input is nothing but NumPy's arrays of numbers."""
    given = keras.tree.lists_to_tuples(compat.arrays_of(adapter))
    leaves = tf.nest.flatten(given)
    arrays = [leaf for leaf in leaves if leaf is not None]
    if not arrays or not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays):
        return None
    if not len(arrays[0]):
        return None
    columns = [
        None if x is None else Column(x, keras.config.floatx() if x.dtype.kind == "f" else x.dtype)
        for x in leaves
    ]
    return DividedArrays(given, columns, compat.row_numbers(adapter, len(arrays[0])), setting)


class _ByTurns:
    """Stands in for Keras's adapter of a `PyDataset`, which now loads every Nth batch."""

    def __init__(self, adapter: Any, setting: Setting) -> None:
        self.adapter, self.on_epoch_end = adapter, adapter.on_epoch_end
        if self.num_batches == 0:
            raise ValueError("The PyDataset has length 0")
        first = compat.first_batch(adapter)
        compat.shard(adapter, setting.comm.rank, setting.comm.size, first)
        own = distributing.without_optionals(adapter.get_tf_dataset())
        self.turns = Turns(own, lambda: adapter.py_dataset.num_batches, setting)
        self.turns.require_same_order(adapter.py_dataset)
        self.turns.require_same_first(lambda: compat.first_batch(adapter), first)

    @property
    def num_batches(self) -> Any:
        return self.adapter.py_dataset.num_batches

    def on_epoch_begin(self) -> None:
        self.adapter.on_epoch_begin()
        self.turns.require_same_order(self.adapter.py_dataset)


class Pace:
    """Says so once if the steps of `fit` wait long for their input."""

    def __init__(self, extended: Extended) -> None:
        self._extended = extended
        self._last: tuple[Any, float, float] = None, 0.0, 0.0
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0

    def note_step(self, source: Any) -> None:
        """The first step of a pass does not count: it traces, and fills buffers."""
        its_source, ended, waited = self._last
        self._last = source, time.perf_counter(), self._extended.input_clock.eager_seconds
        if its_source != source:
            return
        self._steps += 1
        self._seconds += self._last[1] - ended
        self._waited += self._last[2] - waited
        is_known = self._steps >= _STEPS_TO_JUDGE and self._seconds >= _SECONDS_TO_JUDGE
        if is_known and self._waited > self._seconds / 3:
            self._extended.warn_once(_SLOW)
