"""Keras scripts as people write them, put together from seeded choices."""

import random
import types

import keras
import numpy as np
import tensorflow as tf

from tests.keras.parity import data, trained

layers, ops = keras.layers, keras.ops


class Penalising(keras.Layer):
    def __init__(self, form):
        super().__init__()
        self.form, self.supports_masking = form, True

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        x = x * self.gain
        terms = {
            "mean": lambda: ops.mean(x**2),
            "by row": lambda: ops.sum(x**2, -1),
            "by feature": lambda: ops.mean(x**2, 0),
            "of weights": lambda: ops.square(self.gain - 2),
            "keras loss": lambda: keras.losses.Huber()(ops.zeros_like(x), x),
            "keras sum": lambda: keras.losses.LogCosh("sum")(ops.zeros_like(x), x),
            "root": lambda: ops.sqrt(ops.mean(x**2) + 1),
        }
        self.add_loss(0.1 * terms[self.form]())
        return x


class Helped(keras.Layer):
    def build(self, shape):
        self.bias = self.add_weight(shape=shape[-1:], initializer="uniform")

    @tf.function
    def call(self, x):
        return tf.tanh(x + self.bias)

    def compute_output_shape(self, shape):
        return shape


class Counting(keras.Layer):
    """Keeps a count of the steps, or a total of what it has seen."""

    def __init__(self, of_rows):
        super().__init__()
        self.of_rows = of_rows
        self.count = self.add_weight(shape=[], initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(ops.sum(x) if self.of_rows else 1.0)
        return x + 0.01 * self.count


class Positions(keras.Layer):
    def build(self, shape):
        self.table = layers.Embedding(shape[1], shape[2])
        self.table.build([None])

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


class Endpoint(keras.Layer):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.tracker = loss, keras.metrics.Mean("endpoint")

    def call(self, targets, outputs):
        loss = self.loss(targets, outputs)
        self.add_loss(loss)
        self.tracker.update_state(loss)
        return outputs

    def compute_output_spec(self, targets, outputs):
        return keras.KerasTensor(outputs.shape)


class OwnLoss(keras.Loss):
    def call(self, y_true, y_pred):
        return ops.mean(ops.log(1 + ops.square(y_true - y_pred)), -1)


class OwnDunderCall(keras.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return ops.mean(ops.square(y_true - y_pred))


def centred_error(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred + 0.5 * ops.mean(y_pred)))


class Worst(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_weight(initializer="zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.worst


class Subclassed(keras.Model):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def computing(self, x, y, y_pred, sample_weight=None, training=True):
    loss = keras.Model.compute_loss(self, x, y, y_pred, sample_weight, training)
    return loss + 0.3 * ops.mean(ops.abs(y_pred))


def computing_a_root(self, x, y, y_pred, sample_weight=None, training=True):
    return ops.sqrt(1 + keras.losses.MeanSquaredError()(y, y_pred, sample_weight)) + sum(
        ops.sum(term) for term in self.losses if not term.shape
    )


def _slopes(model, x, y, weights):
    with tf.GradientTape() as tape:
        outputs = model(x, training=True)
        loss = model.compute_loss(x, y, outputs, weights)
    return loss, outputs, tape.gradient(loss, model.trainable_weights)


def _stepping(slopes, clip=False):
    def train_step(self, batch):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        loss, outputs, gradients = slopes(self, x, y, weights)
        if clip:
            gradients = tf.clip_by_global_norm(gradients, 0.2)[0]
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, outputs, weights)

    return train_step


def _adversarial_slopes(model, x, y, weights):
    if x.dtype.is_floating:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = ops.mean(ops.square(model(x) - y))
        x = x + tape.gradient(loss, x)
    return _slopes(model, x, y, weights)


def _calling_super(self, batch):
    return keras.Model.train_step(self, batch) | {"rows": tf.shape(batch[1])[0]}


FRONTS = {
    "numbers": lambda: [],
    "convolution": lambda: [
        layers.Reshape([4, 1]),
        layers.Conv1D(2, 2),
        layers.MaxPool1D(),
        layers.Flatten(),
    ],
    "ids": lambda: [layers.Embedding(5, 3), layers.Flatten()],
    "masked ids": lambda: [layers.Embedding(5, 3, mask_zero=True), layers.GlobalAveragePooling1D()],
    "ids with positions": lambda: [layers.Embedding(5, 3), Positions(), layers.Flatten()],
    "recurrent ids": lambda: [layers.Embedding(5, 3, mask_zero=True), layers.SimpleRNN(3)],
    "masked sequence ids": lambda: [layers.Embedding(5, 3, mask_zero=True)],
}
MIDDLES = {
    "regularized": lambda: layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l2"),
    "constrained": lambda: layers.Dense(3, kernel_constraint="unit_norm"),
    "frozen": lambda: layers.Dense(3, trainable=False),
    "synchronized": lambda: layers.BatchNormalization(synchronized=True, epsilon=0.1),
    "layer norm": lambda: layers.LayerNormalization(epsilon=0.1),
    "helped": Helped,
    "step counter": lambda: Counting(False),
    "total of rows": lambda: Counting(True),
    "centred": lambda: layers.Lambda(lambda x: x - 0.5 * ops.mean(x, 0)),
    **{
        f"penalty {form}": lambda form=form: Penalising(form)
        for form in (
            "mean",
            "by row",
            "by feature",
            "of weights",
            "keras loss",
            "keras sum",
            "root",
        )
    },
}
LOSSES = {
    "by name": lambda: "mse",
    "sum": lambda: keras.losses.Huber(reduction="sum"),
    "weighted mean": lambda: keras.losses.LogCosh("mean_with_sample_weight"),
    "subclass": OwnLoss,
    "dunder call": OwnDunderCall,
    "coupling function": lambda: centred_error,
}
METHODS = {
    "none": lambda: {},
    "compute_loss": lambda: {"compute_loss": computing},
    "root of a keras loss": lambda: {"compute_loss": computing_a_root},
    "own step": lambda: {"train_step": _stepping(_slopes)},
    "own step that clips": lambda: {"train_step": _stepping(_slopes, clip=True)},
    "helper": lambda: {"train_step": _stepping(tf.function(_slopes), clip=True)},
    "adversarial": lambda: {"train_step": _stepping(_adversarial_slopes)},
    "super": lambda: {"train_step": _calling_super},
}
OPTIONS = [
    *[{}] * 3,
    {"global_clipnorm": 0.1},
    {"clipvalue": 0.05},
    {"weight_decay": 0.1},
    {"gradient_accumulation_steps": 2},
    {"use_ema": True},
]
CALLBACKS = {
    "none": lambda: [],
    "plateau": lambda: [keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=9.0)],
    "stop": lambda: [keras.callbacks.EarlyStopping("loss", 9.0, restore_best_weights=True)],
    "schedule": lambda: [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)],
    "nan": lambda: [keras.callbacks.TerminateOnNaN()],
}
METRICS = {
    "none": lambda: {},
    "built in": lambda: {"metrics": ["mae", keras.metrics.RootMeanSquaredError()]},
    "weighted": lambda: {"weighted_metrics": ["mae"]},
    "own": lambda: {"metrics": [Worst(), centred_error]},
}


def choices(seed):
    draw = random.Random(seed)
    c = types.SimpleNamespace(
        workers=2 + seed % 2,
        shape=draw.choice(["sequential", "functional", "subclassed", "two outputs", "endpoint"]),
        front=draw.choice([*FRONTS, "numbers", "numbers"]),
        middles=draw.sample(list(MIDDLES), draw.choice([0, 1, 1, 2])),
        loss=draw.choice(list(LOSSES)),
        methods=draw.choice([*METHODS, *["none"] * 3]),
        optimizer=draw.choice(["SGD", "SGD", "Adam", "RMSprop", "Adagrad"]),
        options=draw.choice(OPTIONS),
        callbacks=draw.choice(list(CALLBACKS)),
        metrics=draw.choice(list(METRICS)),
        mode=draw.choice([*[{}] * 12, {"steps_per_execution": 2}, {"jit_compile": True}]),
        weighted=draw.random() < 0.3,
        count=draw.randint(4, 15),
        batch=draw.randint(3, 8),
        source=draw.choice(["arrays", "dataset", "dataset"]),
        then=draw.choice([*["nothing"] * 4, "validate", "predict"]),
    )
    if c.shape in ("two outputs", "endpoint"):
        c.methods, c.weighted = "none", False
    if c.shape == "subclassed" and "helped" in c.middles:
        c.middles.remove("helped")  # Plain Keras gives the weight of such a layer no gradient.
    if c.shape == "endpoint" or (c.metrics == "own" and "sequence" in c.front):
        c.metrics = "none"  # Keras cannot put a mask on a metric function's one number.
    # Then the work cannot be divided. In all other scripts it must be.
    c.mixes = bool({"total of rows", "centred", "penalty root"} & set(c.middles))
    c.mixes |= c.shape == "endpoint" and c.loss == "coupling function"
    return c


def _model(c, first, y):
    stack = [*FRONTS[c.front](), layers.Dense(3, "tanh"), *(MIDDLES[name]() for name in c.middles)]
    methods, head = METHODS[c.methods](), layers.Dense(1, name="head")
    if c.shape == "sequential":
        return type("Own", (keras.Sequential,), methods)([first, *stack, head])
    if c.shape == "subclassed":
        return type("Own", (Subclassed,), methods)([*stack, head])
    hidden = first
    for layer in stack:
        hidden = layer(hidden)
    if c.shape == "two outputs":
        return keras.Model(first, [head(hidden), layers.Dense(1, name="other")(hidden)])
    if c.shape == "endpoint":
        targets = keras.Input(y.shape[1:])
        loss = keras.losses.get(LOSSES[c.loss]())
        loss = loss if isinstance(loss, keras.Loss) else lambda *pair, f=loss: ops.mean(f(*pair))
        return keras.Model([first, targets], Endpoint(loss)(targets, head(hidden)))
    return type("Own", (keras.Model,), methods)(first, head(hidden))


def script_for(c):
    def script(scope):
        x, y = data(c.count, outputs=4 if "sequence" in c.front else 1)
        y = y[..., None] if "sequence" in c.front else y
        if "ids" in c.front:
            lengths = 1 + np.arange(c.count)[:, None] * 3 % 4
            x = (1 + np.abs(x * 7).astype("int32") % 4) * (np.arange(4) < lengths).astype("int32")
        # A larger epsilon, or rounding noise in a gradient that should be 0 becomes a full step.
        epsilon = {} if c.optimizer == "SGD" else {"epsilon": 1e-3}
        with scope():
            model = _model(c, keras.Input([4], dtype=x.dtype.name), y)
            optimizer = getattr(keras.optimizers, c.optimizer)(0.02, **c.options, **epsilon)
            loss, metrics = LOSSES[c.loss](), METRICS[c.metrics]()
            if c.shape == "two outputs":
                loss, metrics = [loss, "mae"], {key: [own, []] for key, own in metrics.items()}
            model.compile(optimizer, None if c.shape == "endpoint" else loss, **metrics, **c.mode)
        arrays = {"two outputs": (x, (y, -y)), "endpoint": ((x, y),)}.get(c.shape, (x, y))
        if c.weighted:
            arrays = (
                *arrays,
                np.linspace(0.5, 2, y[..., 0].size, dtype="float32").reshape(y.shape[:-1]),
            )
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(c.batch)
        given = {"x": dataset}
        if c.source == "arrays":
            given = dict(zip(["x", "y", "sample_weight"], arrays, strict=False), batch_size=c.batch)
        if c.then == "validate":
            given["validation_data"] = dataset
        result = trained(model, **given, callbacks=CALLBACKS[c.callbacks]())
        return result, model.predict(dataset, verbose=0) if c.then == "predict" else 0

    return script
