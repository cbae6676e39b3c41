"""The notation of sharding rules: as in `einsum`, a rule gives each axis of an op a label.

Axes with one label have one length. An op can run on a slice along a label: its inputs with that
label are split, the others are whole, and an output is split if it has the label, or else partial.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Layout, Partial, Split

Labels = Sequence[Hashable | None]  # An axis with None is never split.


class UnknownError(Exception):
    """A rule needs something that is known only at run time."""


class Site(NamedTuple):
    """Where a rule's own code makes one replica's copy of an op."""

    node: Node
    inputs: list[tf.Tensor]
    share: Share | None  # None unless the op is split.
    copy: Callable[..., list[tf.Tensor]]  # Makes the op itself, from inputs and changed attributes.
    replicas: int


@dataclasses.dataclass
class Signature:
    inputs: Sequence[Labels | None]  # Inputs that it leaves out are whole.
    outputs: Sequence[Labels]
    # The labels of the elements of inputs that are vectors of sizes.
    sizes: Mapping[int, Labels] = dataclasses.field(default_factory=dict)
    unsplittable: Collection[Hashable] = ()
    reduced: Collection[Hashable] = ()  # Labels that an output may lack.
    reducer: str = "Sum"
    linear: Sequence[Sequence[int]] = ()  # Each set of inputs in which the op is jointly linear.
    shapes: Sequence[Any] | None = None  # Of the outputs, where the labels do not tell them.
    products: Callable[[], float] | None = None  # Counts the multiplications of a costly op.
    # For an axis without a label: takes whether it is an output's, and how it is split.
    regroup: Callable[[bool, Split], Choice | None] | None = None
    emit: Callable[[Site], Sequence[tf.Tensor]] | None = None

    def output_shapes(self, node: Node) -> list[Any]:
        if self.shapes is not None:
            return list(self.shapes)
        lengths: dict[Hashable, list[Any]] = {None: []}
        known = [(x, value.shape) for x, value in zip(self.inputs, node.inputs, strict=False)]
        known += [(labels, node.inputs[i].content) for i, labels in self.sizes.items()]
        for labels, shape in known:
            for label, length in zip(labels or (), shape or (), strict=False):
                if label is not None:
                    lengths.setdefault(label, []).append(length)
        return [tuple(dims.most_telling(lengths.get(x, ())) for x in y) for y in self.outputs]

    def choice(self, node: Node, split: Split, index: int, is_output: bool) -> Choice | None:
        """Returns the layouts with which an input or an output is split so, if there are any."""
        sides = self.outputs if is_output else self.inputs
        if (labels := sides[index] if index < len(sides) else None) is None:
            return None
        if labels[split.axis] is not None:
            found = self._along(labels[split.axis], split, node)
        else:
            found = self.regroup(is_output, split) if self.regroup else None
        if found is None:
            return None
        pairs = zip([*found.inputs, *found.outputs], [*node.inputs, *node.outputs], strict=True)
        return found if all(x.fits(y.shape) for x, y in pairs if isinstance(x, Split)) else None

    def _along(self, label: Hashable, split: Split, node: Node) -> Choice | None:
        def layout(labels: Labels | None, otherwise: Layout) -> Layout:
            return split.at(labels.index(label)) if labels and label in labels else otherwise

        is_lost = any(label not in labels for labels in self.outputs)
        is_repeated = any(list(x or ()).count(label) > 1 for x in (*self.inputs, *self.outputs))
        if label in self.unsplittable or is_repeated or (is_lost and label not in self.reduced):
            return None
        inputs = [*self.inputs, *[None] * (len(node.inputs) - len(self.inputs))]
        return Choice(
            [layout(labels, REPLICATED) for labels in inputs],
            [layout(labels, Partial(self.reducer)) for labels in self.outputs],
            split,
            {i: labels.index(label) for i, labels in self.sizes.items() if label in labels},
        )


Rule = Callable[[Node], Signature | None]
RULES: dict[str, Rule] = {}


def rule(types: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the op types in a text."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def shape_of(value: Value) -> dims.Shape:
    if value.shape is None:
        raise UnknownError
    return tuple(value.shape)


def axes_of(value: Value) -> list[Any]:
    """Labels the axes by their numbers."""
    return list(range(len(shape_of(value))))


def elements_of(value: Value) -> list[Any]:
    """Returns the symbolic elements of a vector, with None for each unknown one."""
    shape = shape_of(value)
    if len(shape) != 1 or not isinstance(shape[0], int):
        raise UnknownError
    return list(value.content or [None] * shape[0])


def numbers_of(value: Value) -> list[int]:
    """Returns the elements of a constant, flat."""
    content = value.facts.content
    if content is None or not all(isinstance(x, int) for x in content.flat):
        raise UnknownError
    return list(content.flat)


def axis_in(value: Value, rank: int) -> int:
    """Returns the axis that a constant names."""
    if not rank:
        raise UnknownError
    return numbers_of(value)[0] % rank


def aligned(shape: Sequence[Any], labels: Labels) -> list[Any]:
    """Returns the labels of an operand that is broadcast to axes with `labels`."""
    own = labels[len(labels) - len(shape) :]
    return [None if dim == 1 else label for dim, label in zip(shape, own, strict=True)]


def without(labels: Labels, axes: Collection[int]) -> list[Any]:
    """Takes the labels off some axes."""
    return [None if i in axes else label for i, label in enumerate(labels)]
