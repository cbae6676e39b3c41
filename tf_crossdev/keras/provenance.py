"""Tells from a traced graph whether a tensor is the same on all replicas."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

_RANDOM = ("Random", "TruncatedNormal", "Multinomial", "PyFunc")


class Provenance:
    """A tensor is common unless it depends on a replica's rows or on chance.

    In eager mode there is no graph to follow, so only marked tensors count as common.
    """

    def __init__(self) -> None:
        self._known: dict[Any, bool] = {}

    def mark(self, values: Iterable[Any], *, common: bool) -> None:
        for tensor in tf.nest.flatten(list(values), expand_composites=True):
            if isinstance(tensor, tf.Tensor):
                self._known[tensor.ref()] = common

    def is_common(self, value: Any) -> bool:
        parts = tf.nest.flatten(value, expand_composites=True)
        return all(self._trace(part) for part in parts if isinstance(part, tf.Tensor))

    def _trace(self, tensor: tf.Tensor) -> bool:
        pending, seen = [tensor], set()
        while pending:
            source = pending.pop()
            known = self._known.get(source.ref())
            if known or source.ref() in seen or source.dtype == tf.resource:
                continue
            seen.add(source.ref())
            if known is False or not tf.is_symbolic_tensor(source) or _is_origin(source.op):
                return False
            pending.extend(source.op.inputs)
        self._known.update(dict.fromkeys(seen, True))
        return True


def _is_origin(op: tf.Operation) -> bool:
    if op.type == "Placeholder":  # Constants that a function captures are placeholders too.
        captured = {
            inner.op for outer, inner in op.graph.captures if not tf.is_symbolic_tensor(outer)
        }
        return op not in captured
    return not op.type.startswith("Stateless") and any(word in op.type for word in _RANDOM)
