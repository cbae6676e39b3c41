"""`strategy.function`: a step of the user's own, written for one process, on the compiler."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf, tracebacks
from tf_crossdev.compiler import effects
from tf_crossdev.compiler.program import TracedStep
from tf_crossdev.data import shares
from tf_crossdev.data.feeds import Feed, GlobalBatch
from tf_crossdev.errors import CrossDevError
from tf_crossdev.strategy import consistency, step_variables
from tf_crossdev.strategy.arguments import TAKES_BATCHES, Arguments
from tf_crossdev.strategy.compiled_step import CompiledStep
from tf_crossdev.strategy.replica import current_replica

_UNDER_A_TAPE = (
    "{} was called under a GradientTape, which cannot see into it. Move the tape into the "
    "function, or call it under tape.stop_recording()."
)
_NESTED = (
    "{} was called inside a tf.function or strategy.run. Call it from Python, and put "
    "strategy.function on the outermost function; tf.function serves for those inside it."
)


class Options(NamedTuple):
    """As for `tf.function`."""

    input_signature: Sequence[Any] | None = None
    autograph: bool = True
    jit_compile: bool | None = None
    reduce_retracing: bool = False


class StrategyFunction:
    """Takes global batches, and returns whole values on every worker."""

    def __init__(
        self, strategy: Any, function: Any, options: Options, prepare: Callable[[str], None]
    ) -> None:
        """All workers call `prepare`, with a label, before they trace for new arguments."""
        if not callable(function):
            raise TypeError(f"strategy.function takes a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.python_function, self._strategy = function, strategy
        self._options, self._prepare = options, prepare
        self._name = f"the function {getattr(function, '__name__', type(function).__name__)!r}"
        self._signature = inspect.signature(function)
        self._steps: dict[Any, _Step] = {}  # Inside `alone()` a step has other collectives.
        self._methods: dict[int, StrategyFunction] = {}  # By the id of their object.
        self._nested = tf.function(function, **options._asdict())

    def __get__(self, owner: Any, _: Any = None) -> "StrategyFunction":
        """Each object's method has traces of its own, and does not keep the object alive."""
        if owner is None:
            return self
        if id(owner) not in self._methods:
            function, reference = self.python_function, weakref.ref(owner)

            def method(*args: Any, **kwargs: Any) -> Any:
                return function(reference(), *args, **kwargs)

            vars(method)["__signature__"] = inspect.signature(function.__get__(owner))
            method.__name__ = function.__name__
            bound = StrategyFunction(self._strategy, method, self._options, self._prepare)
            self._methods[id(owner)] = bound
            weakref.finalize(owner, self._methods.pop, id(owner))
        return self._methods[id(owner)]

    @_tf.unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replica = current_replica()
        if replica is not None and replica.is_whole_step:
            return self._nested(*args, **kwargs)
        if replica is not None or not tf.executing_eagerly():
            raise CrossDevError(_NESTED.format(self._name.capitalize()))
        if _tf.could_possibly_record():
            raise CrossDevError(_UNDER_A_TAPE.format(self._name.capitalize()))
        try:
            return self._call(self._signature.bind(*args, **kwargs))
        except Exception as error:
            tracebacks.hide_our_frames(error)
            raise

    def _call(self, bound: inspect.BoundArguments) -> Any:
        extended = self._strategy.extended
        comm, given = extended.comm, Arguments(bound, self._options.input_signature)
        with comm.own_errors():
            pace, facts = extended.pace, (comm, given.tensors, given.text, self._name)
            pace.accept(comm.transact(lambda: shares.require_same(*facts, pace.offer())))
            if (step := self._steps.get(key := (comm, given.key))) and step.check.is_stale:
                self._prepare(self._name)
                step.check = consistency.PeriodicCheck(comm, step.named)
            if step is None:
                self._prepare(self._name)
                function = functools.partial(self._traced, given.skeleton)
                self._steps[key] = _Step(self._strategy, function, self._name, self._options)
                for one in given.objects:
                    weakref.finalize(one, _forget, weakref.ref(self), key).atexit = False
            results = (step := self._steps[key])(given.tensors)
        extended.explanations[self] = step.explanation
        return results

    def _traced(self, skeleton: Any, tensors: list[Any]) -> Any:
        (args, kwargs), function = skeleton.filled(tensors), self.python_function
        converted = _tf.with_autograph(function) if self._options.autograph else function
        return converted(*args, **kwargs)

    def variables(self) -> list[consistency.NamedVariable]:
        """Returns the variables that its steps have used and that all workers hold alike."""
        found = {id(x.variable): x for step in self._steps.values() for x in step.named()}
        return list(found.values())


def _forget(function: Callable[[], StrategyFunction | None], key: Any) -> None:
    """Drops the traces for an argument that is gone, and the variables that they hold."""
    if (alive := function()) is not None:
        alive._steps.pop(key, None)


class _Step(CompiledStep):
    """For the calls that differ only in their tensors."""

    def __init__(self, strategy: Any, function: Any, name: str, options: Options) -> None:
        self._signature = options.input_signature
        self._plain: dict[int, Any] = {}  # The variables that no strategy has made, by id.
        self.check = consistency.PeriodicCheck(strategy.extended.comm, self.named)
        in_xla, generalizes = bool(options.jit_compile), options.reduce_retracing
        super().__init__(strategy, function, name, in_xla, reduce_retracing=generalizes)

    def __call__(self, tensors: list[Any]) -> Any:
        feed = Feed([tensors], True, 0, False)
        with self._extended.running_whole_step():
            if tf.config.functions_run_eagerly():
                with _tf.VariableWatcher() as watcher:
                    return self.run_eagerly(feed, lambda: step_variables.in_order(watcher))
            results = self.run([feed])
        self.check.after_step()
        return results

    def named(self) -> list[consistency.NamedVariable]:
        mirrored = [x for x in self.variables.values() if isinstance(x, _tf.MirroredVariable)]
        plain = [x for x in self._plain.values() if _tf.owner_of(x.handle) is None]
        return list(map(consistency.named, mirrored + plain))

    def specs_for(self, feed: Feed, traced: TracedStep | None) -> Any:
        specs = tf.nest.flatten(self._signature)
        return specs if self._signature and len(specs) == len(feed.batches[0]) else None

    def batch_of(self, feed: Feed) -> GlobalBatch:
        return shares.global_batch(self._group.comm, feed.batches[0], self._shares)

    def before_compiling(self, traced: TracedStep) -> None:
        """Variables start from the chief's values, wherever they were made."""
        kinds = (kind for op in traced.trace.graph.get_operations() for kind in effects.kinds(op))
        if any(kind.startswith(("IteratorGetNext", "ReduceDataset")) for kind in kinds):
            raise CrossDevError(TAKES_BATCHES)  # Only the chief's data would count.
        comm, found = self._group.comm, step_variables.plain_ones(traced.trace)
        # After a loss, only some workers may have got this far.
        new = [x for x in found if comm.is_elastic or id(x) not in self._plain]
        consistency.copy_from_chief(comm, new, f"the variables of {self._group.label}")
        self._plain.update((id(x), x) for x in new)
