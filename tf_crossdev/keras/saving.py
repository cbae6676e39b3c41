"""Patches each of Keras's ways to save to go through `writing.save`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch
from tf_crossdev.keras import compat
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.strategy.saving import checkpoints, writing
from tf_crossdev.strategy.saving.writing import CollectiveSave, FileLayout

# Methods that KerasHub gives its layers, and whether the path that they take names a folder.
_HUB_METHODS = {"export_to_transformers": True, "save_lora_weights": False, "save_to_preset": True}


def patches() -> list[Patch]:
    replacements: dict[Any, Original] = {
        compat.SAVE_MODEL: _save_model,
        compat.SAVE_STREAM: _save_stream,
        compat.SAVE_WEIGHTS: _save_weights,
        compat.SAVE_LEGACY: _save_legacy,
        # To learn their attributes, Keras creates an optimizer and more, on the saving worker only.
        compat.SKIPPED_ATTRIBUTES: checkpoints.without_strategy,
        compat.MAKE_FOLDERS: _make_folders,
        (keras.Model, "export"): _export,
    }
    return [
        *(Patch(seam[0], seam[1], new) for seam, new in replacements.items()),
        *(
            Patch(kind, name, _save_by_hub_method)
            for kind in set(_subclasses(keras.Layer))
            for name in _HUB_METHODS
            if inspect.isfunction(vars(kind).get(name))
        ),
    ]


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _make_folders(original: Original, path: Any) -> None:
    """Another worker may have made them since Keras looked."""
    with contextlib.suppress(FileExistsError):
        original(path)


def _save(
    model: Any, path: Any, write: Callable[[Any], Any], layout: FileLayout, skipped: Any = None
) -> None:
    objects = [*placeholders.tables_in(model), *getattr(model, "weights", ())]
    comm = checkpoints.group_that_holds(objects)
    collective = CollectiveSave(comm, lambda: compat.dry_run_save(model, skipped))
    with _tf.without_strategy():
        writing.save(path, write, layout, collective, objects)


def _save_model(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(model, filepath, *args, **kwargs).arguments
    is_folder = not given.get("zipped", True)
    if is_folder and str(filepath).endswith(".keras"):  # Keras raises its own error for that.
        original(model, filepath, *args, **kwargs)
    _save(model, filepath, lambda x: original(model, x, *args, **kwargs), FileLayout(is_folder))


def _save_stream(original: Original, model: Any, fileobj: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps saving to an open file, which pickling does too."""
    variables = getattr(model, "variables", ())
    writing.save(fileobj, lambda x: original(model, x, *args, **kwargs), objects=variables)


def _save_weights(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(model, filepath, *args, **kwargs).arguments
    is_sharded = given.get("max_shard_size") is not None
    layout = FileLayout(main_file=f"{Path(str(filepath)).stem}.json" if is_sharded else None)
    skipped = given.get("objects_to_skip")
    _save(model, filepath, lambda x: original(model, x, *args, **kwargs), layout, skipped)


def _save_legacy(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    placeholders.refuse_tables(model, "The legacy format .h5", "Save to a .keras file.")
    layout = FileLayout(makes_folder=True)
    _save(model, filepath, lambda x: original(model, x, *args, **kwargs), layout)


def _export(
    original: Original,
    model: Any,
    filepath: Any,
    format: str = "tf_saved_model",
    *args: Any,
    **kwargs: Any,
) -> Any:
    placeholders.refuse_tables(model, "export", "Export tf_crossdev.unshard(model) instead.")
    if format == "tf_saved_model":  # It calls `tf.saved_model.save`, which is patched too.
        return original(model, filepath, format, *args, **kwargs)
    layout = FileLayout(is_folder=format.endswith("saved_model"))
    return _save(model, filepath, lambda x: original(model, x, format, *args, **kwargs), layout)


def _save_by_hub_method(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(layer, *args, **kwargs)
    call.apply_defaults()
    parameter, path = [*call.arguments.items(), ("", None)][1]
    if not writing.is_path(path):
        return original(layer, *args, **kwargs)
    results = [None]

    def write(staged: str) -> None:
        call.arguments[parameter] = staged if isinstance(path, str) else Path(staged)
        results.append(original(*call.args, **call.kwargs))

    kind = f"{type(layer).__name__}.{original.__name__}"
    _save(layer, path, write, FileLayout(_HUB_METHODS[original.__name__], kind=kind))
    return results[-1]
