"""Applies an optimizer's update in one op, in one pass over gradient, weight and state."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.threads import intra_op_threads
from tf_crossdev.comm.engines.native import op_name
from tf_crossdev.comm.engines.shm import ShmCommunicator
from tf_crossdev.compiler.update import programs
from tf_crossdev.compiler.update.expressions import Expression, NotFusableError, UpdateRule
from tf_crossdev.compiler.update.slots import SharedSlot


class FusedUpdate:
    def __init__(self, rule: UpdateRule, state: Sequence[Sequence[Any]], rate: tf.Tensor) -> None:
        """Each item of `state` is a weight and its slots. May raise `NotFusableError`."""
        self._rule, self._rate = rule, rate
        self._state = [own for own in state if any(id(one) in rule.results for one in own)]
        in_place = {rule.read(variable) for own in state for variable in own}
        self._programs = []
        for own in self._state:
            if any(variable.dtype != tf.float32 for variable in own):
                raise NotFusableError("its weights are not all float32")
            reads = [rule.read(variable) for variable in own]
            results = [rule.results.get(id(node.source), node) for node in reads]
            self._programs.append(programs.Compiler(reads, in_place).program(results))
        # What is left to TensorFlow, such as a count of steps.
        self._others = {
            key: node
            for key, node in rule.results.items()
            if rule.read(rule.variables[key]) not in in_place
        }
        if any(node.leaves & in_place for node in self._others.values()):
            raise NotFusableError("it keeps something of a whole weight or slot")

    def can_sum(self, gradients: Sequence[tf.Tensor]) -> bool:
        """Returns whether the op can sum these dense gradients, as nothing else needs the sums."""
        given = set(map(self._rule.given, gradients))
        needed = list(self._others.values())
        for program in self._programs:
            if len(program.dense) > 1 or not given.issuperset(program.dense):
                return False
            needed += [*program.rows, *program.scalars]
        return not any(node.leaves & given for node in needed)

    def run(
        self,
        host: ShmCommunicator | None,
        replaced: Mapping[Any, tf.Tensor],
        *,
        sums: bool = False,
        extras: Sequence[tf.Tensor] = (),
    ) -> list[tf.Tensor]:
        """Applies the update. With a `host` it is a collective, divided among its workers.

        `replaced` gives, by `ref()`, tensors to use in place of those that the rule was read with.
        With `sums`, the dense gradients are this worker's own, and are summed on the way. `extras`
        are further tensors to all-reduce in the same collective; their sums are returned.
        """
        for key, tensor in replaced.items():
            vars(self._rule.given(key.deref()))["tensor"] = tensor
        others = {key: node.tensor for key, node in self._others.items()}
        scalars = list(dict.fromkeys(node for one in self._programs for node in one.scalars))
        numbers = [_as_scalar(node.tensor) for node in scalars]
        operands = [tf.stack([_as_scalar(self._rate), *numbers]), tf.zeros([0])]
        places = {node: i for i, node in enumerate(scalars, 1)}
        tasks = [self._operands_of(one, operands, len(extras), places) for one in self._programs]

        handles: list[tf.Tensor] = []  # _native/shm/update_kernel.cc reads the plan.
        inputs, offsets = itertools.count(len(extras) + len(operands)), []
        names = [_name_of(weight) for weight, *_ in self._state]
        plan = [host.group_id if host else 0, intra_op_threads(), len(extras), sums]
        plan += [len(extras), len(extras) + 1, len(tasks)]
        for (weight, *slots), task in zip(self._state, tasks, strict=True):
            handles.append(weight.handle)
            plan += [next(inputs), len(slots)]
            for slot in (one.values[0] for one in slots):
                region = slot.share(host) if host else None
                handles.append(slot.bare_handle if region else slot.handle)
                plan += [next(inputs), region.id if region else 0]
                if region:
                    offsets.append(region.offset)
                    names.append(_name_of(slot))
            plan += task

        op = _native.load("shm").ops.cross_dev_shm_update
        label = "the optimizer's update" + f"\tshared state at {sum(offsets):x}" * bool(offsets)
        arguments = np.array(plan, np.int64).tobytes(), "\n".join([label, *names]), op_name(label)
        if host is None:
            results = op([], operands, handles, *arguments)
        else:
            results = host.order.run(
                lambda order: op(extras, operands, [*handles, order], *arguments)
            )
        for key, value in others.items():
            self._rule.variables[key].assign(value, read_value=False)
        return [tf.ensure_shape(results[i], extra.shape) for i, extra in enumerate(extras)]

    def can_be_divided(self) -> bool:
        return all(
            isinstance(slot.values[0], SharedSlot) for own in self._state for slot in own[1:]
        )

    def _operands_of(
        self,
        program: programs.UpdateProgram,
        operands: list[tf.Tensor],
        first: int,
        places: dict[Expression, int],
    ) -> list[int]:
        """Adds a program's tensors to `operands`, and returns its part of the plan."""

        def add(tensor: tf.Tensor) -> int:
            operands.append(tensor)
            return first + len(operands) - 1

        indices, rows = -1, []
        if program.indices is not None:
            ids = tf.cast(program.indices.tensor, tf.int64)
            distinct, positions = sparse.sorted_unique(ids, native=True)
            indices, count = add(distinct), tf.size(distinct, tf.int64)
            rows = [
                sparse.sum_rows(node.tensor, positions, count, native=True) for node in program.rows
            ]
        plan = [indices, program.by_rows]
        plan += [len(program.dense), *(add(node.tensor) for node in program.dense)]
        plan += [len(rows), *map(add, rows)]
        plan += [len(program.scalars), *(places[node] for node in program.scalars)]
        plan += [program.temporaries, len(program.instructions)]
        plan += itertools.chain(*program.instructions)
        return [*plan, len(program.results), *program.results]


def _name_of(variable: Any) -> str:
    return ascii(variable.name.removesuffix(":0"))


def _as_scalar(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor if tensor.shape.rank == 0 else tf.reshape(tensor, []), tf.float32)
