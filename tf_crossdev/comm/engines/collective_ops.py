"""Builds the "collective" engine's operations from TensorFlow's collective ops.

Those ops crash on empty tensors, know few dtypes and compare nothing. So every collective starts
by gathering fingerprints, and data travels in a few packs that are never empty.
"""

import contextlib
import enum
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import encoding, packing
from tf_crossdev._util.tensors.arithmetic import HALF_DTYPES, divide_and_narrow
from tf_crossdev.comm import labels, size_checks
from tf_crossdev.comm.communicator import Tensors
from tf_crossdev.errors import MismatchError

_SUMMABLE = (tf.float32, tf.float64, tf.int32, tf.int64, tf.float16, tf.bfloat16)
_FIRST_GROUP_KEY = 1 << 24  # Far from the keys of TensorFlow's own strategies.
_KEYS_PER_COLLECTIVE = 32
_MAX_OPTIONAL_IN_A_ROW = 2  # As in the exchange of sparse values.
_MAX_COUNT = 1 << 46  # The counts of all of a call's tensors add up without overflow.
_DIFFERS = "did not ask for what this worker did, which is:"


class _Use(enum.IntEnum):
    """TensorFlow ties a pair of keys to one op, dtype and shape for good.

    So the group key says what a collective is used for, and the instance key is its length.
    """

    GATHER = 0
    ROWS = 1
    WORDS = 2
    SUM = 8  # And up, by dtype.
    SUM_ON_GPU = 16


class CollectiveOpBuilder:
    """Builds or runs the ops of one collective."""

    def __init__(
        self, rank: int, names: Sequence[str], number: int, keys: int = 0, timeout: float = 0
    ) -> None:
        """Collectives that may run at the same time need different `keys`."""
        self._rank, self._names, self._size, self._number = rank, names, len(names), number
        self._first_key = _FIRST_GROUP_KEY + keys * _KEYS_PER_COLLECTIVE
        self._timeout = timeout
        self.bytes_sent = 0  # Where it is known before the ops run.

    def all_reduce(
        self, tensors: Tensors, divisor: int, label: str, *, widen: bool, gpu: str | None = None
    ) -> list[tf.Tensor]:
        label += f"\tdivided by {divisor}" * (divisor != 1)
        floats = {i: x for i, x in enumerate(tensors) if gpu and x.dtype.is_floating}
        others = {i: x for i, x in enumerate(tensors) if i not in floats}
        with tf.control_dependencies([self._agree("all-reduce", label, tensors)]):
            sums = self._sums(others, divisor, HALF_DTYPES if widen else (), _Use.SUM, "ring")
            with tf.device(gpu) if gpu else contextlib.nullcontext():
                # TensorFlow's NCCL path takes no bfloat16.
                widened = HALF_DTYPES if widen else [tf.bfloat16]
                sums |= self._sums(floats, divisor, widened, _Use.SUM_ON_GPU, "nccl")
        return [sums[i] for i in range(len(tensors))]

    def _sums(
        self,
        tensors: dict[int, tf.Tensor],
        divisor: int,
        widened: Collection[tf.DType],
        use: _Use,
        hint: str,
    ) -> dict[int, tf.Tensor]:
        numbers, sums = {i: _as_summable(x, widened) for i, x in tensors.items()}, {}
        for kind, dtype in enumerate(_SUMMABLE):
            if own := {i: x for i, x in numbers.items() if x.dtype == dtype}:
                total = self._sum(packing.pack([*own.values()]), use + kind, hint)
                with tf.control_dependencies([total]):
                    for i, x in zip(own, packing.unpack(total, [*own.values()]), strict=True):
                        sums[i] = _from_summable(x, tensors[i], divisor)
        return sums

    def broadcast(self, tensors: Tensors, root: int, label: str) -> list[tf.Tensor]:
        label += f"\tfrom worker {root}"
        with tf.control_dependencies([self._agree("broadcast", label, tensors)]):
            own = [encoding.to_words(tensor) for tensor in tensors]
            words = packing.join(own)
            words = self._sum(words if self._rank == root else tf.zeros_like(words), _Use.WORDS)
        return [
            encoding.from_words(piece, tensor.dtype, tf.shape(tensor, tf.int64))
            for piece, tensor in zip(packing.unpack(words, own), tensors, strict=True)
        ]

    def all_gather(self, tensors: Tensors, optional: bool, label: str) -> list[tf.Tensor]:
        """Returns the gathered tensors, and then their row counts."""
        shapes = [tf.shape(tensor, tf.int64) for tensor in tensors]

        def gather() -> list[tf.Tensor]:
            own = [encoding.to_words(tensor) for tensor in tensors]
            sizes = [[shape[0], tf.size(x, tf.int64)] for shape, x in zip(shapes, own, strict=True)]
            counts = self._gather_counts(tf.reshape(tf.convert_to_tensor(sizes), [-1]))
            rows, lengths = counts[:, 0::2], counts[:, 1::2]
            everyones = self._gather_ragged(packing.join(own), tf.reduce_sum(lengths, 1))
            pieces = [tf.split(x, lengths[r], num=len(own)) for r, x in enumerate(everyones)]

            def part(rank: int, i: int) -> tf.Tensor:
                shape = tf.concat([rows[rank, i : i + 1], shapes[i][1:]], 0)
                return encoding.from_words(pieces[rank][i], tensors[i].dtype, shape)

            joined = [
                tf.concat([part(r, i) for r in range(self._size)], 0) for i in range(len(own))
            ]
            return [*joined, tf.transpose(rows)]

        def cancelled() -> list[tf.Tensor]:
            return [*(x[:0] for x in tensors), -tf.ones([len(tensors), self._size], tf.int64)]

        go_on = self._agree("all-gather", label, tensors, optional=optional)
        return list(tf.cond(go_on, gather, cancelled))

    def _agree(
        self, operation: str, label: str, tensors: Tensors, *, optional: bool = False
    ) -> tf.Tensor:
        """Compares the workers' requests. Returns false if an optional one is cancelled."""
        details = label.replace("\n", " ").split("\t")[1:]
        heading = "\t".join([labels.title(operation, label), *details])
        lines = [heading, *(_describe(x, ragged=operation == "all-gather") for x in tensors)]
        text = tf.strings.reduce_join(tf.convert_to_tensor(lines), separator="\n")
        own = tf.concat([tf.bitcast(tf.fingerprint(text[None]), tf.int64), [int(optional)]], 0)

        def gather() -> tf.Tensor:
            return self._gather(own, _Use.ROWS)

        def mixed(headers: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(tf.not_equal(headers[:, 1], own[1]))

        headers = gather()
        if tf.executing_eagerly():
            while not optional and mixed(headers):
                headers = gather()
        elif not optional:  # No loop, since collectives match only within one iteration.
            for _ in range(_MAX_OPTIONAL_IN_A_ROW):
                headers = tf.cond(mixed(headers), gather, lambda same=headers: same)
        go_on = tf.logical_not(mixed(headers) & optional)
        differing = go_on & tf.not_equal(headers[:, 0], own[0])
        if tf.executing_eagerly():
            if tf.reduce_any(differing):
                raise self._mismatch(text)
            return go_on
        others = tf.boolean_mask(self._names, differing)
        report = [f"workers disagree in collective {self._number}:", others, _DIFFERS, text]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=tf.equal(tf.size(others), 0), data=report, summarize=64)]
        ):
            return tf.identity(go_on)

    def _mismatch(self, text: tf.Tensor) -> MismatchError:
        """Gathers every worker's description of its request, and returns the error."""
        letters = tf.cast(tf.io.decode_raw(text, tf.uint8), tf.int32)
        lengths = self._gather_counts(tf.size(letters, tf.int64)[None])[:, 0]
        everyones = self._gather_ragged(letters, lengths)
        texts = [encoding.to_string(x).numpy().decode(errors="replace") for x in everyones]
        return labels.mismatch(self._number, self._names, texts)

    def _collective(
        self, op: Any, vector: tf.Tensor, use: int, hint: str, **options: Any
    ) -> tf.Tensor:
        length = tf.size(vector, tf.int64)
        self.bytes_sent += (vector.shape.num_elements() or 0) * vector.dtype.size
        return op(
            input=vector,
            group_size=self._size,
            group_key=self._first_key + int(use),
            instance_key=tf.cast(length % 2**31, tf.int32),
            ordering_token=[],
            communication_hint=hint,
            timeout_seconds=self._timeout,
            **options,
        )

    def _sum(self, vector: tf.Tensor, use: int, hint: str = "ring") -> tf.Tensor:
        def reduce() -> tf.Tensor:
            op = tf.raw_ops.CollectiveReduceV2
            return self._collective(op, vector, use, hint, merge_op="Add", final_op="Id")

        if (known := vector.shape.num_elements()) is not None:
            return reduce() if known else tf.identity(vector)
        return tf.cond(tf.size(vector, tf.int64) > 0, reduce, lambda: vector)

    def _gather(self, vector: tf.Tensor, use: int) -> tf.Tensor:
        """Returns a row from each worker. All vectors are equally long, and not empty."""
        joined = self._collective(tf.raw_ops.CollectiveGatherV2, vector, use, "ring")
        return tf.reshape(joined, [self._size, vector.shape.num_elements() or -1])

    def _gather_counts(self, own: tf.Tensor) -> tf.Tensor:
        """Gathers sizes and checks them. TensorFlow would take -1 for "whatever is left"."""
        counts = self._gather(own, _Use.ROWS)
        possible = (counts >= 0) & (counts < _MAX_COUNT)
        return size_checks.required(possible, "an impossible size", [counts])[0]

    def _gather_ragged(self, words: tf.Tensor, lengths: tf.Tensor) -> list[tf.Tensor]:
        padding = tf.reduce_max(lengths) - lengths[self._rank] + 1
        rows = self._gather(tf.concat([words, tf.zeros([padding], tf.int32)], 0), _Use.GATHER)
        return [rows[rank, : lengths[rank]] for rank in range(self._size)]


def _describe(tensor: tf.Tensor, ragged: bool) -> Any:
    start = f"{tensor.dtype.name}[{'*' * ragged}"
    known = tensor.shape[int(ragged) :]
    if known.is_fully_defined():
        return start + ", " * (ragged and len(known) > 0) + ", ".join(map(str, known)) + "]"
    dims = tf.strings.as_string(tf.shape(tensor, tf.int64)[int(ragged) :])
    return start + tf.strings.reduce_join(tf.concat([[""] * ragged, dims], 0), separator=", ") + "]"


def _as_summable(tensor: tf.Tensor, widened: Collection[tf.DType]) -> tf.Tensor:
    dtype = tensor.dtype
    if dtype.is_complex:
        return tf.bitcast(tensor, dtype.real_dtype)
    if dtype in widened:
        return tf.cast(tensor, tf.float32)
    return (
        tensor if dtype in _SUMMABLE else tf.cast(tensor, tf.int64 if dtype.size > 2 else tf.int32)
    )


def _from_summable(total: tf.Tensor, like: tf.Tensor, divisor: int) -> tf.Tensor:
    if like.dtype.is_integer:
        return tf.cast(total, like.dtype)
    total = divide_and_narrow(total, divisor, like.dtype)
    return tf.bitcast(total, like.dtype) if like.dtype.is_complex else total
