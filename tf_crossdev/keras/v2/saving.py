"""Sends each of tf_keras's ways to save through the one way to save."""

import contextlib
import inspect
from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original, Patch
from tf_crossdev.strategy.extended import Extended
from tf_crossdev.strategy.saving import writing
from tf_crossdev.strategy.saving.failed_steps import require_whole_step
from tf_crossdev.strategy.saving.writing import Layout
from tf_crossdev.strategy.variables import SyncOnReadVariable

_HDF5 = (".h5", ".hdf5", ".keras")


def patches() -> list[Patch]:
    """The public `save_model` cannot be replaced, so what it calls is too."""
    from tf_keras.src.saving import saving_api, saving_lib
    from tf_keras.src.saving.legacy import save

    return [
        *(Patch(module, "save_model", _save) for module in (saving_api, saving_lib, save)),
        Patch(saving_api, "save_weights", _save),
        Patch(saving_api, "load_weights", _load),
    ]


def _alone(model: Any) -> contextlib.AbstractContextManager[None]:
    """Metrics are saved too, and reading them would be a collective."""
    extended = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    return extended.alone() if isinstance(extended, Extended) else contextlib.nullcontext()


def _save(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(model, filepath, *args, **kwargs)
    given = call.arguments
    kind = given.get("save_format") or kwargs.get("save_format")
    is_file = str(filepath).endswith(_HDF5) or kind not in (None, "tf", "tensorflow")
    is_checkpoint = original.__name__ == "save_weights" and not is_file
    asks = not given.get("overwrite", True) and tf.io.gfile.exists(str(filepath))
    require_whole_step(model.weights if model.built else ())
    with _alone(model):
        if is_checkpoint or not tf.executing_eagerly():  # `tf.train.Checkpoint` writes that.
            original(model, filepath, *args, **kwargs)
        elif not asks or _may_overwrite(filepath):
            layout = Layout(is_folder=not is_file, makes_folder=True)
            if "overwrite" in given:
                given["overwrite"] = True  # A draft's folder exists.
            writing.save(
                filepath, lambda x: original(model, x, *call.args[2:], **call.kwargs), layout
            )


def _may_overwrite(path: Any) -> bool:
    from tf_keras.src.utils import io_utils

    return bool(io_utils.ask_to_proceed_with_overwrite(path))


def _load(original: Original, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """tf_keras assigns layer by layer, so a load that fails is undone."""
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
