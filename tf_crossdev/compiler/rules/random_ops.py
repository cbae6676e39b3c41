"""Rules for random draws: a replica draws just the numbers that its rows get in one process."""

import tensorflow as tf

from tf_crossdev._util.tensors import philox
from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Split
from tf_crossdev.compiler.rules.signature import Signature, Site, elements_of, rule

_PHILOX = (1, 3)  # The second lets the device choose, and outside of XLA that is Philox.


@rule(
    """StatelessRandomNormalV2 StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2
    StatelessRandomUniformV2"""
)
def _skipping(node: Node) -> Signature:
    """Each value of Philox's counter gives equally many of these numbers, so it can skip rows."""
    shape = elements_of(node.inputs[0])

    def regroup(_: bool, split: Split) -> Choice | None:
        if split.axis or split.blocks > 1 or node.in_xla or node.inputs[3].content not in _PHILOX:
            return None
        return Choice([REPLICATED] * len(node.inputs), [split], split, {0: 0})

    def emit(site: Site) -> list[tf.Tensor]:
        if site.share is None:
            return site.copy(site.inputs)
        local, key, counter, *rest = site.inputs
        each = dims.quotient(dims.product(node.outputs[0].shape), node.choice.outputs[0].rows)  # type: ignore[union-attr]
        is_known = isinstance(each, int)
        a_row = each if is_known else tf.reduce_prod(tf.cast(local, tf.int64)) // site.share.length
        drawn = philox.by_skipping(
            lambda shape, counter: site.copy([shape, key, counter, *rest])[0],
            *(local, counter, node.outputs[0].dtype),
            skipped=site.share.begin * a_row,
            multiple=each if isinstance(each, int) else 1,
        )
        return [drawn]

    return Signature([], [[None] * len(shape)], shapes=[shape], regroup=regroup, emit=emit)


@rule("StatelessRandomGammaV3 StatelessTruncatedNormalV2")
def _whole(node: Node) -> Signature:
    shape = elements_of(node.inputs[0])
    return Signature([], [[None] * len(shape)], shapes=[shape])
