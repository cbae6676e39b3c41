"""Lets a `PyDataset` that draws random numbers resume from a backup, without reading old epochs."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_crossdev._util.tensors import checksums

RandomStates = dict[str, Any]  # By a random generator's name.
_HOOKS = ("on_epoch_begin", "on_epoch_end")
_GLOBAL = {"random.": random, "numpy.random.": np.random}


class EpochHooks:
    """Records the states of the global random generators, and the dataset's own, at each hook.

    Nothing is being read at those times. A resumed run calls the hooks again in the same states.
    """

    def __init__(self, adapter: Any, dataset: Any) -> None:
        self._adapter, self._dataset = adapter, dataset
        self._calls: list[tuple[str, RandomStates | None]] = []  # None if they have not changed.
        self._recorded: list[tuple[str, RandomStates | None]] = []
        self._start = _checksum(self._states())
        self._latest: RandomStates = {}  # After the latest hook.

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        for name in _HOOKS:
            hook = getattr(self._adapter, name)
            setattr(self._adapter, name, functools.partial(self._call, name, hook))
        try:
            yield
        finally:
            for name in _HOOKS:
                delattr(self._adapter, name)

    def record(self) -> dict[str, Any]:
        return {"start": self._start, "calls": list(self._calls), "now": self._states()}

    def follow(self, record: dict[str, Any]) -> bool:
        """Has the hooks use the recorded states, if the seeds are as then. Returns whether so."""
        self._recorded = record["calls"] if record["start"] == self._start else []
        return bool(self._recorded)

    def replay(self, record: dict[str, Any], *, sets_global: bool) -> None:
        """Calls all the recorded hooks at once, as validation data needs.

        Without `sets_global` the global generators end as they were, for training has drawn since.
        """
        kept = {name: x for name, x in self._states().items() if name in _GLOBAL}
        self._start, self._recorded = record["start"], record["calls"]
        for name, _ in record["calls"]:
            getattr(self._adapter, name)()
        self.set_states(record["now"] | ({} if sets_global else kept))

    def undo_draws(self) -> None:
        """Undoes the random draws since the latest hook, which the recorded run did not make."""
        self.set_states(self._latest)

    def set_states(self, states: RandomStates) -> None:
        for name, generator in self._generators().items():
            if (state := states.get(name)) is None:
                continue
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "set_state"):
                generator.set_state(state)
            else:
                generator.setstate((state[0], tuple(state[1].tolist()), state[2]))

    def _call(self, name: str, hook: Any) -> None:
        for _, states in self._recorded[len(self._calls) :][:1]:
            self.set_states(states or {})
        states = self._states()
        self._calls.append((name, None if _checksum(states) == _checksum(self._latest) else states))
        hook()
        self._latest = self._states()

    def _generators(self) -> dict[str, Any]:
        kinds = np.random.Generator, np.random.RandomState, random.Random
        return _GLOBAL | {
            name: value
            for name, value in vars(self._dataset).items()
            if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
        }

    def _states(self) -> RandomStates:
        return {name: _state_of(generator) for name, generator in self._generators().items()}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    version, words, gaussian = generator.getstate()
    return version, np.array(words, np.uint32), gaussian


def _checksum(states: RandomStates) -> int:
    with np.printoptions(threshold=10_000):
        return checksums.of_bytes(repr(states).encode())
