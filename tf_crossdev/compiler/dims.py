"""Symbolic dimensions: whole numbers, and products of sizes that are known only at run time.

`None` stands for a number of which nothing is known, not even that it is not negative.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

TYPICAL_SIZE = 16  # Estimates of cost use it for a size that no batch has shown.

_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True, order=True)
class Symbol:
    serial: int
    example: int  # Its value in one batch. Only estimates of cost may use it.
    is_batch_size: bool  # Then it is at least 2, so it never broadcasts.


@dataclasses.dataclass(frozen=True)
class Product:
    factor: int  # Positive.
    symbols: tuple[Symbol, ...]  # Sorted, and not empty.


Dim = int | Product
Shape = tuple[Dim, ...]


def new_symbol(example: int = TYPICAL_SIZE, *, is_batch_size: bool = False) -> Product:
    return Product(1, (Symbol(next(_serial_numbers), example, is_batch_size),))


def checkpoint() -> int:
    """Returns a mark for `is_older`."""
    return next(_serial_numbers)


def is_older(dim: Dim | None, mark: int) -> bool:
    """Whether all its symbols were made before the mark."""
    return not isinstance(dim, Product) or dim.symbols[-1].serial < mark


def _parts(dim: Dim) -> tuple[int, tuple[Symbol, ...]]:
    return (dim.factor, dim.symbols) if isinstance(dim, Product) else (dim, ())


def _product(factor: int, symbols: Iterable[Symbol]) -> Dim | None:
    if not (ordered := tuple(sorted(symbols))) or factor == 0:
        return factor
    return Product(factor, ordered) if factor > 0 else None


def product(dims: Iterable[Dim | None]) -> Dim | None:
    factor, symbols = 1, list[Symbol]()
    for dim in dims:
        if dim is None:
            return None
        factor *= _parts(dim)[0]
        symbols += _parts(dim)[1]
    return _product(factor, symbols)


def quotient(dividend: Dim | None, divisor: Dim | None) -> Dim | None:
    """Returns None unless the division provably leaves no remainder."""
    if dividend is None or divisor is None or divisor == 0:
        return None
    (a, above), (b, below) = _parts(dividend), _parts(divisor)
    if a % b or Counter(below) - Counter(above):
        return None
    return _product(a // b, (Counter(above) - Counter(below)).elements())


def plus(left: Dim | None, right: Dim | None, sign: int = 1) -> Dim | None:
    if left is None or right is None:
        return None
    (a, first), (b, second) = _parts(left), _parts(right)
    if a and b and first != second:
        return None
    return _product(a + sign * b, first or second)


def is_multiple(dim: Dim | None, of: Dim | None) -> bool:
    return quotient(dim, of) is not None


def has_batch_size(dim: Dim | None) -> bool:
    return isinstance(dim, Product) and any(symbol.is_batch_size for symbol in dim.symbols)


def cannot_be_one(dim: Dim | None) -> bool:
    return dim is not None and (has_batch_size(dim) or _parts(dim)[0] != 1)


def most_telling(equal: Iterable[Dim | None]) -> Dim | None:
    """Chooses among names for one size: a multiple of the batch size first, then a number."""
    sizes = [dim for dim in equal if dim is not None and _parts(dim)[0] >= 0]
    return max(sizes, key=lambda dim: (has_batch_size(dim), isinstance(dim, int)), default=None)


def broadcast(shapes: Sequence[Sequence[Dim | None]]) -> tuple[Dim | None, ...]:
    """Returns the shape that NumPy's broadcasting gives."""
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = list(dict.fromkeys(dim for dim in column if dim != 1)) or [1]
        result.append(most_telling(filter(cannot_be_one, others) if others[1:] else others))
    return tuple(reversed(result))


def estimate(dims: Iterable[Dim] | None) -> int:
    """Returns a typical number of elements for a shape."""
    pairs = map(_parts, dims if dims is not None else [TYPICAL_SIZE])
    return math.prod(factor * math.prod(x.example for x in symbols) for factor, symbols in pairs)
