"""Ops of our own in a traced step, such as the fused update, which the compiler emits later.

In the trace, each is a `PyFuncStateless` op that is never run. It has a spare last output, since
TensorFlow does not return an op that has none.
"""

import abc
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util import tracing as modes
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Facts, Node
from tf_crossdev.compiler.layouts import Choice, Layout, Replicated

_PREFIX = "tf_crossdev/"
_serial_numbers = itertools.count()
_by_token: weakref.WeakValueDictionary[str, "Primitive"] = weakref.WeakValueDictionary()


def tracing() -> Any:
    """Returns a context for a trace that goes to the compiler, and so may call primitives."""
    return modes.entered(_PREFIX)


def is_tracing() -> bool:
    return modes.is_in(_PREFIX) and not tf.executing_eagerly()


class Call(NamedTuple):
    """A primitive's node, with its inputs in the layouts that it has chosen."""

    node: Node
    inputs: list[Parts]


class Primitive(abc.ABC):
    reads: Sequence[tf.Tensor] = ()  # The handles of the resources that it uses.
    writes: Sequence[tf.Tensor] = ()
    collectives = 0  # How many it makes. The same on all workers, since it decides their order.
    work = 0.0  # An estimate of its arithmetic, where that counts as part of the passes.
    merges = False  # Whether the calls of its class that are ready together are emitted together.
    carries = False  # Whether it calls `Collectives.carry`.
    # Whether it writes only to variables, and makes all of its writes or none.
    is_atomic = False

    @abc.abstractmethod
    def choose(self, node: Node) -> Choice:
        """Returns the layouts that it wants, given those that its inputs have."""

    @abc.abstractmethod
    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        """Adds the ops of each call to the default graph, and returns each call's outputs."""

    def traffic(self, group: Collectives) -> tuple[int, int]:
        """Returns its collectives on this worker, and their bytes beyond what it `sends`."""
        return self.collectives, 0

    def sends(self, layout: Layout) -> bool:
        """Returns whether an input or an output in this layout travels."""
        return not isinstance(layout, Replicated)

    def infer(self, node: Node) -> list[Facts]:
        """Returns what is known of its outputs beyond their static shapes."""
        return [Facts() for _ in node.outputs]


def call(what: Primitive | str, inputs: Sequence[Any], like: Sequence[Any] = ()) -> list[tf.Tensor]:
    """Adds a primitive to the trace. Its outputs have the dtypes and shapes of `like`.

    A string names one that makes no collective, and that `rules/` describes like any op.
    """
    token = _PREFIX + (what if isinstance(what, str) else str(next(_serial_numbers)))
    with _tf.stop_recording():
        dtypes = [*(x.dtype for x in like), tf.bool]
        *outputs, spare = tf.raw_ops.PyFuncStateless(input=list(inputs), token=token, Tout=dtypes)
    if isinstance(what, Primitive):
        _by_token[token] = spare.op.crossdev_primitive = what  # It lives as long as the trace.
    for output, model in zip(outputs, like, strict=True):
        output.set_shape(model.shape)
    return outputs


def called_by(op: tf.Operation) -> Primitive | str | None:
    token = op.get_attr("token").decode() if op.type == "PyFuncStateless" else ""
    return _by_token.get(token, token[len(_PREFIX) :]) if token.startswith(_PREFIX) else None


def tag(tensor: tf.Tensor, note: Any) -> None:
    """Attaches a note to a traced tensor, unless it has one. It reaches `Collectives`."""
    tensor.crossdev_tag = tag_of(tensor) or note


def tag_of(tensor: tf.Tensor) -> Any:
    return getattr(tensor, "crossdev_tag", None)
