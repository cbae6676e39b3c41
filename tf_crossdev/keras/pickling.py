"""Pickles Keras objects for another process, with the user's classes and Keras's settings."""

import io
import tempfile
from collections.abc import Callable
from typing import Any

import keras

from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat

CLASSES = (keras.Layer, keras.Loss, keras.Metric, keras.Optimizer)


class GlobalSettings:
    """Copies Keras's settings and registered objects to the process that unpickles it."""

    def __reduce__(self) -> Any:
        config = keras.config
        settings = {
            "floatx": config.floatx(),
            "epsilon": config.epsilon(),
            "image_data_format": config.image_data_format(),
            "dtype_policy": config.dtype_policy().name,
        }
        return _apply_settings, (settings, dict(keras.saving.get_custom_objects()))


def _apply_settings(settings: dict[str, Any], registered: dict[str, Any]) -> None:
    for name, value in settings.items():
        getattr(keras.config, f"set_{name}")(value)
    keras.saving.get_custom_objects().update(registered)
    for name, definition in registered.items():
        if ">" in name:  # So that it is also saved under that name.
            keras.saving.register_keras_serializable(*name.split(">", 1))(definition)


def reduce(value: Any) -> Any:
    """Returns `value.__reduce__()` plus the user's classes, of which Keras pickles only names."""
    named: dict[str, Any] = {}

    def record(original: Original, definition: Any) -> str:
        name = original(definition)
        if not (getattr(definition, "__module__", None) or "").startswith("keras."):
            named[name] = definition
        return str(name)

    with Patches(
        lambda: [Patch(compat.REGISTERED_NAME.owner, compat.REGISTERED_NAME.name, record)]
    ).applied():
        rebuild, arguments, *rest = value.__reduce_ex__(5)
    return _rebuild, (named, rebuild, arguments), *rest


def _rebuild(named: dict[str, Any], rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        with keras.saving.custom_object_scope(named):
            return rebuild(*arguments)
    except Exception as error:
        for saved in (x for x in arguments if isinstance(x, io.BytesIO)):
            with tempfile.NamedTemporaryFile(suffix=".keras", delete=False) as file:
                file.write(saved.getvalue())
            raise CrossDevError(
                f"Keras cannot rebuild this object from its config: {error}\nIt is saved in "
                f"{file.name!r}. Build it yourself, and give that file to its load_weights."
            ) from error
        raise
