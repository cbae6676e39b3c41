"""Decides whether two runs of a step, from the same state, differ by more than rounding."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Summing in another order moves a step's change by 1e-6 to 1e-2 of it; a fault, by 0.1 or more.
_CHANGE_TOLERANCE, _LOSS_TOLERANCE = 0.05, 1e-3
_FACTOR_FOR_16_BITS = 5  # Multiplies the first tolerance, and its square the second.
# Some variables change by nothing but rounding. So a change counts as at least this fraction of
# the mean change of its kind, and as at least this many units in the last place (ULPs).
_MIN_FRACTION_OF_MEAN, _MIN_ULPS = 0.02, 200
# An optimizer that divides by its state turns a gradient of pure rounding into a full step. So
# weights that have optimizer state are compared all together, with this tolerance.
_ALL_WEIGHTS_TOLERANCE = 0.3


class VariableChange(NamedTuple):
    """How a variable has changed in one step. `expected`, `error` and `ulp` are sums of squares."""

    name: str
    kind: str  # Variables of one kind have one scale: the weights, or the optimizer's nth slots.
    has_slots: bool  # If so, the slots show whether its gradient was right.
    size: int
    expected: float  # The change in a single process.
    error: float
    ulp: float
    largest: float  # The largest difference in an element.


def change_of(
    name: str, kind: str, has_slots: bool, before: Any, alone: Any, ours: Any
) -> VariableChange:
    epsilon = np.finfo(alone.dtype).eps if alone.dtype.kind == "f" else 0.0
    before, alone, ours = (np.asarray(x, np.float64) for x in (before, alone, ours))
    is_same = (alone == ours) | (np.isnan(alone) & np.isnan(ours))
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.where(is_same, 0, np.abs(alone - ours)), nan=np.inf, posinf=np.inf)
        sizes = _sum_of_squares(alone - before), float(np.sum(error**2))
    ulp, largest = _sum_of_squares(alone) * epsilon**2, float(error.max(initial=0))
    return VariableChange(name, kind, has_slots, alone.size, *sizes, ulp, largest)


def _sum_of_squares(array: np.ndarray) -> float:
    return float(np.sum(np.square(array), where=np.isfinite(array)))


def first_fault(changes: Sequence[VariableChange], has_16_bits: bool) -> VariableChange | None:
    """Returns the first variable that differs by more than rounding explains."""
    allowed = _CHANGE_TOLERANCE * (_FACTOR_FOR_16_BITS if has_16_bits else 1)
    by_kind = collections.defaultdict(list)
    for change in changes:
        by_kind[change.kind].append(change)
    mean = {kind: _sum(x, "expected") / max(1, _sum(x, "size")) for kind, x in by_kind.items()}

    def scale(change: VariableChange) -> float:
        least = _MIN_FRACTION_OF_MEAN**2 * mean[change.kind] * change.size
        return change.expected + least + _MIN_ULPS**2 * change.ulp

    for change in changes:
        if not change.has_slots and change.error > allowed**2 * scale(change):
            return change
    with_slots = [change for change in changes if change.has_slots]
    if _sum(with_slots, "error") > _ALL_WEIGHTS_TOLERANCE**2 * sum(map(scale, with_slots)):
        return max(with_slots, key=lambda change: change.error)
    return None


def losses_differ(alone: float, ours: float, has_16_bits: bool) -> bool:
    allowed = _LOSS_TOLERANCE * (_FACTOR_FOR_16_BITS**2 if has_16_bits else 1)
    return not np.isclose(ours, alone, allowed, 1e-6, equal_nan=True)


def _sum(changes: Iterable[VariableChange], field: str) -> float:
    return float(sum(getattr(change, field) for change in changes))
