"""The fused update in a compiled step, where it chooses how each gradient reaches it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler import execution_order, owned_rows, primitives
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Graph, Node, Value
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Choice, Layout, Split
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.compiler.update import between_hosts, fused, shared_variables
from tf_crossdev.compiler.update.fused import FusedUpdate, Task
from tf_crossdev.compiler.update.sharded_slots import Slot

# Any other op, such as a gather, may make TensorFlow copy a shared variable in every step.
_WHOLE_USES = ("ReadVariableOp", "Assign", "VariableShape")


class UpdatedState(NamedTuple):
    """The variables of a step's updates."""

    variables: list[Any]  # All weights and slots.
    sharded_slots: list[Slot]  # The step uses only this worker's shards of these.
    sharded_weights: list[Any]  # Theirs.


def add(update: FusedUpdate, state: Sequence[Any]) -> None:
    """Adds an update to the trace. `state` are all variables that must wait for it."""
    operands = [update.scalars]
    for task in update.tasks:
        operands += map(task.shards[0].as_rows, task.dense) if task.shards else task.dense
        operands += _sparse_operands(task)
    primitives.call(_Update(update, [x.handle for x in state]), operands)
    update.assign_the_rest()


def _sparse_operands(task: Task) -> list[Any]:
    return [] if task.indices is None else [task.indices, *task.rows]


def prepare(graph: Graph, comm: Communicator | None, is_one_host: bool) -> UpdatedState:
    """Fits a step's updates to its workers. Only on one host can an update sum the gradients.

    The step then uses the shards of those slots that it does nothing with but update and read.
    Without a `comm` it shards none.
    """
    nodes = [node for node in graph.walk() if isinstance(node.primitive, _Update)]
    tasks = [task for node in nodes for task in node.primitive.update.tasks]
    values = {id(x.captured): x for node in nodes for x in node.writes}
    pairs = [(task, [values[id(slot.handle)] for slot in task.shards]) for task in tasks]
    # Several optimizers may update one weight, and one optimizer may do so several times.
    whole = {id(x.state[0]) for x, own in pairs if not between_hosts.can_shard(x, own, comm)}
    chosen = [(task, own) for task, own in pairs if id(task.state[0]) not in whole]
    weights = {id(task.state[0]): task.state[0] for task, _ in chosen}
    handles = {x: y for task, own in chosen for x, y in zip(task.shards, own, strict=True)}
    for slot, handle in handles.items():
        between_hosts.read_shard_instead(handle, slot)
    for node in nodes:
        traced = node.primitive  # Other compilations of the trace need it as it is.
        node.primitive = _Update(traced.update, traced.writes, is_one_host, weights)
    return UpdatedState([x for task in tasks for x in task.state], [*handles], [*weights.values()])


class _Update(Primitive):
    collectives, merges = 1, True

    def __init__(
        self,
        update: FusedUpdate,
        writes: Sequence[tf.Tensor],
        is_one_host: bool = False,
        sharded: Collection[int] = (),
    ) -> None:
        """`sharded` are the ids of the weights whose slots are."""
        self.update, self.writes, self._is_one_host = update, writes, is_one_host
        self._tasks = [
            task if id(task.state[0]) in sharded else task._replace(shards=())
            for task in update.tasks
        ]
        self.carries, self.is_atomic = is_one_host, not any(task.shards for task in self._tasks)

    def _by_task(self, items: Sequence[Any]) -> Iterator[tuple[Task, list[Any], list[Any]]]:
        """Takes an item for each input. Yields each task with its dense and its sparse ones."""
        rest = iter(items[1:])
        for task in self._tasks:
            yield (
                task,
                [next(rest) for _ in task.dense],
                [next(rest) for _ in _sparse_operands(task)],
            )

    def _shared_weights(self, node: Node) -> list[bool]:
        by_handle = {id(x.captured): x for x in node.writes}
        return [
            shared_variables.is_large(weight)
            and all(x.type.startswith(_WHOLE_USES) for x in by_handle[id(weight.handle)].users)
            for weight in (task.state[0].values[0] for task in self._tasks)
        ]

    def choose(self, node: Node) -> Choice:
        layouts: list[Layout] = [REPLICATED]
        tasks = zip(self._by_task(node.inputs), self._shared_weights(node), strict=True)
        for (task, dense, sparse), is_shared in tasks:
            layouts += [self._dense_layout(node, task, dense, is_shared)] * len(dense)
            layouts += [REPLICATED] * len(sparse)
        return Choice(layouts, [])

    def _dense_layout(self, node: Node, task: Task, dense: list[Value], is_shared: bool) -> Layout:
        if not self._is_one_host:
            return owned_rows.split_of(task.shards[0].rows) if task.shards else REPLICATED
        weight = task.state[0]
        if len(dense) == 1 and dense[0].is_summed_by(node):
            return PARTIAL_SUM if weight.dtype == tf.float32 else REPLICATED
        split = owned_rows.split_of(weight.shape[0]) if is_shared else None
        return split if split and any(x.layout == split for x in dense) else REPLICATED

    def sends(self, layout: Layout) -> bool:
        return layout == PARTIAL_SUM

    def traffic(self, group: Collectives) -> tuple[int, int]:
        rounds = between_hosts.in_rounds(self._tasks)
        size = sum(task.shards[0].bytes for own in rounds for task in own)
        return (group.comm.host is not None) + len(rounds), size

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        host, graph = group.comm.host, tf.compat.v1.get_default_graph()
        tasks = [x for call in calls for x in call.node.primitive._tasks_for(call, group)]
        if host is not None and not group.comm.is_elastic:  # There a step may be compiled alone.
            fused.share_weights(host, tasks)
        if not self._is_one_host:
            with primitives.tracing():  # The slots' guards let it pass.
                between_hosts.run(tasks, group)
            return [[] for _ in calls]
        # Each gradient is staged before the next is computed, which then takes its memory.
        if len(stages := [task.dense for task in tasks if task.even_rows]) > 1:
            execution_order.in_turn(graph, stages, exact_from=0)
        assert group.carry is not None
        group.carry(lambda others: fused.run(host, tasks, others))
        return [[] for _ in calls]

    def _tasks_for(self, call: Call, group: Collectives) -> Iterator[Task]:
        (node, inputs), host = call, group.comm.host
        given = self._by_task(list(zip((x for (x,) in inputs), node.choice.inputs, strict=True)))
        for (task, dense, sparse), is_shared in zip(given, self._shared_weights(node), strict=True):
            layout, operands = dense[0][1] if dense else REPLICATED, [x for x, _ in dense]
            rows: Any = layout.rows if isinstance(layout, Split) and not task.shards else 0
            if rows:
                weight, begin = task.state[0].values[0], group.even_share(rows).begin
                pairs = enumerate(operands)
                operands = [shared_variables.staged(weight, host, i, begin, x) for i, x in pairs]
            indices, *values = [x for x, _ in sparse] or [None]
            yield task._replace(
                scalars=inputs[0][0],
                dense=operands,
                indices=indices,
                rows=values,
                shares_weight=is_shared and host is not None,
                sums=layout == PARTIAL_SUM,
                even_rows=rows,
            )
