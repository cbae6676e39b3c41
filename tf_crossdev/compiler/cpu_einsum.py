"""A faster form of a batched `einsum`, as in attention, for TensorFlow's CPU kernels on one thread.

Their transpositions take longer than the product. One that keeps the last axis is only a choice of
rows, which a gather copies four times as fast.
"""

import math

import numpy as np
import tensorflow as tf

_LEAST_WIDTH = 16  # Of a row that is copied.
_MOST_ROWS = 1 << 14  # Of one example. Their numbers become a constant.


def product(equation: str, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor | None:
    """Returns None unless it suits. Only the first axis may have an unknown size."""
    left, right, result = terms = equation.replace("->", ",").split(",")
    if not all(map(_is_plain, (left, right), (x, y))) or {term[:1] for term in terms} != {left[0]}:
        return None
    if result[-1] not in right:
        left, right, x, y = right, left, y, x
    sizes = dict(zip(left + right, [*x.shape, *y.shape], strict=True))
    batch = _among(result, left, right)
    rows, columns = (_among(result, term).translate(_without(batch)) for term in (left, right))
    summed = _among(right if right[-1] in left else left, left, right).translate(_without(batch))
    transposes_x, transposes_y = left[-1] in rows, right[-1] in summed
    pairs = [
        (left, batch + (summed + rows if transposes_x else rows + summed)),
        (right, batch + (columns + summed if transposes_y else summed + columns)),
        (batch + rows + columns, result),
    ]
    agree = all(sizes[label] == size for label, size in zip(left[1:], x.shape[1:], strict=True))
    if not (agree and rows and columns and summed and all(_suits(*p, sizes) for p in pairs)):
        return None

    def matrices(tensor: tf.Tensor, i: int, *sides: str) -> tf.Tensor:
        shape = [_size(labels, sizes) for labels in (batch[1:], *sides)]
        return tf.reshape(_rearranged(tensor, *pairs[i], sizes), [-1, *shape])

    x = matrices(x, 0, *((summed, rows) if transposes_x else (rows, summed)))
    y = matrices(y, 1, *((columns, summed) if transposes_y else (summed, columns)))
    made = _rearranged(tf.matmul(x, y, transposes_x, transposes_y), *pairs[2], sizes)
    return tf.reshape(made, [-1, *(sizes[label] for label in result[1:])])


def _is_plain(term: str, tensor: tf.Tensor) -> bool:
    is_simple = term.isalpha() and len(set(term)) == len(term) == tensor.shape.rank
    return is_simple and all(tensor.shape[1:])


def _among(labels: str, *terms: str) -> str:
    return "".join(label for label in labels if all(label in term for term in terms))


def _without(labels: str) -> dict[int, None]:
    return dict.fromkeys(map(ord, labels))


def _size(labels: str, sizes: dict[str, int]) -> int:
    return math.prod(sizes[label] for label in labels)


def _suits(given: str, wanted: str, sizes: dict[str, int]) -> bool:
    is_of_rows = sorted(given) == sorted(wanted) and given[-1] == wanted[-1]
    is_quick = sizes[given[-1]] >= _LEAST_WIDTH and _size(given[1:-1], sizes) <= _MOST_ROWS
    return given == wanted or (is_of_rows and is_quick)


def _rearranged(tensor: tf.Tensor, given: str, wanted: str, sizes: dict[str, int]) -> tf.Tensor:
    """Returns the elements in the wanted order, in any shape."""
    if given == wanted:
        return tensor
    middle = given[1:-1]
    numbers = np.arange(_size(middle, sizes), dtype=np.int32).reshape([sizes[x] for x in middle])
    order = numbers.transpose([middle.index(label) for label in wanted[1:-1]]).ravel()
    return tf.gather(tf.reshape(tensor, [-1, order.size, sizes[given[-1]]]), order, axis=1)
