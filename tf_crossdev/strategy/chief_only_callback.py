"""Wraps a callback, of Keras 3 or `tf_keras`, that only the chief runs."""

from typing import Any

from tf_crossdev.strategy.extended import Extended


class ChiefOnlyCallback:
    """Runs the callback inside `alone()`, so it may predict or read metrics with no collective."""

    def __init__(self, callback: Any, extended: Extended) -> None:
        self.callback, self._extended = callback, extended

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.callback, name)
        return self._extended.alone()(found) if name.startswith(("on_", "set_")) else found
