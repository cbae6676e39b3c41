"""The errors that all workers get when one worker's input fails or differs from the others'."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import MismatchError

DIFFERENT_BATCHES = "The workers read different batches"
DIFFERENT_GENERATORS = "The workers' generators yield different data"
DIFFERENT_LENGTHS = "The workers' datasets are not equally long"
REMEDIES = (
    "If they are meant to be the same, seed the data alike on all workers "
    "(keras.utils.set_random_seed). For per-worker data, use strategy.per_worker. "
    "To take worker 0's batches and drop the others', pass divide_input=False to the strategy."
)


def different_data(ranks: Sequence[int], detail: str = "") -> MismatchError:
    """`ranks` are the workers whose data is not worker 0's, if they are known."""
    who = ", ".join(f"worker {rank}" for rank in ranks) + " and worker 0"
    return MismatchError(
        f"{who if ranks else 'The workers'} were given different data{detail}.\nEvery worker must "
        "pass the same arrays or dataset, which the strategy then divides. Seed whatever split or "
        "shuffle made them, or mark each worker's own data with strategy.per_worker."
    )


def require_same(comm: Communicator, summary: object) -> None:
    by_rank = any_tensor.share(comm, summary, "comparing the workers' input data")
    if ranks := [rank for rank, theirs in enumerate(by_rank) if theirs != by_rank[0]]:
        raise different_data(ranks)


def describe_unequal_rows(batch: Any) -> tf.Tensor:
    counts = [
        "batch" + "".join(f"[{key!r}]" for key in path) + " has " + tf.as_string(rows.count_rows(x))
        for path, x in _tf.flatten_with_tuple_paths(batch)
        if rows.has_rows(x)
    ]
    start = "the tensors of a batch have different numbers of rows, so it cannot be divided: "
    return start + tf.strings.join(counts, ", ")


def describe(rank: int, error: tf.errors.OpError, example: str = "") -> str:
    """Returns the error's class and message, as one string that `raise_if_any` takes apart."""
    where = f", at {example}" if example else ""
    return f"{type(error).__name__}: worker {rank} could not read its input{where}: {error.message}"


def first_of(comm: Communicator, description: Any) -> tf.Tensor:
    """Returns the description of the first worker whose own is not empty, or an empty one."""
    (texts,) = any_tensor.gather(comm, [tf.reshape(description, [1])], "reporting an input error")
    return texts[tf.argmax(tf.sign(tf.strings.length(texts)))]


def raise_if_any(description: tf.Tensor) -> None:
    """The error keeps its class, unless a loop would take that for the end of the data."""
    if text := description.numpy().decode(errors="replace"):
        name, _, message = text.partition(": ")
        kind = getattr(tf.errors, name.replace("OutOfRange", "InvalidArgument"), None)
        raise (kind or tf.errors.UnknownError)(None, None, message)
