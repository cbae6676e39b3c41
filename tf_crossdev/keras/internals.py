"""Everything private that we use of Keras, and the check that it is as we know it."""

import inspect
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.backend.tensorflow.trainer import concat as concat_outputs
from keras.src.losses import loss as loss_module
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers import trainer as trainer_module
from keras.src.trainers.compile_utils import CompileMetrics, MetricsList

Trainer = next(c for c in keras.Model.__mro__ if c.__module__.endswith("tensorflow.trainer"))

# What we replace or call, with its parameters.
SEAMS: list[tuple[Any, str, str]] = [
    (Trainer, "__init__", "self"),
    (Trainer, "make_train_function", "self force"),
    (Trainer, "make_test_function", "self force"),
    (Trainer, "make_predict_function", "self force"),
    (Trainer, "_maybe_symbolic_build", "self iterator data_batch"),
    (Trainer, "_aggregate_additional_loss", "self loss"),
    (loss_module, "reduce_weighted_values", "values sample_weight mask reduction dtype"),
    (loss_module, "apply_mask", "sample_weight mask dtype reduction"),
    (loss_module, "scale_loss_for_distribution", "value"),
    (loss_module, "unscale_loss_for_distribution", "value"),
    (data_adapters, "is_tf_dataset", "x"),
    (keras.Loss, "__call__", "self y_true y_pred sample_weight"),
    (keras.Variable, "_initialize", "self value"),
    (keras.Layer, "_flatten_layers", "self include_self recursive"),
    (keras.layers.BatchNormalization, "_moments", "self inputs mask"),
    (keras.random.SeedGenerator, "next", "self ordered"),
    (keras.callbacks.CallbackList, "_configure_async_dispatch", "self callbacks"),
    (BaseOptimizer, "apply", "self grads trainable_variables"),
    (BaseOptimizer, "apply_gradients", "self grads_and_vars"),
]


def unrecognised() -> list[str]:
    """The seams that this Keras lacks, or has with other parameters."""
    return [
        f"{owner.__name__}.{name}"
        for owner, name, parameters in SEAMS
        if not hasattr(owner, name)
        or list(inspect.signature(getattr(owner, name)).parameters) != parameters.split()
    ]


def override(instance: Any, name: str, value: Any) -> None:
    """Sets an attribute of one object, unseen by Keras's tracking and saving."""
    vars(instance)[name] = value


__all__ = [
    "BaseOptimizer",
    "CompileMetrics",
    "LossFunctionWrapper",
    "MetricsList",
    "TFEpochIterator",
    "Trainer",
    "concat_outputs",
    "data_adapters",
    "get_keras_mask",
    "global_seed_generator",
    "global_state",
    "in_stateless_scope",
    "loss_module",
    "override",
    "set_keras_mask",
    "trainer_module",
    "unrecognised",
]
