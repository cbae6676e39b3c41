"""Finds `strategy.per_worker` among the arguments of a loop of Keras 3 or `tf_keras`."""

import inspect
from typing import Any, NamedTuple

from tf_crossdev.data.per_worker import PerWorker

_PARTS = ("x", "y", "sample_weight")


class Unwrapped(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    per_worker: tuple[bool, bool]  # Whether the data is, and whether that of validation is.


def strategy_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the strategy whose `per_worker` has made one of the arguments, or None."""
    given = [*args, *kwargs.values()]
    given += [x for one in given if isinstance(one, tuple) for x in one[:3]]
    return next((x.strategy for x in given if isinstance(x, PerWorker)), None)


def unwrap(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Unwrapped:
    """`method` is Keras's own, unbound. A marked tuple is x, y and the sample weights."""
    if strategy_of(args, kwargs) is None:
        return Unwrapped(args, kwargs, (False, False))
    signature = inspect.signature(method)
    given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
    names = [name for name in _PARTS if name in signature.parameters]
    parts, is_own = _plain([given.get(name) for name in names])
    given |= {name: x for name, x in zip(names, parts, strict=False) if x is not None}
    validation = given.get("validation_data")
    if validation is None:  # Then `validation_split` takes a part of the data.
        return Unwrapped((), given, (is_own, is_own))
    is_several = isinstance(validation, tuple | list)
    parts, validates_own = _plain(list(validation) if is_several else [validation])
    given["validation_data"] = tuple(parts) if is_several or len(parts) > 1 else parts[0]
    return Unwrapped((), given, (is_own, validates_own))


def _plain(parts: list[Any]) -> tuple[list[Any], bool]:
    """Returns x, y and the sample weights without their marks, and whether they had any."""
    x, *rest = (part.data if isinstance(part, PerWorker) else part for part in parts)
    is_own = any(isinstance(part, PerWorker) for part in parts)
    if isinstance(parts[0], PerWorker) and isinstance(x, tuple) and (not rest or rest[0] is None):
        return [*x, *rest[len(x) - 1 :]], True
    return [x, *rest], is_own
