"""Gives a replica the random numbers that its rows would get in one process.

All that draws through `keras.random` ends in one of a few stateless ops, with a seed that is the
same on all replicas. Those ops are made to draw this replica's part of the global tensor.
"""

import functools
import inspect
import random
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import philox
from tf_crossdev._util.tensors.packing import even_bound
from tf_crossdev.compiler.graphs.chance import Draw, Reach, Way
from tf_crossdev.keras import compat
from tf_crossdev.keras.step.state import Step, divided_replica, step_of
from tf_crossdev.strategy.replica import Replica, current_replica

_CAN_SKIP = [
    f"stateless_random_{kind}_v2"
    for kind in ("uniform", "uniform_int", "uniform_full_int", "normal")
]
OPS = [
    *((_tf.stateless_ops_v2, name) for name in _CAN_SKIP),
    (_tf.stateless_ops_v2, "stateless_truncated_normal_v2"),
    (_tf.stateless_ops_v2, "stateless_random_gamma_v3"),
    (_tf.stateless_ops, "stateless_multinomial"),
    (_tf.stateless_ops, "stateless_random_binomial"),
]
KEY_OP = _tf.stateless_ops_v2, "stateless_random_get_key_counter"
_THREEFRY = 2


def agree_on_global_seed(comm: Any, label: str) -> None:
    """Keras makes this generator on first use. In a step, it would belong to the strategy."""
    if not tf.distribute.has_strategy():
        before = random.getstate()
        compat.global_seed_generator()
        random.setstate(before)  # Later layers get the seeds that they would get in one process.
    state = compat.global_seed_state()
    own = tf.zeros([2], tf.int64) if state is None else tf.cast(state, tf.int64)
    (chiefs,) = comm.broadcast([own], label=label)
    if state is not None and comm.size > 1:
        state.assign(tf.cast(chiefs, state.dtype))


def next_seed(original: Original, generator: Any, ordered: bool = True) -> tf.Tensor:
    """The state stays the same everywhere, so a checkpoint suits any number of workers."""
    if (replica := divided_replica()) is None:
        return original(generator, ordered)
    with replica.in_unison():
        seed = original(generator, ordered)
    if step := step_of(replica):
        state = compat.tf_variable(generator.state)
        step.seeds.add(id(state))
        # A worker's replicas take turns at a generator that is not the strategy's.
        is_shared = len(step.extended.worker_devices) > 1 and not hasattr(state, "values")
        step.provenance.mark([seed], common=not is_shared)
    return seed


def as_compiled(original: Original, *args: Any, **kwargs: Any) -> Any:
    """XLA has other random numbers. One process would get those, even where we cannot compile."""
    step = step_of(current_replica())
    if not (step and step.model.jit_compile and tf.inside_function()) or step.is_rehearsal:
        return original(*args, **kwargs)
    if _tf.is_compiling_or_exporting():
        return original(*args, **kwargs)
    return tf.function(lambda: original(*args, **kwargs), jit_compile=True, autograph=False)()


def draw(original: Original, *args: Any, **kwargs: Any) -> tf.Tensor:
    replica = divided_replica()
    if replica is None or replica.strategy.extended.all_replicas == 1:
        return as_compiled(original, *args, **kwargs)
    step, arguments = (
        step_of(replica),
        dict(inspect.signature(original).bind(*args, **kwargs).arguments),
    )
    if (
        step and tf.executing_eagerly() and isinstance(step.graph, _tf.FuncGraph)
    ):  # A new weight's value.
        return original(**arguments)
    if step and step.is_rehearsal:
        return _rehearsed(step, original, arguments)
    way = None
    if step:
        known, step.draws_made = step.plan.draws[step.draws_made :], step.draws_made + 1
        way = known[0] if known and known[0].kind == original.__name__ else None
    result = as_compiled(_own_part, replica, original, arguments, way)
    if step and not (way and way.reach is Reach.COMMON):
        step.provenance.mark([result], common=False)
    return result


def _rehearsed(step: Step, original: Original, arguments: dict[str, Any]) -> tf.Tensor:
    result, shape, is_common = (
        original(**arguments),
        philox.shape_of(arguments),
        step.provenance.is_common,
    )
    has_common_shape = is_common(shape) and not result.shape.is_fully_defined()
    bounds = [arguments[name] for name in ("minval", "maxval") if name in arguments]
    step.note_draw(Draw(original.__name__, shape, result, has_common_shape, is_common(bounds)))
    if not step.plan.open_rows:  # Its shape is a constant, and says nothing.
        step.provenance.mark([result], common=False)
    return result


def _own_part(
    replica: Replica, original: Original, arguments: dict[str, Any], way: Way | None
) -> tf.Tensor:
    shape = philox.shape_of(arguments)
    if (way and way.reach is Reach.COMMON) or (shape.shape[0] == 0 and not way):
        return original(**arguments)
    if (way and way.reach is Reach.UNKNOWN) or not shape.shape[0]:
        return original(**philox.salted(arguments, replica.id))
    step, axis = step_of(replica), way.axis if way else 0
    length = None if way and way.reach is Reach.ROW else tf.cast(shape[axis], tf.int64)
    rows = _rows_of(replica, length)
    if not (way and step and step.plan.same_widths):
        rows, is_apart = _checked(rows, tf.cast(shape[axis], tf.int64), step, is_guess=not way)
        arguments = philox.salted(arguments, tf.cast(is_apart, tf.int64) * replica.id)
    if axis or original.__name__ not in _CAN_SKIP or _tf.is_compiling_or_exporting():
        return philox.by_slicing(original, arguments, axis, rows)
    if tf.get_static_value(tf.convert_to_tensor(arguments["alg"])) == _THREEFRY:
        return philox.by_slicing(original, arguments, axis, rows)
    width = _tf.constant_value_as_shape(shape)[1:].num_elements()
    each = width if width is not None else tf.reduce_prod(tf.cast(shape[1:], tf.int64))
    before = rows.begin if length is None else rows.begin * philox.entries_a_row(length, rows)
    return philox.by_skipping(original, arguments, before * each, width or 1)


def _rows_of(replica: Replica, length: Any) -> philox.Rows:
    """If the latest global batch was divided evenly."""
    step, extended = step_of(replica), replica.strategy.extended
    graph = tf.compat.v1.get_default_graph()
    if step and graph in step.rows_by_graph:
        return step.rows_by_graph[graph]
    total = step.total if step else extended.input_latest.rows()
    total = length * extended.all_replicas if total is None else tf.cast(total, tf.int64)
    bound = functools.partial(even_bound, total, extended.all_replicas)
    begin = bound(replica.id)
    rows = philox.Rows(begin, bound(replica.id + 1) - begin, total)
    if step:
        step.rows_by_graph[graph] = rows
    return rows


def _checked(
    rows: philox.Rows, length: tf.Tensor, step: Step | None, is_guess: bool
) -> tuple[philox.Rows, tf.Tensor]:
    """Where only sizes can tell. Returns also whether the draw is to differ from the others'."""
    fits = tf.logical_and(rows.own > 0, length % tf.maximum(rows.own, 1) == 0)
    if step:
        fits &= tf.cast(step.rows, tf.int64) == rows.own
    alone = tf.zeros_like(length), length, length
    checked = philox.Rows(*(tf.where(fits, *pair) for pair in zip(rows, alone, strict=True)))
    return checked, ~fits & ~(tf.equal(length, 1) & is_guess)
