"""Turns the expressions for one weight and its slots into a program for `_native/core/task.h`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler.update.expressions import (
    Expression,
    NotFusableError,
    UpdateRule,
    combine,
    is_scattered,
    value_of,
)

# By the numbers of Code in task.h.
_CODES = "Copy AddV2 Sub Mul RealDiv Maximum Minimum Pow Neg Abs Sign Square Sqrt SelectV2".split()  # noqa: SIM905
_POWERS: dict[float | None, str] = {0.5: "Sqrt", 2.0: "Square"}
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


KEEP = UpdateProgram([], [], [], None, False, 0, [], [0])  # Leaves the weight as it is.
# Writes its only dense operand to the weight.
COPY = UpdateProgram([], [], [], None, False, 1, [[_CODES.index("Copy"), 2, 1, 0, 0]], [2])


def program_for(rule: UpdateRule, state: Sequence[Any]) -> UpdateProgram:
    """`state` are a weight and its slots."""
    reads = [rule.read(variable) for variable in state]
    compiler = _Compiler(reads, state[0].dtype == tf.float32, rule.divides_safely)
    return compiler.program([rule.results.get(id(node.source), node) for node in reads])


class _Compiler:
    def __init__(self, state: Sequence[Expression], computes: bool, divides_safely: bool) -> None:
        """Unless the program `computes`, it only copies results that TensorFlow has made."""
        self._shape, self._computes, self._divides_safely = state[0].shape, computes, divides_safely
        self._inputs: list[list[Expression]] = [list(state), [], [], []]
        self._indices: Expression | None = None
        self._steps: list[tuple[str, tuple[Operand, ...]]] = []  # Step i sets temporary i.
        self._done: dict[Expression, Operand] = {}
        self._one = Expression("Const", (), tf.TensorShape([]), lambda: tf.constant(1.0), 1.0)
        self._row_ops: dict[tuple[str, Expression], Expression] = {}

    def program(self, results: Sequence[Expression]) -> UpdateProgram:
        own = [Operand(_STATE, i) for i in range(len(results))]
        outputs = [self._lower(node) for node in results]
        by_rows = self._may_skip_rows() and list(map(self._without_rows, outputs)) == own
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
        if not self._computes and is_whole:
            return self._input(_DENSE, node)
        if self._computes and self._is_own_gradient(node):
            self._indices = node.inputs[1]
            factor, rows = self._factors(node.inputs[0])
            spread = self._input(_ROWS, rows)
            return spread if factor is None else self._emit("Mul", self._lower(factor), spread)
        if not (is_whole or (is_one and self._computes)):
            raise NotFusableError(f"it assigns a tensor of shape {node.shape}")
        if node.kind == "Fill" and is_whole:
            return self._lower(node.inputs[1])
        if is_whole and self._is_elementwise(node):
            if node.kind == "Pow" and (simpler := _POWERS.get(value_of(node.inputs[1]))):
                return self._emit(simpler, self._lower(node.inputs[0]))
            if node.kind == "SelectV2":
                condition = self._input(_SCALAR, node.inputs[0])
                return self._emit("SelectV2", condition, *map(self._lower, node.inputs[1:]))
            return self._emit(node.kind, *map(self._lower, node.inputs))
        is_gradient = is_whole and node.kind == "Given" and node.shape.rank != 0
        return self._input(_SCALAR if is_one and not is_gradient else _DENSE, node)

    def _is_own_gradient(self, node: Expression) -> bool:
        """Whether it makes dense the one sparse gradient that a program can have."""
        fits = is_scattered(node) and node.shape.is_compatible_with(self._shape)
        return fits and self._has_rows(node.inputs[0]) and self._indices in (None, node.inputs[1])

    def _has_rows(self, node: Expression) -> bool:
        return bool(node.shape.rank and node.shape[0] is None and node.shape[1:] == self._shape[1:])

    def _is_elementwise(self, node: Expression) -> bool:
        """Whether an instruction can compute it. For a weight of one number, most need none."""
        counts = [x.shape.num_elements() for x in node.inputs]
        if node.kind not in _CODES or (node.kind == "SelectV2" and counts[0] != 1):
            return False
        if not all(
            x.shape == self._shape or n == 1 for x, n in zip(node.inputs, counts, strict=True)
        ):
            return False
        return bool(self._shape.rank or node.leaves.intersection(self._inputs[_STATE]))

    def _input(self, kind: int, node: Expression) -> Operand:
        if node not in self._inputs[kind]:
            self._inputs[kind].append(node)
        return Operand(kind, self._inputs[kind].index(node))

    def _emit(self, code: str, *inputs: Operand) -> Operand:
        self._steps.append((code, inputs))
        return Operand(_TEMPORARY, len(self._steps) - 1)

    def _factors(self, rows: Expression) -> tuple[Expression | None, Expression]:
        """Splits sparse rows into a dense factor, which duplicates share, and what is summed.

        So each duplicate is still squared or clipped by itself, as the rule has it.
        """
        kind, inputs = rows.kind, rows.inputs
        if kind == "Mul" and self._as_dense(inputs[0]):
            inputs = inputs[::-1]
        is_scaled = kind in ("Mul", "RealDiv") and self._has_rows(inputs[0])
        if is_scaled and (other := self._as_dense(inputs[1])):
            factor, rest = self._factors(inputs[0])
            if factor is None and kind == "RealDiv":
                factor = self._one
            return other if factor is None else combine(kind, factor, other), rest
        if kind in ("Neg", "Square", "Abs"):
            factor, rest = self._factors(inputs[0])
            if kind == "Neg":
                return combine(kind, factor or self._one), rest
            rest = self._row_ops.setdefault((kind, rest), combine(kind, rest))
            return factor and combine(kind, factor), rest
        return None, rows

    def _as_dense(self, node: Expression) -> Expression | None:
        """Returns the node for the whole table, given a scalar or rows gathered at the indices."""
        if node.kind == "GatherV2" and node.inputs[1] is self._indices and self._divides_safely:
            is_table = node.inputs[0].shape == self._shape and value_of(node.inputs[2]) == 0
            return node.inputs[0] if is_table else None
        return node if node.shape.num_elements() == 1 else None

    def _may_skip_rows(self) -> bool:
        """A product with 0 is 0 only if the other factor is finite."""
        divides = any(
            code == "Pow" or (code == "RealDiv" and inputs[1].kind != _SCALAR)
            for code, inputs in self._steps
        )
        is_finite = not self._inputs[_DENSE] and (self._divides_safely or not divides)
        return bool(self._inputs[_ROWS]) and is_finite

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
            if is_zero and self._keeps_zero(code, inputs[-1]):
                values.append(None)
            elif code in ("AddV2", "Sub") and given[1] is None:
                values.append(given[0])
            else:
                values.append(Operand(_TEMPORARY, i))
        return values[-1]

    def _keeps_zero(self, code: str, last: Operand) -> bool:
        if code in ("Maximum", "Minimum") and last.kind == _SCALAR:  # As in clipping by value.
            bound = value_of(self._inputs[_SCALAR][last.number])
            return bound is not None and (bound <= 0 if code == "Maximum" else bound >= 0)
        return code in ("Mul", "RealDiv", "Neg", "Abs", "Sign", "Square", "Sqrt")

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
