"""Inside a run: notes each step, compares it with the lone run's, and ends the process."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.cli.verify import judging
from tf_crossdev.comm import any_tensor
from tf_crossdev.strategy.consistency import Named


class Recorder:
    """The lone run stores its variables. The workers take those after each step.

    So every step is compared from one state, and rounding cannot grow into a difference.
    """

    def __init__(self, folder: Path, is_alone: bool, steps: int) -> None:
        self._folder, self._is_alone, self._wanted = folder, is_alone, steps
        self.strategy: Any = None
        self.is_coarse = False  # Some layer computes in 16 bits.
        self.is_chief = True
        self.notices: list[str] = []
        self._starts: dict[int, np.ndarray] = {}
        self._records, self._started, self._elapsed = 0, 0.0, 0.0
        self._seconds: list[float] = []
        self._report: dict[str, Any] = {"steps": 0, "largest": None, "difference": None}

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def stop_clock(self) -> None:
        self._elapsed = time.perf_counter() - self._started

    def begin(self, watched: list[Named]) -> None:
        """Variables as they are before the first step. It may make more."""
        self._starts = {id(variable): _value(variable) for _, variable in watched}
        self.start_clock()

    def step(self, watched: list[Named], losses: dict[str, float], count: int = 1) -> None:
        """After `count` more steps. It does not return after the last."""
        self._seconds.append(self._elapsed / count)
        self._report["steps"] += count
        self._records += 1
        comm = self.strategy.extended.comm
        everyones = any_tensor.share(comm, losses, "losses to verify")
        losses = {
            key: x
            for key, x in losses.items()
            if all(one.get(key) == x or x != x for one in everyones)
        }
        if self._is_alone:
            self._store(watched, losses)
        elif self._file(self._records).exists():
            self._compare(watched, losses)
        else:
            self._differ("the number of steps", "length")
        self._starts = {}
        has_ended = self._report["difference"] is not None or self._report["steps"] >= self._wanted
        if comm.count([has_ended], "whether to go on verifying")[0]:
            self.finish()
        self.start_clock()

    def _file(self, record: int) -> Path:
        return self._folder / f"step {record}.npz"

    def _store(self, watched: list[Named], losses: dict[str, float]) -> None:
        values = [_value(variable) for _, variable in watched]
        if self._records == 1:
            starts = [
                self._starts.get(id(x), 0 * value)
                for (_, x), value in zip(watched, values, strict=True)
            ]
            np.savez(self._file(0), *starts)
        np.savez(self._file(self._records), *values, losses=json.dumps(losses))

    def _compare(self, watched: list[Named], losses: dict[str, float]) -> None:
        owners = [vars(variable).get("slot_of") for _, variable in watched]
        changes = []
        with (
            np.load(self._file(self._records - 1)) as before,
            np.load(self._file(self._records)) as alone,
        ):
            if len(alone) != len(watched) + 1:
                self._differ("the number of variables", "model")
                return
            for i, (name, variable) in enumerate(watched):
                wanted, own = alone[f"arr_{i}"], _value(variable)
                start = before.get(f"arr_{i}", 0 * wanted)
                if wanted.shape != own.shape or start.shape != own.shape:
                    self._differ(name, "model")
                    return
                if not np.allclose(self._starts.get(id(variable), start), start, 1e-4, 1e-6, True):
                    self._differ(name, "start")
                kind = (
                    f"slot {owners[:i].count(owners[i])}" if owners[i] else str(variable.trainable)
                )
                has_slots = _tf.key_of(variable) in owners
                changes.append(judging.change_of(name, kind, has_slots, start, wanted, own))
                variable.assign(
                    tf.cast(wanted, variable.dtype) if wanted.dtype.kind == "f" else wanted
                )
            expected = json.loads(str(alone["losses"]))
        self._judge(
            changes, {key: (expected[key], x) for key, x in losses.items() if key in expected}
        )

    def _judge(self, changes: list[judging.Change], losses: dict[str, tuple[float, float]]) -> None:
        sizes = {change.name: change.largest for change in changes}
        sizes |= {key: abs(alone - ours) for key, (alone, ours) in losses.items()}
        if not sizes:
            return
        name, largest = max(sizes, key=lambda key: sizes[key]), self._report["largest"]
        if largest is None or sizes[name] > largest["difference"]:
            self._report["largest"] = self._entry(name, sizes[name])
        if fault := judging.faulty(changes, self.is_coarse):
            self._differ(fault.name, "step", fault.largest)
        for key, pair in losses.items():
            if judging.losses_differ(*pair, self.is_coarse):
                self._differ(key, "step", sizes[key])

    def _entry(self, name: str, size: float | None) -> dict[str, Any]:
        size = size if size is None else float(np.nan_to_num(size))
        return {"step": self._report["steps"], "variable": name, "difference": size}

    def _differ(self, name: str, kind: str, size: float | None = None) -> None:
        if self._report["difference"] is None:
            self._report["difference"] = self._entry(name, size) | {"kind": kind}

    def write_report(self, error: str | None = None) -> None:
        if self.is_chief:
            timed = self._seconds[1:]  # The first step traces.
            seconds = statistics.median(timed) if timed else None
            more = {
                "seconds_a_step": seconds,
                "notices": self.notices,
                "error": error,
                "has_strategy": self.strategy is not None,
            }
            name = "alone.json" if self._is_alone else "workers.json"
            (self._folder / name).write_text(json.dumps(self._report | more))

    def finish(self) -> None:
        """No more of the script runs, not even a `finally` that would save the model."""
        self.write_report()
        if self.strategy is not None:
            self.strategy.barrier()
            self.strategy.close()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _value(variable: Any) -> np.ndarray:
    value = np.asarray(variable.values[0].numpy())
    return value.astype(np.float32) if value.dtype.kind == "V" else value  # bfloat16
