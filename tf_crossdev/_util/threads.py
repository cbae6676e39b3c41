"""Runs a function outside of everything that TensorFlow and Keras keep for each thread."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def outside_of_scopes(function: Callable[[], _T]) -> _T:
    """Calls `function` in a new thread, which is in no graph, tape or strategy's scope."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
