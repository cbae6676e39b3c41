"""Tests whether a traced function computes on the parts of a batch what it does on the whole."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import HALF_DTYPES
from tf_crossdev.compiler.graphs import effects, replay

_FEWEST_ROWS, _MOST_ROWS, _FEATURES = 5, 16, 16


class Kind(enum.Enum):
    SUM = enum.auto()  # The parts add up to the whole.
    ROWS = enum.auto()  # The parts' rows, joined, are the whole's.
    # If the parts together have as many numbers as the whole, they are the same, in some order.
    # If not, the tensor may just have no rows; it is blamed only if another claim is broken.
    ON_THE_WAY = enum.auto()


class Claim(NamedTuple):
    what: str
    value: Any
    kind: Kind


class Run(NamedTuple):
    trace: Any
    arguments: Any
    meetings: dict[tf.Operation, replay.Meeting]
    claims: Sequence[Claim]


def broken_claims(
    batch: Any, share: int, run_on: Callable[[Any, int, int], Run | None]
) -> list[Claim]:
    """Compares about `share` rows of a batch with two unequal parts of them.

    `run_on(part, total, position)` says how to replay a part. The claims come in the order in
    which they were made. What a replay cannot compute counts as kept.
    """
    if not rows.rows_agree(batch):
        return []
    sample = rows.first_rows(batch, min(max(share, _FEWEST_ROWS), _MOST_ROWS), 3)
    total = int(rows.count_rows(sample))
    cuts = [(0, total, 0), (0, total // 3, 0), (total // 3, total, 1)]
    runs = [run_on(rows.slice_rows(sample, *bounds), total, position) for *bounds, position in cuts]
    if None in runs:
        return []
    whole, *parts = filter(None, runs)
    if any([c.what for c in part.claims] != [c.what for c in whole.claims] for part in parts):
        return []
    tensors = tf.nest.flatten([claim.value for claim in whole.claims], expand_composites=True)
    coarse = any(x.dtype in HALF_DTYPES for op in effects.needed_for(tensors) for x in op.outputs)
    (expected,) = _values_of([whole])
    try:
        by_part = _values_of(parts)
    except replay.ClashError:
        return [Claim("the shape of what the replicas combine", None, Kind.ROWS)]
    verdicts = [
        any(x is None for x in (wanted, *given)) or _holds(claim.kind, wanted, given, coarse)
        for claim, wanted, *given in zip(whole.claims, expected, *by_part, strict=True)
    ]
    broken = [claim for claim, holds in zip(whole.claims, verdicts, strict=True) if not holds]
    return broken if False in verdicts else []


def _values_of(runs: Sequence[Run]) -> list[list[Any]]:
    def wanted(claim: Claim) -> replay.Wanted:
        sample = functools.partial(_sample, claim.value)
        return replay.Wanted(claim.value, sample if claim.kind is Kind.ON_THE_WAY else _array)

    return replay.side_by_side(
        [replay.Replay(*run[:3], [*map(wanted, run.claims)]) for run in runs]
    )


def _holds(kind: Kind, whole: np.ndarray, parts: list[np.ndarray], coarse: bool) -> bool | None:
    def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
        if actual.shape != expected.shape or expected.dtype.kind != "f":
            return np.array_equal(actual, expected)
        # Parts may cancel, so the error is measured against the largest number in sight.
        largest = max(np.abs(x).max(initial=0) for x in (whole, *parts))
        error = np.abs(actual - expected).max(initial=0)
        return not error > (3e-2 if coarse else 1e-4) * largest + 1e-7  # NaN proves nothing.

    if kind is Kind.SUM:
        return all(x.shape == whole.shape for x in parts) and is_close(np.sum(parts, 0), whole)
    if kind is Kind.ROWS:
        return all(x.shape[1:] == whole.shape[1:] for x in parts) and is_close(
            np.concatenate(parts), whole
        )
    if sum(x.size for x in parts) == whole.size:
        return is_close(np.sort(np.concatenate(parts)), np.sort(whole))
    return all(is_close(x, whole) for x in parts) or None


def _array(value: Any) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        value = getattr(value, "flat_values", value.values)
    return np.asarray(tf.cast(value, tf.float64) if value.dtype.is_floating else value)


def _sample(traced: Any, value: Any) -> np.ndarray:
    """A few features of each row, flat. Keeping every layer's output would cost memory."""
    has_features = (
        isinstance(traced, tf.Tensor) and (traced.shape.rank or 0) > 1 and traced.shape[-1]
    )
    return _array(value[..., :_FEATURES] if has_features else value).ravel()
