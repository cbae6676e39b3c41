"""Writes docs/api.md from the docstrings."""

import inspect
import operator
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tf_crossdev

SECTIONS = {
    "The strategy": "MultiWorkerStrategy",
    "Starting workers": "launch ray.launch",
    "Sharded tables": "ShardedEmbedding unshard",
    "Cross-device ops": """ReductionToOneDevice AllReduce HierarchicalAllReduce choose_the_best
        MultiWorkerAllReduce CollectiveAllReduce""",
    "KVStore": "kvstore.create kvstore.KVStore compression.TwoBit",
    "Testing": "testing.run_workers testing.create_in_process_cluster",
    "Errors": "CrossDevError ClusterConfigError MismatchError WorkerLostError WorkerTimeoutError",
}


def _call(name: str, thing: Any) -> str:
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return name
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    bare = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    return name + str(inspect.Signature(bare))


def _text(thing: Any) -> str:
    """Turns the sections of a docstring, such as "Args:", into lists."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"\n    +", " ", text)
    text = re.sub(r"^(\w+):$", r"\1:\n", text, flags=re.M)
    return re.sub(r"^  (\w+):", r"- `\1`:", text, flags=re.M)


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_public = not name.startswith("_") and (callable(member) or isinstance(member, property))
        is_framework = any(
            name in vars(base) and not base.__module__.startswith("tf_crossdev")
            for base in kind.__mro__
        )
        if is_public and not (is_framework and kind is tf_crossdev.ShardedEmbedding):
            yield f"- **`{_call(name, member)}`** {' '.join(_text(member).split())}".strip()


def page() -> str:
    parts = ["# API reference", "`make docs` writes this page from the docstrings."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            thing = operator.attrgetter(name)(tf_crossdev)
            parts += [f"### `{name}`", f"`tf_crossdev.{_call(name, thing)}`", _text(thing)]
            parts += _members(thing) if inspect.isclass(thing) else ()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    # Ray is an extra, and only a docstring is needed of what uses it.
    ray = dict.fromkeys(["ray", "ray.util.scheduling_strategies"], mock.Mock())
    sys.modules.update(ray)
    Path(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("api.md")).write_text(page())
