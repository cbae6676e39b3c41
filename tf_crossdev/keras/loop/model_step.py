"""Compiles a model's train, test or predict step, and traces it as Keras would in one process."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.compiler.program import TracedStep
from tf_crossdev.data.feeds import Feed
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.compiled_step import LABELS, CompiledStep


class ModelStep(CompiledStep):
    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind = model, kind
        self._is_by_spec, self._has_asked = model.steps_per_execution > 1, False
        step = getattr(model, f"{kind}_step")
        super().__init__(model.distribute_strategy, step, LABELS[kind], bool(model.jit_compile))

    def __call__(self, feeds: Sequence[Feed]) -> Any:
        """Makes a step on each feed, and returns the last one's results."""
        model, extended = self._model, self._extended
        with extended.running_whole_step(), self._group.comm.own_errors():
            if model.run_eagerly or tf.config.functions_run_eagerly():
                if self.explanation is None and not self._group.comm.is_elastic:
                    consistency.require_same_tables(self._group.comm, compat.layers_of(model))
                results = [self.run_eagerly(feed, self._mirrored) for feed in feeds][-1]
            else:
                is_repeated = model.steps_per_execution > 1 and self._kind != "predict"
                results = self.run(feeds, in_one_call=is_repeated)
        extended.explanations[model] = self.explanation
        return results

    def _mirrored(self) -> list[Any]:
        return [x for _, x in variables.mirrored([self._model, *optimizers.held_by(self._model)])]

    def specs_for(self, feed: Feed, traced: TracedStep | None) -> Any:
        """Some versions trace with the dataset's spec. Few steps can tell, so few pay for asking.

        Keras weighs the logged loss of each output by the batch's size only if the trace knows it,
        and each new trace restarts its stateful random ops.
        """
        iterator = feed.is_global and self._kind != "predict" and feed.iterator and feed.iterator()
        if not iterator or iterator.source.spec is None:
            return None
        if traced and not (self._has_asked or self._is_by_spec):
            self._has_asked = True
            can_tell = compat.output_loss_trackers(self._model) or traced.has_random_ops()
            self._is_by_spec = bool(can_tell) and not compat.traces_for_first_batch()
        return iterator.source.spec if self._is_by_spec else None

    def padding_for(self, feed: Feed) -> list[Any]:
        """A model that masks zeros has said that they are its padding."""
        padding = super().padding_for(feed)
        if not any(map(_masks_zeros, compat.layers_of(self._model))):
            return padding
        pairs = zip(padding, tf.nest.flatten(feed.batches[0]), strict=True)
        return [tf.zeros([], x.dtype) if own is None and x is not None else own for own, x in pairs]


def _masks_zeros(layer: Any) -> bool:
    is_masking = isinstance(layer, keras.layers.Masking) and layer.mask_value == 0
    return is_masking or getattr(layer, "mask_zero", False) is True
