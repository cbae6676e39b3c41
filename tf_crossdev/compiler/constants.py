"""Evaluates small tensors of whole numbers, such as shapes and axes, with symbolic elements."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node, Value

MOST_ELEMENTS = 64
_DTYPES = (tf.int32, tf.int64, tf.bool)

# Ops that only move elements, each with the inputs that they come from.
_MOVING: dict[str, Callable[[int], slice]] = {
    **dict.fromkeys(
        "ExpandDims GatherV2 Reshape ReverseV2 Slice Split SplitV Squeeze StridedSlice Tile "  # noqa: SIM905
        "Transpose Unpack".split(),
        lambda _: slice(0, 1),
    ),
    **dict.fromkeys(["Fill", "Split"], lambda _: slice(1, 2)),
    "ConcatV2": lambda count: slice(0, count - 1),
    "DynamicStitch": lambda count: slice(count // 2, count),
    "Pack": lambda count: slice(0, count),
    "SelectV2": lambda _: slice(1, 3),
    "TensorScatterUpdate": lambda _: slice(0, 3, 2),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": dims.plus,
    "Sub": functools.partial(dims.plus, sign=-1),
    "Mul": lambda a, b: dims.product([a, b]),
    "FloorDiv": dims.quotient,
    "Maximum": lambda a, b: a if a == b or (b == 0 and isinstance(a, dims.Product)) else None,
}


class Evaluator:
    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}

    def contents(self, node: Node) -> list[np.ndarray | None]:
        """Returns an array of sizes, or None, for each output."""
        unknown: list[Any] = [None] * len(node.outputs)
        if not node.attrs or node.reads or node.must_run:
            return unknown
        if any(x.dtype not in _DTYPES or _is_large(x.static_shape) for x in node.outputs):
            return unknown
        found = self._evaluate(node)
        return [_small(np.asarray(x, object)) for x in found] if found else unknown

    def _evaluate(self, node: Node) -> list[Any] | None:
        kind, inputs = node.type, node.inputs
        if kind == "Const":
            return [of_tensor(node.op.outputs[0])] if _is_small(node.outputs[0]) else None
        if kind in ("Shape", "ShapeN", "Size", "Rank"):
            read: Any = {"Size": dims.product, "Rank": len}.get(kind, list)
            return None if any(x.shape is None for x in inputs) else [read(x.shape) for x in inputs]
        if not inputs or not all(x.dtype in _DTYPES and _is_small(x) for x in inputs):
            return None
        given = [_elements(x) for x in inputs]
        if kind in ("Identity", "StopGradient"):
            return given
        if all(map(_is_concrete, given)):
            return self._run(node, given)
        if kind in _MOVING:
            return self._moved(node, given)
        if kind in _ARITHMETIC:
            return [np.frompyfunc(_ARITHMETIC[kind], 2, 1)(*given)]
        if kind == "Cast" and node.outputs[0].dtype != tf.bool:
            return given
        if kind == "Prod" and given[0].ndim == 1 and given[1].size == 1:
            total = dims.product(given[0])
            return [[total] if node.attr("keep_dims") else total]
        if kind == "BroadcastArgs":
            return [dims.broadcast([x.tolist() for x in given])]
        if kind == "ConcatOffset" and _is_concrete(given[0]):
            axis = given[0].item() % len(given[1])
            lengths = [0, *(x[axis] for x in given[1:-1])]
            starts = itertools.accumulate(lengths, _ARITHMETIC["AddV2"])
            return [[x if i == axis else 0 for i in range(len(given[1]))] for x in starts]
        return None

    def _moved(self, node: Node, given: list[np.ndarray]) -> list[np.ndarray] | None:
        """Runs the op on the positions of the elements."""
        elements: list[Any] = []
        for i in range(len(given))[_MOVING[node.type](len(given))]:
            positions = np.arange(len(elements), len(elements) + given[i].size)
            elements += given[i].flat
            given[i] = positions.reshape(given[i].shape).astype(object)
        if node.outputs[0].dtype == tf.bool or not all(map(_is_concrete, given)):
            return None
        table = np.array(elements, object)
        return [np.asarray(table[x.astype(int)], object) for x in self._run(node, given) or ()]

    def _run(self, node: Node, given: list[np.ndarray]) -> list[np.ndarray] | None:
        attrs = tuple(value.SerializeToString() for value in node.attrs.values())
        key = node.type, attrs, *((x.shape, *x.flat) for x in given)
        if key not in self._results:
            pairs = zip(given, node.inputs, strict=True)
            tensors = [tf.constant(x.astype(like.dtype.as_numpy_dtype)) for x, like in pairs]
            try:
                results = _tf.run_eagerly(node.op, tensors)
                is_small = not any(_is_large(x.shape) for x in results)
                self._results[key] = (
                    [np.asarray(x, np.int64) for x in results] if is_small else None
                )
            except tf.errors.OpError:  # It may be in a branch that is never taken.
                self._results[key] = None
        return self._results[key]


def of_tensor(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns the content of a constant, if it is a few whole numbers."""
    size = tensor.shape.num_elements()
    if tensor.dtype not in _DTYPES or size is None or size > MOST_ELEMENTS:
        return None
    return np.asarray(tf.get_static_value(tensor), np.int64).astype(object)


def _is_large(shape: Any) -> bool:
    return math.prod(size for size in shape or () if size is not None) > MOST_ELEMENTS


def _small(content: np.ndarray) -> np.ndarray | None:
    return content if content.size <= MOST_ELEMENTS else None


def _is_small(value: Value) -> bool:
    shape = value.static_shape if value.shape is None else value.shape
    size = None if shape is None else dims.product(shape)
    return isinstance(size, int) and size <= MOST_ELEMENTS and all(type(x) is int for x in shape)  # type: ignore[union-attr]


def _elements(value: Value) -> np.ndarray:
    known = value.facts.content
    return np.full(value.shape, None, object) if known is None else known


def _is_concrete(content: np.ndarray) -> bool:
    return all(isinstance(x, int) for x in content.flat)
