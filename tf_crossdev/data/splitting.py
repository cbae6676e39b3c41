"""Splits a pipeline into a head that every worker runs, and work that is put off until after it.

A map that depends on its argument alone commutes with every stage that only counts elements. So
the head can shuffle, repeat and batch file names, and a worker decodes just those of its own rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.data import records, rowwise
from tf_crossdev.data.functions import Function, mapped
from tf_crossdev.data.rebuilding import Rebuilt
from tf_crossdev.data.stages import CannotMoveError, Dataset, Stage

_COUNTING = {"shuffle", "repeat", "take", "skip", "shard", "options", "assert_cardinality"}
_MOST_TO_REPEAT = 256  # Elements of a tensor.
_READ_THEN_MAP = "Let it only read, and map its result afterwards."
_ADVICE = {
    "batch": "Let the source yield indices or names, and have the map look the examples up.",
    "cache": "Cache before the costly map, or not at all.",
    "filter": "Filter before the costly map, by file name or label.",
    "ignore_errors": "Remove the bad examples beforehand.",
    "shuffle": "Shuffle before the map.",
}


def _same(value: Any) -> Any:
    return value


@dataclasses.dataclass(frozen=True)
class Obstacle:
    message: str
    is_costly: bool


@dataclasses.dataclass(frozen=True)
class Split:
    """Of the pipeline up to some stage. Until its `batch`, the work is a function of an element."""

    head: Dataset
    put_off: tuple[Stage, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()  # To putting off more.
    fetch: Callable[[Any], Any] = _same  # For any number of the head's elements at once.
    finish: Callable[[Any], Any] = _same
    build: Callable[[Any], Dataset] | None = None  # From rows of the head's, one batch.
    needs_all_rows: Stage | None = None

    @property
    def functions(self) -> list[Function]:
        return [stage.functions[0] for stage in self.put_off]

    @property
    def is_costly(self) -> bool:
        return any(function.is_costly for function in self.functions)

    def of_batches(self) -> "Split":
        """Given that its elements are batches."""
        if self.build is not None:
            return self
        coupling = (x for x in self.put_off if not rowwise.treats_rows_apart(x.functions[0]))

        def build(raw: Any) -> Dataset:
            return mapped(Dataset.from_tensors(raw), lambda x: self.finish(self.fetch(x)))

        return Split(
            self.head,
            self.put_off,
            self.obstacles,
            build=build,
            needs_all_rows=next(coupling, None),
        )


class Splitter:
    def __init__(self, whole: Rebuilt, trusts: bool) -> None:
        """With `trusts`, every map is taken to depend on its argument alone."""
        self._undivided, self._trusts = whole, trusts

    def split(self, stage: Stage) -> Split:
        if records.can_seek(stage):
            head = stage.on([self._undivided[stage.inputs[0]]], records.places_in)
            return Split(head, (stage,), fetch=records.fetch)
        before = [self.split(one) for one in stage.inputs]
        if stage.kind == "map":
            return self._map(stage, before[0])
        if not any(one.put_off for one in before):
            return self._whole(stage, before, _hidden_work(stage))
        try:
            if stage.kind == "prefetch":  # The work gets one of its own.
                return before[0]
            if stage.kind in _COUNTING:
                return dataclasses.replace(before[0], head=stage.on([before[0].head]))
            if stage.kind == "zip":
                return _zip(stage, before)
            if stage.kind in ("batch", "padded_batch"):
                return _batch(stage, before[0])
            raise CannotMoveError(stage.kind)
        except CannotMoveError:
            work = next(one.put_off[0] for one in before if one.put_off)
            advice = _ADVICE.get(stage.kind, "Put the costly map after it.")
            message = f"{stage} needs the result of {work} for every example. {advice}"
            return self._whole(stage, before, Obstacle(message, any(x.is_costly for x in before)))

    def _whole(self, stage: Stage, before: list[Split], obstacle: Obstacle | None) -> Split:
        obstacles = [*(x for one in before for x in one.obstacles), *filter(None, [obstacle])]
        return Split(self._undivided[stage], obstacles=tuple(obstacles))

    def _map(self, stage: Stage, before: Split) -> Split:
        (function,) = stage.functions
        if not self._trusts and (why := function.impurity()):
            message = (
                f"{stage} {why}, so its result may depend on which examples it has seen. If it "
                "does not, or that does not matter, pass divide_input=True."
            )
            return self._whole(stage, [before], Obstacle(message, True))
        after = dataclasses.replace(before, put_off=(*before.put_off, stage))
        if (build := before.build) is None:
            return dataclasses.replace(after, finish=lambda x: function(before.finish(x)))
        coupling = before.needs_all_rows or (None if rowwise.treats_rows_apart(function) else stage)
        return dataclasses.replace(
            after, build=lambda raw: mapped(build(raw), function), needs_all_rows=coupling
        )


def _hidden_work(stage: Stage) -> Obstacle | None:
    """Of a stage that does work of its own, which cannot be put off."""
    if stage.has_generator:
        advice = "Yield file names or indices, and load the examples in a map."
        return Obstacle(
            f"a Python generator (from_generator) cannot skip examples. {advice}", False
        )
    maps_inside = any(
        "MapDataset" in x and "Flat" not in x for f in stage.functions for x in f.kinds
    )
    if stage.kind in ("flat_map", "interleave") and maps_inside:
        return Obstacle(f"{stage} has a map inside. {_READ_THEN_MAP}", True)
    return None


def _zip(stage: Stage, branches: list[Split]) -> Split:
    def on_each(functions: list[Any], element: Any) -> Any:
        pairs = zip(functions, stage.unzipped(element), strict=True)
        return stage.zipped([function(part) for function, part in pairs])

    joint = Split(
        stage.on([one.head for one in branches]),
        tuple(x for one in branches for x in one.put_off),
        tuple(x for one in branches for x in one.obstacles),
    )
    if all(one.build is None for one in branches):
        fetch = functools.partial(on_each, [one.fetch for one in branches])
        finish = functools.partial(on_each, [one.finish for one in branches])
        return dataclasses.replace(joint, fetch=fetch, finish=finish)
    branches = [one.of_batches() for one in branches]
    return dataclasses.replace(
        joint,
        build=lambda raw: Dataset.zip(on_each([one.build for one in branches], raw)),
        needs_all_rows=next(filter(None, (one.needs_all_rows for one in branches)), None),
    )


def _batch(stage: Stage, before: Split) -> Split:
    if before.build or not all(map(_survives_batching, tf.nest.flatten(before.head.element_spec))):
        raise CannotMoveError(stage.kind)
    if _repeats_an_array(stage, before.head):
        raise CannotMoveError(stage.kind)
    calls = [one.parallel_calls for one in before.put_off if one.kind == "map"]
    parallel = (
        tf.data.AUTOTUNE if tf.data.AUTOTUNE in calls else max(filter(None, calls), default=None)
    )

    def build(raw: Any) -> Dataset:
        examples = mapped(Dataset.from_tensors(raw), before.fetch).unbatch()
        # With an example missing, there is no batch.
        count = tf.cast(rows.count_rows(raw), tf.int64)
        return stage.batches_of(mapped(examples, before.finish, parallel), _unknown(count), True)

    specs = tf.nest.flatten(stage.inputs[0].dataset.element_spec)
    widens = stage.kind == "padded_batch" or any(isinstance(x, tf.SparseTensorSpec) for x in specs)
    is_fixed = all(
        x.shape[1:].is_fully_defined() for x in rows.specs_of(stage.dataset.element_spec)
    )
    return Split(
        stage.unpadded(before.head),
        before.put_off,
        before.obstacles,
        build=build,
        needs_all_rows=stage if widens and not is_fixed else None,
    )


def _repeats_an_array(stage: Stage, head: Dataset) -> bool:
    """Whether the maps cut examples out of one large tensor, which each row would then hold."""
    specs = [x for x in tf.nest.flatten(head.element_spec) if isinstance(x, tf.TensorSpec)]
    is_large = any(spec.shape.num_elements() > _MOST_TO_REPEAT for spec in specs)
    return is_large and any(one.kind == "tensor" for one in stage.walk())


def _unknown(count: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(count, [])


def _survives_batching(spec: Any) -> bool:
    if isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec):
        return bool(spec.shape.is_fully_defined())
    return isinstance(spec, tf.RaggedTensorSpec | _tf.NoneTensorSpec)
