"""Splits a pipeline into a cheap *head*, which every worker runs, and maps that are *deferred*.

A pure map commutes with every stage that does not look at the elements. So the head can shuffle,
repeat and batch file names into *raw* batches, and a worker decodes only those of its own rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.data.tf_data import tfrecords
from tf_crossdev.data.tf_data.stage_functions import StageFunction, mapped
from tf_crossdev.data.tf_data.stages import CONTENT_BLIND_STAGES, CannotRebuildError, Dataset, Stage

_MAX_SIZE_TO_REPEAT = 256  # Elements of a tensor.
_ADVICE = {
    "batch": "Let the source yield indices or names, and have the map look the examples up.",
    "cache": "Cache before the costly map, or not at all.",
    "filter": "Filter before the costly map, by file name or label.",
    "ignore_errors": "Remove the bad examples beforehand.",
    "shuffle": "Shuffle before the map.",
}


def _identity(value: Any) -> Any:
    return value


class Obstacle(NamedTuple):
    message: str
    is_costly: bool


class DeferredPipeline(NamedTuple):
    """A pipeline up to some stage. The deferred work is `fetch` and `finish`, or else `build`."""

    head: Dataset
    deferred: tuple[Stage, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()  # What keeps more from being deferred.
    fetch: Callable[[Any], Any] = _identity  # Reads records, any number at once.
    finish: Callable[[Any], Any] = _identity  # The maps, for one element.
    build: Callable[[Any], Dataset] | None = None  # After batching: raw rows to one batch.
    needs_all_rows: Stage | None = None  # The first deferred stage that is not row-wise.

    @property
    def functions(self) -> list[StageFunction]:
        return [stage.functions[0] for stage in self.deferred]

    @property
    def is_costly(self) -> bool:
        return any(function.is_costly for function in self.functions)

    @property
    def reads_files(self) -> bool:
        return any(x.op_types & {"ReadFile", "TFRecordDataset"} for x in self.functions)

    def of_batches(self) -> "DeferredPipeline":
        """Returns it with a `build`, given that its elements are batches."""
        if self.build is not None:
            return self
        mixing = (x for x in self.deferred if not x.functions[0].is_rowwise)

        def build(raw: Any) -> Dataset:
            return mapped(Dataset.from_tensors(raw), lambda x: self.finish(self.fetch(x)))

        return self._replace(build=build, needs_all_rows=next(mixing, None))


class Splitter:
    def __init__(self, undivided: dict[Stage, Dataset], assumes_pure: bool) -> None:
        """With `assumes_pure`, every map is taken to depend on its argument alone."""
        self._undivided, self._assumes_pure = undivided, assumes_pure

    def split(self, stage: Stage) -> DeferredPipeline:
        if tfrecords.can_seek(stage):
            head = stage.applied_to([self._undivided[stage.inputs[0]]], tfrecords.locations_in)
            return DeferredPipeline(head, (stage,), fetch=tfrecords.fetch)
        before = [self.split(one) for one in stage.inputs]
        if stage.kind == "map":
            return self._map(stage, before[0])
        if not any(one.deferred for one in before):
            return self._unsplit(stage, before, _hidden_work(stage))
        try:
            if stage.kind == "prefetch":  # The deferred work gets a prefetch of its own.
                return before[0]
            if stage.kind in (*CONTENT_BLIND_STAGES, "assert_cardinality"):
                return before[0]._replace(head=stage.applied_to([before[0].head]))
            if stage.kind == "zip":
                return _zip(stage, before)
            if stage.kind in ("batch", "padded_batch"):
                return _batch(stage, before[0])
            raise CannotRebuildError(stage.kind)
        except CannotRebuildError:
            work = next(one.deferred[0] for one in before if one.deferred)
            advice = _ADVICE.get(stage.kind, "Put the costly map after it.")
            message = f"{stage} needs the result of {work} for every example. {advice}"
            return self._unsplit(stage, before, Obstacle(message, any(x.is_costly for x in before)))

    def _unsplit(
        self, stage: Stage, before: list[DeferredPipeline], obstacle: Obstacle | None
    ) -> DeferredPipeline:
        obstacles = [*(x for one in before for x in one.obstacles), *filter(None, [obstacle])]
        return DeferredPipeline(self._undivided[stage], obstacles=tuple(obstacles))

    def _map(self, stage: Stage, before: DeferredPipeline) -> DeferredPipeline:
        (function,) = stage.functions
        if not self._assumes_pure and (why := function.impurity()):
            message = (
                f"{stage} {why}, so its result may depend on which examples it has seen. If it "
                "does not, or that does not matter, pass divide_input=True."
            )
            return self._unsplit(stage, [before], Obstacle(message, True))
        after = before._replace(deferred=(*before.deferred, stage))
        if (build := before.build) is None:
            return after._replace(finish=lambda x: function(before.finish(x)))
        mixing = before.needs_all_rows or (None if function.is_rowwise else stage)
        return after._replace(build=lambda raw: mapped(build(raw), function), needs_all_rows=mixing)


def _hidden_work(stage: Stage) -> Obstacle | None:
    """Returns the obstacle for a stage that does work inside, where it cannot be deferred."""
    if stage.has_generator:
        advice = "Yield file names or indices, and load the examples in a map."
        return Obstacle(f"a generator (from_generator) cannot skip examples. {advice}", False)
    ops = [op for function in stage.functions for op in function.op_types]
    maps_inside = any("MapDataset" in op and "Flat" not in op for op in ops)
    if stage.kind in ("flat_map", "interleave") and maps_inside:
        return Obstacle(f"{stage} has a map inside. Let it only read, and map afterwards.", True)
    return None


def _zip(stage: Stage, branches: list[DeferredPipeline]) -> DeferredPipeline:
    def on_each(functions: list[Any], element: Any) -> Any:
        pairs = zip(functions, stage.unzipped(element), strict=True)
        return stage.zipped([function(part) for function, part in pairs])

    joint = DeferredPipeline(
        stage.applied_to([one.head for one in branches]),
        tuple(x for one in branches for x in one.deferred),
        tuple(x for one in branches for x in one.obstacles),
    )
    if all(one.build is None for one in branches):
        fetch = functools.partial(on_each, [one.fetch for one in branches])
        finish = functools.partial(on_each, [one.finish for one in branches])
        return joint._replace(fetch=fetch, finish=finish)
    branches = [one.of_batches() for one in branches]
    return joint._replace(
        build=lambda raw: Dataset.zip(on_each([one.build for one in branches], raw)),
        needs_all_rows=next(filter(None, (one.needs_all_rows for one in branches)), None),
    )


def _batch(stage: Stage, before: DeferredPipeline) -> DeferredPipeline:
    if before.build or not all(map(_survives_batching, tf.nest.flatten(before.head.element_spec))):
        raise CannotRebuildError(stage.kind)
    if _repeats_an_array(stage, before.head):
        raise CannotRebuildError(stage.kind)
    calls = [one.parallel_calls for one in before.deferred if one.kind == "map"]
    is_tuned = tf.data.AUTOTUNE in calls
    parallel = tf.data.AUTOTUNE if is_tuned else max(filter(None, calls), default=None)

    def build(raw: Any) -> Dataset:
        examples = mapped(Dataset.from_tensors(raw), before.fetch).unbatch()
        # The placeholder keeps the size out of the static shape.
        size = tf.compat.v1.placeholder_with_default(tf.cast(rows.count_rows(raw), tf.int64), [])
        # It drops a remainder, so that there is no batch if an example is missing.
        return stage.batches_of(mapped(examples, before.finish, parallel), size, True)

    specs = tf.nest.flatten(stage.inputs[0].dataset.element_spec)
    widens = stage.kind == "padded_batch" or any(isinstance(x, tf.SparseTensorSpec) for x in specs)
    shapes = [spec.shape[1:] for spec in rows.specs_of(stage.dataset.element_spec)]
    mixing = stage if widens and not all(shape.is_fully_defined() for shape in shapes) else None
    return before._replace(head=stage.unpadded(before.head), build=build, needs_all_rows=mixing)


def _repeats_an_array(stage: Stage, head: Dataset) -> bool:
    """Returns whether the maps cut examples out of one large tensor, which each row would hold."""
    specs = [x for x in tf.nest.flatten(head.element_spec) if isinstance(x, tf.TensorSpec)]
    is_large = any(spec.shape.num_elements() > _MAX_SIZE_TO_REPEAT for spec in specs)
    return is_large and any(one.kind == "tensor" for one in stage.walk())


def _survives_batching(spec: Any) -> bool:
    if isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec):
        return bool(spec.shape.is_fully_defined())
    return isinstance(spec, tf.RaggedTensorSpec | _tf.NoneTensorSpec)
