"""Layouts: how a tensor of the one-process step is held by the replicas."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

from tf_crossdev.compiler import dims


class Replicated(enum.Enum):
    """Each worker holds the whole tensor, once."""

    REPLICATED = enum.auto()
    # The workers' copies may be unrelated, as after a `py_function`. Worker 0's counts.
    UNSYNCED = enum.auto()
    # Asked for by an op that needs the same bits everywhere, of a tensor that each worker has
    # computed by itself, and whose rounding may depend on its processor.
    IDENTICAL = enum.auto()


REPLICATED, UNSYNCED, IDENTICAL = Replicated


@dataclasses.dataclass(frozen=True)
class Split:
    """Each replica holds a slice along `axis`.

    The replicas share out `rows` rows, and each has at least one. The axis consists of `blocks`
    equal blocks, as after joining two batches, and each block has equally many entries for each
    row, as after merging the batch's axis with the next.
    """

    axis: int
    rows: dims.Dim
    blocks: int = 1
    is_even: bool = False  # It does not follow the batch's shares, even if it has as many rows.

    def at(self, axis: int, blocks: int | None = None) -> "Split":
        """Returns the same shares of the rows along another axis, or in other blocks."""
        return Split(axis, self.rows, self.blocks if blocks is None else blocks, self.is_even)

    def fits(self, shape: Sequence[dims.Dim | None] | None) -> bool:
        """Whether a tensor of that shape can provably be split so."""
        if shape is None or not 0 <= self.axis < len(shape):
            return False
        return dims.is_multiple(shape[self.axis], dims.product([self.rows, self.blocks]))


@dataclasses.dataclass(frozen=True)
class Partial:
    """The tensor is the element-wise reduction of what the replicas hold."""

    reducer: str = "Sum"  # The type of the op that reduces.


PARTIAL_SUM = Partial()

Layout = Replicated | Split | Partial


@dataclasses.dataclass
class Choice:
    """The layouts in which an op takes its inputs and gives its outputs."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    split: Split | None = None  # One of those, if the op runs on a share of the rows.
    # For each input that is a vector of global sizes, the element that must become the local one.
    sizes: Mapping[int, int] = dataclasses.field(default_factory=dict)

    @property
    def is_per_replica(self) -> bool:
        return not all(isinstance(x, Replicated) for x in (*self.inputs, *self.outputs))
