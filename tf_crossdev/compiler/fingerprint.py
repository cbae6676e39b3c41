"""Checks that all workers have traced the same step, with the same constants."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler import graph as graphs
from tf_crossdev.compiler.graph import Graph, Node, Value
from tf_crossdev.errors import MismatchError

# These hold names or seeds, which may differ between workers whose steps are the same.
_IGNORED = ("container", "message", "seed", "seed2", "shared_name", "token")
_VARIABLE_READERS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "RngReadAndSkip")
_ADVICE = (
    "Make it alike everywhere: sort what comes from a set, seed what is random, call adapt or "
    "load a vocabulary on every worker, and keep the rank out of the step."
)

# A description, and a checksum or, for what may change, a function that gives the current one.
Entry = tuple[str, int | Callable[[], int]]


class Fingerprint:
    def __init__(self, graph: Graph, is_checked: Callable[[Any], bool]) -> None:
        """`is_checked` says if a handle belongs to a variable that is compared by other means."""
        live = graphs.needed(graph, lambda node: node.must_run and not only_reports(node))
        nodes = list(graph.walk())
        self._entries = list(_entries([x for x in nodes if x in live], is_checked))
        self._outline = _checksum([(x.type, len(x.inputs), len(x.outputs)) for x in nodes])

    def compare(self, comm: Communicator, label: str) -> bool:
        """Raises `MismatchError` if the workers would compute different things.

        Returns whether even their ops that only report, such as summaries, are the same.
        """
        entries = [(what, x if isinstance(x, int) else x()) for what, x in self._entries]
        own = [_checksum([number for _, number in entries]), self._outline]
        everyones = any_tensor.share(comm, own, label)
        if all(theirs[0] == own[0] for theirs in everyones):
            return all(theirs == own for theirs in everyones)
        chiefs, *others = any_tensor.share(comm, entries, label)
        for rank, theirs in enumerate(others, 1):
            for (what, number), (_, expected) in zip(theirs, chiefs, strict=False):
                if number != expected:
                    raise different_models(what, rank)
        raise MismatchError(f"The workers' steps have different numbers of ops. {_ADVICE}")


def different_models(what: str, rank: int) -> MismatchError:
    return MismatchError(
        f"The workers have built different models: {what} of worker {rank} is not that of "
        f"worker 0. {_ADVICE}"
    )


def only_reports(node: Node) -> bool:
    return node.type in ("Assert", "PrintV2") or "Summary" in node.type


def _checksum(value: Any) -> int:
    return checksums.of_bytes(json.dumps(value).encode())


def _entries(nodes: list[Node], is_checked: Callable[[Any], bool]) -> Iterator[Entry]:
    """Yields an entry for each op, and for all that it captures."""
    numbers: dict[Value, int] = {}
    for node in nodes:
        user = next((x for value in node.outputs for x in value.users if x.origin), node)
        for value in node.inputs:
            if value.captured is not None and value not in numbers:
                yield from _captured(value, node, is_checked)
            numbers.setdefault(value, len(numbers))
        # A loop's variables and a branch's results may only be there to be reported.
        sources = [] if node.bodies else [numbers[value] for value in node.inputs]
        for value in () if node.bodies else node.outputs:
            numbers[value] = len(numbers)
        attrs = b"".join(
            value.SerializeToString(deterministic=True)
            for name, value in node.attrs.items()
            if name not in _IGNORED and not value.HasField("func")
        )
        what = f"the op {node.type} {node.origin.name!r}" if node.origin else "the step's result"
        if node.type == "Const":
            what = f"the constant of shape {node.op.outputs[0].shape} in {user.origin.name!r}"
        yield what, checksums.of_bytes(f"{node.type}{sources}".encode() + attrs)


def _captured(value: Value, user: Node, is_checked: Any) -> Iterator[Entry]:
    tensor, name = value.captured, user.origin.name if user.origin else "the step's result"
    users = {x.type: x for x in value.users}
    reader = next((users[kind] for kind in _VARIABLE_READERS if kind in users), None)
    if tensor.dtype not in (tf.resource, tf.variant):
        yield f"the constant of shape {tensor.shape} in {name!r}", checksums.of_tensor(tensor)
    elif lookup := users.get("LookupTableFindV2"):
        types = {"Tkeys": lookup.attr("Tin"), "Tvalues": lookup.attr("Tout")}
        export = functools.partial(tf.raw_ops.LookupTableExportV2, table_handle=tensor, **types)
        yield f"the lookup table {name!r}", lambda: checksums.of_table(*export())
    elif reader is not None and not is_checked(tensor):
        dtype, what = (
            reader.outputs[0].dtype,
            f"the variable in {name!r}, which is not distributed,",
        )
        yield (
            what,
            lambda: checksums.of_tensor(tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)),
        )
