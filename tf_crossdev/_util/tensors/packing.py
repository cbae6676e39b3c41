"""Concatenates tensors into flat buffers, and splits those again. All offsets are 64-bit."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

Count = Any  # An int where the shape is known, else an int64 tensor.


def size_of(tensor: tf.Tensor) -> Count:
    known = tensor.shape.num_elements()
    return tf.size(tensor, tf.int64) if known is None else known


def even_bound(total: Count, pieces: Count, i: Count) -> Count:
    """Returns where piece `i` of nearly equal `pieces` starts. The first are the larger."""
    spare = total % pieces
    least = min if isinstance(spare, int) and isinstance(i, int) else tf.minimum
    return total // pieces * i + least(spare, i)


def even_bounds(total: Count, pieces: int) -> list[Count]:
    return [even_bound(total, pieces, i) for i in range(pieces + 1)]


def _split_at(flat: tf.Tensor, bounds: Sequence[Count]) -> list[tf.Tensor]:
    if len(bounds) == 2:
        return [flat]
    if all(isinstance(bound, int) for bound in bounds) and bounds[-1] < 2**31:  # In one op.
        return list(tf.split(flat, [end - begin for begin, end in itertools.pairwise(bounds)]))
    return [
        tf.slice(flat, _vector(begin), _vector(end - begin))
        for begin, end in itertools.pairwise(bounds)
    ]


def split(flat: tf.Tensor, pieces: int) -> list[tf.Tensor]:
    return _split_at(flat, even_bounds(size_of(flat), pieces))


def join(flats: Sequence[tf.Tensor]) -> tf.Tensor:
    return flats[0] if len(flats) == 1 else tf.concat(flats, 0)


def pack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return join([x if x.shape.rank == 1 else tf.reshape(x, _vector(size_of(x))) for x in tensors])


def unpack(flat: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    pieces = _split_at(flat, list(itertools.accumulate(map(size_of, like), initial=0)))
    return [
        piece if tensor.shape.rank == 1 else tf.reshape(piece, tf.shape(tensor, tf.int64))
        for piece, tensor in zip(pieces, like, strict=True)
    ]


def _vector(count: Count) -> tf.Tensor:
    return tf.convert_to_tensor([count], tf.int64)


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


@dataclass(frozen=True)
class Packing:
    """Decides which tensors share a pack. The limits for small tensors win over `num_packs`."""

    num_packs: int = 1
    agg_small_grads_max_bytes: int = 0
    agg_small_grads_max_group: int = 10

    def __post_init__(self) -> None:
        require_count("num_packs", self.num_packs, 0)
        require_count("agg_small_grads_max_bytes", self.agg_small_grads_max_bytes, 0)
        require_count("agg_small_grads_max_group", self.agg_small_grads_max_group, 1)

    def plan(self, tensors: Sequence[Any]) -> list[list[int]]:
        """Returns the indices in each pack. A pack has one dtype; unknown sizes stay alone."""
        packs = []
        sizes: dict[tf.DType, dict[int, int]] = {}
        for i, tensor in enumerate(tensors):
            elements = tensor.shape.num_elements()
            if elements is None:
                packs.append([i])
            else:
                sizes.setdefault(tensor.dtype, {})[i] = elements * tensor.dtype.size
        return packs + [members for same in sizes.values() for members in self._group(same)]

    def _group(self, sizes: dict[int, int]) -> list[list[int]]:
        if limit := self.agg_small_grads_max_bytes:
            small = [i for i, size in sizes.items() if size <= limit]
            most = self.agg_small_grads_max_group
            groups = [small[start : start + most] for start in range(0, len(small), most)]
            return groups + [[i] for i, size in sizes.items() if size > limit]
        if not self.num_packs:
            return [[i] for i in sizes]
        packs: dict[int, list[int]] = {}
        start, total = 0, sum(sizes.values()) + 1
        for i, size in sizes.items():  # A tensor joins the pack in which its middle falls.
            packs.setdefault((start + size // 2) * self.num_packs // total, []).append(i)
            start += size
        return list(packs.values())
