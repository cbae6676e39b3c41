"""Rules for matrix products and `einsum`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.threads import intra_op_threads
from tf_crossdev.compiler import cpu_einsum, cpu_matmul, dims
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.rules.signature import Signature, Site, aligned, rule, shape_of


def _contraction(node: Node, terms: Sequence[str], result: str) -> Signature:
    """Terms are as in `einsum`, with "." for the axes that are broadcast."""
    shapes = [shape_of(x) for x in node.inputs]
    spans = [
        slice(x.find("."), x.find(".") + len(shape) - len(x) + 1) if "." in x else slice(0, 0)
        for x, shape in zip(terms, shapes, strict=True)
    ]
    outer = dims.broadcast([shape[span] for shape, span in zip(shapes, spans, strict=True)])

    def expanded(term: str, middle: Sequence[Any]) -> list[Any]:
        before, dot, after = term.partition(".")
        return [*before, *(middle if dot else ()), *after]

    inputs = [
        expanded(term, aligned(shape[span], range(len(outer))))
        for term, shape, span in zip(terms, shapes, spans, strict=True)
    ]
    lengths: dict[Any, Any] = dict(enumerate(outer))
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, length in zip(labels, shape, strict=True):
            if isinstance(label, str):
                lengths[label] = dims.most_telling([lengths.get(label), length])
    output = expanded(result, range(len(outer)))
    return Signature(
        inputs,
        [output],
        reduced=[label for label in lengths if label not in output],
        shapes=[[lengths[label] for label in output]],
        products=lambda: dims.estimate(
            dims.TYPICAL_SIZE if x is None else x for x in lengths.values()
        ),
    )


@rule("MatMul")
def _matrix_product(node: Node) -> Signature:
    a, b = node.attr("transpose_a"), node.attr("transpose_b")
    signature = _contraction(node, ["ki" if a else "ik", "jk" if b else "kj"], "ij")
    if not (a or node.in_xla) and cpu_matmul.suits(node.inputs[1].shape, node.inputs[1].dtype, b):

        def emit(site: Site) -> list[tf.Tensor]:
            if site.share is None or "GPU" in site.inputs[0].device:
                return site.copy(site.inputs)
            parts = site.replicas if getattr(node.choice.inputs[0], "axis", None) == 0 else 1
            rows = dims.estimate(shape_of(node.inputs[0])[:1]) // parts
            return [cpu_matmul.product(site.inputs[0], site.inputs[1], b, rows)]

        signature.emit = emit
    return signature


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _batched_product(node: Node) -> Signature:
    terms = [".ki" if node.attr("adj_x") else ".ik", ".jk" if node.attr("adj_y") else ".kj"]
    return _contraction(node, terms, ".ij")


@rule("Einsum")
def _einsum(node: Node) -> Signature:
    terms, result = node.attr("equation").replace("...", ".").split("->")
    signature = _contraction(node, terms.split(","), result)
    is_on_one_thread = intra_op_threads() == 1 and not node.in_xla
    if is_on_one_thread and [x.dtype for x in node.inputs] == [tf.float32] * 2:

        def emit(site: Site) -> list[tf.Tensor]:
            is_gpu = "GPU" in site.inputs[0].device
            made = None if is_gpu else cpu_einsum.product(node.attr("equation"), *site.inputs)
            return site.copy(site.inputs) if made is None else [made]

        signature.emit = emit
    return signature
