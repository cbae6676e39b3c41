"""Applies an optimizer's update in one op, in one pass over gradient, weight and state."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.threads import intra_op_threads
from tf_crossdev.comm.engines.native import op_name
from tf_crossdev.comm.engines.shm import ShmCommunicator
from tf_crossdev.compiler import owned_rows
from tf_crossdev.compiler.update import programs, sharded_slots, shared_variables
from tf_crossdev.compiler.update.expressions import Evaluator, NotFusableError, UpdateRule
from tf_crossdev.compiler.update.sharded_slots import Slot

_LABEL = "the optimizer's update"


class Task(NamedTuple):
    """The update of one weight: what TensorFlow has computed for it, and how it is divided."""

    state: Sequence[Any]  # The weight and its slots.
    program: programs.UpdateProgram
    scalars: tf.Tensor  # The learning rate, and then those of all the tasks of its update.
    places: Sequence[int] = ()  # Of its program's scalars among them.
    dense: Sequence[tf.Tensor] = ()
    indices: tf.Tensor | None = None
    rows: Sequence[tf.Tensor] = ()  # Each has a row for each of `indices`, duplicates included.
    shares_weight: bool = False
    sums: bool = False  # The only one of `dense` is this worker's term of a sum.
    even_rows: int = 0  # If each worker has staged its part of so many rows, and `dense` say where.
    # If the workers of all hosts can divide it, its slots. Once they do, these replace the state's,
    # and `dense` hold only this worker's rows.
    shards: Sequence[Slot] = ()


class FusedUpdate:
    def __init__(
        self,
        rule: UpdateRule,
        state: Sequence[Sequence[Any]],
        rate: tf.Tensor,
        *,
        is_compiled: bool,
        may_be_one_host: bool,
    ) -> None:
        """Adds the ops whose results the update needs. May raise `NotFusableError`, before that.

        Each item of `state` is a weight and its slots. In a step that `is_compiled`, those ops are
        divided with the update: on one host always, and between hosts if the state is sharded.
        """
        changed = [own for own in state if any(id(one) in rule.results for one in own)]
        in_place = [own for own in changed if _can_be_written(own, is_divided=is_compiled)]
        if not in_place:
            raise NotFusableError("its weights are not float32")
        compiled = [programs.program_for(rule, own) for own in in_place]
        scalars = dict.fromkeys(node for one in compiled for node in one.scalars)
        places = {node: i for i, node in enumerate(scalars, 1)}
        pairs = list(zip(in_place, compiled, strict=True))
        shards = sharded_slots.worth_sharding(
            [own[1:] if is_compiled and one.indices is None else [] for own, one in pairs]
        )
        shapes = [own[0].shape for own in shards if own and own[0].has_own_rows]

        def mark(tensor: tf.Tensor) -> tf.Tensor:
            return (
                owned_rows.marked(tensor) if may_be_one_host or tensor.shape in shapes else tensor
            )

        evaluate = Evaluator(mark if is_compiled else None)
        self.scalars = tf.stack(list(map(_as_scalar, [rate, *map(evaluate, scalars)])))
        self.tasks = [
            Task(
                own,
                one,
                self.scalars,
                [places[node] for node in one.scalars],
                list(map(evaluate, one.dense)),
                one.indices and evaluate(one.indices),
                [evaluate(node, divides=False) for node in one.rows],
                shards=slots,
            )
            for (own, one), slots in zip(pairs, shards, strict=True)
        ]
        written = {id(variable) for own in in_place for variable in own}
        self._others = [
            (rule.variables[key], evaluate(node))
            for key, node in rule.results.items()
            if key not in written
        ]

    def assign_the_rest(self) -> None:
        """Follows `run`, for what is left to TensorFlow, such as a count of steps."""
        for variable, value in self._others:
            variable.assign(value, read_value=False)


def share_weights(host: ShmCommunicator, tasks: Sequence[Task]) -> None:
    """Moves those weights into shared memory at once that the first update would move there.

    The gradients then take the place of the workers' own copies, and not one beside them.
    """
    new = [
        task.state[:1]
        for task in tasks
        if task.shares_weight
        and task.indices is None
        and not shared_variables.has_region(task.state[0].values[0], host)
    ]
    if new:
        with tf.init_scope():
            rate = tf.zeros([1])
            run(host, [Task(state, programs.KEEP, rate, shares_weight=True) for state in new])


def run(
    host: ShmCommunicator | None, tasks: Sequence[Task], extras: Sequence[tf.Tensor] = ()
) -> list[tf.Tensor]:
    """Applies updates. With a `host` it is a collective, divided among its workers.

    `extras` are further tensors to all-reduce in the same collective; their sums are returned.
    """
    plan = _Plan(host, len(extras))
    numbers = np.array(plan.of(tasks), np.int64).tobytes()
    texts = "\n".join([_LABEL, *plan.names]), op_name(_LABEL)

    def update(*order: tf.Tensor) -> Any:
        op = _native.load("shm").ops.cross_dev_shm_update
        return op(extras, plan.operands, [*plan.handles, *order], numbers, *texts)

    results = update() if host is None else host.order.run(update)
    return [tf.ensure_shape(results[i], extra.shape) for i, extra in enumerate(extras)]


class _Plan:
    """Collects the op's inputs, and the numbers that `_native/shm/update_kernel.cc` reads."""

    def __init__(self, host: ShmCommunicator | None, extras: int) -> None:
        self._host, self._extras = host, extras
        self.operands: list[tf.Tensor] = []
        self.handles: list[tf.Tensor] = []
        self.names: list[str] = []

    def of(self, tasks: Sequence[Task]) -> list[int]:
        host = self._host
        numbers = [host.group_id if host else 0, intra_op_threads(), self._extras, len(tasks)]
        scalars = {id(task.scalars): task.scalars for task in tasks}
        self._scalars = {key: self._add(tensor) for key, tensor in scalars.items()}
        programs = list(map(self._program, tasks))
        self._views: dict[int, int] = {}
        if host is not None:
            viewed = [x for task in tasks for x in _viewed(task)]
            views = shared_variables.views_of(viewed, host)
            self._views = {id(x): self._add(view) for x, view in zip(viewed, views, strict=True)}
        for task, program in zip(tasks, programs, strict=True):
            weight, *slots = task.state
            numbers += [*self._variable(weight, task.shares_weight), task.sums, task.even_rows]
            numbers += [True, *task.shards[0].own_words] if task.shards else [False]
            numbers.append(len(slots))
            for i, slot in enumerate(slots):
                numbers += self._variable(slot, True, task.shards[i].shard if task.shards else None)
            numbers += program
        return numbers

    def _add(self, tensor: tf.Tensor | None) -> int:
        if tensor is None:
            return -1
        self.operands.append(tensor)
        return self._extras + len(self.operands) - 1

    def _variable(self, variable: Any, is_shared: bool, shard: Any = None) -> list[int]:
        """The handles come after all operands."""
        own, place = variable.values[0], self._extras + len(self.operands) + len(self.handles)
        self.handles.append((own if shard is None else shard).handle)
        self.names.append(ascii(variable.name.removesuffix(":0")))
        if not (self._host and is_shared and shard is None and own.shape.num_elements()):
            return [place, 0]
        region = shared_variables.region_of(own, self._host)
        return [place, region.id, self._views.get(id(own), -1)]

    def _program(self, task: Task) -> list[int]:
        program, distinct, rows = task.program, None, []
        if task.indices is not None:
            distinct, positions = sparse.sorted_unique(tf.cast(task.indices, tf.int64), native=True)
            count = tf.size(distinct, tf.int64)
            rows = [sparse.sum_rows(x, positions, count, native=True) for x in task.rows]
        numbers = [self._add(distinct), program.by_rows]
        numbers += [len(task.dense), *map(self._add, task.dense), len(rows), *map(self._add, rows)]
        numbers += [self._scalars[id(task.scalars)], len(task.places), *task.places]
        numbers += [program.temporaries, len(program.instructions)]
        numbers += itertools.chain(*program.instructions)
        return [*numbers, len(program.results), *program.results]


def _viewed(task: Task) -> list[Any]:
    """Returns the variables whose buffers are to be their regions."""
    copies = [x.values[0] for x in task.state[not task.shares_weight : 1 if task.shards else None]]
    found = list(filter(shared_variables.is_large, copies))
    for variable in found if task.indices is not None else ():
        # After one gather or scatter, TensorFlow would copy all of a table at every read.
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return found


def _can_be_written(state: Sequence[Any], *, is_divided: bool) -> bool:
    """The op computes in float32. Of other types it only moves words, where that divides them."""
    weight = state[0]
    if any(x.dtype != weight.dtype for x in state):
        return False
    has_words = weight.shape[1:].num_elements() * weight.dtype.size % 4 == 0
    is_moved = is_divided and shared_variables.is_large(weight) and has_words
    return bool(weight.dtype == tf.float32 or is_moved)


def _as_scalar(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor if tensor.shape.rank == 0 else tf.reshape(tensor, []), tf.float32)
