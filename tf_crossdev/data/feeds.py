"""The input of one step, and how its rows are shared out among the replicas."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev._util.tensors.packing import Count, even_bounds
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.row_shares import RowShares
from tf_crossdev.errors import MismatchError

_LABEL = "joining the workers' input batches"
_MOST_AXES = 8


class Feed(NamedTuple):
    batches: list[Any]  # With `is_global` the global batch; else a batch for each local replica.
    is_global: bool
    total: Count  # The rows of all replicas of all workers together.
    all_have_rows: Any  # Whether no replica of any worker is left without rows.
    is_sliced: Any = False  # Whether it holds only this worker's rows of the global batch.
    iterator: Any = None  # A weak reference to the `FeedIterator` that has yielded it.
    # Returns the batch and `is_sliced` for the current shares, if those may have changed.
    refit: Callable[[], tuple[Any, bool]] | None = None

    def refitted(self) -> "Feed":
        if self.refit is None:
            return self
        batch, is_sliced = self.refit()
        return self._replace(batches=[batch], is_sliced=is_sliced)


class GlobalBatch(NamedTuple):
    """A global batch as one worker holds it."""

    leaves: list[Any]  # As `tf.nest.flatten` gives them.
    has_rows: tuple[bool, ...]  # Which leaves are dense, with a row for each example.
    is_sliced: bool  # Whether it holds only this worker's rows of those. The others are whole.
    bounds: tuple[int, ...]  # Where each replica's rows begin, and where the last one's end.

    @property
    def is_divisible(self) -> bool:
        return all(begin < end for begin, end in itertools.pairwise(self.bounds))

    def whole(self, comm: Communicator) -> "GlobalBatch":
        leaves = _gathered(comm, self.leaves, self.has_rows) if self.is_sliced else self.leaves
        bounds = even_bounds(self.bounds[-1], len(self.bounds) - 1)
        return GlobalBatch(leaves, self.has_rows, False, tuple(bounds))


def global_batch(comm: Communicator, feed: Feed, shares: RowShares, padding: Any) -> GlobalBatch:
    """Returns the feed's global batch. It is sliced only if every replica has rows.

    Per-worker batches are joined in rank order. `padding` has a value for each leaf, or None, with
    which batches of different widths are padded to the widest.
    """
    if not feed.is_global:
        batch = _joined(comm, [tf.nest.flatten(x) for x in feed.batches], padding)
        return batch if batch.is_divisible else batch.whole(comm)
    feed = feed.refitted()
    leaves, total = tf.nest.flatten(feed.batches[0]), int(feed.total)
    has_rows = tuple([_has_axes(x) and bool(feed.is_sliced or len(x) == total) for x in leaves])
    if feed.is_sliced and not all(has_rows):
        leaves = _gathered(comm, leaves, list(map(_is_composite, leaves)))
    return GlobalBatch(leaves, has_rows, bool(feed.is_sliced), shares.bounds(total))


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(_tf.dims_of(leaf))


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)


def _gathered(comm: Communicator, leaves: list[Any], chosen: Any) -> list[Any]:
    joined = iter(any_tensor.gather(comm, list(itertools.compress(leaves, chosen)), _LABEL))
    return [next(joined) if is_chosen else x for x, is_chosen in zip(leaves, chosen, strict=True)]


def _joined(comm: Communicator, batches: list[list[Any]], padding: Any) -> GlobalBatch:
    own = [[_described(x, int(rows.count_rows(leaves))) for x in leaves] for leaves in batches]
    (table,), _ = comm.all_gather([tf.constant(np.array(own, np.int64))], label=_LABEL)
    table = table.numpy()
    counts = table[:, 0, 0]
    is_used = (counts > 0) | (not counts.any())  # An empty batch may not know its widths.
    leaves, has_rows = [], []
    for i, parts in enumerate(zip(*batches, strict=True)):
        sums, shapes = table[is_used, i, 1], table[is_used, i, 2:]
        has_rows.append(_has_axes(parts[0]) and np.array_equal(shapes[:, 0], counts[is_used]))
        if has_rows[-1]:
            widths = shapes[:, 1 : parts[0].shape.rank]
            if (widths != widths[:1]).any() and padding[i] is None:
                raise _different_widths(widths)
            widest = widths.max(0, initial=0).tolist()
            leaves.append(rows.concat_rows([_padded(x, widest, padding[i]) for x in parts]))
        elif _is_composite(parts[0]):
            leaves.append(rows.concat_rows(parts))
        else:
            leaves.append(_shared(comm, parts, sums, is_used))
    leaves = _gathered(comm, leaves, list(map(_is_composite, leaves)))
    return GlobalBatch(leaves, tuple(has_rows), True, (0, *np.cumsum(counts).tolist()))


def _described(leaf: Any, count: int) -> list[int]:
    """Returns the batch's rows, a checksum of a tensor that has others, and its shape."""
    if not isinstance(leaf, tf.Tensor):
        return [count, 0, *[0] * _MOST_AXES]
    if leaf.shape.rank > _MOST_AXES:
        raise ValueError(f"A per-worker batch may have {_MOST_AXES} axes, not {leaf.shape.rank}.")
    checksum = 0 if leaf.shape[:1] == [count] else checksums.of_tensor(leaf)
    return [count, checksum, *leaf.shape, *[0] * (_MOST_AXES - leaf.shape.rank)]


def _padded(part: tf.Tensor, widths: list[int], value: Any) -> tf.Tensor:
    if part.shape[1:] == widths:
        return part
    if not len(part):
        return tf.zeros([0, *widths], part.dtype)
    margins = [[0, 0], *([0, new - old] for new, old in zip(widths, part.shape[1:], strict=True))]
    return tf.pad(part, margins, constant_values=value)


def _shared(comm: Communicator, parts: Any, sums: np.ndarray, is_used: np.ndarray) -> Any:
    """Returns a leaf that has no rows to join, and so must be the same in all batches."""
    if len(set(sums.tolist())) > 1:
        raise MismatchError(
            "The workers' own batches hold a tensor that has no row for each example, and differs "
            "between them, so they do not make one global batch. Repeat it for each example."
        )
    if parts[0] is None or is_used.all():
        return parts[0]
    root, local = divmod(int(is_used.argmax()), len(parts))
    return any_tensor.from_worker(comm, [parts[local]], _LABEL, root)[0]


def _different_widths(widths: np.ndarray) -> MismatchError:
    found = sorted(set(map(tuple, widths.tolist())))
    return MismatchError(
        f"The workers' own batches have examples of the shapes {', '.join(map(str, found[:4]))}, "
        "and nothing says how to pad them to one global batch. End the dataset with padded_batch, "
        "pad to a fixed shape, or have the model mask zeros."
    )
