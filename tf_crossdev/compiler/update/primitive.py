"""The fused update in a compiled step, where it chooses how each gradient reaches it."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import owned_rows, primitives
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Choice, Layout, Split
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.compiler.update import shared_variables
from tf_crossdev.compiler.update.fused import FusedUpdate, Task

# Any other op, such as a gather, may make TensorFlow copy a shared variable in every step.
_WHOLE_USES = ("ReadVariableOp", "Assign", "VariableShape")


def add(update: FusedUpdate, state: Sequence[Any], *, is_one_host: bool) -> None:
    """Adds an update to the trace. `state` are all variables that must wait for it.

    Only where the job `is_one_host` can the update's own collective sum the gradients.
    """
    operands = [x for task in update.tasks for x in (*task.dense, *_sparse_operands(task))]
    with tf.name_scope(owned_rows.SCOPE):
        primitives.call(_Update(update, state, is_one_host), [update.scalars, *operands])
    update.assign_the_rest()


def _sparse_operands(task: Task) -> list[Any]:
    return [] if task.indices is None else [task.indices, *task.rows]


class _Update(Primitive):
    def __init__(self, update: FusedUpdate, state: Sequence[Any], is_one_host: bool) -> None:
        self._update, self._is_one_host = update, is_one_host
        self.writes = [variable.handle for variable in state]

    def _by_task(self, items: Sequence[Any]) -> Iterator[tuple[Task, list[Any], list[Any]]]:
        """Takes an item for each input. Yields each task with its dense and its sparse ones."""
        rest = iter(items[1:])
        for task in self._update.tasks:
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
            for weight in (task.state[0].values[0] for task in self._update.tasks)
        ]

    def choose(self, node: Node) -> Choice:
        self.collectives = 1  # It must be scheduled as one. `emit` knows whether it is.
        layouts: list[Layout] = [REPLICATED]
        tasks = zip(self._by_task(node.inputs), self._shared_weights(node), strict=True)
        for (task, dense, sparse), is_shared in tasks:
            layouts += [self._dense_layout(node, task, dense, is_shared)] * len(dense)
            layouts += [REPLICATED] * len(sparse)
        return Choice(layouts, [])

    def _dense_layout(self, node: Node, task: Task, dense: list[Value], is_shared: bool) -> Layout:
        if not self._is_one_host:
            return REPLICATED
        weight = task.state[0]
        if len(dense) == 1 and owned_rows.is_summed_by(dense[0], node):
            return PARTIAL_SUM if weight.dtype == tf.float32 else REPLICATED
        split = Split(0, weight.shape[0]) if is_shared else None
        return split if split and any(x.layout == split for x in dense) else REPLICATED

    def sends(self, layout: Layout) -> bool:
        return layout == PARTIAL_SUM

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        ((node, inputs),), host, tasks = calls, group.comm.host, []
        given = self._by_task(list(zip((x for (x,) in inputs), node.choice.inputs, strict=True)))
        assert group.carry is not None and group.share_of is not None
        for (task, dense, sparse), is_shared in zip(given, self._shared_weights(node), strict=True):
            layout = dense[0][1] if dense else REPLICATED
            indices, *rows = [x for x, _ in sparse] or [None]
            own = tf.stack(group.share_of(layout)[:2]) if isinstance(layout, Split) else None
            task = task._replace(dense=[x for x, _ in dense], indices=indices, rows=rows)
            sums, is_shared = layout == PARTIAL_SUM, is_shared and host is not None
            tasks.append(task._replace(shares_weight=is_shared, sums=sums, own_rows=own))
        self.collectives = int(host is not None)
        if self._is_one_host:
            group.carry(lambda others: self._update.run(host, inputs[0][0], tasks, others))
        else:
            self._update.run(host, inputs[0][0], tasks)
        return [[]]
