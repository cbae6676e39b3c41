"""Records each step inside one of the two runs, and compares it with the single-process run."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.cli.verify import tolerances
from tf_crossdev.cluster import Cluster
from tf_crossdev.comm import any_tensor
from tf_crossdev.compiler.report import Explanation
from tf_crossdev.strategy.consistency import NamedVariable
from tf_crossdev.strategy.variables import copies_of


class Recorder:
    """A single process stores its variables after each step. Workers compare and load them.

    So every step is compared from the same state, and rounding errors cannot add up.
    """

    def __init__(self, folder: Path, cluster: Cluster, steps: int) -> None:
        self._folder, self._cluster, self._max_steps = folder, cluster, steps
        self.strategy: Any = None
        self.has_16_bits = False  # Some layer computes in 16 bits.
        self.has_own_data = False  # The script has called `per_worker`.
        self.notices: list[str] = []
        self.explanation: Explanation | None = None  # Of the first compiled step.
        self._initial: dict[int, np.ndarray] = {}  # By id(variable), until the first step is done.
        self._started, self._elapsed = 0.0, 0.0
        self._seconds: list[float] = []  # Of a step, for each call of `step`.
        self._report: dict[str, Any] = {"steps": 0, "largest": None, "difference": None}

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def stop_clock(self) -> None:
        self._elapsed = time.perf_counter() - self._started

    def begin(self, watched: Callable[[], list[NamedVariable]]) -> None:
        """Records the variables if no step has been taken yet. The first step may create more."""
        if not self._seconds:
            self._initial = {id(variable): _value(variable) for _, variable in watched()}

    def step(self, watched: list[NamedVariable], losses: dict[str, float], count: int = 1) -> None:
        """Records the state after `count` more steps. After the last one it ends the process."""
        self._seconds.append(self._elapsed / count)
        self._report["steps"] += count
        comm, index = self.strategy.extended.comm, len(self._seconds)
        # A loss that differs between the workers is a worker's own, and cannot be compared.
        by_worker = any_tensor.share(comm, losses, "the losses that verify compares")
        losses = {
            key: x
            for key, x in losses.items()
            if all(theirs.get(key) == x or x != x for theirs in by_worker)
        }
        if self._cluster.size == 1:
            self._store(index, watched, losses)
        elif self._file(index).exists():
            with np.load(self._file(index - 1)) as before, np.load(self._file(index)) as alone:
                self._compare(watched, losses, before, alone)
        else:
            self._record_difference("the number of steps", "length")
        self._initial = {}
        is_done = self._report["difference"] is not None or self._report["steps"] >= self._max_steps
        if comm.count([is_done], "the end of a step under verify")[0]:
            self.finish()
        self.start_clock()

    def _file(self, index: int) -> Path:
        return self._folder / f"step {index}.npz"

    def _store(self, index: int, watched: list[NamedVariable], losses: dict[str, float]) -> None:
        values = {id(variable): _value(variable) for _, variable in watched}
        if index == 1:
            np.savez(self._file(0), *(self._initial.get(key, 0 * x) for key, x in values.items()))
        np.savez(self._file(index), *values.values(), losses=json.dumps(losses))

    def _compare(
        self, watched: list[NamedVariable], losses: dict[str, float], before: Any, alone: Any
    ) -> None:
        if len(alone) != len(watched) + 1:
            return self._record_difference("the number of variables", "model")
        owners, changes = [vars(variable).get("slot_of") for _, variable in watched], []
        for i, (name, variable) in enumerate(watched):
            wanted, own = alone[f"arr_{i}"], _value(variable)
            start = before.get(f"arr_{i}", 0 * wanted)
            if wanted.shape != own.shape or start.shape != own.shape:
                return self._record_difference(name, "model")
            if not np.allclose(self._initial.get(id(variable), start), start, 1e-4, 1e-6, True):
                self._record_difference(name, "start")
            kind = f"slot {owners[:i].count(owners[i])}" if owners[i] else str(variable.trainable)
            has_slots = _tf.key_of(variable) in owners
            changes.append(tolerances.change_of(name, kind, has_slots, start, wanted, own))
            variable.assign(tf.cast(wanted, variable.dtype) if wanted.dtype.kind == "f" else wanted)
        expected = json.loads(str(alone["losses"]))
        self._check(changes, {k: (expected[k], x) for k, x in losses.items() if k in expected})

    def _check(
        self, changes: list[tolerances.VariableChange], losses: dict[str, tuple[float, float]]
    ) -> None:
        sizes = {change.name: change.largest for change in changes}
        sizes |= {key: abs(alone - ours) for key, (alone, ours) in losses.items()}
        for name, size in sizes.items():
            if not (largest := self._report["largest"]) or size > largest["difference"]:
                self._report["largest"] = self._entry(name, size)
        if fault := tolerances.first_fault(changes, self.has_16_bits):
            self._record_difference(fault.name, "step", fault.largest)
        for key, pair in losses.items():
            if tolerances.losses_differ(*pair, self.has_16_bits):
                self._record_difference(key, "step", sizes[key])

    def _entry(self, name: str, size: float | None) -> dict[str, Any]:
        size = size if size is None else float(np.nan_to_num(size))
        return {"step": self._report["steps"], "variable": name, "difference": size}

    def _record_difference(self, name: str, kind: str, size: float | None = None) -> None:
        if self._report["difference"] is None:
            self._report["difference"] = self._entry(name, size) | {"kind": kind}

    def write_report(self, error: str | None = None, *, is_mismatch: bool = False) -> None:
        if self._cluster.rank == 0:
            timed = self._seconds[1:]  # The first step includes tracing.
            report = self._report | {
                "seconds_a_step": statistics.median(timed) if timed else None,
                "notices": self.notices,
                "divided": self.explanation and self.explanation.divided,
                "explanation": self.explanation and str(self.explanation),
                "error": error,
                "is_mismatch": is_mismatch,
                "has_own_data": self.has_own_data,
                "has_strategy": self.strategy is not None,
            }
            (self._folder / f"{self._cluster.size}.json").write_text(json.dumps(report))

    def finish(self) -> None:
        """Ends the process at once, so that not even a `finally` of the script saves the model."""
        self.write_report()
        self.strategy.barrier()
        self.strategy.close()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _value(variable: Any) -> np.ndarray:
    value = np.asarray(copies_of(variable)[0].numpy())
    return value.astype(np.float32) if value.dtype.kind == "V" else value  # bfloat16
