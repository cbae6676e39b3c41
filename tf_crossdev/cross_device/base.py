"""The base class of all our `CrossDeviceOps`. Subclasses say how dense tensors are summed."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import (
    DenseOrSparse,
    as_value,
    divide_and_narrow,
    require_numbers,
    widen,
)
from tf_crossdev._util.tensors.rows import concat_rows, is_tensor, swap_with_first_axis
from tf_crossdev.cross_device.devices import Place, deliver, on, place_of, places_of

Parts = list[DenseOrSparse]  # What the replicas hold of one value.
Copies = list[DenseOrSparse]  # One result, on one or more devices.
Targets = Sequence[Sequence[Place]]  # For each value, where its result is wanted.


def is_mean(reduce_op: Any) -> bool:
    if isinstance(reduce_op, tf.distribute.ReduceOp | tf.VariableAggregation):
        name = reduce_op.name
    else:
        name = reduce_op.strip().upper() if isinstance(reduce_op, str) else None
    if name not in ("SUM", "MEAN"):
        raise ValueError(f"reduce_op must be SUM or MEAN, not {reduce_op!r}.")
    return bool(name == "MEAN")


def parts_of(value: Any) -> Parts:
    if not isinstance(value, tf.distribute.DistributedValues):
        return [value if is_tensor(value) else as_value(value)]
    parts = []
    for part in value.values:
        if isinstance(part, tf.Variable):
            with tf.device(part.device):
                part = part.read_value()
        parts.append(part if is_tensor(part) else as_value(part))
    return parts


def mirrored(copies: Copies) -> Any:
    """Returns the copies as a mirrored value. As in TensorFlow, a single one is not wrapped."""
    return copies[0] if len(copies) == 1 else _tf.Mirrored(copies)


class BaseOps(tf.distribute.CrossDeviceOps):
    def __init__(self, merge_rows: bool) -> None:
        super().__init__()
        if not isinstance(merge_rows, bool):
            raise ValueError(f"merge_rows must be True or False, not {merge_rows!r}.")
        self._merge_rows = merge_rows

    @_tf.unconverted
    def reduce(
        self, reduce_op: Any, per_replica_value: Any, destinations: Any, options: Any = None
    ) -> Any:
        """Returns the SUM or MEAN over all replicas, with a copy on each destination device."""
        mean, places = is_mean(reduce_op), places_of(destinations)
        return mirrored(self._reduce_parts(mean, [parts_of(per_replica_value)], [places])[0])

    @_tf.unconverted
    def batch_reduce(
        self, reduce_op: Any, value_destination_pairs: Iterable[Any], options: Any = None
    ) -> list[Any]:
        """Does what `reduce` does for each (value, destinations) pair, all at once."""
        mean, pairs = is_mean(reduce_op), list(value_destination_pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise ValueError("value_destination_pairs must hold (value, destinations) pairs.")
        targets = [places_of(destinations) for _, destinations in pairs]
        values = [parts_of(value) for value, _ in pairs]
        sums = self._reduce_batch(mean, values, targets, [to for _, to in pairs])
        return [mirrored(copies) for copies in sums]

    @_tf.unconverted
    def broadcast(self, tensor: Any, destinations: Any) -> Any:
        """Returns a copy on each destination device. It does not leave the worker."""
        if isinstance(tensor, _tf.PerReplica) and len(tensor.values) > 1:
            raise ValueError("broadcast takes one value, not one for each replica.")
        return mirrored(deliver(parts_of(tensor)[:1], places_of(destinations)))

    @_tf.unconverted
    def gather(
        self, per_replica_value: Any, destinations: Any, axis: int = 0, options: Any = None
    ) -> Any:
        """Returns all replicas' tensors joined along `axis`, on each destination device."""
        places = places_of(destinations)
        parts = []
        for part in parts_of(per_replica_value):
            require_gatherable(part)
            with on(place_of(part)):
                parts.append(swap_with_first_axis(part, axis))
        (joined,) = self._gather_rows([parts], places[0], f"a gather along axis {axis}")
        with on(places[0]):
            return mirrored(deliver([swap_with_first_axis(joined, axis)], places))

    # TensorFlow's strategies and base class come in through these.
    _gather = _gather_implementation = gather
    reduce_implementation = reduce
    batch_reduce_implementation = batch_reduce
    broadcast_implementation = broadcast

    def _reduce_batch(
        self, mean: bool, values: list[Parts], targets: Targets, destinations: Sequence[Any]
    ) -> list[Copies]:
        return self._reduce_parts(mean, values, targets)

    def _reduce_parts(
        self, mean: bool, values: list[Parts], targets: Targets, *, merge_rows: bool | None = None
    ) -> list[Copies]:
        results = []
        sums = self._sum(values, targets, self._merge_rows if merge_rows is None else merge_rows)
        for parts, copies, places in zip(values, sums, targets, strict=True):
            divisor, dtype = len(parts) if mean else None, parts[0].dtype
            if mean or dtype != copies[0].dtype:
                copies = [
                    _on_own_device(divide_and_narrow, copy, divisor, dtype) for copy in copies
                ]
            results.append(deliver(copies, places))
        return results

    def _sum(self, values: list[Parts], targets: Targets, merge_rows: bool) -> list[Copies]:
        """Returns each value's sum over the given parts, in float32 for 16-bit floats."""
        sums: dict[int, Copies] = {}
        dense: dict[int, Parts] = {}
        for i, parts in enumerate(values):
            parts = _checked(parts, i)
            if parts[0].dtype.size == 2:
                parts = [_on_own_device(widen, part) for part in parts]
            like = next((part for part in parts if isinstance(part, tf.Tensor)), None)
            if like is None:
                sums[i] = [_sum_sparse(parts, targets[i][0], merge_rows)]
            elif len(parts) == 1:
                sums[i] = parts
            else:
                dense[i] = [_as_dense(part, like) for part in parts]
        if dense:
            results = self._sum_dense(list(dense.values()), [targets[i] for i in dense])
            sums.update(zip(dense, results, strict=True))
        return [sums[i] for i in range(len(values))]

    def _sum_dense(self, values: list[Parts], targets: Targets) -> list[Copies]:
        """Sums values of two or more parts each. The sums may be left on any devices."""
        raise NotImplementedError

    def _gather_rows(self, values: list[Parts], place: Place, label: str) -> list[Any]:
        with on(place):
            return [concat_rows(parts) for parts in values]


def require_gatherable(part: Any) -> None:
    if isinstance(part, tf.IndexedSlices):
        raise NotImplementedError("IndexedSlices cannot be gathered; reduce them instead.")


def _on_own_device(function: Any, value: DenseOrSparse, *arguments: Any) -> DenseOrSparse:
    with on(place_of(value)):
        return function(value, *arguments)


def _as_dense(part: DenseOrSparse, like: tf.Tensor) -> DenseOrSparse:
    if isinstance(part, tf.Tensor):
        return part
    return _on_own_device(sparse.to_dense, part, tf.shape(like, tf.int64))


def _sum_sparse(parts: Parts, place: Place, merge_rows: bool) -> tf.IndexedSlices:
    if merge_rows and len(parts) > 1:  # Before the rows leave their devices.
        parts = [_on_own_device(lambda x: sparse.merge(x, sort=False), part) for part in parts]
    with on(place):
        joined = sparse.concatenate(parts)
        return sparse.merge(joined) if merge_rows else joined


def _checked(parts: Parts, position: int) -> Parts:
    """Refuses parts that do not add up. Packing would hide a difference in shape."""
    for part in parts:
        if not isinstance(part, tf.Tensor | tf.IndexedSlices):
            raise TypeError(f"A {type(part).__name__} cannot be reduced; make it dense first.")
    require_numbers(parts[0].dtype)
    if len(parts) == 1:
        return parts
    shapes = [x.shape if isinstance(x, tf.Tensor) else sparse.dense_shape_of(x) for x in parts]
    fullest = next((shape for shape in shapes if shape.is_fully_defined()), shapes[0])
    if any(
        part.dtype != parts[0].dtype or not (shape == fullest or shape.is_compatible_with(fullest))
        for part, shape in zip(parts, shapes, strict=True)
    ):
        held = ", ".join(f"{x.dtype.name}{shape}" for x, shape in zip(parts, shapes, strict=True))
        raise ValueError(f"The replicas disagree on value {position}: they hold {held}.")
    dense = [part for part in parts if isinstance(part, tf.Tensor)]
    if all(part.shape.is_fully_defined() for part in dense):
        return parts
    message = f"The replicas disagree on the shape of value {position}."
    checks = [tf.debugging.assert_equal(tf.shape(x), tf.shape(dense[0]), message) for x in dense]
    with tf.control_dependencies(checks):
        return [deliver([part], [place_of(part)])[0] for part in parts]
