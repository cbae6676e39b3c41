"""Turns a user's dataset into a distributed one, and decides whether its work is divided."""

import functools
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.packing import even_bounds
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import random_seeds
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.datasets import DistributedDataset, PreparedInput
from tf_crossdev.data.divided.pipelines import DividedPipeline
from tf_crossdev.data.sources import GlobalSource, PerWorkerSource
from tf_crossdev.data.tf_data import mismatches
from tf_crossdev.data.tf_data.alignment import AlignedPipeline
from tf_crossdev.data.tf_data.deferring import DeferredPipeline, Splitter
from tf_crossdev.data.tf_data.input_files import InputFiles, has_shared_writer
from tf_crossdev.data.tf_data.rebuilding import rebuild
from tf_crossdev.data.tf_data.stage_functions import HANDLE_DTYPES, mapped
from tf_crossdev.data.tf_data.stages import Dataset, Stage, is_symbolic
from tf_crossdev.errors import MismatchError

_MAX_DEPTH = 200  # Splitting a pipeline is recursive, and Python's stack is not much deeper.
NO_TURNS = "its batches can only be made whole, and with min_workers the workers take no turns."
_CHIEF_ALONE = (
    "only one process may write a cache file or a snapshot, so worker 0 runs the input pipeline "
    "alone and sends its batches to all. A loop that finds a cache file complete divides the rest."
)


def from_global(dataset: Any, setting: InputConfig) -> DistributedDataset:
    """Distributes a dataset of global batches, which is the same on every worker."""
    _require_dataset(dataset)
    specs = tf.nest.flatten(dataset.element_spec)
    if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in specs):
        raise ValueError(
            f"The dataset yields scalars ({dataset.element_spec}), which cannot be divided among "
            "replicas. Batch it, by the global batch size."
        )
    known = *rows.SPECS, _tf.NoneTensorSpec, tf.OptionalSpec
    if not setting.has_one_replica and (unknown := [x for x in specs if not isinstance(x, known)]):
        raise TypeError(
            f"The dataset yields {unknown[0]}, which cannot be divided among replicas. Map it to "
            "dense, ragged or sparse tensors."
        )
    if is_symbolic(dataset):
        if _may_divide(setting):
            report_undivided(setting, "it was made inside a graph. Make it eagerly.")
        return _unchanged(dataset, GlobalSource, setting)
    with tf.init_scope():  # Even if a tf.function distributes it.
        prepare = functools.partial(_prepare, dataset, setting)
        try:
            return DistributedDataset(prepare, int(dataset.cardinality()))
        except MismatchError:
            if not (_is_unsharded(dataset) and mismatches.hold_other_examples(dataset, setting)):
                raise
    return from_per_worker(_in_pieces(without_optionals(dataset), setting.replicas), setting)


def from_python(dataset: Dataset, setting: InputConfig) -> DistributedDataset:
    """Distributes the dataset that Keras makes of a generator or a `PyDataset`."""
    if setting.comm.is_lone:
        return from_global(dataset, setting)
    top = Stage(dataset)
    if prefetches := top.kind == "prefetch":
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
        dataset = top.inputs[0].dataset.with_options(options)
    prepare = functools.partial(_prepare, dataset, setting, probes=False)
    return DistributedDataset(prepare, int(dataset.cardinality()), reads_ahead=prefetches)


def from_per_worker(
    dataset: Any, setting: InputConfig, kind: type[PerWorkerSource] = PerWorkerSource
) -> DistributedDataset:
    """Distributes a dataset that differs by worker. By default its batches are one replica's."""
    _require_dataset(dataset)
    padding = None if is_symbolic(dataset) else Stage(dataset).padding()
    return _unchanged(dataset, functools.partial(kind, padding=padding), setting)


def report_undivided(setting: InputConfig, why: str) -> None:
    if setting.divide is True:
        raise ValueError(f"With divide_input=True, this input cannot be divided: {why}")
    setting.warn_once(f"every worker runs the whole input pipeline, because {why}")


def _unchanged(dataset: Dataset, source_class: Any, setting: InputConfig) -> DistributedDataset:
    dataset = without_optionals(dataset)
    prepared = PreparedInput(source_class(dataset.element_spec, setting), dataset)
    return DistributedDataset(lambda _: prepared)


def _prepare(
    dataset: Dataset, setting: InputConfig, saved: Any, probes: bool = True
) -> PreparedInput:
    """Aligns the workers' pipelines, or restores a `saved` order, and divides them if it can."""
    return setting.comm.transact(lambda: _prepared(dataset, setting, saved, probes))


def _prepared(dataset: Dataset, setting: InputConfig, saved: Any, probes: bool) -> PreparedInput:
    comm = setting.comm
    aligned = AlignedPipeline(dataset, comm, saved)
    policy = mismatches.policy_for(aligned.top, setting, probes)
    undivided = rebuild(aligned.top)
    head = without_optionals(undivided[aligned.top])
    source = GlobalSource(head.element_spec, setting, policy)
    if comm.is_lone:
        return PreparedInput(source, head, aligned)
    files = InputFiles(aligned.top, comm)
    if not setting.accepts_chiefs_batches or _is_unsharded(dataset):
        files.require_same_sample()
    if has_shared_writer(aligned.top, comm):
        comm.rule_out("a cache file or a snapshot that only worker 0 writes")
        policy.leave_reading_to_chief()
        source.sending_warning = _CHIEF_ALONE
        head = head if comm.rank == 0 else head.take(0)
    elif _may_divide(setting) and (split := _split(aligned, undivided, files, setting)):
        for function in split.functions:
            random_seeds.offset_seeds(function, comm.rank if function.impurity() else 0)
        head, spec = split.head, dataset.element_spec
        source = DividedPipeline(spec, setting, policy, split, aligned.folders_differ)
    return PreparedInput(source, head, aligned)


def _is_unsharded(dataset: Dataset) -> bool:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    return bool(policy == tf.data.experimental.AutoShardPolicy.OFF)


def _may_divide(setting: InputConfig) -> bool:
    return bool(setting.divide) and setting.is_users_pipeline and not setting.comm.is_lone


def _split(
    aligned: AlignedPipeline,
    undivided: dict[Stage, Dataset],
    files: InputFiles,
    setting: InputConfig,
) -> DeferredPipeline | None:
    """Returns None, on all workers alike, if each must run the whole pipeline."""
    is_forced = setting.divide is True
    if aligned.top.depth > _MAX_DEPTH:
        report_undivided(setting, f"it is more than {_MAX_DEPTH} stages long.")
        return None
    split = Splitter(undivided, is_forced).split(aligned.top).of_batches()
    obstacles = sorted(split.obstacles, key=lambda obstacle: not obstacle.is_costly)
    why = _why_workers_may_differ(aligned, split, files, setting)
    if not split.deferred and not obstacles:  # There is no work to divide.
        return None
    if obstacles and (not split.deferred or (is_forced and obstacles[0].is_costly)):
        why = obstacles[0].message
    elif not why and split.needs_all_rows and not (is_forced or split.is_costly):
        why = (
            f"{split.needs_all_rows} needs the whole batch. Map the examples before batching them."
        )
    elif not why and split.needs_all_rows and setting.comm.is_elastic:
        setting.warn_once(f"every worker runs the whole input pipeline, because {NO_TURNS}")
        return None
    elif not why and not all(map(_has_checksum, tf.nest.flatten(split.head.element_spec))):
        why = f"{split.deferred[0]} takes something other than tensors, such as a window."
    if why:
        report_undivided(setting, why)
        return None
    if not is_forced and split.reads_files:
        files.require_same(setting.warn_once)
    if obstacles and obstacles[0].is_costly:
        setting.warn_once(f"only the end of the input pipeline is divided: {obstacles[0].message}")
    elif split.needs_all_rows:
        setting.warn_once(
            f"{split.needs_all_rows} needs the whole batch, so the workers take turns at making "
            "batches, and send them to each other. To save the sending, map the examples before "
            "batching them, and pad them to a fixed length."
        )
    return split


def _why_workers_may_differ(
    aligned: AlignedPipeline, split: DeferredPipeline, files: InputFiles, setting: InputConfig
) -> str:
    """Returns why it may matter which worker runs the deferred stages, or an empty string."""
    is_forced = setting.divide is True
    plan = [stage.kind for stage in split.deferred], split.needs_all_rows is None
    own = plan, [0 if is_forced else function.checksum() for function in split.functions]
    (chief_plan, chief_sums), *others = any_tensor.share(setting.comm, own, "dividing a dataset")
    if aligned.obstacle or any(their_plan != chief_plan for their_plan, _ in others):
        return f"{aligned.obstacle or 'the workers have different pipelines'}. Make them alike."
    for i, stage in enumerate(split.deferred):
        if any(their_sums[i] != chief_sums[i] for _, their_sums in others):
            return f"{stage} has other constants or tables on some workers. Make them alike."
    if not is_forced and split.reads_files and not files.can_be_compared():
        return (
            "its files get their names in a map, so the workers cannot compare them. Put the whole "
            "names into the source, or pass divide_input=True."
        )
    if aligned.folders_differ and not is_forced:
        return "the workers' files lie in different folders. For copies, pass divide_input=True."
    return ""


def _has_checksum(spec: Any) -> bool:
    is_plain = isinstance(spec, rows.SPECS) and spec.dtype not in HANDLE_DTYPES
    return is_plain or isinstance(spec, _tf.NoneTensorSpec)


def _require_dataset(dataset: Any) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")


def without_optionals(dataset: Dataset) -> Dataset:
    """Puts None in place of the `Optional`s by which Keras's generators stand for it."""
    if not any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset
    return mapped(
        dataset, lambda x: tf.nest.map_structure(lambda y: y if rows.is_tensor(y) else None, x)
    )


def _in_pieces(dataset: Dataset, count: int) -> Dataset:
    """Cuts each batch into `count`, so that a step of all replicas is still one global batch."""

    def pieces(_: tf.Tensor, batch: Any) -> Dataset:
        bounds = tf.convert_to_tensor(even_bounds(rows.count_rows(batch), count), tf.int64)
        with_rows = Dataset.range(count).take(tf.cast(rows.count_rows(batch), tf.int64))
        return mapped(with_rows, lambda i: rows.slice_rows(batch, bounds[i], bounds[i + 1]))

    return dataset.enumerate().flat_map(_tf.unconverted(pieces))
