"""Computes chosen tensors of a traced function, op by op, and leaves no trace.

Whatever would need an op with an effect stays unknown, as does the result of an op that fails.
Several replays can run side by side and combine their values wherever the function has a meeting.
"""

import collections
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.graphs import effects

# Every row gets the same draw, however many rows there are. Dropout then keeps all.
_DRAW = re.compile(
    r"(Stateless)?(RandomUniform(Int)?|Random(Standard)?Normal|TruncatedNormal)(V2)?"
)
_DRAWN = 0.99


class Meeting(NamedTuple):
    values: Sequence[Any]
    combine: Callable[[list[Any]], Any]  # Gets each replay's copy of one value.


class Wanted(NamedTuple):
    value: Any
    keep: Callable[[Any], Any]  # Makes of it what is returned.


class Replay(NamedTuple):
    trace: Any  # A concrete function.
    arguments: Any
    meetings: dict[tf.Operation, Meeting]
    wanted: Sequence[Wanted]


class ClashError(Exception):
    """The replays' values cannot be combined at a meeting."""


def meet(meetings: dict[tf.Operation, Meeting], meeting: Meeting, specs: Any) -> list[Any]:
    """Puts a meeting into the graph being traced, and returns its results."""
    flat = tf.nest.flatten(list(meeting.values), expand_composites=True)
    # Never run. As an op with an effect, it makes a cond or a loop around it unknown.
    results = tf.nest.flatten(tf.numpy_function(tuple, flat, [x.dtype for x in flat]))
    for result, spec in zip(results, tf.nest.flatten(specs, expand_composites=True), strict=True):
        result.set_shape(spec.shape)
    meetings[results[0].op] = meeting
    return list(tf.nest.pack_sequence_as(specs, results, expand_composites=True))


def side_by_side(replays: Sequence[Replay]) -> list[list[Any]]:
    """Each replay's `wanted` values, with None for those that are unknown."""
    runs, answer = [_run(replay) for replay in replays], None
    while True:
        stops, results = [], []
        for run in runs:
            try:
                stops.append(run.send(answer))
            except StopIteration as end:
                results.append(end.value)
        if not stops:
            return results
        if results:
            raise ClashError
        answer = _combined(stops)


def _combined(stops: list[Meeting]) -> list[Any] | None:
    if any(value is None for stop in stops for value in stop.values):
        return None
    try:
        copies = zip(*(stop.values for stop in stops), strict=True)
        return [stops[0].combine(list(parts)) for parts in copies]
    except (tf.errors.InvalidArgumentError, ValueError):
        raise ClashError from None


def _run(replay: Replay) -> Generator[Meeting, Any, list[Any]]:
    graph = replay.trace.graph
    given = tf.nest.flatten(replay.arguments, expand_composites=True)
    given = [x for x in given if isinstance(x, tf.Tensor)]
    values = {x.ref(): value for x, value in zip(graph.inputs, given, strict=False)}
    values |= {key: _tf.handle_of(outer) for key, outer in effects.captured(graph).items()}

    def value_of(structure: Any) -> Any:
        flat = tf.nest.flatten(structure, expand_composites=True)
        parts = [values.get(x.ref()) for x in flat]
        if any(part is None for part in parts):
            return None
        return tf.nest.pack_sequence_as(structure, parts, expand_composites=True)

    parts = [tf.nest.flatten(one.value, expand_composites=True) for one in replay.wanted]
    ops = effects.needed_for(x for own in parts for x in own)
    uses = collections.Counter(x.ref() for own in [*parts, *(op.inputs for op in ops)] for x in own)
    completes = collections.defaultdict(list)
    for i, own in enumerate(parts):
        completes[max((x.op for x in own), key=_tf.position_of)].append(i)

    def release(tensors: Iterable[tf.Tensor]) -> None:
        for key in (x.ref() for x in tensors):
            uses[key] -= 1
            if not uses[key]:
                values.pop(key, None)

    results: list[Any] = [None] * len(parts)
    for op in ops:
        if meeting := replay.meetings.get(op):
            met = yield Meeting([value_of(x) for x in meeting.values], meeting.combine)
            outputs = tf.nest.flatten(met or [], expand_composites=True)
        else:
            outputs = _compute(op, [values.get(x.ref()) for x in op.inputs])
        values.update(zip((x.ref() for x in op.outputs), outputs, strict=False))
        release(op.inputs)
        for i in completes[op]:
            value = value_of(replay.wanted[i].value)
            results[i] = None if value is None else replay.wanted[i].keep(value)
            release(parts[i])
    return results


def _compute(op: tf.Operation, inputs: list[Any]) -> Sequence[tf.Tensor]:
    if _DRAW.fullmatch(op.type) and inputs[0] is not None:
        dtype = op.outputs[0].dtype
        drawn = inputs[-2] if dtype.is_integer else tf.constant(_DRAWN, dtype)  # Or the least.
        return [] if drawn is None else [tf.fill(inputs[0], drawn)]
    if op.type == "Placeholder" or any(x is None for x in inputs) or not effects.is_pure(op):
        return []
    try:
        outputs = _tf.run_eagerly(op, inputs)
    except tf.errors.OpError:
        return []
    return [_unless_zeros(outputs[0])] if op.type == "ReadVariableOp" else outputs


def _unless_zeros(weight: tf.Tensor) -> tf.Tensor:
    """A weight that starts at zero would hide all that comes before it."""
    if not weight.dtype.is_floating or tf.reshape(weight, [-1])[:64].numpy().any():
        return weight
    return tf.cast(tf.random.stateless_uniform(weight.shape, [0, 0], 0.05, 0.25), weight.dtype)
