"""Adapts a Keras model that is made under our scope. Only the instance changes, not its class."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import (
    adoption,
    hooks,
    internals,
    loops,
    losses,
    metrics,
    optimizers,
    runner,
    saving,
)
from tf_crossdev.keras.functions import PredictFunction, StepFunction
from tf_crossdev.keras.patching import Patch, wrap
from tf_crossdev.strategy.datasets import DistributedDataset

Original = Callable[..., Any]

_KINDS = ("train", "test", "predict")
_LOOPS = ("fit", "evaluate", "predict", *(f"{kind}_on_batch" for kind in _KINDS))


def _adapt(model: Any) -> None:
    replacements: dict[str, Original] = {
        "compile": functools.partial(_compile, model),
        "save": saving.save_whole,
        "save_weights": saving.save_whole,
        "_aggregate_additional_loss": losses.additional_loss,
        # Keras would use up a batch to build the model; one process builds it in the first step.
        "_maybe_symbolic_build": lambda *_, **__: None,
    }
    for loop in _LOOPS:
        replacements[loop] = functools.partial(_loop, model, loop)
    for kind in _KINDS:
        replacements[f"make_{kind}_function"] = functools.partial(_make_function, model, kind)
    for name, replacement in replacements.items():
        # Looked up at each call, since a subclass of Model may still become a Functional.
        method = functools.partial(_method_of_class, model, name)
        functools.update_wrapper(method, getattr(model, name))
        internals.override(model, name, wrap(method, replacement))


def _method_of_class(model: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), name)(model, *args, **kwargs)


def _adopt_additions(model: Any) -> None:
    """The script may have added layers, metrics or an optimizer after the scope had ended."""
    strategy, layers = model.distribute_strategy, model._flatten_layers()
    held = [optimizer for layer in layers for optimizer in _optimizers_of(layer)]
    adopted = metrics.adopt(strategy, [metric for layer in layers for metric in layer.metrics])
    adopted |= adoption.adopt(strategy, model.variables)
    adopted |= optimizers.adopt(strategy, held)
    if adopted:
        for kind in _KINDS:
            setattr(model, f"{kind}_function", None)


def _optimizers_of(layer: Any) -> list[Any]:
    return optimizers.held_by(layer) if isinstance(layer, keras.Model) else []


def _compile(model: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    with model.distribute_strategy.scope():
        result = original(*args, **kwargs)
    _adopt_additions(model)
    return result


def _loop(model: Any, loop: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    # Whichever error a worker gets that has come here by itself, it shows this label.
    comm = model.distribute_strategy.extended.comm
    comm.barrier(f"Model.{loop}; on one worker only, call it inside strategy.alone()")
    runner.prepare_global_seed()
    _adopt_additions(model)
    if loop.startswith("predict"):
        model.make_predict_function()
        model.predict_function.gets_divided_batches = loop == "predict"
    with hooks.active(), loops.running():
        return original(*args, **kwargs)


def _make_function(model: Any, kind: str, _: Original, force: bool = False) -> None:
    name = f"make_{kind}_function"
    if getattr(type(model), name) is not getattr(keras.Model, name):
        raise CrossDevError(
            f"{type(model).__name__} overrides {name}, which MultiWorkerStrategy has to replace. "
            f"Override {kind}_step instead."
        )
    if force or getattr(model, f"{kind}_function") is None:
        function = PredictFunction if kind == "predict" else StepFunction
        setattr(model, f"{kind}_function", function(model, f"{kind}_step"))


def _init(original: Original, model: Any) -> None:
    original(model)
    if hooks.current_strategy() is not None and "fit" not in vars(model):
        _adapt(model)


def _forbids_xla(original: Original, model: Any) -> bool:
    return "fit" not in vars(model) and original(model)


def _is_dataset(original: Original, x: Any) -> bool:
    """Keras knows distributed datasets only by the names of TensorFlow's own."""
    return isinstance(x, DistributedDataset) or original(x)


def _init_epochs(original: Original, epochs: Any, *args: Any, **kwargs: Any) -> None:
    """Keras would count the batches of the user's dataset, which may differ by worker."""
    original(epochs, *args, **kwargs)
    divided = epochs._distributed_dataset
    if isinstance(divided, DistributedDataset) and isinstance(
        epochs.data_adapter, internals.data_adapters.TFDatasetAdapter
    ):
        epochs.data_adapter._dataset = divided
        epochs._num_batches = epochs.data_adapter.num_batches


_FOREIGN = (
    "This model was made outside of strategy.scope(), so it is not distributed. Create or load "
    "it under the scope, or use it outside."
)

PATCHES = [
    Patch(internals.Trainer, "__init__", _init),
    Patch(internals.TFEpochIterator, "__init__", _init_epochs),
    Patch(internals.data_adapters, "is_tf_dataset", _is_dataset),
    *(hooks.refusal(internals.Trainer, f"make_{kind}_function", _FOREIGN) for kind in _KINDS),
]
if hasattr(internals.trainer_module, "_uses_multi_replica_tf_distribute"):
    PATCHES.append(
        Patch(internals.trainer_module, "_uses_multi_replica_tf_distribute", _forbids_xla)
    )
