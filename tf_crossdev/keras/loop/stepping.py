"""Calls a model's step on one replica, and makes what it returns global."""

from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.keras.adapters import gathering
from tf_crossdev.keras.step.plan import Compiled
from tf_crossdev.keras.step.state import Step


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def take_step(step: Step, method: str, batch: Any) -> Any:
    call = getattr(step.model, method)
    if step.plan.whole_batch:
        with step.replica.in_unison():
            return call(batch)
    results = _compiled(step, call, batch) if step.plan.compiled is Compiled.PASSES else call(batch)
    step.catch_up()
    if method == "predict_step":
        step.expect_rows("the prediction", results, exactly=True)
        results = gathering.global_batch(step.replica, results, "predictions")
    leaves = {
        f"that the step returns as {list(path)}": (
            tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable | tf.Variable) else leaf
        )
        for path, leaf in keras.tree.flatten_with_path(results)
    }
    return keras.tree.pack_sequence_as(results, list(step.made_global(leaves).values()))


def _compiled(step: Step, call: Any, batch: Any) -> Any:
    """Keras's own train step, which leaves its update and its metrics' results for afterwards."""

    @tf.function(jit_compile=True, autograph=False)
    def passes() -> Any:
        step.xla_graph = tf.compat.v1.get_default_graph()
        call(batch)
        return step.postponed and step.postponed.gradients

    gradients = passes()
    step.postponed = step.postponed and step.postponed._replace(gradients=gradients)
    return step.model.get_metrics_result()
