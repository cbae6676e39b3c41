"""Adds the recorder to a call of `fit`, and removes the callbacks that write files."""

import inspect
from typing import Any

import keras

from tf_crossdev._util.patching import Original
from tf_crossdev.cli.verify.recorder import Recorder
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop.callbacks import WRITERS
from tf_crossdev.strategy.consistency import NamedVariable


def fit(original: Original, model: Any, recorder: Recorder, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    given = call.arguments.get("callbacks") or []
    kept = keras.tree.flatten(getattr(given, "callbacks", given))
    kept = [callback for callback in kept if not isinstance(callback, WRITERS)]
    call.arguments.update(callbacks=[*kept, _RecordingCallback(recorder)], verbose=0)
    original(*call.args, **call.kwargs)


class _RecordingCallback(keras.callbacks.Callback):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._first_batch = recorder, 0

    def _watched(self) -> list[NamedVariable]:
        model = self.model
        metrics = {id(variables.inner(variable)) for variable in model.metrics_variables}
        named = variables.mirrored([model, *optimizers.held_by(model)])
        return [x for x in named if id(x.variable) not in metrics and x.variable.dtype != "string"]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch = batch
        self._recorder.begin(self._watched)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._recorder.start_clock()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        recorder = self._recorder
        recorder.stop_clock()
        recorder.explanation = recorder.explanation or recorder.strategy.explain(self.model)
        recorder.has_16_bits = any("16" in x.compute_dtype for x in compat.layers_of(self.model))
        losses = {key: float(x) for key, x in (logs or {}).items() if key.endswith("loss")}
        recorder.step(self._watched(), losses, batch + 1 - self._first_batch)
