"""Checks the JSON that other processes send, before anything is done with it.

A schema is a function that returns whether a value has the right form.
"""

import ipaddress
import re
from collections.abc import Callable
from typing import Any

Schema = Callable[[Any], bool]


def require(value: Any, schema: Schema, what: str) -> Any:
    """Returns the value, or raises ValueError."""
    if not schema(value):
        raise ValueError(f"{what} is malformed")
    return value


def instance_of(kind: type) -> Schema:
    return lambda value: isinstance(value, kind)


def matching(pattern: str) -> Schema:
    compiled = re.compile(pattern, re.ASCII)
    return lambda value: isinstance(value, str) and bool(compiled.fullmatch(value))


def integer(least: int = 0, most: int = 2**63 - 1) -> Schema:
    return lambda value: type(value) is int and least <= value <= most


def ip_address(value: Any) -> bool:
    try:
        return _like_an_address(value) and bool(ipaddress.ip_address(value))
    except ValueError:
        return False


def optional(schema: Schema) -> Schema:
    return lambda value: value is None or schema(value)


def one_of(*schemas: Schema) -> Schema:
    return lambda value: any(schema(value) for schema in schemas)


def list_of(item: Schema) -> Schema:
    return lambda value: isinstance(value, list) and all(map(item, value))


def tuple_of(*items: Schema) -> Schema:
    return lambda value: (
        isinstance(value, list)
        and len(value) == len(items)
        and all(schema(x) for schema, x in zip(items, value, strict=True))
    )


def dict_of(item: Schema) -> Schema:
    return lambda value: isinstance(value, dict) and all(map(item, value.values()))


def record(**fields: Schema) -> Schema:
    """Returns the schema of an object with exactly these fields."""
    return lambda value: (
        isinstance(value, dict)
        and value.keys() == fields.keys()
        and all(schema(value[name]) for name, schema in fields.items())
    )


anything, boolean, text = instance_of(object), instance_of(bool), instance_of(str)
port = integer(1, 65535)
_like_an_address = matching(r"[\w:.%-]{1,80}")
