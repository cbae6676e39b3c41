"""A step that is traced only to be examined. It makes no round, and is never run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.compiler.graphs.chance import Draw
from tf_crossdev.compiler.graphs.comparing import Claim, Kind
from tf_crossdev.keras.step.state import Step
from tf_crossdev.strategy.tracing_replica import Understudy


class Rehearsal(Step):
    is_rehearsal = True
    replica: Understudy

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.claims: list[Claim] = []
        self.draws: list[Draw] = []
        self.faults: list[str] = []
        self.averaged: set[int] = set()  # The ids of all variables that were statistics.
        self.meets_in_model = self.meets_early = self._is_late = False

    def expect_sum(self, what: str, value: Any, weight: Any) -> None:
        if tf.compat.v1.get_default_graph() is self.graph and isinstance(value, tf.Tensor):
            value = scaled(tf.cast(value, tf.float32) if value.dtype.is_integer else value, weight)
            value = tf.reduce_sum(value) if self.has_rows(value) else value
            self.claims.append(Claim(what, value, Kind.SUM))

    def expect_rows(self, what: str, value: Any, *, exactly: bool = False) -> None:
        if tf.compat.v1.get_default_graph() is self.graph:
            own = [x for x in tf.nest.flatten(value) if rows.has_rows(x) and self._is_traced(x)]
            self.claims += [Claim(what, x, Kind.ROWS if exactly else Kind.ON_THE_WAY) for x in own]

    def _is_traced(self, value: Any) -> bool:
        parts = tf.nest.flatten(value, expand_composites=True)
        return all(tf.is_symbolic_tensor(x) and x.graph is self.graph for x in parts)

    def expect(self, holds: Callable[[], bool], otherwise: str) -> None:
        if not holds():
            self.faults.append(otherwise)

    def note_draw(self, draw: Draw) -> None:
        self.draws.append(draw)

    def with_riders(self, add_up: Any, values: list[Any]) -> list[Any]:
        self.averaged.update(self.statistics)
        return super().with_riders(add_up, values)

    def catch_up(self) -> None:
        self._is_late |= bool(self.riders)  # The metrics' round is the last.
        super().catch_up()

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        self.meets_in_model |= self.in_model
        self.meets_early |= not self._is_late
        yield
