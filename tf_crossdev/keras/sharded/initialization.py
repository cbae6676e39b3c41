"""The sample from which a table's rows take their first values.

An initializer can only fill a whole array, in order. So it fills a small one, once. Each element of
a row is then that of a row of the sample, chosen by a hash of the id and the element's position.
"""

import copy
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_LEAST_ROWS, _LEAST_NUMBERS = 1024, 1 << 16
_WHOLE_TABLES = (keras.initializers.Orthogonal, keras.initializers.Identity)


def first_rows(initializer: Any, height: int | None, width: int, dtype: str) -> tf.Tensor:
    rows, kind = max(_LEAST_ROWS, _LEAST_NUMBERS // width), type(initializer).__name__
    is_constant = isinstance(initializer, keras.initializers.Constant)
    if isinstance(initializer, _WHOLE_TABLES) or (
        is_constant and np.size(initializer.value) > width
    ):
        raise ValueError(
            f"This {kind} initializer describes a whole table, and a ShardedEmbedding makes each "
            "row by itself. Give it the values with set_rows."
        )
    if (
        isinstance(initializer, keras.initializers.VarianceScaling)
        and initializer.mode != "fan_out"
    ):
        if height is None:
            raise ValueError(f"{kind} scales by the number of rows, so it needs an input_dim.")
        more = width if initializer.mode == "fan_avg" else 0
        initializer = copy.copy(initializer)
        initializer.scale *= (rows + more) / (height + more)
    return tf.convert_to_tensor(initializer((rows, width), dtype=dtype), dtype)
