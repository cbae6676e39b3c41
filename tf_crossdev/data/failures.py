"""What the workers are told when one's input fails, ends early, or is not the others'."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import MismatchError

PER_WORKER_ADVICE = "for data that differs by worker, use distribute_datasets_from_function"
DIFFERENT_BATCHES = "The workers read different batches"
DIFFERENT_GENERATORS = "The workers' generators yield different data"
DIFFERENT_LENGTHS = "The workers' datasets are not equally long"
WAYS_OUT = (
    "If they are meant to be the same, seed the data alike on all workers "
    "(keras.utils.set_random_seed). For per-worker data, use distribute_datasets_from_function. "
    "To take worker 0's batches and drop the others', pass divide_input=False to the strategy."
)


def different_data(ranks: Sequence[int], detail: str = "") -> MismatchError:
    who = (
        ", ".join(f"worker {rank}" for rank in ranks) + " and worker 0" if ranks else "The workers"
    )
    return MismatchError(
        f"{who} were given different data{detail}.\nEvery worker must pass "
        "the same arrays or dataset, which the strategy then divides. Seed whatever split or "
        f"shuffle made them; or use per-worker datasets: {PER_WORKER_ADVICE}."
    )


def require_same(comm: Communicator, summary: object, label: str) -> None:
    everyones = any_tensor.share(comm, summary, label)
    if ranks := [rank for rank, one in enumerate(everyones) if one != everyones[0]]:
        raise different_data(ranks)


def describe(rank: int, error: tf.errors.OpError, example: str = "") -> str:
    """As a text that can travel."""
    where = f", at {example}" if example else ""
    return f"{type(error).__name__}: worker {rank} could not read its input{where}: {error.message}"


def first_of(comm: Communicator, own: tf.Tensor) -> tf.Tensor:
    """The text of the first worker that has one, or an empty one."""
    (texts,) = any_tensor.gather(comm, [tf.reshape(own, [1])], "what is wrong with the input")
    return texts[tf.argmax(tf.sign(tf.strings.length(texts)))]


def raise_if_any(text: tf.Tensor) -> None:
    """With the class of the original error, unless a loop would take that for its end."""
    if message := text.numpy().decode(errors="replace"):
        name, _, rest = message.partition(": ")
        kind = getattr(tf.errors, name.replace("OutOfRange", "InvalidArgument"), None)
        raise (kind or tf.errors.UnknownError)(None, None, rest)
