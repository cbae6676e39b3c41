"""Tells from a traced graph whether a tensor is the same on all replicas."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.graphs import effects


class Provenance:
    """A tensor is common unless it depends on a function's arguments or on chance.

    A variable's value is common unless it is kept by replica, or the function has just changed it
    by something that is not. In eager mode there is no graph to follow, so only marked tensors
    count as common.
    """

    def __init__(self, *, same_widths: bool) -> None:
        """`same_widths`: whether the replicas' tensors differ in no dimension but the first."""
        self._same_widths = same_widths
        self._known: dict[Any, bool] = {}
        self._captured: dict[tf.Graph, dict[Any, Any]] = {}

    def mark(self, values: Iterable[Any], *, common: bool) -> None:
        for tensor in _tensors(list(values)):
            self._known[tensor.ref()] = common

    def supposing(self, common: Iterable[Any]) -> "Provenance":
        """A copy for which these are common too."""
        copy = Provenance(same_widths=self._same_widths)
        copy._known = dict(self._known)
        copy.mark(common, common=True)
        return copy

    def is_common(self, value: Any) -> bool:
        return self._follow(_tensors(value))

    def acts_alike(self, op: tf.Operation) -> bool:
        """Whether the op does the same on all replicas."""
        return self._follow([op])

    def _follow(self, pending: list[Any]) -> bool:
        seen = set()
        while pending:
            node = pending.pop()
            key = node if isinstance(node, tf.Operation) else node.ref()
            known = self._known.get(key)
            if known or key in seen:
                continue
            seen.add(key)
            sources = None if known is False else self._sources(node)
            if sources is None:
                return False
            pending.extend(sources)
        self._known.update(dict.fromkeys(seen, True))
        return True

    def _sources(self, node: Any) -> list[Any] | None:
        """The tensors and ops that decide it; None if it differs by itself."""
        if isinstance(node, tf.Operation):
            if effects.is_unpredictable(node):
                return None
            if self._is_common_width(node):
                return []
            handles = [x for x in node.inputs if x.dtype == tf.resource]
            if node.type == "AssignVariableOp":
                return [node.inputs[1]]
            return [*node.inputs, *(op for x in handles for op in _earlier_writes(x, node))]
        if not tf.is_symbolic_tensor(node):
            return None
        if node.op.type != "Placeholder":
            return [node.op]
        if node.ref() not in self._captured.get(node.graph, ()):
            self._captured[node.graph] = effects.captured(node.graph)
        outer = self._captured[node.graph].get(node.ref())
        if outer is None or isinstance(_tf.owner_of(outer), _tf.SyncOnReadVariable):
            return None
        return [outer] if tf.is_symbolic_tensor(outer) else []

    def _is_common_width(self, op: tf.Operation) -> bool:
        """For `tf.shape(x)[axis]`, which depends on the rows only if that axis holds them."""
        if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
            return False
        shape, begin = op.inputs[0].op.inputs[0].shape, tf.get_static_value(op.inputs[1])
        if not (op.get_attr("shrink_axis_mask") and shape.rank and begin is not None):
            return False
        axis = int(begin[0]) % shape.rank
        return shape[axis] is not None or (self._same_widths and axis > 0 and shape[0] is None)


def _earlier_writes(handle: tf.Tensor, reader: tf.Operation) -> Iterator[tf.Operation]:
    """Back to the last one that replaced the whole value."""
    for op in sorted(handle.consumers(), key=_tf.position_of, reverse=True):
        earlier = _tf.position_of(op) < _tf.position_of(reader)
        if earlier and any(x is handle for x in effects.written_by(op)):
            yield op
            if op.type == "AssignVariableOp":
                return


def _tensors(value: Any) -> list[Any]:
    leaves = [leaf for leaf in tf.nest.flatten(value) if not isinstance(leaf, tf.Variable)]
    return [x for x in tf.nest.flatten(leaves, expand_composites=True) if isinstance(x, tf.Tensor)]
