"""Turns the expressions for one weight and its slots into a program for `_native/core/task.h`."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler.update.expressions import Expression, NotFusableError, combine

# By the numbers of Code in task.h.
_CODES = "Copy AddV2 Sub Mul RealDiv Maximum Minimum Pow Neg Abs Sign Square Sqrt SelectV2".split()  # noqa: SIM905
_STATE, _DENSE, _ROWS, _SCALAR, _TEMPORARY = range(5)


class Operand(NamedTuple):
    kind: int
    number: int


@dataclasses.dataclass
class UpdateProgram:
    """TensorFlow computes the nodes in `dense`, `rows` and `scalars`. The rest is done in place."""

    dense: list[Expression]
    rows: list[Expression]  # Each has a row for each of `indices`, duplicates included.
    scalars: list[Expression]
    indices: Expression | None
    by_rows: bool  # A row that is not among `indices` stays as it is.
    temporaries: int
    instructions: list[list[int]]
    results: list[int]


class Compiler:
    def __init__(self, state: Sequence[Expression], in_place: Collection[Expression]) -> None:
        """`state` are the "Read"s of a weight and its slots, and `in_place` those of all."""
        self._shape, self._in_place = state[0].shape, in_place
        self._inputs: list[list[Expression]] = [list(state), [], [], []]
        self._indices: Expression | None = None
        self._steps: list[tuple[str, tuple[Operand, ...]]] = []  # Step i sets temporary i.
        self._done: dict[Expression, Operand] = {}
        self._one = Expression("Const", (), tf.TensorShape([]), lambda: tf.constant(1.0), 1.0)
        self._row_ops: dict[tuple[str, Expression], Expression] = {}

    def program(self, results: Sequence[Expression]) -> UpdateProgram:
        own = [Operand(_STATE, i) for i in range(len(results))]
        outputs = [self._lower(node) for node in results]
        by_rows = bool(self._inputs[_ROWS]) and list(map(self._without_rows, outputs)) == own
        outputs = [
            x if x == mine or x.kind == _TEMPORARY else self._emit("Copy", x)
            for x, mine in zip(outputs, own, strict=True)
        ]
        places, count = self._temporaries(outputs)
        starts = np.cumsum([0, *map(len, self._inputs)]).tolist()

        def number(x: Operand) -> int:
            return int(starts[x.kind] + (places[x.number] if x.kind == _TEMPORARY else x.number))

        instructions = [
            [_CODES.index(code), number(Operand(_TEMPORARY, i)), *[*map(number, inputs), 0, 0][:3]]
            for i, (code, inputs) in enumerate(self._steps)
        ]
        _, dense, rows, scalars = self._inputs
        final = list(map(number, outputs))
        return UpdateProgram(
            dense, rows, scalars, self._indices, by_rows, count, instructions, final
        )

    def _lower(self, node: Expression) -> Operand:
        if node not in self._done:
            self._done[node] = self._lower_anew(node)
        return self._done[node]

    def _lower_anew(self, node: Expression) -> Operand:
        if node in self._inputs[_STATE]:
            return Operand(_STATE, self._inputs[_STATE].index(node))
        is_whole, is_one = node.shape == self._shape, node.shape.num_elements() == 1
        if node.kind == "UnsortedSegmentSum" and node.shape.is_compatible_with(self._shape):
            factor, rows = self._factors(node.inputs[0], self._take_indices(node.inputs[1]))
            spread = self._input(_ROWS, rows)
            return spread if factor is None else self._emit("Mul", self._lower(factor), spread)
        if node.kind == "Fill" and is_whole:
            return self._lower(node.inputs[1])
        if node.kind in _CODES and is_whole and (not is_one or self._is_elementwise_here(node)):
            if node.kind == "Pow" and _value_of(node.inputs[1]) == 0.5:
                return self._emit("Sqrt", self._lower(node.inputs[0]))
            if node.kind == "SelectV2" and node.inputs[0].shape.num_elements() == 1:
                condition = self._input(_SCALAR, node.inputs[0])
                return self._emit("SelectV2", condition, *map(self._lower, node.inputs[1:]))
            if node.kind != "SelectV2":
                return self._emit(node.kind, *map(self._lower, node.inputs))
        if not (is_whole or is_one):
            raise NotFusableError(f"it broadcasts a tensor of shape {node.shape}")
        is_gradient = is_whole and node.kind == "Given" and node.shape.rank != 0
        return self._input(_SCALAR if is_one and not is_gradient else _DENSE, node)

    def _is_elementwise_here(self, node: Expression) -> bool:
        """Returns whether a node is element-wise, for a weight that has the shape of a scalar."""
        return self._uses_state(node) or node.shape.rank != 0

    def _uses_state(self, node: Expression) -> bool:
        return any(leaf in self._in_place for leaf in node.leaves)

    def _input(self, kind: int, node: Expression) -> Operand:
        if self._uses_state(node):
            raise NotFusableError(f"its {node.kind} needs a whole weight or slot")
        if node not in self._inputs[kind]:
            self._inputs[kind].append(node)
        return Operand(kind, self._inputs[kind].index(node))

    def _emit(self, code: str, *inputs: Operand) -> Operand:
        self._steps.append((code, inputs))
        return Operand(_TEMPORARY, len(self._steps) - 1)

    def _take_indices(self, indices: Expression) -> Expression:
        if self._indices not in (None, indices):
            raise NotFusableError("it has two sparse gradients for one weight")
        self._indices = indices
        return indices

    def _factors(
        self, rows: Expression, indices: Expression
    ) -> tuple[Expression | None, Expression]:
        """Splits sparse rows into a dense factor, which duplicates share, and what is summed.

        So each duplicate is still squared or clipped by itself, as the rule has it.
        """
        kind, inputs = rows.kind, rows.inputs
        if kind == "Mul" and _as_dense(inputs[0], indices):
            inputs = inputs[::-1]
        if kind in ("Mul", "RealDiv") and (other := _as_dense(inputs[1], indices)):
            factor, rest = self._factors(inputs[0], indices)
            if factor is None and kind == "RealDiv":
                factor = self._one
            return other if factor is None else combine(kind, factor, other), rest
        if kind in ("Neg", "Square", "Abs"):
            factor, rest = self._factors(inputs[0], indices)
            if kind == "Neg":
                return combine(kind, factor or self._one), rest
            rest = self._row_ops.setdefault((kind, rest), combine(kind, rest))
            return factor and combine(kind, factor), rest
        return None, rows

    def _without_rows(self, operand: Operand) -> Operand | None:
        """Returns what it is where sparse gradients are 0: an input, None for 0, or itself."""
        if operand.kind != _TEMPORARY:
            return None if operand.kind == _ROWS else operand
        values: list[Operand | None] = []
        for i, (code, inputs) in enumerate(self._steps[: operand.number + 1]):
            given = [
                values[x.number] if x.kind == _TEMPORARY else self._without_rows(x) for x in inputs
            ]
            is_zero = None in given if code == "Mul" else given[0] is None
            if is_zero and code in ("Mul", "RealDiv", "Neg", "Abs", "Square", "Sqrt"):
                values.append(None)
            elif code in ("AddV2", "Sub") and given[1] is None:
                values.append(given[0])
            else:
                values.append(Operand(_TEMPORARY, i))
        return values[-1]

    def _temporaries(self, outputs: Sequence[Operand]) -> tuple[list[int], int]:
        """Returns each step's register, and their number. Reuse keeps them all in the cache."""
        last_use = {x: i for i, (_, inputs) in enumerate(self._steps) for x in inputs}
        places: list[int] = []
        free: list[int] = []
        for i, (_, inputs) in enumerate(self._steps):
            places.append(free.pop() if free else max(places, default=-1) + 1)
            done = (x for x in dict.fromkeys(inputs) if last_use[x] == i and x not in outputs)
            free += [places[x.number] for x in done if x.kind == _TEMPORARY]
        return places, max(places, default=-1) + 1


def _as_dense(node: Expression, indices: Expression) -> Expression | None:
    """Returns the node for the whole table, given a scalar or rows gathered at `indices`."""
    if node.kind == "GatherV2" and node.inputs[1] is indices:
        return node.inputs[0]
    return node if node.shape.num_elements() == 1 else None


def _value_of(node: Expression) -> float | None:
    return float(node.source) if node.kind == "Const" and np.ndim(node.source) == 0 else None
