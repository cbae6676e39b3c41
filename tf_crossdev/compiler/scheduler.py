"""Orders a graph's ops around its collectives, so that independent collectives merge into one.

Everything that can run does so. Only then comes a collective, for all that waits for its kind.
The order follows from the graph alone, so it is the same on all workers.

A write that no collective depends on is held back until the end. So a step in which a collective
fails has usually changed nothing.
"""

import enum
import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tf_crossdev.compiler.graph import OUTSIDE, Graph, Node, Value
from tf_crossdev.compiler.layouts import (
    IDENTICAL,
    PARTIAL_SUM,
    REPLICATED,
    Layout,
    Replicated,
)
from tf_crossdev.compiler.planner import needs_collective


class Kind(enum.Enum):
    """In the order in which they go. All-reduces go last, since the update can carry them."""

    BROADCAST = enum.auto()
    ALL_GATHER = enum.auto()
    ALL_REDUCE = enum.auto()


class Transfer(NamedTuple):
    """Makes a value whole."""

    value: Value
    target: Replicated

    @property
    def kind(self) -> Kind:
        if isinstance(self.value.layout, Replicated):
            return Kind.BROADCAST
        return Kind.ALL_REDUCE if self.value.layout == PARTIAL_SUM else Kind.ALL_GATHER


def transfer_for(value: Value, wanted: Layout) -> Transfer | None:
    if not needs_collective(value.layout, wanted):
        return None
    return Transfer(value, IDENTICAL if wanted is IDENTICAL else REPLICATED)


def demands(node: Node) -> Iterator[tuple[Value, Layout]]:
    """Yields what it needs before it starts. A loop converts what it captures only once."""
    yield from zip(node.inputs, node.choice.inputs, strict=True)
    yield from ((value, value.layout) for value in node.free)
    if node.type == "While":
        free = set(node.free)
        inner = (pair for body in node.bodies for x in body.nodes for pair in demands(x))
        yield from (pair for pair in inner if pair[0] in free)


def makes_collectives(node: Node) -> bool:
    if node.primitive is not None:
        return bool(node.primitive.collectives)
    hoisted = set(node.free) if node.type == "While" else ()
    return any(
        makes_collectives(x) or any(v not in hoisted and transfer_for(v, y) for v, y in demands(x))
        for body in node.bodies
        for x in body.nodes
    )


class Schedule:
    def __init__(self, graph: Graph, is_made: Callable[[Transfer], bool]) -> None:
        self._nodes = graph.nodes
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._missing: dict[Node, int] = {}
        self._waiting: dict[Node | Transfer, list[Any]] = {}
        self._ready: list[int] = []  # A heap of positions.
        self.primitives: list[Node] = []  # Those that are ready, and make collectives.
        self.transfers: dict[Kind, list[Transfer]] = {kind: [] for kind in Kind}  # The ready ones.
        self._held: list[Node] = []  # Ready, but held back.
        for node in graph.nodes:
            needed: dict[Any, None] = dict.fromkeys(node.after)
            for value, wanted in demands(node):
                transfer = transfer_for(value, wanted)
                if transfer is not None and not is_made(transfer):
                    self._note(transfer)
                    needed[transfer] = None
                elif value.node in self._positions:
                    needed[value.node] = None
            self._missing[node] = len(needed)
            for one in needed:
                self._waiting.setdefault(one, []).append(node)
        self._urgent = self._before_collectives()
        for node in graph.nodes:
            if not self._missing[node]:
                self._make_ready(node)

    def _before_collectives(self) -> set[Node | Transfer]:
        """Returns the nodes and transfers that some collective depends on."""
        found: set[Node | Transfer] = set()
        communicating = {node for node in self._nodes if makes_collectives(node)}

        def is_needed(one: Node | Transfer) -> bool:
            followers = self._waiting.get(one, ())
            return any(x in found or x in communicating or type(x) is Transfer for x in followers)

        for node in reversed(self._nodes):
            if is_needed(node):
                found.add(node)
        return found | {x for x in self._waiting if type(x) is Transfer and is_needed(x)}

    def _note(self, transfer: Transfer) -> None:
        if transfer not in self._waiting:
            self._waiting[transfer] = []
            if (source := transfer.value.node) is not None and source in self._positions:
                self._waiting.setdefault(source, []).append(transfer)
            else:
                self.transfers[transfer.kind].append(transfer)

    def _make_ready(self, node: Node) -> None:
        if node.writes and node.writes != [OUTSIDE] and node not in self._urgent:
            self._held.append(node)
        else:
            self._release(node)

    def _release(self, node: Node) -> None:
        if node.primitive is not None and node.primitive.collectives:
            self.primitives.append(node)
        else:
            heapq.heappush(self._ready, self._positions[node])

    def release_writes(self) -> bool:
        """Lets held writes go, if no other collective is left. Returns whether it has.

        Those that make collectives go first. An update can carry the last all-reduce.
        """
        communicating = [node for node in self._held if makes_collectives(node)]
        left = [x for transfers in self.transfers.values() for x in transfers]
        can_carry = any(node.primitive and node.primitive.carries for node in communicating)
        if self.primitives or (left and not can_carry):
            return False
        if any(x.kind is not Kind.ALL_REDUCE or x in self._urgent for x in left):
            return False
        released = communicating or self._held
        self._held = [node for node in self._held if node not in released] if communicating else []
        for node in released:
            self._release(node)
        return bool(released)

    def mark_done(self, done: Node | Transfer) -> None:
        for follower in self._waiting.pop(done, ()):
            if isinstance(follower, Transfer):
                self.transfers[follower.kind].append(follower)
                continue
            self._missing[follower] -= 1
            if not self._missing[follower]:
                self._make_ready(follower)

    def take_segment(self) -> list[Node]:
        """Returns all nodes that can run before the next collective, and counts them as done."""
        segment = []
        while self._ready:
            segment.append(self._nodes[heapq.heappop(self._ready)])
            self.mark_done(segment[-1])
        return [node for node in segment if node.type != "Return"]

    def take_transfers(self, kind: Kind) -> list[Transfer]:
        taken, self.transfers[kind] = self.transfers[kind], []
        return taken

    def take_primitives(self) -> list[Node]:
        """Returns the first that is ready, with those that it merges with."""
        first = self.primitives[0].primitive
        same = [x for x in self.primitives if type(x.primitive) is type(first)]
        taken = same if first.merges else same[:1]
        self.primitives = [node for node in self.primitives if node not in taken]
        return taken
