import keras
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.keras.parity import assert_equals_one_process, data, network, trained

MIDDLES = {
    "nothing": lambda: [],
    "regularized": lambda: [
        keras.layers.Dense(2, kernel_regularizer="l1", activity_regularizer="l2")
    ],
    "synchronized": lambda: [keras.layers.BatchNormalization(synchronized=True, epsilon=0.1)],
    "convolution": lambda: [
        keras.layers.Reshape([3, 1]),
        keras.layers.Conv1D(2, 2),
        keras.layers.Flatten(),
    ],
    "recurrent": lambda: [keras.layers.RepeatVector(2), keras.layers.GRU(2)],
}
OPTIONS = [
    {},
    {"global_clipnorm": 0.1},
    {"weight_decay": 0.1},
    {"gradient_accumulation_steps": 2},
    {"use_ema": True},
]


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.sampled_from(list(MIDDLES)),
    st.sampled_from(["SGD", "Adam", "RMSprop", "Adagrad", "Nadam"]),
    st.sampled_from(OPTIONS),
    st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    st.booleans(),
    st.integers(1, 14),
    st.integers(1, 8),
    st.tuples(st.integers(2, 4), st.integers(1, 2)),
)
def test_a_drawn_script_equals_one_process(
    middle, optimizer, options, reduction, weighted, count, batch, layout
):
    def script(scope):
        # A larger epsilon, or rounding noise in a gradient that should be 0 becomes a full step.
        epsilon = {} if optimizer == "SGD" else {"epsilon": 1e-3}
        with scope():
            model = network(*MIDDLES[middle]())
            kind = getattr(keras.optimizers, optimizer)
            model.compile(
                kind(0.01, **options, **epsilon),
                keras.losses.Huber(reduction=reduction),
                weighted_metrics=["mae"],
            )
        weights = np.linspace(0.5, 2, count, dtype="float32") if weighted else None
        return trained(model, *data(count), batch_size=batch, sample_weight=weights)

    assert_equals_one_process(script, layout)
