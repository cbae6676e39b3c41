"""A callback, of either Keras, that only the chief runs."""

from typing import Any

from tf_crossdev.strategy.extended import Extended


class LoneCallback:
    """Runs it inside `alone()`, so it may predict, evaluate or read metrics without a round."""

    def __init__(self, callback: Any, extended: Extended) -> None:
        self.callback, self._extended = callback, extended

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.callback, name)
        return self._extended.alone()(found) if name.startswith(("on_", "set_")) else found
