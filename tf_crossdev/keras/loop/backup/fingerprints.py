"""Fingerprints a `fit`, so that it resumes only from its own backup.

A fingerprint maps keys such as "optimizer: class" to checksums. Only the keys that two fingerprints
both have are compared, so that a newer Keras, or a later version of this package, may add some. A
key and its meaning must never change: stored backups would no longer be found.
"""

import collections
import os
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.data.divided import arrays, sequences
from tf_crossdev.data.tf_data import input_files
from tf_crossdev.data.tf_data.alignment import AlignedPipeline, base_names
from tf_crossdev.keras import compat

Fingerprint = dict[str, int]

EARLIER_FITS = "place in the script: equal fits before it"
_FILES_TO_SAMPLE = 64
_MAPPED_ROWS_TO_SAMPLE = 8
_CHUNK_BYTES = 16 << 20

_finished: collections.Counter[Any] = collections.Counter()  # By folder and fingerprint.
# As first seen: callbacks change the learning rate, and a retry may use the same optimizer.
_optimizer_entries: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def of_fit(
    model: Any, adapter: Any, aligned: AlignedPipeline | None, steps: int | None, folder: str
) -> Fingerprint:
    """Returns the fingerprint, without a collective. `adapter` is Keras's for the training data."""
    found = collections.defaultdict[str, list[Any]](list)
    found["steps of an epoch"].append(int(steps or 0))
    for key, value in (*_of_model(model), *_of_data(model, adapter, aligned)):
        found[key].append(value)
    own = {key: checksums.of_bytes(repr(values).encode()) for key, values in found.items()}
    return own | {EARLIER_FITS: _finished[_key(folder, own)]}


def note_finished(folder: str, fingerprint: Fingerprint) -> None:
    """Counts a finished `fit`, so that the next equal one is not taken for a retry of it."""
    _finished[_key(folder, fingerprint)] += 1


def differences(own: Fingerprint, stored: Fingerprint) -> list[str]:
    """Returns the topics in which they differ, such as "optimizer"."""
    return sorted({key.partition(":")[0] for key in own if stored.get(key, own[key]) != own[key]})


def _key(folder: str, fingerprint: Fingerprint) -> Any:
    return os.path.abspath(folder), *(x for x in fingerprint.items() if x[0] != EARLIER_FITS)


def _of_model(model: Any) -> Iterator[tuple[str, Any]]:
    yield "model: weights", [(tuple(x.shape), x.dtype, x.trainable) for x in model.weights]
    for layer in compat.layers_of(model):
        if not isinstance(layer, keras.Model | keras.layers.InputLayer):
            yield "model: layers", type(layer).__name__
            yield from _settings(f"model: {type(layer).__name__}", layer)
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        yield "loss: name", loss if isinstance(loss, str) else _name_of(loss)
        yield from _settings("loss: ", loss)
    if isinstance(optimizer := model.optimizer, keras.Optimizer):
        yield from _optimizer_entries.setdefault(optimizer, list(_of_optimizer(optimizer)))


def _of_optimizer(optimizer: Any) -> Iterator[tuple[str, Any]]:
    while optimizer is not None:
        rate = compat.learning_rate_of(optimizer)
        yield "optimizer: class", type(optimizer).__name__
        yield "optimizer: rate", float(rate) if isinstance(rate, keras.Variable) else _name_of(rate)
        yield from _settings("optimizer: schedule", rate)
        yield from _settings("optimizer: ", optimizer)
        optimizer = getattr(optimizer, "inner_optimizer", None)


def _name_of(thing: Any) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _settings(topic: str, owner: Any) -> Iterator[tuple[str, Any]]:
    """Yields the numbers and choices in the owner's config, but no name or seed, which may vary."""
    try:
        config = dict(owner.get_config())
    except Exception:  # It has none, or its own code has not been written for saving.
        return
    for key, value in config.items():
        is_users_text = isinstance(value, str) and not type(owner).__module__.startswith("keras.")
        is_plain = isinstance(value, int | float | str | None) and not is_users_text
        if is_plain and key not in ("name", "seed"):
            yield f"{topic}.{key}", value


def _of_data(
    model: Any, adapter: Any, aligned: AlignedPipeline | None
) -> Iterator[tuple[str, Any]]:
    if (given := compat.arrays_of(adapter)) is not None:
        yield "batch size: of arrays", int(adapter.batch_size)
        yield "data: arrays", [_of_array(x) for x in keras.tree.flatten(given) if x is not None]
    elif (sequence := getattr(adapter, "py_dataset", None)) is not None:
        yield "data: sequence", (type(sequence).__name__, sequence.num_batches)
        for name, value in vars(sequence).items():  # A sum, since it may shuffle the rows.
            if (rows := sequences.row_checksums(value)) is not None:
                yield f"data: attribute {name}", int(rows.sum())
    elif batches := compat.first_batches_of(adapter):
        setting = model.distribute_strategy.extended.input
        if not (setting.comm.is_lone or setting.accepts_chiefs_batches):  # Else it may be random.
            yield "data: first batch", [_of_array(x) for x in keras.tree.flatten(batches[0])]
    elif aligned is not None:
        yield from of_pipeline(aligned)
    yield "data: kind", type(adapter).__name__


def _of_array(array: Any) -> Any:
    if isinstance(array, tf.RaggedTensor | tf.SparseTensor):
        return checksums.of_batch(array)
    if hasattr(array, "tocoo"):  # One of SciPy's sparse matrices.
        return [_of_array(getattr(array.tocoo(), name)) for name in ("row", "col", "data")]
    array = np.atleast_1d(np.asarray(array))
    rows = array[:: 1 + len(array) // _MAPPED_ROWS_TO_SAMPLE] if arrays.is_mapped(array) else array
    step = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    checksum = checksums.of_tensor if rows.dtype.kind in "biuf" else checksums.of_array
    return array.shape, [checksum(rows[i : i + step]) for i in range(0, len(rows), step)]


def of_pipeline(aligned: AlignedPipeline) -> Iterator[tuple[str, Any]]:
    """Yields a pipeline's entries, without seeds and file order, which a backup restores."""
    yield "data: listing", int(aligned.listing_checksums().sum())
    for stage in aligned.top.walk():
        if stage.kind in ("prefetch", "options"):
            continue
        yield "data: stages", stage.kind
        yield "batch size: of a dataset" if "batch" in stage.kind else "data: sizes", stage.size
        if not aligned.is_in_listing(stage):
            sources = map(base_names, stage.source_tensors())
            yield "data: sources", [checksums.of_tensor(x) for x in sources]
        yield "data: ragged and sparse sources", checksums.of_batch(stage.composite_sources())
        yield "data: functions", [f.checksum() for f in stage.functions if not f.impurity()]
        for strings in stage.source_strings():
            names = sorted(sorted(tf.reshape(strings, [-1]).numpy()), key=os.path.basename)
            some = names[:: 1 + len(names) // _FILES_TO_SAMPLE]
            yield "data: files", sum(map(input_files.sampled_checksum, some))
