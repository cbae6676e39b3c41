"""Gives TensorFlow's stateful random ops an explicit state, the same on all workers.

Such an op keeps a Philox counter in its kernel, where nobody can read or set it. Its stateless
twin, with that counter in a variable, draws the same numbers, can be split, and can be backed up.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler.graph import Graph, Node
from tf_crossdev.compiler.importer import Replacement

_TWINS = {
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomShuffle": "StatelessShuffle",
}
_PHILOX = 1
_RESERVED_A_NUMBER = 256  # How far a kernel moves its counter for each number that it draws.


def is_seeded(node: Node) -> bool:
    """Whether it is a stateful op whose results follow from its inputs and its seeds."""
    return node.must_run and "seed" in node.attrs and "seed2" in node.attrs


class RandomState:
    """The state of one trace's random ops."""

    def __init__(self) -> None:
        self._variables: dict[Any, Any] = {}  # The key, the counter's low word, its high word.
        self._seeds: Any = None  # Of the ops that have no twin.
        self._uses: dict[tf.Operation, int] = {}
        self._restored: list[Any] = []  # Counters that wait for their variables.

    def begin_import(self) -> None:
        self._uses = {}

    def replacement_for(self, op: tf.Operation) -> Replacement | None:
        if op.type not in _TWINS:
            return None
        # TensorFlow inlines a function at each call, so each call has a kernel of its own.
        self._uses[op] = self._uses.get(op, 0) + 1
        if (key := (op, self._uses[op])) not in self._variables:
            seed, seed2 = _seeds_of(op)
            with tf.init_scope(), tf.device("/cpu:0"):
                self._variables[key] = _tf.ResourceVariable([seed, 0, seed2], False, dtype=tf.int64)
        return (lambda *inputs: [_draw(op, self._variables[key], *inputs)]), op.inputs

    def take_chiefs_seeds(self, comm: Communicator, graph: Graph) -> None:
        nodes = [node for node in graph.walk() if is_seeded(node)]
        own = [self.counters(), self._seeds or [_seeds_of(node.op) for node in nodes]]
        counters, self._seeds = (
            any_tensor.share(comm, own, "the seeds of random ops")[0] if any(own) else own
        )
        for variable, counter in zip(self._variables.values(), counters, strict=True):
            variable.assign(counter)
        for node, seeds in zip(nodes, self._seeds, strict=True):
            for name, seed in zip(("seed", "seed2"), seeds, strict=True):
                node.attrs[name] = tf.compat.v1.AttrValue(i=seed)

    def variables(self) -> list[Any]:
        return list(self._variables.values())

    def counters(self) -> list[list[int]]:
        if self._seeds is None and len(self._variables) in (0, len(self._restored)):
            return self._restored
        return [variable.numpy().tolist() for variable in self._variables.values()]

    def restore(self, counters: Sequence[Sequence[int]]) -> None:
        """Counters of another step are ignored."""
        self._restored = list(counters)
        if self._seeds is not None and len(counters) == len(self._variables):
            for variable, counter in zip(self._variables.values(), counters, strict=True):
                variable.assign(counter)


def _seeds_of(op: tf.Operation) -> list[int]:
    seeds = [op.get_attr("seed"), op.get_attr("seed2")]
    return seeds if any(seeds) else [secrets.randbits(63), secrets.randbits(63)]


def _draw(op: tf.Operation, variable: Any, given: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    state = tf.bitcast(variable.read_value(), tf.uint64)
    arguments = {"key": state[:1], "counter": state[1:], "alg": _PHILOX}
    if op.type == "RandomShuffle":  # One swap for each row but the first, four from a counter.
        rows = tf.concat([tf.shape(given, tf.int64), [1]], 0)[0]
        used = tf.where(tf.size(given) > 1, (rows + 2) // 4, tf.constant(0, tf.int64))
        arguments["value"] = given
    else:
        used = tf.reduce_prod(tf.cast(given, tf.int64)) * _RESERVED_A_NUMBER
        more = dict(zip(("minval", "maxval"), bounds, strict=False))
        arguments |= {"shape": given, **(more or {"dtype": op.outputs[0].dtype})}
    variable.assign_add(used * tf.constant([0, 1, 0], tf.int64), read_value=False)
    drawn = getattr(tf.raw_ops, _TWINS[op.type])(**arguments)
    drawn.set_shape(op.outputs[0].shape)
    return drawn
