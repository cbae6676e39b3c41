"""Draws the sample from which a table's rows take their initial values.

An initializer can only fill a whole array, in order. So it fills a small one, once. Each element of
a row is then that of a row of the sample, chosen by a hash of the id and the element's position.
"""

import copy
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_MIN_ROWS, _MIN_ELEMENTS = 1024, 1 << 16
_FOR_WHOLE_TABLES = (keras.initializers.Orthogonal, keras.initializers.Identity)


def draw_sample(initializer: Any, height: int | None, width: int, dtype: str) -> tf.Tensor:
    rows, kind = max(_MIN_ROWS, _MIN_ELEMENTS // width), type(initializer).__name__
    constant = initializer.value if isinstance(initializer, keras.initializers.Constant) else 0
    if isinstance(initializer, _FOR_WHOLE_TABLES) or np.size(constant) > width:
        raise ValueError(
            f"This {kind} initializer describes a whole table, and a ShardedEmbedding makes each "
            "row by itself. Give it the values with set_rows."
        )
    is_scaled = isinstance(initializer, keras.initializers.VarianceScaling)
    if is_scaled and initializer.mode != "fan_out":
        if height is None:
            raise ValueError(f"{kind} scales by the number of rows, so it needs an input_dim.")
        fan_out = width if initializer.mode == "fan_avg" else 0
        initializer = copy.copy(initializer)
        initializer.scale *= (rows + fan_out) / (height + fan_out)
    return tf.convert_to_tensor(initializer((rows, width), dtype=dtype), dtype)
