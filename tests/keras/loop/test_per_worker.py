"""`strategy.per_worker` in Keras's loops, against one process on the joined batches."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras import parity
from tests.marks import exhaustive

X = parity.data(16)[0]
Y = (X[:, :1] > 0.3).astype("int32")
PARTS = slice(0, 5), slice(5, 16), slice(0, 0)
CLASS_WEIGHT = {0: 0.5, 1: 3.0}


def batches_of(rank):
    x, y = X[PARTS[rank]], Y[PARTS[rank]]
    return [(x[i : i + 3], y[i : i + 3]) for i in range(0, len(x), 3)]


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, i):
        return self.batches[i]


KINDS = {
    "PyDataset": lambda rank: Batches(batches_of(rank)),
    "arrays": lambda rank: (X[PARTS[rank]], Y[PARTS[rank]]),
    "dataset": lambda rank: tf.data.Dataset.from_tensor_slices(KINDS["arrays"](rank)).batch(3),
    "generator": lambda rank: (batch for batch in batches_of(rank)),
}


def classifier():
    keras.utils.set_random_seed(0)
    model = parity.network(keras.layers.BatchNormalization(), activation="sigmoid")
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
    return model


def joined():
    steps = itertools.zip_longest(*map(batches_of, range(3)))
    return Batches([tuple(map(np.concatenate, zip(*filter(None, x), strict=True))) for x in steps])


def train(data, epochs=2, **options):
    model = classifier()
    result = parity.trained(
        model, data(), epochs=epochs, validation_data=data(), class_weight=CLASS_WEIGHT, **options
    )
    return result, model.evaluate(data(), verbose=0, **options)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        exhaustive("PyDataset", (2, 1)),
        exhaustive("PyDataset", (3, 1)),
        ("arrays", (3, 1)),
        exhaustive("generator", (3, 1)),
        exhaustive("dataset", (2, 2)),
        *(exhaustive(kind, (2, 2)) for kind in ("PyDataset", "arrays", "generator")),
        exhaustive("dataset", (3, 1)),
    ],
    ids=str,
)
def test_every_example_is_used_once_with_class_weights_and_validation(kind, layout):
    epochs, options = 1 if kind == "generator" else 2, {"batch_size": 3} if kind == "arrays" else {}

    def script(scope):
        if (strategy := getattr(scope, "__self__", None)) is None:
            return train(joined, epochs)
        return train(lambda: strategy.per_worker(KINDS[kind](strategy.rank)), epochs, **options)

    result, _ = parity.assert_equals_one_process(script, layout)
    assert result["optimizer"][0] == 4 * epochs


@pytest.mark.exhaustive
def test_own_and_global_data_mix_and_single_batches_are_joined():
    def script(scope):
        model, strategy = classifier(), getattr(scope, "__self__", None)
        options = {"validation_data": (X, Y), "validation_batch_size": 16}
        if strategy is None:
            result = parity.trained(model, joined(), **options)
            return result, model.train_on_batch(*joined()[1]), model.predict(joined(), verbose=0)
        x, y = map(strategy.per_worker, KINDS["arrays"](strategy.rank))
        result = parity.trained(model, x, y, batch_size=3, **options)
        logs = model.train_on_batch(strategy.per_worker(batches_of(strategy.rank)[1]))
        return result, logs, model.predict(x, batch_size=3, verbose=0)

    parity.assert_equals_one_process(script, (2, 1))


@pytest.mark.exhaustive
def test_a_fit_on_own_data_resumes_from_its_backup(tmp_path):
    def work(strategy):
        def fit(stop):
            def interrupt(epoch, _):
                if epoch == stop:
                    raise KeyboardInterrupt

            callbacks = [
                keras.callbacks.BackupAndRestore(tmp_path),
                keras.callbacks.LambdaCallback(on_epoch_begin=interrupt),
            ]
            data = strategy.per_worker(KINDS["PyDataset"](strategy.rank))
            return parity.trained(classifier(), data, epochs=3, callbacks=callbacks)

        whole = fit(None)
        workers.error_of(fit, 2)
        return whole["weights"], fit(None)

    for whole, resumed in workers.run_strategy(work, 2):
        np.testing.assert_equal(resumed["weights"], whole)
        assert len(resumed["history"]["loss"]) == 1


def test_what_is_no_data_or_not_of_one_form_is_refused():
    def work(strategy):
        return [
            workers.error_of(strategy.per_worker, lambda: X),
            workers.error_of(strategy.per_worker, strategy.per_worker(X)),
            workers.error_of(iter, strategy.per_worker((X, Y))),
            workers.error_of(iter, strategy.per_worker([(X, Y)[: 1 + strategy.rank]])),
            workers.error_of(iter, strategy.per_worker([])),
        ]

    words = "Call it first", "already", "no batches", "not of one form", "No worker has any data"
    for errors in workers.run_strategy(work, 2):
        assert all(x in message for x, (_, message) in zip(words, errors, strict=True)), errors
