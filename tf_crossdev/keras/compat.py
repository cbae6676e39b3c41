"""Every private name of Keras that we use, and a check that this Keras still has them."""

import contextlib
import copy
import functools
import inspect
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as get_keras_mask
from keras.src.backend.common.masking import set_keras_mask as set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
from keras.src.backend.tensorflow import trainer as tf_trainer
from keras.src.legacy.saving import legacy_h5_format
from keras.src.losses import loss as base_loss
from keras.src.models.functional import Functional
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random.seed_generator import global_seed_generator as global_seed_generator
from keras.src.saving import object_registration, saving_lib
from keras.src.trainers import compile_utils, data_adapters, trainer
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils import file_utils, io_utils

from tf_crossdev._util import context
from tf_crossdev._util.threads import outside_of_scopes

Trainer = next(c for c in keras.Model.__mro__ if c.__module__ == tf_trainer.__name__)
METRIC_LISTS = (compile_utils.CompileMetrics, compile_utils.MetricsList)
concat_outputs, apply_mask = tf_trainer.concat, base_loss.apply_mask


class KerasFunction(NamedTuple):
    """A function or method of Keras that we replace or call, with the parameters we expect."""

    owner: Any
    name: str
    parameters: str  # One that ends in "?" is missing from some versions.
    is_optional: bool = False

    def is_as_expected(self) -> bool:
        if not hasattr(self.owner, self.name):
            return self.is_optional
        found = list(inspect.signature(getattr(self.owner, self.name)).parameters)
        known = [x.rstrip("?") for x in self.parameters.split() if x[-1] != "?" or x[:-1] in found]
        return found == known


MODEL_INIT = KerasFunction(Trainer, "__init__", "self")
EARLY_BUILD = KerasFunction(Trainer, "_maybe_symbolic_build", "self iterator data_batch")
FORBIDS_XLA = KerasFunction(trainer, "_uses_multi_replica_tf_distribute", "model", is_optional=True)
AUTO_XLA = KerasFunction(Trainer, "_resolve_auto_jit_compile", "self")
IS_DATASET = KerasFunction(data_adapters, "is_tf_dataset", "x")
EPOCH_ITERATOR_INIT = KerasFunction(
    tf_trainer.TFEpochIterator, "__init__", "self distribute_strategy args kwargs"
)
MOMENTS = KerasFunction(keras.layers.BatchNormalization, "_moments", "self inputs mask")
NORMALIZE = KerasFunction(keras.layers.BatchNormalization, "call", "self inputs training mask")
REDUCE_LOSS = KerasFunction(
    base_loss, "reduce_weighted_values", "values sample_weight mask reduction dtype"
)
APPLY = KerasFunction(BaseOptimizer, "apply", "self grads trainable_variables")
UPDATE = KerasFunction(BaseOptimizer, "_backend_apply_gradients", "self grads trainable_variables")
SAVE_MODEL = KerasFunction(saving_lib, "save_model", "model filepath weights_format? zipped")
SAVE_WEIGHTS = KerasFunction(
    saving_lib, "save_weights_only", "model filepath max_shard_size objects_to_skip"
)
LOAD_WEIGHTS = KerasFunction(
    saving_lib, "load_weights_only", "model filepath skip_mismatch objects_to_skip"
)
SAVE_LEGACY = KerasFunction(
    legacy_h5_format, "save_model_to_hdf5", "model filepath overwrite include_optimizer"
)
SAVE_STREAM = KerasFunction(saving_lib, "_save_model_to_fileobj", "model fileobj weights_format?")
LOAD_LEGACY = KerasFunction(
    legacy_h5_format, "load_weights_from_hdf5_group", "f? group? model skip_mismatch?"
)
LOAD_LEGACY_BY_NAME = KerasFunction(
    legacy_h5_format, "load_weights_from_hdf5_group_by_name", "f? group? model skip_mismatch"
)
ASSIGN = KerasFunction(keras.Variable, "_direct_assign", "self value")
SKIPPED_ATTRIBUTES = KerasFunction(saving_lib, "get_attr_skipset", "obj_type")
REGISTERED_NAME = KerasFunction(object_registration, "get_registered_name", "obj")
MAKE_FOLDERS = KerasFunction(file_utils, "makedirs", "path")
PRINT = KerasFunction(io_utils, "print_msg", "message line_break")
FITS_IN_MEMORY = KerasFunction(saving_lib, "is_memory_sufficient", "model")
_SYMBOLS = [
    *(value for value in list(globals().values()) if isinstance(value, KerasFunction)),
    *(
        KerasFunction(Trainer, f"make_{kind}_function", "self force")
        for kind in ("train", "test", "predict")
    ),
    KerasFunction(Trainer, "_symbolic_build", "self iterator data_batch"),
    KerasFunction(keras.Variable, "_initialize", "self value"),
    KerasFunction(keras.Layer, "_flatten_layers", "self include_self recursive"),
    KerasFunction(keras.random.SeedGenerator, "next", "self ordered"),
    KerasFunction(keras.callbacks.CallbackList, "_configure_async_dispatch", "self callbacks"),
    KerasFunction(BaseOptimizer, "_get_current_learning_rate", "self"),
    KerasFunction(
        keras.Optimizer, "add_variable_from_reference", "self reference_variable name initializer"
    ),
    KerasFunction(data_adapters.PyDatasetAdapter, "_standardize_batch", "self batch"),
    KerasFunction(EpochIterator, "_enumerate_iterator", "self"),
    KerasFunction(keras.callbacks.BackupAndRestore, "_load_model", "self"),
    KerasFunction(keras.callbacks.BackupAndRestore, "_save_model", "self"),
    KerasFunction(
        saving_lib,
        "_save_state",
        "saveable weights_store assets_store inner_path visited_saveables",
    ),
    KerasFunction(BaseOptimizer, "apply_gradients", "self grads_and_vars"),
]


def changed_symbols() -> list[str]:
    """Returns the names of the symbols that this Keras lacks, or has with other parameters."""
    return [f"{x.owner.__name__}.{x.name}" for x in _SYMBOLS if not x.is_as_expected()]


tf_variable = attrgetter("_value")  # A Keras variable's tf.Variable, uncast and in any scope.
own_variables = attrgetter("_variables")  # Of a metric, without those of its submetrics.
reduction_axes = attrgetter("_reduction_axes")
variables_built_for = attrgetter("_trainable_variables")
learning_rate_of = attrgetter("_learning_rate")  # The variable, or the schedule itself.
strategy_of_optimizer = attrgetter("_distribution_strategy")

_COUNTS = ("_batches_seen_since_last_saving", "_last_batch_seen")
CALLBACK_STATE = {
    "BackupAndRestore": _COUNTS,
    "EarlyStopping": ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    "ModelCheckpoint": ("best", *_COUNTS),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}
SET_AT_FIRST_USE = ("min_delta", "monitor_op")  # A callback that monitors flips the first's sign.


def _probe(question: Callable[[], bool]) -> Callable[[], bool]:
    """Decorates an experiment on Keras, so that it runs once, outside of every graph and scope."""
    return functools.cache(lambda: outside_of_scopes(question))


@_probe
def traces_for_first_batch() -> bool:
    """Returns whether a step is traced for its first batch's size, not for the dataset's spec."""
    sizes = []

    class Probe(keras.Model):
        def test_step(self, batch: tf.Tensor) -> dict[str, tf.Tensor]:
            sizes.append(batch.shape[0])
            return {"batch": batch}

    model = Probe()
    model.compile(None, jit_compile=False)
    model.make_test_function()
    model.test_function(iter(tf.data.Dataset.range(3).batch(2)))
    return sizes[0] is not None


def global_seed_state() -> Any:
    """Returns the variable of Keras's global seed generator, or None until that has been used."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator and tf_variable(generator.state)


def strategy_of(model: Any) -> Any:
    """Returns the strategy under which the model was made, or None."""
    return getattr(model, "_distribute_strategy", None)


def set_strategy(optimizer: Any, strategy: Any) -> None:
    vars(optimizer)["_distribution_strategy"] = strategy


def set_model_strategy(model: Any, strategy: Any) -> None:
    vars(model)["_distribute_strategy"] = strategy


def slots_of(optimizer: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each slot of an optimizer, and its weight. They lie in parallel lists."""
    weights, own = optimizer._trainable_variables, set(map(id, optimizer.variables))
    for name, found in vars(optimizer).items():
        if isinstance(found, list) and name != "_variables" and len(found) == len(weights):
            pairs = zip(found, weights, strict=True)
            yield from ((x, y) for x, y in pairs if id(x) in own and x.shape == y.shape)


def keep_local(optimizer: Any) -> None:
    """Marks an optimizer of our own, which updates what only this worker holds."""
    vars(optimizer)["crossdev_is_local"] = True


def is_local(optimizer: Any) -> bool:
    return "crossdev_is_local" in vars(optimizer)


def layers_of(model: Any) -> list[Any]:
    """Returns the model and its layers at any depth."""
    return list(model._flatten_layers())


def seed_states(model: Any) -> list[Any]:
    """Returns the tf.Variables of its layers' random generators."""
    return [tf_variable(one.state) for layer in layers_of(model) for one in layer._seed_generators]


def reinitialize(variable: Any, value: Any) -> None:
    variable._initialize(value)


def redirect(variable: Any, other: Any) -> None:
    """Makes a Keras variable stand for another tf.Variable."""
    other._unique_id = variable._value._unique_id  # Optimizers identify a variable by this.
    variable._value, variable._shape = other, tuple(other.shape)


def learning_rate_fixed(optimizer: Any, rate: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the optimizer uses `rate`, and calls no schedule."""
    if isinstance(optimizer._learning_rate, keras.Variable):  # Its own code may assign to that.
        return contextlib.nullcontext()
    return context.replaced(optimizer, _get_current_learning_rate=lambda: rate)


def share_learning_rate(optimizer: Any, copy: Any) -> None:
    vars(copy)["_learning_rate"] = optimizer._learning_rate


def config_without_rate(optimizer: Any) -> dict[str, Any]:
    """Returns the config with a learning rate of 1, since a function as the rate has no config."""
    rate = optimizer._learning_rate
    vars(optimizer)["_learning_rate"] = 1.0
    try:
        return dict(optimizer.get_config()) | {"learning_rate": 1.0}
    finally:
        vars(optimizer)["_learning_rate"] = rate


def build_optimizer(optimizer: Any, variables: Any) -> None:
    """Builds the optimizer as its first `apply` would."""
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)


def has_weight_decay(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer.weight_decay is None or optimizer._use_weight_decay(variable))


def clipped(optimizer: Any, gradients: list[Any]) -> list[Any]:
    return list(optimizer._clip_gradients(gradients))


def is_made_of_layers(model: Any) -> bool:
    return isinstance(model, keras.Sequential | Functional)


def blank_like(layer: Any) -> Any:
    """Returns an object of a layer's class that has only what Keras gives every layer or model."""
    blank = layer.__class__.__new__(layer.__class__)
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    options = {"name": layer.name, "dtype": layer.dtype_policy, "trainable": layer.trainable}
    base.__init__(blank, autocast=layer.autocast, **options)
    for name in ("_auto_config", "_build_shapes_dict", "_convert_input_args", "_supports_masking"):
        vars(blank)[name] = vars(layer)[name]
    return blank


def own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def added_attributes(layer: Any, blank: Any) -> dict[str, Any]:
    """Returns the attributes that the layer's own code has set, and not `compile` or a loop."""
    compiled = keras.Model()
    compiled.compile(loss="mse")
    known = {*vars(blank), *vars(compiled), "history", "stop_evaluating", "stop_predicting"}
    is_ours = functools.partial(re.match, "crossdev_|_eval_epoch_iterator|_self_|_tracked")
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in known and not is_ours(name) and not callable(getattr(type(layer), name, 0))
    }


def first_input_of(layer: Any) -> Any:
    """Returns the symbolic tensor on which a functional model first called the layer, or None."""
    return next((node.input_tensors[0] for node in layer._inbound_nodes), None)


def copy_state(source: Any, target: Any) -> None:
    """Copies a layer's weights, and whatever else it saves, such as a vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        weights, assets = f"{folder}/weights.h5", f"{folder}/assets"
        errors: dict[int, tuple[Any, Exception]] = {}
        load = functools.partial(saving_lib._load_state, failed_saveables=set(), error_msgs=errors)
        for mode, layer, walk in (("w", source, saving_lib._save_state), ("r", target, load)):
            with contextlib.closing(saving_lib.H5IOStore(weights, mode=mode)) as store:
                own = saving_lib.DiskIOStore(assets, mode=mode)
                walk(layer, store, own, "", visited_saveables=set())
    for _, error in errors.values():
        raise error


def output_loss_trackers(model: Any) -> list[Any]:
    return list(getattr(model._compile_loss, "metrics", ()))


def parts_of_metric(metric: Any) -> list[Any]:
    given = [getattr(metric, f"_user_{kind}", None) for kind in ("metrics", "weighted_metrics")]
    return [*metric._metrics, *keras.tree.flatten(given)]


def wrapped_function(metric: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the function that a `MeanMetricWrapper` calls, and its options."""
    return metric._fn, metric._fn_kwargs


def is_built_in(thing: Any) -> bool:
    return bool((getattr(thing, "__module__", None) or "").startswith("keras."))


def strategy_hidden(model: Any) -> contextlib.AbstractContextManager[None]:
    return context.replaced(model, _distribute_strategy=None)


def build_metrics(model: Any, batch: Any) -> None:
    with model.distribute_strategy.scope():
        model._symbolic_build(data_batch=batch)


def epoch_to_resume(model: Any) -> int:
    return int(model._initial_epoch or 0)


def resume_at(model: Any, epoch: int) -> None:
    model._initial_epoch = epoch or None


def backup_io_replaced(backup: Any, load: Any, save: Any) -> Any:
    """Returns a context in which a `BackupAndRestore` calls these to load and to save."""
    refuse = backup._load_model  # Keras's own method raises for a model that is not built.
    return context.replaced(
        backup, _load_model=lambda: load() if backup.model.built else refuse(), _save_model=save
    )


H5Group = tuple[str, Any, dict[str, Any]]  # Its path in the file, its metadata and its arrays.


class _CollectingStore(saving_lib.H5IOStore):
    def __init__(self) -> None:
        self.groups: list[H5Group] = []

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        self.groups.append((path, metadata, {}))
        return self.groups[-1][2]


class _DiscardingStore(_CollectingStore):
    def make(self, path: str, metadata: Any = None) -> Any:
        return self

    def __setitem__(self, key: str, value: Any) -> None:
        pass


def dry_run_save(model: Any, skipped: Any = None) -> None:
    """Has each of its layers save itself, in Keras's order, and keeps nothing."""
    saving_lib._save_state(model, _DiscardingStore(), None, "", set(map(id, skipped or ())))


def file_of(store: Any) -> str:
    """Returns the name of a store's file, for messages."""
    path = getattr(store, "path_or_io", None)
    return repr(str(path)) if isinstance(path, str | os.PathLike) else "the file of weights"


def saved_groups(model: Any, optimizers: Any) -> list[H5Group]:
    """Returns what `save_weights` would write, with the optimizers' variables not yet copied."""

    def uncopied(optimizer: Any, group: dict[str, Any]) -> None:
        group.update((str(i), variable) for i, variable in enumerate(optimizer.variables))

    with contextlib.ExitStack() as stack:
        for optimizer in {id(one): one for one in optimizers}.values():
            if type(optimizer).save_own_variables is BaseOptimizer.save_own_variables:
                save = functools.partial(uncopied, optimizer)
                stack.enter_context(context.replaced(optimizer, save_own_variables=save))
        saving_lib._save_state(model, collector := _CollectingStore(), None, "", set())
    return collector.groups


def write_groups(groups: list[H5Group], path: Any, last: H5Group) -> None:
    with contextlib.closing(saving_lib.H5IOStore(path, mode="w")) as store:
        for group in [*groups, last]:
            _write_group(store, *group)


def write_model(model: Any, path: Any, last: H5Group) -> None:
    with contextlib.closing(saving_lib.H5IOStore(path, mode="w")) as store:
        saving_lib._save_state(model, store, None, "", set())
        _write_group(store, *last)


def _write_group(store: Any, inner_path: str, metadata: Any, values: dict[str, Any]) -> None:
    group = store.make(inner_path, metadata)
    for key, value in values.items():
        group[key] = value


def read_group(path: str, inner_path: str) -> dict[str, Any]:
    with contextlib.closing(saving_lib.H5IOStore(path, mode="r")) as store:
        group = store.get(inner_path)
        return {key: np.asarray(group[key]) for key in group.keys()}  # noqa: SIM118


@contextlib.contextmanager
def loading_paused(epochs: Any) -> Iterator[None]:
    """Keeps a `PyDataset`'s threads from loading batches, which a later epoch would then get."""
    adapter = getattr(epochs.data_adapter, "adapter", epochs.data_adapter)
    enqueuer, adapter.enqueuer = getattr(adapter, "enqueuer", None), None
    try:
        yield
    finally:
        adapter.enqueuer = enqueuer


def change_next_epoch(epochs: Any, change: Any) -> None:
    """Replaces the iterator over the next epoch's steps by `change(iterator)`."""

    def changed() -> Any:
        del vars(epochs)["_enumerate_iterator"]
        return change(epochs._enumerate_iterator())

    epochs._enumerate_iterator = changed


def dispatch_in_order(callbacks: Any, last: Any) -> None:
    """Lets a list of callbacks use other threads only if the callback `last` allows that."""
    callbacks._configure_async_dispatch([last])


def init_epoch_iterator(epochs: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    """Initializes Keras's epoch iterator without its dataset, which would copy arrays whole."""
    EpochIterator.__init__(epochs, *args, **kwargs)
    epochs._distribute_strategy = strategy


def dataset_of(generator: Any) -> tf.data.Dataset:
    return data_adapters.get_data_adapter(generator).get_tf_dataset()


def arrays_of(adapter: Any) -> Any:
    return adapter._inputs if isinstance(adapter, data_adapters.ArrayDataAdapter) else None


def shuffles_all_rows(adapter: Any) -> bool:
    return arrays_of(adapter) is not None and adapter._shuffle and adapter._shuffle != "batch"


def first_batches_of(adapter: Any) -> list[Any]:
    """Returns the batches that Keras has taken from a generator, to learn their shapes."""
    return list(getattr(adapter, "_first_batches", ()))


def row_numbers(adapter: Any, count: int) -> tuple[tf.data.Dataset, int]:
    """Returns the numbers of the adapter's rows in Keras's own order, and the size of its batches.

    Unless Keras shuffles within batches, they come all at once: its pipeline is slow for each.
    """
    numbered = copy.copy(adapter)
    numbered._inputs = np.arange(count)
    if adapter._shuffle != "batch":
        numbered._batch_size, numbered._partial_batch_size = count, 0
    return numbered.get_tf_dataset(), adapter._batch_size


def first_batch(adapter: Any) -> Any:
    """Returns the first batch of a `PyDataset`, as tensors."""
    batch = keras.tree.lists_to_tuples(adapter._standardize_batch(adapter.py_dataset[0]))
    return keras.tree.map_structure(_as_tensor, batch, none_is_leaf=False)


def _as_tensor(leaf: Any) -> Any:
    if data_adapter_utils.is_scipy_sparse(leaf):
        return data_adapter_utils.scipy_sparse_to_tf_sparse(leaf)
    return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)


def can_shard_py_dataset(adapter: Any) -> bool:
    return hasattr(adapter, "_num_data_shards")


def shard_py_dataset(adapter: Any, index: int, count: int, first: Any) -> None:
    """Has a `PyDataset`'s adapter load every `count`th batch, and take the shapes from `first`."""
    for owner in filter(None, (adapter, adapter.enqueuer)):
        owner._data_shard_id, owner._num_data_shards = index, count
    if adapter.enqueuer and adapter.py_dataset.num_batches is None:
        adapter.enqueuer.indices = itertools.count(index, count)

    specs = data_adapter_utils.get_keras_tensor_spec([first])
    for spec in (one for one in keras.tree.flatten(specs) if one is not None):
        spec._shape = (None,) * len(spec.shape)
    convert = data_adapter_utils.convert_to_tf_tensor_spec
    adapter._output_signature = keras.tree.map_structure(convert, specs)


def count_batches_of(epochs: Any, dataset: Any) -> None:
    """Has Keras count the batches of `dataset`, since the user's own may differ by worker."""
    if isinstance(epochs.data_adapter, data_adapters.TFDatasetAdapter):
        epochs.data_adapter._dataset = dataset
        epochs._num_batches = epochs.data_adapter.num_batches


def set_adapter(epochs: Any, adapter: Any) -> None:
    epochs.data_adapter, epochs._num_batches = adapter, adapter.num_batches


def set_batches(epochs: Any, batches: Any) -> None:
    epochs._distributed_dataset = batches
