"""Keeps the chief's callbacks ready on the other workers, so that the next chief can take over."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras

from tf_crossdev._util.files import staging
from tf_crossdev.keras.compat import is_built_in
from tf_crossdev.keras.loop.backup.csv_logs import CsvLogs
from tf_crossdev.strategy.chief_only_callback import ChiefOnlyCallback
from tf_crossdev.strategy.extended import Extended

_WRITING_HOOKS = ("on_epoch_end", "on_test_end", "on_train_end")


def by_key(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Gives callbacks keys that are the same on workers whose lists differ."""
    counts, found = collections.Counter[str](), {}
    for callback in callbacks:
        name = type(callback.callback if isinstance(callback, Standby) else callback).__name__
        counts[name] += 1
        found[f"{name} {counts[name]}"] = callback
    return found


class Standby(ChiefOnlyCallback):
    """Runs a callback that writes, or else notes the calls that the chief may not live to make."""

    def __init__(self, callback: Any, extended: Extended, *, is_active: bool) -> None:
        super().__init__(callback, extended)
        self._is_active, self._csv_log = is_active, CsvLogs([callback])
        self._calls: list[tuple[str, Any, Any]] = []
        self.chiefs_state: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("on_", "set_")):
            return getattr(self.callback, name)
        if self._is_active:
            if name in _WRITING_HOOKS:
                staging.require_leave_to_write()
            is_plain = is_built_in(self.callback)
            return getattr(self.callback, name) if is_plain else super().__getattr__(name)

        def note(*args: Any, **kwargs: Any) -> None:
            """Later callbacks may add to the logs."""
            named = {key: _copied(value) for key, value in kwargs.items()}
            self._calls.append((name, list(map(_copied, args)), named))

        return note

    def state(self) -> dict[str, Any]:
        """Returns what the next chief needs to go on from here."""
        if not self._is_active:
            return self.chiefs_state
        is_saver = isinstance(self.callback, keras.callbacks.ModelCheckpoint)
        return {
            "csv": self._csv_log.snapshot(),
            **({"best": self.callback.best} if is_saver else {}),
        }

    def note_chief_has_come(self) -> None:
        """Forgets the calls that the chief has now made too, but for what they have left open."""
        still_open: dict[str, Any] = {}
        for call in self._calls:
            if call[0].endswith("end"):
                still_open.pop(call[0].removesuffix("end") + "begin", None)
            else:
                still_open[call[0]] = call
        self._calls = list(still_open.values())

    def take_over(self, ending: contextlib.ExitStack) -> None:
        if self._is_active:
            return
        self._is_active, state = True, self.chiefs_state
        if lines := state.get("csv"):
            ending.enter_context(self._csv_log.appending())
        epoch = next((args[0] for name, args, _ in self._calls if name == "on_epoch_begin"), 0)
        for name, args, kwargs in self._calls:
            getattr(self, name)(*args, **kwargs)
            if name == "on_train_begin" and lines:
                self._csv_log.roll_back(lines, epoch)
            if name == "on_train_begin" and "best" in state:
                self.callback.best = state["best"]


def _copied(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value


class Succession:
    """All the callbacks of one list that stand by."""

    def __init__(self, callbacks: Iterable[Any], extended: Extended) -> None:
        self._standbys = by_key(x for x in callbacks if isinstance(x, Standby))
        self._extended = extended

    def take_over(self, ending: contextlib.ExitStack, first: Callable[[], None]) -> None:
        """Starts them, if this worker has become the chief."""
        if self._standbys and self._extended.process_group.is_chief:
            first()
            for standby in self._standbys.values():
                standby.take_over(ending)

    def state(self) -> dict[str, Any]:
        return {key: standby.state() for key, standby in self._standbys.items()}

    def note_chief_has_come(self, state: dict[str, Any] | None) -> None:
        for key, standby in self._standbys.items():
            standby.note_chief_has_come()
            if state is not None:
                standby.chiefs_state = state.get(key, {})
