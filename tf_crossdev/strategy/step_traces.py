"""Traces a step as one process would, on the global batch, for the compiler."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original, Patch, Patches
from tf_crossdev._util.tensors import rows
from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.program import TracedStep
from tf_crossdev.compiler.random_state import RandomState
from tf_crossdev.strategy.replica import Replica


@contextlib.contextmanager
def as_one_process(strategy: Any) -> Iterator[None]:
    """Inside, the strategy seems to have one replica."""
    with strategy.scope(), Replica(strategy, 0, is_whole_step=True), _plain_generators():
        yield


def _unsalted_key(original: Original, generator: Any, key: tf.Tensor) -> tf.Tensor:
    """A `tf.random.Generator` of a strategy would mix the replica's number into its key."""
    replica = tf.distribute.get_replica_context()
    return key if getattr(replica, "is_whole_step", False) else original(generator, key)


_plain_generators = Patches(lambda: [Patch(*_tf.GENERATOR_KEY, _unsalted_key)]).applied


class StepTraces:
    """It traces again exactly when one process would, since each trace restarts its random ops."""

    def __init__(
        self,
        strategy: Any,
        function: Callable[[Any], Any],
        options: dict[str, bool],
        earlier: list[Any],
    ) -> None:
        """`options` are `tf.function`'s. `earlier` is a `random_state()`, whose traces go first."""
        self._strategy, self._function, self._options = strategy, function, options
        self._earlier = earlier
        self._tracers: dict[Any, Any] = {}  # By the structure of the batch.
        self._traces: dict[tf.Graph, TracedStep] = {}
        self._shapes: list[Any] = []  # That each trace was asked for.
        self._result_keys: dict[tf.Graph, list[Any]] = {}

    def for_specs(self, batch: Any, specs: list[Any]) -> TracedStep:
        """`batch` gives the structure, and `specs` describe its flat leaves."""
        earlier, self._earlier = self._earlier, []
        for shapes, counters in (x for x in earlier if len(x[0]) == len(specs)):
            pairs = zip(shapes, specs, strict=True)
            wanted = [y if x is None else tf.TensorSpec(x, y.dtype) for x, y in pairs]
            self.for_specs(batch, wanted).random_state.restore(counters)
        if (key := rows.paths_of(batch)) not in self._tracers:
            self._tracers[key] = self._tracer(tf.nest.map_structure(lambda _: None, batch))
        trace = self._tracers[key].get_concrete_function(specs)
        if trace.graph not in self._traces:
            self._traces[trace.graph] = TracedStep(
                trace, self._options["jit_compile"], RandomState()
            )
            shapes = [x.shape.as_list() if isinstance(x, tf.TensorSpec) else None for x in specs]
            self._shapes.append(shapes)
        return self._traces[trace.graph]

    def _tracer(self, structure: Any) -> Any:
        def traced_step(leaves: list[Any]) -> Any:
            with as_one_process(self._strategy), primitives.tracing():
                results = self._function(tf.nest.pack_sequence_as(structure, leaves))
            if type(results) is not dict:
                return results
            # TensorFlow would sort it by its keys, and generated names may differ between workers.
            self._result_keys[tf.compat.v1.get_default_graph()] = list(results)
            return list(results.values())

        return tf.function(traced_step, autograph=False, **self._options)

    def results_of(self, traced: TracedStep, tensors: list[tf.Tensor]) -> Any:
        """Gives a trace's flat results the structure that the step returns."""
        results = _tf.with_tensors(traced.trace.structured_outputs, tensors)
        keys = self._result_keys.get(traced.trace.graph)
        return results if keys is None else dict(zip(keys, results, strict=True))

    def random_state(self, *, is_always: bool = False) -> list[Any]:
        """Returns each trace's shapes and its random ops' counters; by default, if it has any."""
        counters = [traced.random_state.counters() for traced in self._traces.values()]
        pairs = list(zip(self._shapes, counters, strict=True))
        return self._earlier or (pairs if is_always or any(counters) else [])

    def follow(self, state: list[Any]) -> None:
        """Has the next call first make the traces of a `random_state()` that are missing."""
        self._earlier = state

    def first(self) -> Any:
        return next(iter(self._traces.values())).trace
