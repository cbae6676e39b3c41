"""How a model's step is run. It is decided before the step is traced, and does not change."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import NamedTuple

from tf_crossdev.compiler.graphs.chance import Way
from tf_crossdev.compiler.graphs.lookups import Lookup


class Settings(NamedTuple):
    """The strategy's arguments that concern Keras."""

    merge_rows: bool | str
    own_loss: str | None
    sync_batch_norm: bool


class Compiled(enum.Enum):
    """What goes through XLA. No round can be inside."""

    NOTHING = enum.auto()
    MODEL = enum.auto()  # The model's forward and backward pass, as two functions.
    PASSES = enum.auto()  # All up to the update, as one.


@dataclasses.dataclass(frozen=True)
class Plan:
    own_step: bool  # The model has its own train_step, test_step or predict_step.
    hand_written: bool  # That, or its own compute_loss.
    same_widths: bool  # The replicas' batches are cut from one, so they differ only in their rows.
    open_rows: bool  # The step is traced for any number of rows.
    postpones: bool  # Only Keras's own code follows the update, so that can wait for the metrics.
    compiled: Compiled = Compiled.NOTHING
    whole_batch: bool = False  # Every replica computes the whole global batch.
    lookups: Mapping[str, Lookup] = dataclasses.field(default_factory=dict)  # By variable's key.
    draws: tuple[Way, ...] = ()  # Of the step's random draws, in their order.
