"""Gradient compression between hosts: fp16, bf16, and two bits with error feedback."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import packing
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.comm import quantization
from tf_crossdev.comm.communicator import Communicator, CrossHostAllReduce, Tensors

_NARROW = {"fp16": tf.float16, "bf16": tf.bfloat16}


@dataclasses.dataclass(frozen=True)
class TwoBit:
    """Sends each value as +threshold, -threshold or 0, and keeps the rest for the next step."""

    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, numbers.Real) or not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold must be a positive number, not {self.threshold!r}.")


class Residuals:
    """The quantization errors that are added to the next step's values, by the caller's keys."""

    def __init__(self, threshold: float) -> None:
        self.threshold = float(threshold)
        self._kept: dict[Any, tf.Variable] = {}

    def kept(self, key: Hashable, like: tf.Tensor) -> tf.Variable:
        key = (key, like.dtype, *like.shape)
        if key not in self._kept:
            with tf.init_scope():  # Made directly, so that no strategy mirrors it.
                zeros = tf.zeros(like.shape, like.dtype)
                self._kept[key] = _tf.ResourceVariable(zeros, trainable=False)
        return self._kept[key]

    def values(self) -> dict[Hashable, Any]:
        return {key[0]: variable.numpy() for key, variable in self._kept.items()}

    def codes(self, key: Hashable, values: tf.Tensor) -> tf.Tensor:
        kept = self.kept(key, values)
        codes, left = quantization.quantize(values, kept.value(), self.threshold)
        with tf.control_dependencies([kept.assign(left)]):
            return tf.identity(codes)


class Compressor:
    def __init__(self, compression: Any) -> None:
        self._kind: Any = TwoBit() if compression == "2bit" else compression
        self.residuals: Residuals | None = None
        if isinstance(self._kind, TwoBit):
            self.residuals = Residuals(self._kind.threshold)
        elif not isinstance(compression, str) or compression not in _NARROW:
            raise ValueError(
                'compression must be None, "fp16", "bf16", "2bit" or a '
                f"tf_crossdev.compression.TwoBit, not {compression!r}."
            )

    def crossing(self, keys: Sequence[Hashable | None], scale: Any = None) -> CrossHostAllReduce:
        """Returns an all-reduce that compresses the floating-point tensors that have a key.

        `scale()` is the factor that loss scaling has put on them. Thresholds and residuals are in
        units of the true gradient, since that factor is large and changes.
        """

        def all_reduce(
            comm: Communicator, tensors: Tensors, *, divisor: int, label: str
        ) -> list[tf.Tensor]:
            chosen = {
                i: x for i, x in enumerate(tensors) if keys[i] is not None and x.dtype.is_floating
            }
            if self.residuals:  # A residual needs a fixed shape.
                chosen = {i: x for i, x in chosen.items() if x.shape.num_elements()}
            rest = {i: x for i, x in enumerate(tensors) if i not in chosen}
            label = f"{label}\tcompression={self._kind!r}"
            sums: dict[int, tf.Tensor] = {}
            if rest:
                exact = comm.all_reduce(list(rest.values()), divisor=divisor, label=label)
                sums.update(zip(rest, exact, strict=True))
            if chosen:
                own = list(chosen.values())
                if self.residuals:
                    factor = 1.0 if scale is None else scale()
                    own = [scaled(x, 1 / factor) for x in own]
                    totals = _two_bit(comm, self.residuals, own, [keys[i] for i in chosen], label)
                    totals = [scaled(x, factor) for x in totals]
                else:
                    narrow = [tf.cast(x, _NARROW[self._kind]) for x in own]
                    totals = comm.all_reduce_narrow(narrow, label=label)
                for i, total in zip(chosen, totals, strict=True):
                    total = tf.cast(total, tensors[i].dtype)
                    sums[i] = total if divisor == 1 else total / divisor
            return [sums[i] for i in range(len(tensors))]

        return all_reduce


def _two_bit(
    comm: Communicator, residuals: Residuals, tensors: Tensors, keys: Sequence[Hashable], label: str
) -> list[tf.Tensor]:
    codes = packing.pack([residuals.codes(*pair) for pair in zip(keys, tensors, strict=True)])
    label += f"\tshapes {[x.shape.as_list() for x in tensors]}"
    (words,), _ = comm.all_gather([quantization.pack_codes(codes)[None]], label=label)
    total = quantization.sum_codes(words, codes.shape[0])
    return [
        tf.cast(steps, x.dtype) * residuals.threshold
        for steps, x in zip(packing.unpack(total, tensors), tensors, strict=True)
    ]
