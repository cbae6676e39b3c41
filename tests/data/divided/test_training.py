"""Keras's loops on input that is divided."""

import contextlib
import logging
import os
import re
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.data import files
from tests.keras.parity import (
    assert_close,
    assert_equals_one_process,
    assert_identical,
    data,
    network,
    trained,
)
from tests.marks import exhaustive
from tf_crossdev._util import log

Dataset, LABELS = tf.data.Dataset, np.arange(files.COUNT) % 2


def slices(root):
    named = Dataset.from_tensor_slices((files.images_in(root), LABELS))
    return named.map(files.load, tf.data.AUTOTUNE).shuffle(16).batch(6).prefetch(2)


def listed(root):
    names = Dataset.list_files(str(root / "images/*/*.png"), shuffle=False)
    images = names.map(tf.io.read_file).map(files.decode)
    pairs = Dataset.zip(images, Dataset.from_tensor_slices(LABELS))
    return pairs.shuffle(50).repeat().take(46).batch(9)


def records(root):
    def parse(record):
        kinds = {"png": tf.string, "label": tf.int64}
        found = tf.io.parse_example(record, {k: tf.io.FixedLenFeature([], kinds[k]) for k in kinds})
        return files.decode(found["png"]), found["label"]

    names = Dataset.list_files(str(root / "*.tfrecord"))
    return tf.data.TFRecordDataset(names, num_parallel_reads=2).shuffle(9).map(parse).batch(6)


def images(root):
    found = keras.utils.image_dataset_from_directory(root / "images", image_size=2, batch_size=6)
    return found.map(lambda x, y: (x / 255, y))


def texts(root):
    def counts(text, label):
        return tf.cast(tf.strings.length(text)[:, None, None] % 7, tf.float32), label

    return keras.utils.text_dataset_from_directory(root / "texts", batch_size=6).map(counts)


def sounds(root):
    found = keras.utils.audio_dataset_from_directory(root / "sounds", batch_size=3)
    return found.map(lambda x, y: (tf.reshape(x[:, -3:], [-1, 3]), y))


class Pictures(keras.utils.PyDataset):
    def __init__(self, root, **options):
        super().__init__(**options)
        self.names, self.order = files.images_in(root), np.arange(files.COUNT)
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return -(-files.COUNT // 3)

    def __getitem__(self, i):
        chosen = self.order[3 * i : 3 * i + 3]
        return np.stack([files.load(self.names[k], 0)[0] for k in chosen]), LABELS[chosen]

    def on_epoch_end(self):
        self.generator.shuffle(self.order)


def classifier(scope):
    with scope():
        model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
    return model


def trained_on(make, root, scope):
    keras.utils.set_random_seed(3)
    model, train, validation = classifier(scope), make(root), make(root)
    first = trained(model, train, validation_data=validation, epochs=1, shuffle=True)
    before = files.bytes_read()  # By now, all modules are imported.
    second = trained(model, train, validation_data=validation, shuffle=True)
    return (first, second), files.bytes_read() - before


@pytest.mark.parametrize(
    "make", [records, *map(exhaustive, [images, Pictures, slices, listed, texts, sounds])]
)
def test_a_worker_reads_under_half_and_training_equals_one_process(make, root):
    divide = True if make is Pictures else "auto"
    work = workers.with_strategy(
        lambda s: trained_on(make, root, s.scope), 1, {"divide_input": divide}
    )
    workers.pool.start(work, workers.environments(3))
    try:
        expected, everything = trained_on(make, root, contextlib.nullcontext)
    finally:
        results, counts = zip(*workers.pool.results(), strict=True)
    assert_close(results[0], expected)
    assert_identical(results)
    assert everything / 8 < min(counts) <= max(counts) < everything / 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(2, 1), exhaustive((2, 2)), exhaustive((3, 1))])
def test_every_loop_takes_divided_input(shape, root):
    def script(scope):
        model = classifier(scope)
        model.steps_per_execution = 2
        dataset = slices(root)
        next(iter(dataset))  # Moves the shuffle on.
        return [
            trained(model, dataset, class_weight={0: 1.0, 1: 3.0}),
            trained(model, dataset.repeat(), steps_per_epoch=4),
            model.evaluate(listed(root), verbose=0),
            model.predict(listed(root), verbose=0),
        ]

    assert_equals_one_process(script, shape)


@pytest.mark.exhaustive
def test_a_step_that_needs_the_whole_batch_gets_it_from_the_parts(root):
    def script(scope):
        with scope():
            centred = keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))
            model = keras.Sequential([keras.layers.Flatten(), centred, keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        return trained(model, slices(root))

    assert_equals_one_process(script, (3, 1))


@pytest.mark.exhaustive
def test_a_sequence_is_divided_among_its_own_threads_too(root):
    def script(scope):
        return trained(classifier(scope), Pictures(root, workers=2), shuffle=True, epochs=1)

    assert_equals_one_process(script, (2, 1), divide_input=True)


def test_a_sequence_that_the_workers_shuffle_differently_or_that_differs_is_refused(root):
    def work(strategy):
        model, shuffled, other = classifier(strategy.scope), Pictures(root), Pictures(root)
        shuffled.generator = np.random.default_rng(strategy.rank)
        other.names = other.names[strategy.rank :] + other.names[:1] * 2
        return workers.error_of(trained, model, shuffled), workers.error_of(trained, model, other)

    for shuffled, other in workers.run_strategy(work, 2, divide_input=True):
        assert shuffled[0] == "MismatchError" and "shuffled Pictures.order" in shuffled[1]
        assert other[0] == "MismatchError" and "different data" in other[1]


@pytest.mark.parametrize("make", [slices, Pictures])
def test_a_bad_example_stops_all_with_its_error_its_name_and_the_rank(make, tmp_path):
    files.write_all(tmp_path)
    corrupt, missing = files.images_in(tmp_path)[4:6]

    def work(strategy):
        model, found = classifier(strategy.scope), []
        for spoil in (lambda: os.rename(missing, missing + "~"), lambda: os.truncate(corrupt, 99)):
            if strategy.is_chief:
                spoil()
            strategy.barrier()
            named = Dataset.from_tensor_slices((files.images_in(tmp_path), LABELS))
            given = named.map(files.load).batch(9) if make is slices else make(tmp_path)
            found.append(workers.error_of(trained, model, given))
        return found

    for absent, damaged in workers.run_strategy(work, 3, divide_input=True):
        assert missing in absent[1] and "PNG" in damaged[1]
        assert all(re.match(r"worker \d could not read", text) for _, text in (absent, damaged))
        if make is slices:  # TensorFlow turns a generator's errors into UnknownError.
            assert (absent[0], damaged[0]) == ("NotFoundError", "InvalidArgumentError")
            assert f"worker 1 could not read its input, at {corrupt!r}:" in damaged[1]


def test_a_bad_example_beyond_the_last_step_does_no_harm(root):
    def script(scope):
        names = [*files.images_in(root)[:12], *["missing"] * 6]
        dataset = Dataset.from_tensor_slices((names, LABELS[:18])).map(files.load).batch(6)
        model = classifier(scope)
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 1)
        )
        return trained(model, dataset, callbacks=[stop])

    assert_equals_one_process(script, (2, 1))


def resident_bytes(path):
    with open("/proc/self/smaps") as file:
        after = file.read().split(str(path))[1]
    return 1024 * int(after.split("Rss:")[1].split()[0])


def test_a_memory_mapped_array_is_not_read_whole(tmp_path):
    path, count, width = tmp_path / "x.npy", 4096, 8192
    np.lib.format.open_memmap(path, "w+", np.float64, (count, width))[:64] = data(64, width)[0]

    def script(scope):
        x, y = np.load(path, mmap_mode="r"), data(count)[1]
        with scope():
            model = network(features=width)
            model.compile(keras.optimizers.SGD(1e-3), "mse")
        result = trained(model, x, y, batch_size=16, epochs=1, steps_per_epoch=4)
        assert scope is contextlib.nullcontext or resident_bytes(path) < x.nbytes / 8
        return result

    assert_equals_one_process(script, (2, 1))


def test_arrays_of_any_layout_and_type_equal_one_process():
    def script(scope):
        x, y = data(20)
        with scope():
            inputs = {"x": keras.Input([4]), "flag": keras.Input([1], dtype="bool")}
            joined = keras.layers.Concatenate()(
                [inputs["x"], keras.ops.cast(inputs["flag"], "float32")]
            )
            model = keras.Model(inputs, [keras.layers.Dense(1)(joined) for _ in "ab"])
            model.compile("sgd", ["mse", "mae"])
        given = {"x": np.asfortranarray(x, np.float64)[::-1], "flag": x[:, :1] > 0}
        labels, weights = [y.astype(np.float16), (y > 0).astype(np.uint8)], np.abs(x[:, 0])
        return [
            trained(model, given, labels, sample_weight=weights, batch_size=7, shuffle=shuffle)
            for shuffle in (True, "batch")
        ]

    assert_equals_one_process(script, (2, 1))


def test_slow_input_is_counted_and_each_slow_worker_warns_once():
    def slowly():
        for _ in range(8):
            time.sleep(0.05)
            yield data(4)

    def work(strategy):
        with strategy.scope():
            model = network()
            model.compile("sgd", "mse")
        dataset = Dataset.from_generator(
            slowly, output_signature=Dataset.from_tensors(data(4)).element_spec
        )
        with workers.logged() as lines:
            log.logger.setLevel(logging.WARNING)  # Only what the user sees.
            trained(model, dataset)
        waited = strategy.stats()["seconds_in_input"]
        take = tf.function(lambda: next(batches))
        batches = iter(strategy.experimental_distribute_dataset(dataset))
        take()
        return lines, waited, strategy.stats()["seconds_in_input"] - waited

    for rank, (lines, in_fit, in_a_graph) in enumerate(workers.run_strategy(work, 2)):
        (warning,) = [line for line in lines if "waiting for its input" in line]
        assert warning.startswith(f"worker {rank} ")
        assert in_fit > 0.1 and in_a_graph >= 0.05
