"""Tells rounding from a fault, for one step that both runs have begun from the same state."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Sums in another order move a step's change by 1e-6 to 1e-2 of it; a fault, by a tenth or more.
_OF_A_CHANGE, _OF_A_LOSS = 0.05, 1e-3
_IN_16_BITS = 5  # The first is then so many times as much, and the second its square times.
# A variable's change counts as at least this part of the usual one. Some are nothing but rounding.
_LEAST_CHANGE = 0.02
_SPACINGS = 200  # And as at least so many of the gaps between its values.
# An optimizer that divides by its state turns a gradient of pure rounding into a full step.
_OF_ALL_WEIGHTS = 0.3


class Change(NamedTuple):
    """Of one variable in one step. Sizes are sums of squares."""

    name: str
    kind: str  # Changes of one kind have one scale: a weight's, or the nth slot's.
    has_slots: bool  # They then stand for its gradient.
    size: int
    expected: float
    error: float
    spacing: float
    largest: float  # Difference of an element.


def change_of(name: str, kind: str, has_slots: bool, before: Any, alone: Any, ours: Any) -> Change:
    gap = np.finfo(alone.dtype).eps if alone.dtype.kind == "f" else 0.0
    before, alone, ours = (np.asarray(x, np.float64) for x in (before, alone, ours))
    is_same = (alone == ours) | (np.isnan(alone) & np.isnan(ours))
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.where(is_same, 0, np.abs(alone - ours)), nan=np.inf, posinf=np.inf)
        sizes = _square(alone - before), float(np.sum(error**2)), _square(alone) * gap**2
    return Change(name, kind, has_slots, alone.size, *sizes, float(error.max(initial=0)))


def _square(array: np.ndarray) -> float:
    return float(np.sum(np.square(array), where=np.isfinite(array)))


def faulty(changes: Sequence[Change], is_coarse: bool) -> Change | None:
    """The first variable that differs by more than rounding explains."""
    allowed = _OF_A_CHANGE * (_IN_16_BITS if is_coarse else 1)
    by_kind = collections.defaultdict(list)
    for change in changes:
        by_kind[change.kind].append(change)
    usual = {
        kind: _sum(own, "expected") / max(1, _sum(own, "size")) for kind, own in by_kind.items()
    }

    def scale(change: Change) -> float:
        least = _LEAST_CHANGE**2 * usual[change.kind] * change.size
        return change.expected + least + _SPACINGS**2 * change.spacing

    for change in changes:
        if not change.has_slots and change.error > allowed**2 * scale(change):
            return change
    stepped = [change for change in changes if change.has_slots]
    if _sum(stepped, "error") > _OF_ALL_WEIGHTS**2 * sum(map(scale, stepped)):
        return max(stepped, key=lambda change: change.error)
    return None


def losses_differ(alone: float, ours: float, is_coarse: bool) -> bool:
    allowed = _OF_A_LOSS * (_IN_16_BITS**2 if is_coarse else 1)
    return not np.isclose(ours, alone, allowed, 1e-6, equal_nan=True)


def _sum(changes: Iterable[Change], field: str) -> float:
    return float(sum(getattr(change, field) for change in changes))
