"""Sets a context variable, or an object's attributes, for a while."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Overrides attributes or methods of one object, without calling its `__setattr__`."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class Attributes:
    """Remembers an object's attributes, and what the lists and dicts among them hold."""

    def __init__(self, owner: Any) -> None:
        self._own = vars(owner)
        containers = [self._own, *(x for x in self._own.values() if isinstance(x, list | dict))]
        self._before = [(x, _keys(x), _values(x)) for x in containers]

    def items(self) -> list[Any]:
        """Returns the attributes as they are now, and the items of those."""
        return [y for x in self._own.values() for y in _values(x)]

    def restore(self) -> None:
        for container, keys, values in self._before:
            if list(map(id, _values(container))) == list(map(id, values)):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(dict(zip(keys, values, strict=True)))
            else:
                container.extend(values)


def _keys(container: Any) -> list[Any]:
    return list(container) if isinstance(container, dict) else []


def _values(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return list(thing.values())
    return list(thing) if isinstance(thing, list | tuple) else [thing]
