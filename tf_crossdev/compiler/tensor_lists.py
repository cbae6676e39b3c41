"""Shapes and layouts of tensor lists and optionals, which carry values through control flow.

A list cannot change its layout as a tensor can. So all values that stand for one list form a
family, which has one layout for its items, and what is written to the list is converted to that.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Facts, Graph, Node, Value
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Layout, Split


class _Roles(NamedTuple):
    written: int | None = None  # The input that becomes an item.
    read: int | None = None  # The output that is an item.
    item_shape: int | None = None  # The input that gives the items' shape.
    stacked: int = 0  # 1 if the tensor holds all items, along a further first axis.


_ROLES = {
    **dict.fromkeys(
        ["AddN", "AddV2", "Identity", "OptionalHasValue", "OptionalNone", "ZerosLike"], _Roles()
    ),
    **dict.fromkeys(["TensorListElementShape", "TensorListLength", "TensorListResize"], _Roles()),
    "EmptyTensorList": _Roles(item_shape=0),
    "OptionalFromValue": _Roles(written=0),
    "OptionalGetValue": _Roles(read=0),
    "TensorListFromTensor": _Roles(written=0, item_shape=1, stacked=1),
    "TensorListGetItem": _Roles(read=0, item_shape=2),
    "TensorListPopBack": _Roles(read=1, item_shape=1),
    "TensorListPushBack": _Roles(written=1),
    "TensorListReserve": _Roles(item_shape=0),
    "TensorListSetItem": _Roles(written=2),
    "TensorListStack": _Roles(read=0, item_shape=1, stacked=1),
}
_KEEPING_CONTENT = ("OptionalFromValue", "TensorListPushBack")  # Others leave zeros in gaps.


def _roles(node: Node) -> _Roles | None:
    has_several = node.type.startswith("Optional") and len(node.inputs + node.outputs) > 2
    return None if has_several else _ROLES.get(node.type)


def infer(node: Node, common: Callable[[Facts, Facts], Facts]) -> list[Facts]:
    """Returns the facts of the outputs of an op that takes or gives a list."""
    if (roles := _roles(node)) is None:
        return [Facts(item=Facts()) for _ in node.outputs]
    whole = Facts(())
    for i, value in enumerate(node.inputs):
        if i == roles.written:
            shape, content, inner = value.facts
            content = content if node.type in _KEEPING_CONTENT else None
            item = Facts(shape and shape[roles.stacked :], content, inner)
            whole = common(whole, Facts((), item=item))
        elif value.dtype == tf.variant:
            whole = common(whole, value.facts._replace(shape=()))
    if whole.item and node.type in ("AddN", "AddV2", "TensorListResize", "ZerosLike"):
        whole = Facts((), item=whole.item._replace(content=None))
    results = [whole if x.dtype == tf.variant else Facts() for x in node.outputs]
    if roles.read is not None:
        item = whole.item or Facts()
        asked = None if roles.item_shape is None else node.inputs[roles.item_shape].content
        shape = item.shape
        if isinstance(asked, list) and len(shape or asked) == len(asked):
            shape = tuple(map(dims.most_telling, zip(asked, shape or asked, strict=True)))
        stacked = Facts(None if shape is None else (None, *shape))
        results[roles.read] = stacked if roles.stacked else item._replace(shape=shape)
    if node.type == "TensorListReserve":
        results = [Facts((), item=_reserved(node))]
    return results


def _reserved(node: Node) -> Facts | None:
    """Its gaps read as zeros, of the shape that it was given or else that of the other items."""
    sizes = node.inputs[0].content
    is_known = isinstance(sizes, list) and None not in sizes and -1 not in sizes
    return Facts(tuple(sizes)) if is_known else None


@dataclasses.dataclass(eq=False)
class _Family:
    layout: Layout = REPLICATED
    is_final: bool = False  # Some op cannot work on split items.
    merged_into: "_Family | None" = None


class Families:
    def __init__(self, graph: Graph) -> None:
        self._families: dict[Value, _Family] = {}
        self.have_changed = False
        fixed = list(graph.exit.inputs)
        for node in graph.walk():
            columns = [node.outputs, *(body.exit.inputs for body in node.bodies)]
            if node.type == "While":
                columns = [node.outputs, node.inputs, node.variables, node.bodies[1].exit.inputs]
            if node.bodies:
                for column in zip(*columns, strict=True):
                    self._merge(list(column))
            elif _roles(node) is not None:
                self._merge([*node.inputs, *node.outputs])
            elif node.type != "Return":
                fixed += [*node.inputs, *node.outputs]
        for value in [*fixed, *(x for x in self._families if x.node is None)]:
            if value.dtype == tf.variant:
                self._of(value).is_final = True

    def _of(self, value: Value) -> _Family:
        family = self._families.setdefault(value, _Family())
        while family.merged_into is not None:
            family = self._families[value] = family.merged_into
        return family

    def _merge(self, values: list[Value]) -> None:
        families = dict.fromkeys(self._of(x) for x in values if x.dtype == tf.variant)
        for family in list(families)[1:]:
            family.merged_into = next(iter(families))

    def layout_of(self, value: Value) -> Layout:
        return self._of(value).layout

    def choose(self, node: Node) -> Choice | None:
        """Returns the layouts for an op on lists, or None if they are all replicated."""
        if (roles := _roles(node)) is None:
            return None
        family = self._of(next(x for x in (*node.inputs, *node.outputs) if x.dtype == tf.variant))
        written = None if roles.written is None else node.inputs[roles.written]
        item = written if roles.read is None else node.outputs[roles.read]
        item = None if item is None or item.dtype == tf.variant else item
        can_change = family.layout is REPLICATED and not family.is_final
        if can_change and item and item is written and isinstance(item.layout, Split):
            family.layout, self.have_changed = (
                item.layout.at(item.layout.axis - roles.stacked),
                True,
            )
        if not isinstance(split := family.layout, Split):
            return None
        of_item = split.at(split.axis + roles.stacked)
        if split.axis < 0 or (item and not of_item.fits(item.shape)):
            family.layout, family.is_final, self.have_changed = REPLICATED, True, True
            return None

        def layout(value: Value, is_item: bool) -> Layout:
            return split if value.dtype == tf.variant else of_item if is_item else REPLICATED

        return Choice(
            [layout(x, i == roles.written) for i, x in enumerate(node.inputs)],
            [layout(x, i == roles.read) for i, x in enumerate(node.outputs)],
            split,
            {} if roles.item_shape is None else {roles.item_shape: split.axis},
        )
