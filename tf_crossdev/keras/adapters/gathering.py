"""Gives code that may mix the examples of a batch all of them."""

from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util.tensors.rows import has_rows
from tf_crossdev.keras import compat
from tf_crossdev.keras.step.state import step_of
from tf_crossdev.strategy.replica import Replica

# Keras's losses that look at one example at a time. Its metric functions all do.
_ROW_BY_ROW = frozenset(
    """binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_generalized_cross_entropy categorical_hinge
    cosine_similarity ctc hinge huber kl_divergence log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson
    sparse_categorical_crossentropy sparse_categorical_focal_crossentropy squared_hinge
    """.split()  # noqa: SIM905
)


def is_built_in(thing: Any) -> bool:
    return bool((getattr(thing, "__module__", None) or "").startswith("keras."))


def is_row_by_row(owner: Any, y_true: Any, y_pred: Any) -> bool:
    """Whether the function of this loss or metric surely treats each example by itself."""
    function, options = compat.wrapped_function(owner)
    known = is_built_in(function) and (
        ".metrics." in function.__module__ or getattr(function, "__name__", "") in _ROW_BY_ROW
    )
    if not known or not isinstance(y_pred, tf.Tensor) or isinstance(y_true, tf.RaggedTensor):
        return False
    rank = max(y_pred.shape.rank or 0, len(getattr(y_true, "shape", ())))
    axes = tf.nest.flatten(options.get("axis", -1))  # They reduce the last axis unless told.
    return rank >= 2 and all(axis is not None and axis % rank != 0 for axis in axes)


def global_batch(replica: Replica, structure: Any, label: str) -> Any:
    """`structure` with all replicas' rows, masks included. A step gathers each tensor once."""
    cache = step.gathered if (step := step_of(replica)) else {}
    graph = tf.compat.v1.get_default_graph()
    leaves = [leaf for leaf in keras.tree.flatten(structure) if has_rows(leaf)]
    masks = [compat.get_keras_mask(leaf) for leaf in leaves]
    new = {id(x): x for x in [*leaves, *masks] if x is not None and (graph, id(x)) not in cache}
    joined = replica.differentiable_gather(list(new.values()), label)
    # The cache holds on to the tensor, so that no other can take its id.
    cache.update({(graph, id(x)): (x, y) for x, y in zip(new.values(), joined, strict=True)})
    for leaf, mask in zip(leaves, masks, strict=True):
        if mask is not None:
            compat.set_keras_mask(cache[graph, id(leaf)][1], cache[graph, id(mask)][1])
    return keras.tree.map_structure(
        lambda leaf: cache[graph, id(leaf)][1] if has_rows(leaf) else leaf, structure
    )
