"""Sends each of Keras's ways to save through the one way to save."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch
from tf_crossdev.keras import compat
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.saving import checkpoints, writing
from tf_crossdev.strategy.saving.failed_steps import require_whole_step
from tf_crossdev.strategy.saving.writing import Layout, Team

# Methods that KerasHub gives its layers, and whether the path that they take names a folder.
_OF_SUBCLASSES = {
    "export_to_transformers": True,
    "save_lora_weights": False,
    "save_to_preset": True,
}


def patches() -> list[Patch]:
    replacements: dict[Any, Original] = {
        compat.SAVE_MODEL: _save_model,
        compat.SAVE_STREAM: _save_stream,
        compat.SAVE_WEIGHTS: _save_weights,
        compat.SAVE_LEGACY: _save_legacy,
        compat.STOCK_ATTRIBUTES: _without_strategy,
        (keras.Model, "export"): _export,
    }
    return [
        *(Patch(seam[0], seam[1], new) for seam, new in replacements.items()),
        *(
            Patch(kind, name, _save_by_method)
            for kind in set(_subclasses(keras.Layer))
            for name in _OF_SUBCLASSES
            if inspect.isfunction(vars(kind).get(name))
        ),
    ]


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _without_strategy(original: Original, *args: Any) -> Any:
    """To learn their attributes, Keras makes an optimizer and more, on only the saving worker."""
    with _tf.without_strategy():
        return original(*args)


def _save(
    model: Any, path: Any, write: Callable[[Any], Any], layout: Layout, skipped: Any = None
) -> None:
    held = [*placeholders.tables_in(model), *getattr(model, "weights", ())]
    require_whole_step(held)
    comm = checkpoints.group_that_holds(held)
    team = Team(comm, lambda: compat.pretend_to_save(model, skipped))
    with _tf.without_strategy():
        writing.save(path, write, layout, team)


def _save_model(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(model, filepath, *args, **kwargs).arguments
    is_folder = not given.get("zipped", True)
    if is_folder and str(filepath).endswith(".keras"):  # Keras refuses it.
        original(model, filepath, *args, **kwargs)
    _save(model, filepath, lambda x: original(model, x, *args, **kwargs), Layout(is_folder))


def _save_stream(original: Original, model: Any, fileobj: Any, *args: Any, **kwargs: Any) -> None:
    """Pickling comes here."""
    require_whole_step(getattr(model, "variables", ()))
    writing.save(fileobj, lambda x: original(model, x, *args, **kwargs))


def _save_weights(
    original: Original,
    model: Any,
    filepath: Any,
    max_shard_size: Any = None,
    objects_to_skip: Any = None,
) -> None:
    name = os.path.basename(str(filepath))
    anchor = name if max_shard_size is None else f"{os.path.splitext(name)[0]}.json"
    write = functools.partial(
        original, model, max_shard_size=max_shard_size, objects_to_skip=objects_to_skip
    )
    _save(model, filepath, write, Layout(anchor=anchor), objects_to_skip)


def _save_legacy(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    placeholders.refuse_tables(model, "The legacy format .h5", "Save to a .keras file.")
    _save(model, filepath, lambda x: original(model, x, *args, **kwargs), Layout(makes_folder=True))


def _export(
    original: Original,
    model: Any,
    filepath: Any,
    format: str = "tf_saved_model",
    *args: Any,
    **kwargs: Any,
) -> Any:
    placeholders.refuse_tables(model, "export", "Export tf_crossdev.unshard(model) instead.")
    if format == "tf_saved_model":  # `tf.saved_model.save` writes that.
        return original(model, filepath, format, *args, **kwargs)
    layout = Layout(is_folder=format.endswith("saved_model"))
    return _save(model, filepath, lambda x: original(model, x, format, *args, **kwargs), layout)


def _save_by_method(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(layer, *args, **kwargs)
    call.apply_defaults()
    parameter, path = [*call.arguments.items(), ("", None)][1]
    if not writing.is_path(path):
        return original(layer, *args, **kwargs)
    results = [None]

    def write(draft: str) -> None:
        call.arguments[parameter] = draft if isinstance(path, str) else Path(draft)
        results.append(original(*call.args, **call.kwargs))

    kind = f"{type(layer).__name__}.{original.__name__}"
    _save(layer, path, write, Layout(_OF_SUBCLASSES[original.__name__], kind=kind))
    return results[-1]
