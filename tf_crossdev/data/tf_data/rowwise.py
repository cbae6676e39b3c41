"""Proves that a function of a batch computes each row from that row alone."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.data.tf_data.stage_functions import StageFunction

_ELEMENTWISE = """Abs AddV2 AsString Cast Ceil ClipByValue Cos DivNoNan EnsureShape Equal Exp Floor
    FloorDiv FloorMod Greater GreaterEqual Identity IsNan Less LessEqual Log Log1p LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul Neg NotEqual Pow RealDiv Relu Round Rsqrt SelectV2
    Sigmoid Sign Sin Sqrt Square SquaredDifference StaticRegexReplace StopGradient StringJoin
    StringLength StringLower StringStrip StringToHashBucketFast StringToNumber Sub Tanh"""
_ON_FIRST_INPUT = "Bucketize DecodeRaw ResizeBicubic ResizeBilinear"
_ON_SECOND_INPUT = "LookupTableFindV2"
_ALONG_AXES = "All Any ArgMax ArgMin ExpandDims Max Mean Min Prod ReverseV2 Sum"


def is_rowwise(function: StageFunction) -> bool:
    """Returns True if it can prove that, and False otherwise."""
    specs = tf.nest.flatten((function.input_spec, function.output_spec))
    if not all(isinstance(spec, tf.TensorSpec | _tf.NoneTensorSpec) for spec in specs):
        return False
    graph = function.trace.graph
    arguments = graph.inputs[: len(graph.inputs) - len(graph.captures)]
    # A trace for a fixed number of rows cannot be given fewer.
    if any(x.shape.rank is None or x.shape[:1].as_list() not in ([], [None]) for x in arguments):
        return False
    with_rows = {x.ref() for x in arguments if x.shape.rank}
    for op in graph.get_operations():
        has_rows = [x.ref() in with_rows for x in op.inputs]
        if any(has_rows):
            if any(x.shape.rank is None for x in op.inputs) or not _is_rowwise_op(op, has_rows):
                return False
            with_rows.update(x.ref() for x in op.outputs)
    return all(x.ref() in with_rows for x in graph.outputs)


def _is_rowwise_op(op: tf.Operation, has_rows: list[bool]) -> bool:
    inputs, only = list(op.inputs), has_rows.index(True) if sum(has_rows) == 1 else None
    if op.type in _ELEMENTWISE.split():
        rank = op.outputs[0].shape.rank
        return all(
            x.shape.rank == rank if has else x.shape.rank < rank or x.shape[0] == 1
            for x, has in zip(inputs, has_rows, strict=True)
        )
    if op.type in _ON_FIRST_INPUT.split():
        return only == 0
    if op.type in _ON_SECOND_INPUT.split():
        return only == 1
    if op.type in _ALONG_AXES.split():
        rank = inputs[0].shape.rank + (op.type == "ExpandDims")
        return only == 0 and _avoids_first_axis(tf.get_static_value(inputs[1]), rank)
    rank = op.outputs[0].shape.rank if op.outputs else None
    match op.type:
        case "ParseExampleV2":  # It pads a feature of no fixed length to the batch's longest.
            is_dense = len(op.outputs) == len(op.get_attr("Tdense"))
            is_fixed = all(x.shape[1:].is_fully_defined() for x in op.outputs)
            return only == 0 and is_dense and is_fixed
        case "OneHot":
            return only == 0 and _avoids_first_axis(op.get_attr("axis"), rank)
        case "Squeeze":
            axes = op.get_attr("squeeze_dims")
            return bool(axes) and _avoids_first_axis(axes, inputs[0].shape.rank)
        case "Pack":
            return all(has_rows) and _avoids_first_axis(op.get_attr("axis"), rank)
        case "ConcatV2":
            return all(has_rows[:-1]) and _avoids_first_axis(tf.get_static_value(inputs[-1]), rank)
        case "GatherV2":
            is_first_axis = tf.get_static_value(inputs[2]) == 0
            return only == 1 and bool(is_first_axis) and not op.get_attr("batch_dims")
        case "Reshape":
            shape, each = tf.get_static_value(inputs[1]), inputs[0].shape[1:].num_elements()
            is_known = only == 0 and shape is not None and list(shape[:1]) == [-1]
            return is_known and np.prod(shape[1:]) == each
        case "StridedSlice":
            return only == 0 and _takes_all_rows(op)
    return False


def _avoids_first_axis(axes: Any, rank: int | None) -> bool:
    return bool(axes is not None and rank and np.all(np.mod(axes, rank)))


def _takes_all_rows(op: tf.Operation) -> bool:
    """Returns whether a slice leaves the first axis alone, as `x[:, 1:]` and `x[..., 0]` do."""
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    begin, end, ellipsis, new, shrinks = (op.get_attr(f"{name}_mask") & 1 for name in names)
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return False
    if ellipsis:
        used = len(strides) - 1 - op.get_attr("new_axis_mask").bit_count()
        return bool(used < op.inputs[0].shape.rank)
    return bool(begin and end and strides[0] == 1 and not (new or shrinks))
