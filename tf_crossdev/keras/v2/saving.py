"""Patches tf_keras's saves to go through `writing.save`, and its failed loads to be undone."""

import contextlib
import inspect
from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original, Patch
from tf_crossdev.strategy.extended import Extended
from tf_crossdev.strategy.saving import writing
from tf_crossdev.strategy.variables import SyncOnReadVariable

_HDF5 = (".h5", ".hdf5", ".keras")


def patches() -> list[Patch]:
    from tf_keras.src.saving import saving_api, saving_lib
    from tf_keras.src.saving.legacy import save

    return [  # The public `save_model` cannot be patched, so the functions that it calls are too.
        *(Patch(module, "save_model", _save) for module in (saving_api, saving_lib, save)),
        Patch(saving_api, "save_weights", _save),
        Patch(saving_api, "load_weights", _load),
    ]


def _alone(model: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context without collectives. Metrics are saved too, which would take some."""
    extended = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    return extended.alone() if isinstance(extended, Extended) else contextlib.nullcontext()


def _save(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    from tf_keras.src.utils import io_utils

    def write(path: Any) -> None:
        original(model, path, *call.args[2:], **call.kwargs)

    call = inspect.signature(original).bind(model, filepath, *args, **kwargs)
    given = call.arguments
    kind = given.get("save_format") or kwargs.get("save_format")
    is_file = str(filepath).endswith(_HDF5) or kind not in (None, "tf", "tensorflow")
    is_checkpoint = original.__name__ == "save_weights" and not is_file
    must_ask = not given.get("overwrite", True) and tf.io.gfile.exists(str(filepath))
    with _alone(model):
        if is_checkpoint or not tf.executing_eagerly():  # It calls the patched `Checkpoint.write`.
            write(filepath)
        elif not must_ask or io_utils.ask_to_proceed_with_overwrite(filepath):
            layout = writing.FileLayout(is_folder=not is_file, makes_folder=True)
            if "overwrite" in given:
                given["overwrite"] = True  # A folder that is staged exists already.
            writing.save(filepath, write, layout, objects=model.weights if model.built else ())


def _load(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Undoes a load that fails, since tf_keras assigns layer by layer."""
    if not (str(filepath).endswith(_HDF5) and tf.executing_eagerly()):
        return original(model, filepath, *args, **kwargs)
    variables = model._flatten(predicate=lambda x: isinstance(x, tf.Variable))
    state = getattr(model.optimizer, "variables", [])
    variables = [*variables, *(state() if callable(state) else state)]
    with tf.device("/device:CPU:0"):
        before = [(x, tf.identity(x)) for x in variables if not isinstance(x, SyncOnReadVariable)]
    try:
        return original(model, filepath, *args, **kwargs)
    except Exception:
        for variable, value in before:
            variable.assign(value)
        raise
