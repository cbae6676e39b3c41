"""Reads a `tf.data` pipeline as a graph of stages, and applies those to other inputs.

All that we know of the inside of TensorFlow's dataset classes is here.
"""

import graphlib
import inspect
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.data.tf_data.stage_functions import HANDLE_DTYPES, StageFunction, on_elements

Dataset: TypeAlias = tf.data.Dataset

# These select and order elements without looking at them.
CONTENT_BLIND_STAGES = {"shuffle", "repeat", "take", "skip", "shard", "options"}
# The attributes that decide which examples a dataset holds.
_SOURCES = ("_tensors", "_filenames", "_index", "_num_shards", "_count", "_start", "_stop", "_step")
# The classes of these stages keep each argument of their constructor, under its name.
_KEEP_THEIR_ARGUMENTS = (
    *("dense_to_sparse_batch", "group_by_window", "parse_example", "rebatch", "restructured"),
    *("scan", "snapshot", "take_while", "unbatch", "unique", "window"),
)
_MAX_BYTES_TO_SERIALISE = 512 << 20


class CannotRebuildError(Exception):
    """A stage cannot be applied to another input."""


class Stage:
    def __init__(self, dataset: Dataset, *, with_inputs: bool = True) -> None:
        self.dataset = node = _unwrapped(dataset)
        self.inputs: list[Stage] = []
        self.functions = [StageFunction(wrapper) for wrapper in node._functions()]
        name = re.sub(r"^_|Parallel|Dataset(V\d)?$", "", type(node).__name__)
        is_stock = type(node).__module__.startswith("tensorflow.python.data.")
        self.kind = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower() if is_stock else f"a {name}"
        self.has_generator = any("GeneratorDataset" in f.op_types for f in self.functions)
        if self.has_generator and type(node._inputs()[0]).__name__ == "_TensorDataset":
            self.kind = "from_generator"
        # Marks: the changes that `rebuilding.py` is to make.
        self.seeds: tuple[int, int] | None = None  # In place of a shuffle's own.
        self.after_each_pass: Callable[[], None] | None = None  # For a repeat to call.
        self.permutation: Any = None  # Of the rows of `from_tensor_slices`.
        self.cycle_length: int | None = None  # In place of an interleave's default.
        self.cores: int | None = None  # What that length, or a nested interleave's, is for.
        self.probe: Any = None  # Wraps its dataset, to watch the elements.
        if with_inputs:
            self._find_inputs()

    def _find_inputs(self) -> None:
        """Uses no recursion, for a chain of `concatenate` may be longer than Python's stack."""
        known: dict[int, Stage] = {}
        pending = [self]
        while pending:
            stage = pending.pop()
            for dataset in () if stage.kind == "from_generator" else stage.dataset._inputs():
                if id(dataset) not in known:
                    known[id(dataset)] = Stage(dataset, with_inputs=False)
                    pending.append(known[id(dataset)])
                stage.inputs.append(known[id(dataset)])

    def __str__(self) -> str:
        return f"{self.kind}({self.functions[0].name})" if self.kind == "map" else self.kind

    def walk(self, *, stop_at: str = "") -> list["Stage"]:
        """Returns this stage and all before it, each once."""
        found: dict[Stage, None] = {}
        pending = [self]
        while pending:
            if (stage := pending.pop()) not in found:
                found[stage] = None
                pending += [] if stage.kind == stop_at else reversed(stage.inputs)
        return list(found)

    def inputs_first(self) -> list["Stage"]:
        """Returns the stages of `walk`, each after its inputs."""
        graph = {stage: stage.inputs for stage in self.walk()}
        return list(graphlib.TopologicalSorter(graph).static_order())

    @property
    def depth(self) -> int:
        depths: dict[Stage, int] = {}
        for stage in self.inputs_first():
            depths[stage] = 1 + max((depths[one] for one in stage.inputs), default=0)
        return depths[self]

    @property
    def is_changed(self) -> bool:
        marks = self.seeds, self.permutation, self.cores, self.after_each_pass
        return any(mark is not None for mark in marks)

    def remembers_passes(self) -> bool:
        """Returns whether a pass up to here can depend on how far the earlier ones were read."""
        stages = self.walk()
        if any(stage.has_generator or stage.kind == "cache" for stage in stages):
            return True
        repeated = (x for stage in stages if stage.kind == "repeat" for x in stage.walk())
        in_order = (f for stage in stages if not stage.parallel_calls for f in stage.functions)
        assigns = any(op.startswith("Assign") for function in in_order for op in function.op_types)
        return assigns or any(stage.kind == "shuffle" for stage in repeated)

    def source_tensors(self) -> Iterator[tf.Tensor]:
        for leaf in tf.nest.flatten([vars(self.dataset).get(name) for name in _SOURCES]):
            if isinstance(leaf, tf.Tensor) and leaf.dtype not in HANDLE_DTYPES:
                yield leaf

    def source_strings(self) -> Iterator[tf.Tensor]:
        """Yields all strings that may name the files that it reads."""
        yield from (tensor for tensor in self.source_tensors() if tensor.dtype == tf.string)
        if self.kind == "sql":
            yield self.dataset._data_source_name
        if self.kind == "load":
            found = [x for x in Path(self.dataset._path).rglob("*") if x.is_file()]
            yield tf.constant([os.fsencode(x) for x in found], tf.string)

    def composite_sources(self) -> list[Any]:
        """Returns the ragged and sparse tensors of `from_tensor_slices`."""
        node = self.dataset
        if self.kind != "tensor_slice" or all(x.dtype != tf.variant for x in node._tensors):
            return []
        specs = _tf.data_nest.map_structure(lambda spec: spec._batch(None), node.element_spec)
        found = _tf.data_structure.from_compatible_tensor_list(specs, node._tensors)
        return [
            x for x in tf.nest.flatten(found) if isinstance(x, tf.RaggedTensor | tf.SparseTensor)
        ]

    @property
    def writes_to(self) -> str:
        """The path of a cache or a snapshot, or else an empty string."""
        if self.kind == "cache":
            return os.fsdecode(self.dataset._filename.numpy())
        is_snapshot = self.kind in ("snapshot", "legacy_snapshot")
        return os.fsdecode(tf.constant(self.dataset._path).numpy()) if is_snapshot else ""

    @property
    def is_memory_cache(self) -> bool:
        return self.kind == "cache" and not self.writes_to

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of what it does. The endless counter of `enumerate` is known."""
        if self.kind == "variant":
            return bool(self.dataset.cardinality() < 1 << 62)
        return self.kind.startswith("a ")

    @property
    def is_unordered(self) -> bool:
        """Whether it lets elements overtake each other."""
        if self.kind == "options":
            return self.dataset.options().deterministic is False
        if self.kind == "interleave" and self.parallel_calls:  # It does not keep its setting.
            return True
        return vars(self.dataset).get("_deterministic") == "false"

    @property
    def lacks_cycle_length(self) -> bool:
        return self.kind == "interleave" and int(self.dataset._cycle_length) == tf.data.AUTOTUNE

    @property
    def own_seeds(self) -> tuple[int, int]:
        """The two seeds of the user's shuffle. Both are 0 if it has none."""
        return int(self.dataset._seed), int(self.dataset._seed2)

    @property
    def reshuffles(self) -> bool:
        return self.dataset._reshuffle_each_iteration is not False

    @property
    def size(self) -> int:
        """Its batch size, buffer size or count; 0 for a stage that has none."""
        own = vars(self.dataset)
        return next((int(own[x]) for x in ("_batch_size", "_buffer_size", "_count") if x in own), 0)

    @property
    def parallel_calls(self) -> int | None:
        calls = vars(self.dataset).get("_num_parallel_calls")
        return None if calls is None else int(calls)

    def applied_to(self, inputs: list[Dataset], function: Any = None) -> Dataset:
        """Returns this stage on other inputs, with its marks and perhaps another function."""
        node, (source, *others) = self.dataset, inputs or [None]
        has_function = self.functions and source is not None
        apply = has_function and on_elements(source.element_spec, function or self.functions[0])
        match self.kind:
            case "tensor_slice":
                tensors = [tf.gather(tensor, self.permutation) for tensor in node._tensors]
                shapes = node._flat_shapes
                variant = tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes)
                return tf.data.experimental.from_variant(variant, node.element_spec)
            case "shuffle":
                return self.shuffle_of(source)
            case "repeat" if self.after_each_pass is not None:
                return followed_by(source, self.after_each_pass).repeat(node._count)
            case "repeat" | "take" | "skip":
                return getattr(source, self.kind)(node._count)
            case "shard":
                return source.shard(node._num_shards, node._index)
            case "prefetch":
                return source.prefetch(int(node._buffer_size))
            case "options":
                return source.with_options(node.options())
            case "assert_cardinality":
                return tf.data.experimental.assert_cardinality(node._expected_cardinality)(source)
            case "batch" | "padded_batch":
                return self.batches_of(source, node._batch_size, node._drop_remainder)
            case "zip":
                return Dataset.zip(self.zipped(inputs))
            case "concatenate":
                return source.concatenate(others[0])
            case "ignore_errors":
                return source.ignore_errors()
            case "map":
                return source.map(apply, self.parallel_calls)
            case "filter" | "flat_map":
                return getattr(source, self.kind)(apply)
            case "interleave" if (
                hasattr(node, "_prefetch_input_elements") and not self.parallel_calls
            ):
                lengths = self.cycle_length or node._cycle_length, node._block_length
                return type(node)(source, apply, *lengths, False, None, None)
            case "interleave":
                length, calls = self.cycle_length or int(node._cycle_length), self.parallel_calls
                calls = min(calls, length) if calls and self.cycle_length else calls
                return source.interleave(apply, length, node._block_length, calls)
            case "cache" if self.writes_to:
                return source.cache(node._filename)
            case "directed_interleave":
                return type(node)(source, others, node._stop_on_empty_dataset)
            case "dense_to_ragged":
                specs = tf.nest.flatten(node.element_spec)
                types = [x.row_splits_dtype for x in specs if isinstance(x, tf.RaggedTensorSpec)]
                return type(node)(source, next(iter(types), tf.int64))
            case kind if kind in _KEEP_THEIR_ARGUMENTS:
                return type(node)(source, **self._arguments())
        raise CannotRebuildError(self.kind)

    def _arguments(self) -> dict[str, Any]:
        """Returns the arguments of its constructor, other than its input."""
        node = self.dataset
        functions = {id(f.wrapper): on_elements(f.input_spec, f) for f in self.functions}
        _, *names = inspect.signature(type(node)).parameters
        kept = {name: vars(node)[f"_{name}"] for name in names if f"_{name}" in vars(node)}
        return {name: functions.get(id(value), value) for name, value in kept.items()}

    def batches_of(self, source: Dataset, size: Any, drop_remainder: Any) -> Dataset:
        node = self.dataset
        if self.kind == "batch":
            return source.batch(size, drop_remainder)
        return source.padded_batch(size, node._padded_shapes, node._padding_values, drop_remainder)

    def padding(self) -> list[Any] | None:
        """Returns each leaf's padding value, if its elements are those of a `padded_batch`."""
        stage = self
        while stage.kind in (
            "cache",
            "options",
            "prefetch",
            "repeat",
            "shard",
            "shuffle",
            "skip",
            "take",
        ):
            stage = stage.inputs[0]
        return (
            tf.nest.flatten(stage.dataset._padding_values) if stage.kind == "padded_batch" else None
        )

    def unpadded(self, source: Dataset) -> Dataset:
        return source.batch(self.dataset._batch_size, self.dataset._drop_remainder)

    def zipped(self, branches: list[Any]) -> Any:
        return _tf.data_nest.pack_sequence_as(self.dataset._datasets, branches)

    def unzipped(self, element: Any) -> list[Any]:
        return list(_tf.data_nest.flatten_up_to(self.dataset._datasets, element))

    @property
    def token(self) -> str:
        """A random name that tells this dataset from an equal one, in any process."""
        return str(cached_on(self.dataset, "token", lambda: secrets.token_hex(8)))

    def reseed(self, seeds: tuple[int, int], *, continues: bool) -> None:
        """With `continues`, it counts its passes on from an earlier loop with these seeds."""

        def new_owner() -> Dataset:
            return self._shuffled(Dataset.range(1), seeds, tf.raw_ops.DummySeedGenerator())

        owner = cached_on(self.dataset, f"owner_{seeds}", new_owner) if continues else new_owner()
        self.seeds, self._new_seed_owner = seeds, owner

    @property
    def seed_owner(self) -> Dataset:
        """The dataset that holds this shuffle's generator of seeds."""
        return self.dataset if self.seeds is None else self._new_seed_owner

    def shuffle_of(self, source: Dataset, size: int = 0) -> Dataset:
        """Returns a new shuffle that shares this one's generator, which counts the passes."""
        generator = cached_on(self.seed_owner, "generator", self._find_generator)
        result = self._shuffled(source, self.seeds or self.own_seeds, generator, size)
        result._owner = self.seed_owner  # The generator dies with that.
        return result

    def _find_generator(self) -> tf.Tensor:
        """Returns the generator's handle, which shows only in the dataset's serialised form."""
        sources = [] if self.seeds else [x for one in self.walk() for x in one.source_tensors()]
        if sum(x.shape.num_elements() * x.dtype.size for x in sources) > _MAX_BYTES_TO_SERIALISE:
            raise CannotRebuildError(self.kind)
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        try:
            text = self.seed_owner._as_serialized_graph(external_state_policy=policy).numpy()
        except tf.errors.OpError:
            raise CannotRebuildError(self.kind) from None
        nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(text).node}
        last = nodes[next(node for node in nodes.values() if node.op == "_Retval").input[0]]
        if last.op != "ShuffleDatasetV3":
            raise CannotRebuildError(self.kind)
        handle = nodes[last.input[4]].attr["value"].tensor
        return tf.io.parse_tensor(handle.SerializeToString(), tf.resource)

    def _shuffled(
        self, source: Dataset, seeds: tuple[int, int], generator: tf.Tensor, size: int = 0
    ) -> Dataset:
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=source._variant_tensor,
            buffer_size=size or self.dataset._buffer_size,
            seed=seeds[0],
            seed2=seeds[1],
            seed_generator=generator,
            reshuffle_each_iteration=self.reshuffles,
            **source._flat_structure,
        )
        result = tf.data.experimental.from_variant(variant, source.element_spec)
        result._source = source  # Its Python functions must stay alive.
        return result


def is_symbolic(dataset: Dataset) -> bool:
    """Returns whether it was made inside a graph, and so cannot be taken apart."""
    return bool(tf.is_symbolic_tensor(dataset._variant_tensor))


def cached_on(dataset: Dataset, name: str, make: Callable[[], Any]) -> Any:
    """Returns a value that is made once, and lives as long as the dataset."""
    if (key := f"_crossdev_{name}") not in vars(dataset):
        vars(dataset)[key] = make()
    return vars(dataset)[key]


def followed_by(source: Dataset, action: Callable[[], None]) -> Dataset:
    """Returns a dataset of the same elements, which calls `action` after the last."""

    def act() -> int:
        action()
        return 0

    def nothing(_: tf.Tensor) -> Dataset:
        return source.take(tf.ensure_shape(tf.py_function(act, [], tf.int64), []))

    return source.concatenate(Dataset.range(1).flat_map(_tf.unconverted(nothing)))


def ends_with_prefetch(dataset: Dataset) -> bool:
    while type(dataset := _unwrapped(dataset)).__name__ == "_OptionsDataset":
        (dataset,) = dataset._inputs()
    return type(dataset).__name__ == "_PrefetchDataset"


def _unwrapped(dataset: Dataset) -> Dataset:
    for inner in (vars(dataset).get(name) for name in ("_impl", "_dataset")):
        if isinstance(inner, tf.data.Dataset) and inner._variant_tensor is dataset._variant_tensor:
            return _unwrapped(inner)
    return dataset
