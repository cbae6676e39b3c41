"""Distributes Keras variables made outside of the scope, and broadcasts the chief's values."""

import contextlib
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm import any_tensor
from tf_crossdev.keras import compat
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy import variables as tf_variables


def inner(variable: Any) -> Any:
    own = compat.tf_variable(variable) if isinstance(variable, keras.Variable) else variable
    return tf_variables.distributed_or_plain(own)


def adopt(strategy: tf.distribute.Strategy, variables: Iterable[Any]) -> bool:
    """Distributes those that are not yet, with the chief's values. Returns whether any was."""
    adopted = False
    for variable in variables:
        old = inner(variable)
        if getattr(old, "distribute_strategy", None) is strategy:
            continue
        adopted = True
        if not isinstance(variable, keras.Variable):
            tf_variables.adopt(strategy, variable)
            continue
        with _tf.outside_of_replicas(strategy):
            value = tf_variables.copies_of(old)[0].read_value()
            stays = _can_stay(old, strategy.extended.worker_devices[0])
            with tf_variables.adopting(old) if stays else contextlib.nullcontext():
                compat.reinitialize(variable, value)
            if isinstance(new := inner(variable), tf_variables.SyncOnReadVariable):
                new.assign(value)  # What has been counted so far counts once.
        _tf.give_key(new.values[0], _tf.key_of(old))
    return adopted


def _can_stay(variable: Any, device: str) -> bool:
    """Whether it can be the first copy. It may lie on a GPU that is now another worker's."""
    if isinstance(variable, _tf.DistributedVariable):
        return False
    own, wanted = map(tf.DeviceSpec.from_string, (variable.device, device))
    return bool(own.device_type == "CPU" == wanted.device_type or own == wanted)


def mirrored(owners: Iterable[Any], more: Iterable[Any] = ()) -> list[consistency.NamedVariable]:
    """The owners' variables and `more`, each once, but for those that are kept by replica."""
    names: dict[int, consistency.NamedVariable] = {}
    for variable in [*(variable for owner in owners for variable in owner.variables), *more]:
        if isinstance(own := inner(variable), _tf.MirroredVariable):
            names.setdefault(
                id(own), consistency.NamedVariable(getattr(variable, "path", own.name), own)
            )
    return list(names.values())


def copy_from_chief(model: Any, optimizers: Iterable[Any] = ()) -> None:
    """With the tensors that a layer has computed from them, as `Normalization` does."""
    comm = model.distribute_strategy.extended.comm
    variables = [variable for _, variable in mirrored([model, *optimizers])]
    comm.transact(lambda: _copy_from_chief(comm, model, variables))


def _copy_from_chief(comm: Any, model: Any, variables: list[Any]) -> None:
    differed = consistency.copy_from_chief(comm, variables, "the chief's weights")
    # An earlier attempt, before a loss, may have copied only the variables.
    pairs = zip(variables, differed, strict=True)
    changed = {id(variable) for variable, differs in pairs if differs or comm.is_elastic}
    for layer in compat.layers_of(model):
        if any(id(inner(variable)) in changed for variable in layer.weights):
            cached = {
                name: value
                for name, value in sorted(vars(layer).items())
                if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
            }
            if cached:
                label = f"what {type(layer).__name__} keeps in {list(cached)}"
                chiefs = any_tensor.from_worker(comm, list(cached.values()), label)
                vars(layer).update(zip(cached, chiefs, strict=True))
