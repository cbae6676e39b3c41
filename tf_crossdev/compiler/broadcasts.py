"""Removes `Tile` ops that only feed element-wise ops, which broadcast anyway.

The gradient of every mean and sum is such a tile, and TensorFlow's kernel for it is slow: with
batch normalization they take a tenth of a step.
"""

import dataclasses

from tf_crossdev.compiler import dims, graph
from tf_crossdev.compiler.graph import Graph, Node, Value

_MOST_AXES = 5  # That TensorFlow's kernels can broadcast.
_BROADCASTING = ("AddN", "AddV2", "DivNoNan", "Mul", "RealDiv", "Sub")


def remove_from(whole: Graph) -> bool:
    """Changes a graph whose shapes are known. Returns whether it has."""
    nodes, has_changed = [], False
    for node in whole.nodes:
        tiles = [_tile_behind(x) for x in node.inputs] if node.type in _BROADCASTING else []
        if any(tiles) and not node.in_xla and all(x.shape is not None for x in node.inputs):
            replacement = _without_tiles(node, tiles)
            has_changed |= bool(replacement)
            nodes += replacement or [node]
        else:
            nodes.append(node)
    if has_changed:
        whole.nodes = nodes
        graph.finish(whole)
    return has_changed


def _tile_behind(value: Value) -> Node | None:
    """Returns the op that has made a value by only repeating axes of length 1."""
    node = value.node
    if node is None or node.type not in ("BroadcastTo", "Tile") or node.controls:
        return None
    small, large = node.inputs[0].shape, value.shape
    if small is None or large is None or len(small) != len(large):
        return None
    return node if all(a in (1, b) for a, b in zip(small, large, strict=True)) else None


def _without_tiles(node: Node, tiles: list[Node | None]) -> list[Node]:
    inputs = [tile.inputs[0] if tile else x for tile, x in zip(tiles, node.inputs, strict=True)]
    (output,), shape = node.outputs, dims.broadcast([x.shape for x in inputs])
    if len(shape) > _MOST_AXES:
        return []
    tile = next(filter(None, tiles))
    is_still_small = shape == tile.inputs[0].shape and output.shape == tile.outputs[0].shape
    if shape != output.shape and not (is_still_small and output.dtype == tile.outputs[0].dtype):
        return []
    node.inputs = inputs
    if node.type == "AddN":
        node.type = "BroadcastingAdd"
    if shape == output.shape:
        return [node]
    small = Value(output.dtype, None, node, facts=tile.inputs[0].facts._replace(content=None))
    node.outputs = [small]
    output.node = dataclasses.replace(tile, inputs=[small, tile.inputs[1]], outputs=[output])
    return [node, output.node]
