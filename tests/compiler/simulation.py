"""Runs a compiled function on simulated workers, which are replicas in this one process."""

import itertools

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.compiler.program import Program, TracedStep
from tf_crossdev.compiler.random_state import RandomState


def traced(function, arrays, unknown=()):
    """`unknown` are the axes whose length the trace does not know."""
    specs = [
        tf.TensorSpec([None if i in unknown else n for i, n in enumerate(x.shape)], x.dtype)
        for x in arrays
    ]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def compiled(trace, arrays, replicas, in_xla=False):
    """Returns a function of arrays and of each replica's count of rows, and its program."""
    group = Collectives(LocalCommunicator(), ["/cpu:0"] * replicas, "a test")
    examples = [(x.shape, True) for x in arrays]
    program = Program(TracedStep(trace, in_xla, RandomState()), group)
    program.plan(len(arrays[0]), examples, program.agree(group.comm))

    def step(arguments, bounds):
        bounds = tf.unstack(bounds)
        shares = [Share(a, b - a, bounds[-1]) for a, b in itertools.pairwise(bounds)]
        return program.emit(group, arguments, shares)

    specs = [[tf.TensorSpec([None] * x.ndim, x.dtype)] * replicas for x in arrays]
    bounds = tf.TensorSpec([replicas + 1], tf.int64)
    function = tf.function(step, autograph=False).get_concrete_function(specs, bounds)

    def run(arrays, counts):
        bounds = np.cumsum([0, *counts])
        parts = [list(map(tf.constant, np.split(x, bounds[1:-1]))) for x in arrays]
        return [x.numpy() for x in function(parts, tf.constant(bounds, tf.int64))]

    return run, program


def uneven_counts(rng, rows, replicas):
    return 1 + rng.multinomial(rows - replicas, rng.dirichlet(np.ones(replicas)))


def assert_close(actual, expected):
    assert len(actual) == len(expected)
    for i, (ours, theirs) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        assert (np.shape(ours), np.asarray(ours).dtype.kind) == (theirs.shape, theirs.dtype.kind), i
        if theirs.dtype.kind in "fc":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5 * scale, err_msg=f"result {i}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {i}")


def assert_equals_one_process(function, arrays, counts, unknown=()):
    """Compares with the function itself. Returns the explanation of the compiled one."""
    trace = traced(function, arrays, unknown)
    run, program = compiled(trace, arrays, len(counts))
    assert_close(run(arrays, counts), _tf.tensors_in(trace(*map(tf.constant, arrays))))
    return program.explanation


def with_gradients(function):
    """Adds the gradients of a weighted sum of its results, for its arguments and variables."""

    def both(*arguments):
        floats = [x for x in arguments if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = tf.nest.flatten(function(*arguments))
            terms = [tf.reduce_sum(tf.sin(x)) for x in results if x.dtype == tf.float32]
            loss = tf.add_n(terms) if terms else None
        gradients = tape.gradient(loss, [*floats, *tape.watched_variables()]) if terms else []
        return [*results, *(tf.convert_to_tensor(x) for x in gradients if x is not None)]

    return both
