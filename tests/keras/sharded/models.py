"""One model, with sharded tables or with Keras's own, from the same initial weights."""

import keras
import numpy as np

import tf_crossdev

HEIGHTS = {"words": 11, "places": 5}
generator = np.random.default_rng(0)
START = {name: generator.normal(size=(n, 2)).astype("float32") for name, n in HEIGHTS.items()}
# Repeated ids, and rows that no batch touches.
# With batches of 3 or 6, the last leaves replicas empty.
X = [
    generator.integers(0, 9, [13, 3]),
    generator.integers(0, 4, [13]),
    generator.integers(0, 9, [13]),
]
Y = generator.normal(size=[13, 1]).astype("float32")


def build(sharded, optimizer, kind=keras.Model, **options):
    """Two tables, of which one is used twice."""
    table = tf_crossdev.ShardedEmbedding if sharded else keras.layers.Embedding
    words, places = (table(n, 2, name=name) for name, n in HEIGHTS.items())
    inputs = [keras.Input(x.shape[1:], dtype="int64") for x in X]
    parts = [keras.layers.Flatten()(words(inputs[0])), places(inputs[1]), words(inputs[2])]
    start = keras.initializers.RandomNormal(0, 0.5, seed=1)
    output = keras.layers.Dense(1, "tanh", kernel_initializer=start, name="top")
    model = kind(inputs, output(keras.layers.Concatenate()(parts)))
    for layer in (words, places):
        rows = START[layer.name]
        layer.set_rows(range(len(rows)), rows) if sharded else layer.set_weights([rows])
    model.compile(optimizer, "mse", **options)
    return model


def rows_of(model):
    def of(layer):
        is_stock = isinstance(layer, keras.layers.Embedding)
        return layer.get_weights()[0] if is_stock else layer.get_rows(range(layer.input_dim))

    return [*(of(model.get_layer(name)) for name in HEIGHTS), *model.get_layer("top").get_weights()]


def fit(model, **options):
    return model.fit(
        X, Y, **{"batch_size": 6, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    )
