"""Adapts a Keras model that is made under our scope. Only the instance changes, not its class."""

import contextlib
import functools
from typing import Any

import keras

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, override
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat, loop_arguments
from tf_crossdev.keras.adapters import metrics, optimizers, random_ops, variables
from tf_crossdev.keras.loop import passes
from tf_crossdev.keras.loop.functions import PredictFunction, StepFunction
from tf_crossdev.strategy.extended import current_strategy

KINDS = ("train", "test", "predict")
LOOPS = ("fit", "evaluate", "predict", *(f"{kind}_on_batch" for kind in KINDS))
_SAVERS = ("save", "save_weights", "load_weights", "export")


def is_ours(model: Any) -> bool:
    return "fit" in vars(model)


def init(original: Original, model: Any) -> None:
    original(model)
    if current_strategy() is not None:
        _adapt(model)


def _adapt(model: Any) -> None:
    loops = {name: functools.partial(loop, name) for name in LOOPS}
    makers = {f"make_{k}_function": functools.partial(_make_function, k) for k in KINDS}
    savers = dict.fromkeys(_SAVERS, _hooked)  # For a model that outlives its strategy.
    override(model, compile=_compile, **savers, **loops, **makers)


def adopt(model: Any, strategy: Any) -> None:
    """Makes a plain model as if it had been made under the scope. Its loops take its variables."""
    compat.set_model_strategy(model, strategy)
    _adapt(model)
    vars(model)["crossdev_is_adopted"] = True
    for kind in KINDS:
        setattr(model, f"{kind}_function", None)


def _adopt_additions(model: Any) -> None:
    """The script may have added layers, metrics or an optimizer after the scope had ended."""
    strategy, layers = model.distribute_strategy, compat.layers_of(model)
    held = [o for one in layers if isinstance(one, keras.Model) for o in optimizers.held_by(one)]
    adopted = metrics.adopt(strategy, [metric for layer in layers for metric in layer.metrics])
    adopted |= variables.adopt(strategy, model.variables)
    adopted |= optimizers.adopt(strategy, held)
    for kind in KINDS if adopted else ():
        setattr(model, f"{kind}_function", None)


def _compile(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with model.distribute_strategy.scope():
        result = original(model, *args, **kwargs)
    _adopt_additions(model)
    return result


def _hooked(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with model.distribute_strategy.extended.scope_hook():
        return original(model, *args, **kwargs)


def loop(name: str, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    extended = model.distribute_strategy.extended
    # A script for one process may predict in the threads of its input, or in a forked process.
    is_aside = "crossdev_is_adopted" in vars(model) and not extended.is_own_thread
    with extended.alone() if is_aside else contextlib.nullcontext():
        # A worker that calls it alone fails in this collective, whose label gives the advice.
        label = f"Model.{name}; on one worker only, call it inside strategy.alone()"
        random_ops.agree_on_global_seed(extended.comm, label)
        _adopt_additions(model)
        given = loop_arguments.unwrap(getattr(compat.Trainer, name), args, kwargs)
        with passes.loop_running(model, given.per_worker):
            return _hooked(original, model, *given.args, **given.kwargs)


def _make_function(kind: str, _: Original, model: Any, force: bool = False) -> None:
    name = f"make_{kind}_function"
    if getattr(type(model), name) is not getattr(keras.Model, name):
        raise CrossDevError(
            f"{type(model).__name__} overrides {name}, which MultiWorkerStrategy has to replace. "
            f"Override {kind}_step instead."
        )
    if force or getattr(model, f"{kind}_function") is None:
        function = PredictFunction if kind == "predict" else StepFunction
        setattr(model, f"{kind}_function", function(model, kind))


def build_early(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    """Keras would use up a batch to build the model; one process builds it in the first step."""
    if not is_ours(model):
        original(model, *args, **kwargs)


def forbids_xla(original: Original, model: Any) -> bool:
    return not is_ours(model) and original(model)


def auto_xla(original: Original, model: Any) -> bool:
    """Resolves `jit_compile="auto"` as in one process."""
    if not is_ours(model):
        return bool(original(model))
    with compat.strategy_hidden(model), _tf.without_strategy():
        return bool(original(model))
