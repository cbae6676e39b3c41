"""Keras's own architectures and layers, which must equal one process and be divided."""

import keras
import numpy as np
import pytest

from tests.keras.parity import assert_equals_one_process, trained
from tests.marks import exhaustive

layers = keras.layers

# One of each family, with the smallest side that it takes.
APPLICATIONS = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0"], 32),
    **dict.fromkeys(["MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile"], 32),
    **dict.fromkeys(["ResNet50", "ResNet50V2", "VGG16"], 32),
    **{"InceptionResNetV2": 75, "InceptionV3": 75, "Xception": 71},
}


def one_step(model, x, y):
    """Returns the loss, and the change of all weights."""
    before = np.concatenate([np.ravel(w) for w in model.get_weights()])
    loss = model.train_on_batch(x, y)
    return loss, np.concatenate([np.ravel(w) for w in model.get_weights()]) - before


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_equals_one_process(name):
    """In float64, since such a network amplifies the rounding of float32 a millionfold."""
    side = APPLICATIONS[name]

    def script(scope):
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        try:
            with scope():
                make = getattr(keras.applications, name)
                model = make(
                    weights=None, input_shape=(side, side, 3), include_top=False, pooling="avg"
                )
                model.compile(keras.optimizers.SGD(0.1), "mse")
            rng = np.random.default_rng(0)
            x, y = rng.random((5, side, side, 3)), rng.random((5, model.output_shape[1]))
            loss, change = one_step(model, x, y)
            return loss, change[:: 1 + len(change) // 100_000] / np.abs(change).max()
        finally:
            keras.config.set_floatx("float32")
            keras.config.set_dtype_policy("float32")

    assert_equals_one_process(script, (2, 1), divided=0.95)


def convolutional(kind, rank):
    def apply(x):
        frames = layers.Reshape([-1, *[1] * (rank - 1), 2, 2])(x)
        return layers.Flatten()(kind(2, 1, dropout=0.2)(frames))

    return apply


def attending(layer, **options):
    return lambda x: layers.GlobalAveragePooling1D()(layer(x, x, **options))


def scoring(layer):
    return lambda x: layers.GlobalAveragePooling1D()(layer([x, x], use_causal_mask=True))


SEQUENCE_LAYERS = {
    "LSTM": lambda: layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2),
    "MultiHeadAttention": lambda: attending(
        layers.MultiHeadAttention(2, 3, dropout=0.2), use_causal_mask=True
    ),
    "GRU": lambda: layers.GRU(3, go_backwards=True),
    "SimpleRNN": lambda: layers.SimpleRNN(3),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(3, reset_after=False)),
    "stacked cells": lambda: layers.RNN([layers.LSTMCell(3), layers.SimpleRNNCell(2)]),
    "ConvLSTM1D": lambda: convolutional(layers.ConvLSTM1D, 1),
    "ConvLSTM2D": lambda: convolutional(layers.ConvLSTM2D, 2),
    "ConvLSTM3D": lambda: convolutional(layers.ConvLSTM3D, 3),
    "TimeDistributed": lambda: keras.Sequential(
        [layers.TimeDistributed(layers.Dense(2)), layers.Flatten()]
    ),
    "GroupQueryAttention": lambda: attending(layers.GroupQueryAttention(3, 4, 2, dropout=0.2)),
    "Attention": lambda: scoring(layers.Attention(use_scale=True, dropout=0.2)),
    "AdditiveAttention": lambda: scoring(layers.AdditiveAttention()),
}
NAMES = list(SEQUENCE_LAYERS)


@pytest.mark.parametrize("name", [*NAMES[1:3], *map(exhaustive, [NAMES[0], *NAMES[3:]])])
def test_a_recurrent_or_attention_layer_equals_one_process(name):
    """With masks, and with a short last batch, whose trace does not know its size."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 9, (12, 5)) * (np.arange(5) <= rng.integers(5, size=(12, 1)))
    y = rng.normal(size=(12, 1))

    def script(scope):
        with scope():
            given = keras.Input([5], dtype="int64")
            x = layers.Embedding(9, 4, mask_zero=not name.startswith(("Conv", "Time")))(given)
            model = keras.Model(given, layers.Dense(1)(SEQUENCE_LAYERS[name]()(x)))
            model.compile(keras.optimizers.SGD(0.1), "mse")
        return trained(model, ids, y, batch_size=7)

    assert_equals_one_process(script, (2, 1), divided=0.95)


@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["BERT", "GPT-2", "ViT"])
def test_a_backbone_of_keras_hub_equals_one_process(name):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 50, (12, 6))
    text = {"token_ids": ids, "padding_mask": np.arange(6) <= rng.integers(6, size=(12, 1))}
    sizes = {"num_layers": 2, "num_heads": 2, "hidden_dim": 16}

    def script(scope):
        from keras_hub import models

        with scope():
            if name == "ViT":
                backbone = models.ViTBackbone((8, 8, 3), 4, mlp_dim=32, dropout_rate=0.1, **sizes)
                x = np.random.default_rng(1).random((12, 8, 8, 3))
            else:
                kind = models.BertBackbone if name == "BERT" else models.GPT2Backbone
                backbone = kind(
                    vocabulary_size=50, intermediate_dim=32, max_sequence_length=8, **sizes
                )
                x = text | ({"segment_ids": ids % 2} if name == "BERT" else {})
            output = backbone.output["sequence_output"] if name == "BERT" else backbone.output
            model = keras.Model(backbone.input, layers.Dense(1)(output[:, 0]))
            model.compile(keras.optimizers.SGD(0.01), "mse")
        return trained(model, x, ids[:, :1] / 50, batch_size=7)

    assert_equals_one_process(script, (2, 1), divided=0.95)
