"""Rules for ops that work element by element, or along their last axes only."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Layout, Split
from tf_crossdev.compiler.rules.signature import (
    Signature,
    Site,
    aligned,
    axes_of,
    axis_in,
    numbers_of,
    rule,
    shape_of,
    without,
)

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh DeepCopy Digamma
    Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma PopulationCount Pow
    PreventGradient Real RealDiv Reciprocal ReciprocalGrad RegexFullMatch Relu Relu6 Relu6Grad
    ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign
    Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference StaticRegexFullMatch StaticRegexReplace StopGradient StringJoin StringLength
    StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber
    StringUpper Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike Zeta"""
_LINEAR_IN_ALL = (
    "AddN",
    "AddV2",
    "BroadcastingAdd",
    "Identity",
    "Neg",
    "StopGradient",
    "Sub",
    "ZerosLike",
)
_LINEAR_IN = {"Cast": [[0]], "DivNoNan": [[0]], "Mul": [[0], [1]], "RealDiv": [[0]]}


@rule(ELEMENTWISE)
def _elementwise(node: Node) -> Signature | None:
    if len(node.outputs) != 1:
        return None
    shapes = [shape_of(x) for x in node.inputs]
    result = dims.broadcast(shapes)
    if "incompatible_shape_error" in node.attrs and _may_not_fit(shapes):  # `==` gives one False.
        return None
    labels = range(len(result))
    linear = [range(len(shapes))] if node.type in _LINEAR_IN_ALL else _LINEAR_IN.get(node.type, [])
    # A sum of parts may leave the range of a narrower type, or of whole numbers' division.
    is_exact = all(x.dtype.is_floating for x in (*node.inputs, *node.outputs))
    is_exact &= node.outputs[0].dtype.size >= node.inputs[0].dtype.size if is_exact else False
    if node.type == "RealDiv":  # Parts of both signs, divided by 0, would not add up to infinity.
        source = node.inputs[1].node
        is_exact &= bool(
            source and source.type == "Const" and np.all(tf.get_static_value(source.op.outputs[0]))
        )
    inputs = [aligned(shape, labels) for shape in shapes]
    return Signature(inputs, [labels], shapes=[result], linear=linear if is_exact else ())


def _may_not_fit(shapes: list[dims.Shape]) -> bool:
    pairs = zip(*map(reversed, shapes), strict=False)
    return any(a != b and dims.cannot_be_one(a) and dims.cannot_be_one(b) for a, b in pairs)


@rule("BroadcastingAdd")
def _broadcasting_add(node: Node) -> Signature | None:
    """Our op: `AddN` for tensors of which some broadcast. The small ones are added first."""

    def emit(site: Site) -> list[tf.Tensor]:
        pairs = zip(site.inputs, node.inputs, strict=True)
        by_size = sorted(pairs, key=lambda pair: sum(size != 1 for size in pair[1].shape))
        return [functools.reduce(tf.add, (x for x, _ in by_size))]

    signature = _elementwise(node)
    return signature and dataclasses.replace(signature, emit=emit)


@rule("EnsureShape PlaceholderWithDefault")
def _with_shape_attribute(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature(
        [labels],
        [labels],
        linear=[[0]],
        emit=lambda site: [tf.identity(*site.inputs)] if site.share else site.copy(site.inputs),
    )


@rule("OwnedRows")
def _owned_rows(node: Node) -> Signature:
    """Our op: an identity, for `owned_rows.py`."""
    labels = axes_of(node.inputs[0])
    return Signature([labels], [labels], emit=lambda site: site.inputs)


@rule("Select")
def _select(node: Node) -> Signature:
    """A condition that is a vector chooses rows."""
    labels = axes_of(node.inputs[1])
    return Signature([axes_of(node.inputs[0]), labels, labels], [labels])


@rule("BiasAdd")
def _bias_add(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels, [labels[1 if node.attr("data_format") == "NCHW" else -1]]], [labels])


@rule("LookupTableFindV2")
def _find(node: Node) -> Signature | None:
    labels = axes_of(node.inputs[1])
    return None if shape_of(node.inputs[2]) else Signature([None, labels], [labels])


@rule("Softmax LogSoftmax")
def _softmax(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [labels], unsplittable=labels[-1:])


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Signature:
    labels = "b" if node.type.startswith("Sparse") else "bc"
    return Signature([list("bc"), list(labels)], [["b"], list("bc")], unsplittable="c")


@rule("Cumprod Cumsum CumulativeLogsumexp")
def _cumulative(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [labels], unsplittable=[axis_in(node.inputs[1], len(labels))])


@rule("ReverseV2 Roll")
def _reordering(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    moved = [axis % len(labels) for axis in numbers_of(node.inputs[-1])]
    return Signature([labels], [labels], unsplittable=moved, linear=[[0]])


@rule("ReverseSequence")
def _reverse_sequence(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    rows, steps = (labels[node.attr(name)] for name in ("batch_dim", "seq_dim"))
    return Signature([labels, [rows]], [labels], unsplittable=[steps])


@rule("MatrixBandPart")
def _band(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [labels], unsplittable=labels[-2:], linear=[[0]])


# How many of the last axes of the first input each of these works on.
_INNER_AXES = {
    **dict.fromkeys(["FFT", "IFFT", "IRFFT", "MatrixDiagV3", "RFFT", "TopKV2"], 1),
    **dict.fromkeys(["Cholesky", "FFT2D", "IFFT2D", "IRFFT2D", "RFFT2D", "MatrixInverse"], 2),
    **dict.fromkeys(["LogMatrixDeterminant", "MatrixDeterminant", "MatrixDiagPartV3"], 2),
    **dict.fromkeys(["Qr", "SelfAdjointEigV2"], 2),
}


@rule(" ".join(_INNER_AXES))
def _batched(node: Node) -> Signature | None:
    labels = axes_of(node.inputs[0])
    outer = labels[: -_INNER_AXES[node.type]]
    if node.type == "MatrixDiagV3" and len(set(numbers_of(node.inputs[1]))) > 1:
        return None
    if node.type == "SelfAdjointEigV2" and not node.attr("compute_v"):
        return None
    if any(x.static_shape is None for x in node.outputs):
        return None
    ranks = [len(x.static_shape or ()) for x in node.outputs]
    return Signature(
        [without(labels, labels[len(outer) :])], [outer + [None] * (x - len(outer)) for x in ranks]
    )


@rule("MatrixDiagPartV3 MatrixDiagV3")
def _diagonal(node: Node) -> Signature | None:
    """The main diagonal of a replica's rows of a square matrix starts in a later column."""
    signature, builds = _batched(node), node.type == "MatrixDiagV3"
    if signature is None or numbers_of(node.inputs[1]) != [0]:
        return signature
    length = shape_of(node.inputs[0])[-1]
    if (
        builds
        and {x.content for x in node.inputs[2:4]} <= {-1, length}
        and node.inputs[0].rank == 1
    ):
        signature.shapes = [[length, length]]
    elif not builds and shape_of(node.inputs[0]) == (length, length):
        signature.shapes = [[length]]
    else:
        return signature

    def regroup(_: bool, split: Split) -> Choice | None:
        inputs: list[Layout] = [split, *[REPLICATED] * (len(node.inputs) - 1)]
        return None if split != Split(0, length) else Choice(inputs, [split], split)

    def emit(site: Site) -> list[tf.Tensor]:
        if site.share is None:
            return site.copy(site.inputs)
        begin, rows, columns = (tf.cast(x, tf.int32) for x in site.share)
        return site.copy([site.inputs[0], begin, *[rows, columns][: 2 * builds], site.inputs[-1]])

    return dataclasses.replace(signature, regroup=regroup, emit=emit)


@rule("Bitcast")
def _bitcast(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    old, new = node.inputs[0].dtype.size, node.outputs[0].dtype.size
    return Signature([labels], [[*labels, None][: len(labels) + (old > new) - (old < new)]])


@rule("Fingerprint")
def _fingerprint(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([without(labels, labels[1:])], [[0, None]])


@rule("DecodeRaw")
def _decode_raw(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [[*labels, None]])


@rule("ParseExampleV2")
def _parse_example(node: Node) -> Signature | None:
    """A feature of no fixed length would be padded to the longest in the batch."""
    shapes = [x.static_shape for x in node.outputs]
    is_fixed = all(shape and None not in shape[1:] for shape in shapes)
    if not is_fixed or len(shapes) != len(node.attr("Tdense")) or len(axes_of(node.inputs[0])) != 1:
        return None
    return Signature([["b"]], [["b", *[None] * len(shape[1:])] for shape in shapes if shape])
