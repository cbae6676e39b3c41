"""A sharding rule for each op, in one file for each family of ops. `signature.py` has the notation.

An op without a rule gets whole inputs, which costs time and never changes the result.
"""

from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.rules import (  # noqa: F401
    elementwise,
    images,
    indexing,
    products,
    random_ops,
    reductions,
    reshaping,
    slicing,
)
from tf_crossdev.compiler.rules.signature import RULES, Signature, UnknownError


def signature_of(node: Node) -> Signature | None:
    """Returns None if the op has no rule, or the rule needs a rank or an axis that is unknown."""
    try:
        return RULES[node.type](node) if node.type in RULES else None
    except UnknownError:
        return None
