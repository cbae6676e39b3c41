"""Rules for convolutions, pooling and image ops. All are split along their first axis only."""

from typing import Any

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Split
from tf_crossdev.compiler.rules.signature import (
    Signature,
    axes_of,
    elements_of,
    numbers_of,
    rule,
    shape_of,
)


def _by_row(rank: int) -> list[Any]:
    return ["b", *[None] * (rank - 1)]


def _products(activations: Value, kernel: Value, is_depthwise: bool = False) -> float:
    """Each element of a convolution's output sums over a window and the input's channels."""
    window = (kernel.shape or ())[: -2 if is_depthwise else -1]
    return dims.estimate(activations.shape) * dims.estimate(window)


def _rank(node: Node) -> int:
    return 5 if "3D" in node.type else 4


@rule("Conv2D Conv3D DepthwiseConv2dNative Dilation2D")
def _convolution(node: Node) -> Signature:
    labels, is_depthwise = _by_row(_rank(node)), node.type.startswith("Depthwise")
    return Signature(
        [labels],
        [labels],
        products=lambda: _products(node.outputs[0], node.inputs[1], is_depthwise),
    )


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _input_gradient(node: Node) -> Signature | None:
    rank, is_depthwise = _rank(node), node.type.startswith("Depthwise")
    if len(elements_of(node.inputs[0])) != rank:
        return None
    labels = ["b", *range(1, rank)]
    return Signature(
        [None, None, _by_row(rank)],
        [labels],
        sizes={0: labels},
        unsplittable=labels[1:],
        products=lambda: _products(node.inputs[2], node.inputs[1], is_depthwise),
    )


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _kernel_gradient(node: Node) -> Signature:
    rank, is_depthwise = _rank(node), node.type.startswith("Depthwise")
    return Signature(
        [_by_row(rank), None, _by_row(rank)],
        [[None] * rank],
        reduced="b",
        shapes=[elements_of(node.inputs[1])],
        products=lambda: _products(node.inputs[2], node.outputs[0], is_depthwise),
    )


# The inputs that have a row for each image.
_BATCHED_INPUTS = {
    **dict.fromkeys(
        """AvgPool AvgPool3D DepthToSpace ExtractImagePatches ExtractVolumePatches LRN MaxPool
        MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate SpaceToDepth""".split(),  # noqa: SIM905
        1,
    ),
    **dict.fromkeys(["ResizeBicubicGrad", "ResizeBilinearGrad", "ScaleAndTranslateGrad"], 2),
    **dict.fromkeys(["LRNGrad", "MaxPool3DGrad", "MaxPoolGrad", "MaxPoolGradGrad"], 3),
    "MaxPoolGradV2": 3,
}


@rule(" ".join(_BATCHED_INPUTS))
def _per_image(node: Node) -> Signature | None:
    if "ksize" in node.attrs and (node.attr("ksize")[0], node.attr("strides")[0]) != (1, 1):
        return None
    labels = _by_row(len(shape_of(node.inputs[0])))
    return Signature([labels] * _BATCHED_INPUTS[node.type], [labels])


@rule("AvgPoolGrad AvgPool3DGrad")
def _average_gradient(node: Node) -> Signature:
    labels = ["b", *range(1, _rank(node))]
    return Signature([None, _by_row(len(labels))], [labels], {0: labels}, unsplittable=labels[1:])


@rule("AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV")
def _colours(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    inner = 3 if node.type == "AdjustContrastv2" else 1
    return Signature([labels], [labels], unsplittable=labels[-inner:])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _transform(node: Node) -> Signature:
    is_shared = shape_of(node.inputs[1])[0] == 1
    return Signature([_by_row(4), None if is_shared else _by_row(2)], [_by_row(4)])


@rule("SpaceToBatchND BatchToSpaceND")
def _dilating(node: Node) -> Signature:
    """A dilated convolution runs on a batch that holds several blocks of the original one."""
    shape, count = shape_of(node.inputs[0]), dims.estimate(numbers_of(node.inputs[1]))
    grows, unknown = node.type == "SpaceToBatchND", [None] * len(shape)

    def regroup(is_output: bool, split: Split) -> Choice | None:
        blocks, rest = divmod(split.blocks, count) if is_output == grows else (split.blocks, 0)
        small, large = split.at(0, blocks), split.at(0, blocks * count)
        given, made = (small, large) if grows else (large, small)
        return None if split.axis or rest else Choice([given, *[REPLICATED] * 2], [made], given)

    rows = dims.product([shape[0], count]) if grows else dims.quotient(shape[0], count)
    return Signature([unknown], [unknown], shapes=[[rows, *unknown[1:]]], regroup=regroup)
