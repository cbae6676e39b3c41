"""Stops Keras from saving a sharded table in memory, or copying a model without its rows."""

from typing import Any

from tf_crossdev._util.patching import Original
from tf_crossdev.keras.sharded import placeholders


def fits_in_memory(original: Original, model: Any) -> bool:
    """Says no for a model with a table, or Keras would assemble the whole file in memory."""
    return not placeholders.tables_in(model) and original(model)


def refuse_if_sharded(what: str, advice: str) -> Original:
    """Returns a replacement for a layer's method, which raises if the layer has a table."""

    def refuse(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
        placeholders.refuse_tables(layer, what, advice)
        return original(layer, *args, **kwargs)

    return refuse


def check_early_stopping(original: Original, callback: Any, *args: Any, **kwargs: Any) -> Any:
    if callback.restore_best_weights:
        advice = "Use ModelCheckpoint(save_best_only=True), and load its file afterwards."
        placeholders.refuse_tables(callback.model, "restore_best_weights", advice)
    return original(callback, *args, **kwargs)
