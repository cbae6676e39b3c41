"""Runs a script in this process, as `python` would, and as one worker of a job.

python -m tf_crossdev.launcher.unchanged.script (-m module | -- script.py) [args]
"""

import contextlib
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Sequence
from typing import Any

from tf_crossdev.launcher.unchanged import worker


def run(
    command: Sequence[str], *, is_module: bool = False, is_plain: bool = False, **seeds: int
) -> None:
    """`seeds` are the options of `worker.helping`."""
    name, sys.argv = command[0], list(command)
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    sys.excepthook = _without_our_frames
    with (
        contextlib.nullcontext() if is_plain else worker.helping(_code_of(name, is_module), **seeds)
    ):
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")


def _code_of(name: str, is_module: bool) -> types.CodeType | None:
    """Returns None if it cannot be read. Running it then says why."""
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError, AttributeError):
        if not is_module:
            with open(name, "rb") as file:
                return compile(file.read(), name, "exec")
        spec: Any = importlib.util.find_spec(name)
        if spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
        return spec.loader.get_code(spec.name)
    return None


def _without_our_frames(kind: Any, error: BaseException, frames: Any) -> None:
    """Shows a traceback from the script's own first frame."""
    start, is_inside = frames, False
    while start is not None and not (is_inside and start.tb_frame.f_globals is not vars(runpy)):
        is_inside |= start.tb_frame.f_code is run.__code__
        start = start.tb_next
    sys.__excepthook__(kind, error.with_traceback(start or frames), start or frames)


if __name__ == "__main__":
    run(sys.argv[2:], is_module=sys.argv[1] == "-m")
