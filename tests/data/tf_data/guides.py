"""Pipelines of the kinds that the guides of tf.data and of Keras's preprocessing layers show.

Each is a function of two folders: one with the files of `write_all`, and an empty one.
"""

import csv
import sqlite3

import keras
import numpy as np
import scipy.ndimage
import tensorflow as tf

from tests.data import files

Dataset, AUTOTUNE, layers = tf.data.Dataset, tf.data.AUTOTUNE, keras.layers
COUNT = 22
WORDS = "the quick brown fox jumps over a lazy dog and naïve cat".split()  # noqa: SIM905
LINES = [" ".join(WORDS[(i * k) % 12] for k in range(1 + i % 5)) for i in range(COUNT)]
TABLE = {
    "age": (np.arange(COUNT) * 7 % 50).astype("float32"),
    "rooms": np.arange(COUNT) % 4,
    "town": [WORDS[i % 5] for i in range(COUNT)],
}
LABELS = np.int64(np.arange(COUNT) % 5 == 0)
IMAGES = np.random.default_rng(0).random((COUNT, 6, 6, 3), "float32")
PIPELINES = {}


def pipeline(make):
    PIPELINES[make.__name__] = make
    return make


def write_all(root):
    rows = [(*(x[i] for x in TABLE.values()), LABELS[i]) for i in range(COUNT)]
    rows = [(float(age), int(rooms), town, int(label)) for age, rooms, town, label in rows]
    for part in range(4):
        (root / f"{part}.txt").write_text("".join(f"{line}\n" for line in LINES[part::4]))
        with open(root / f"{part}.csv", "w", newline="") as file:
            csv.writer(file).writerows([(*TABLE, "label"), *rows[part::4]])
        files.write_records(root / f"{part}.examples", map(example, range(part, COUNT, 4)))
        files.write_records(root / f"{part}.sequences", map(sequence, range(part, COUNT, 4)))
    (root / "bytes").write_bytes(bytes(range(4 * COUNT)))
    with sqlite3.connect(root / "table.db") as database:
        database.execute("create table homes (age, rooms, town, label)")
        database.executemany("insert into homes values (?, ?, ?, ?)", rows)
    table().save(str(root / "saved"), shard_func=lambda _, label: label)


def integers(values):
    return tf.train.Feature(int64_list={"value": values})


def example(i):
    words = tf.train.Feature(bytes_list={"value": LINES[i].encode().split()})
    features = {"id": integers([i]), "tags": integers(range(i % 3)), "words": words}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def sequence(i):
    steps = {"feature": [integers([i, k]) for k in range(1 + i % 3)]}
    return tf.train.SequenceExample(
        context={"feature": {"id": integers([i])}}, feature_lists={"feature_list": {"steps": steps}}
    ).SerializeToString()


def named(root, ending):
    return [str(root / f"{part}.{ending}") for part in range(4)]


def table():
    return Dataset.from_tensor_slices((TABLE, LABELS))


def lines():
    return Dataset.from_tensor_slices(LINES)


def images():
    return Dataset.from_tensor_slices((IMAGES, LABELS))


def numbers():
    return Dataset.range(COUNT).shuffle(COUNT)


def sequences():
    return numbers().map(lambda x: tf.range(x % 7 + 1) + x)


def adapted(layer, data):
    layer.adapt(data)
    return layer


# Files


@pipeline
def csv_with_named_columns(root, _):
    pattern = str(root / "*.csv")
    return tf.data.experimental.make_csv_dataset(pattern, 5, label_name="label", num_epochs=1)


@pipeline
def csv_without_an_end(root, _):
    """With a shuffle, its second pass would depend on timing in one process too."""
    return tf.data.experimental.make_csv_dataset(
        named(root, "csv"), 4, select_columns=["age", "town"], shuffle=False, num_parallel_reads=2
    ).take(9)


@pipeline
def csv_with_types(root, _):
    rows = tf.data.experimental.CsvDataset(named(root, "csv"), [0.0, 0, "", 0], header=True)
    return rows.map(lambda age, rooms, town, label: ({"age": age, "town": town}, label)).batch(5)


@pipeline
def csv_decoded_in_batches(root, _):
    texts = Dataset.list_files(named(root, "csv")).flat_map(
        lambda name: tf.data.TextLineDataset(name).skip(1)
    )
    return texts.batch(5).map(lambda text: tuple(tf.io.decode_csv(text, [0.0, 0, "", 0])))


@pipeline
def text_files_in_turn(root, _):
    names = Dataset.from_tensor_slices(named(root, "txt"))
    texts = names.interleave(tf.data.TextLineDataset, cycle_length=3)
    return texts.filter(lambda text: tf.strings.length(text) > 3).batch(4)


@pipeline
def text_files_labelled_by_file(root, _):
    first, second = (
        tf.data.TextLineDataset(name).map(lambda text, i=i: (text, i))
        for i, name in enumerate(named(root, "txt")[:2])
    )
    return first.concatenate(second).shuffle(50, reshuffle_each_iteration=False).skip(2).batch(4)


@pipeline
def records_of_fixed_length(root, _):
    records = tf.data.FixedLengthRecordDataset(str(root / "bytes"), 4)
    return records.map(lambda x: tf.io.decode_raw(x, tf.uint8)).batch(5)


@pipeline
def examples_with_sparse_and_ragged_features(root, _):
    features = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "tags": tf.io.VarLenFeature(tf.int64),
        "words": tf.io.RaggedFeature(tf.string),
    }
    records = tf.data.TFRecordDataset(named(root, "examples"), num_parallel_reads=AUTOTUNE)
    return records.shuffle(9).batch(5).map(lambda x: tf.io.parse_example(x, features))


@pipeline
def examples_padded_by_the_parser(root, _):
    features = {"tags": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
    records = tf.data.TFRecordDataset(named(root, "examples"))
    return records.batch(2).map(lambda x: tf.io.parse_example(x, features))


@pipeline
def examples_by_the_batched_reader(root, _):
    features = {"id": tf.io.FixedLenFeature([], tf.int64), "tags": tf.io.VarLenFeature(tf.int64)}
    return tf.data.experimental.make_batched_features_dataset(
        str(root / "*.examples"), 5, features, label_key="id", num_epochs=1
    )


@pipeline
def sequence_examples(root, _):
    def parse(record):
        steps = {"steps": tf.io.FixedLenSequenceFeature([2], tf.int64)}
        context = {"id": tf.io.FixedLenFeature([], tf.int64)}
        return tf.io.parse_single_sequence_example(record, context, steps)

    return tf.data.TFRecordDataset(named(root, "sequences")).map(parse).padded_batch(4)


@pipeline
def rows_of_a_database(root, _):
    types = tf.float64, tf.int64, tf.string, tf.int64
    query = "sqlite", str(root / "table.db"), "select * from homes", types
    return tf.data.experimental.SqlDataset(*query).shuffle(8).batch(5)


@pipeline
def saved_and_loaded(root, _):
    return Dataset.load(str(root / "saved")).shuffle(8).map(lambda x, y: (x["age"], y)).batch(5)


@pipeline
def snapshot(_, scratch):
    return lines().map(tf.strings.upper).snapshot(str(scratch / "snapshot")).shuffle(8).batch(5)


@pipeline
def cached_in_a_file(_, scratch):
    noisy = numbers().map(lambda x: tf.cast(x, tf.float32) + tf.random.normal([]))
    return noisy.cache(str(scratch / "cache")).shuffle(8).map(tf.negative).batch(5)


# Text


def vectorizer(**options):
    return adapted(layers.TextVectorization(**options), LINES)


@pipeline
def text_as_ids_of_one_length(*_):
    return lines().shuffle(9).map(vectorizer(output_sequence_length=4)).batch(5)


@pipeline
def text_as_ids_padded_by_batch(*_):
    return lines().batch(4).map(vectorizer(), AUTOTUNE).prefetch(AUTOTUNE)


@pipeline
def text_as_ragged_ids(*_):
    return lines().batch(5).map(vectorizer(ragged=True))


@pipeline
def text_as_weighted_bigrams(*_):
    return lines().batch(5).map(vectorizer(ngrams=2, output_mode="tf_idf")).cache()


@pipeline
def text_as_characters_to_predict(*_):
    characters = tf.strings.unicode_split(" ".join(LINES[:9]), "UTF-8")
    ids = adapted(layers.StringLookup(), characters)(characters)
    runs = Dataset.from_tensor_slices(ids).batch(6, drop_remainder=True)
    return runs.map(lambda x: (x[:-1], x[1:])).shuffle(99).batch(4, drop_remainder=True)


@pipeline
def text_split_into_ragged_words(*_):
    return lines().map(lambda x: tf.strings.split(x)[1:]).ragged_batch(3)


@pipeline
def text_through_a_vocabulary_table(*_):
    entries = tf.lookup.KeyValueTensorInitializer(WORDS[:6], np.arange(6))
    vocabulary = tf.lookup.StaticVocabularyTable(entries, 2)
    return lines().map(lambda x: vocabulary.lookup(tf.strings.split(x))).padded_batch(4, [5])


@pipeline
def text_through_a_table_of_vectors(*_):
    vectors = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    vectors.insert(WORDS[:3], np.float32([[1, 2], [3, 4], [5, 6]]))
    return table().map(lambda x, _: vectors.lookup(x["town"])).batch(5)


# Tables


@pipeline
def feature_space_of_a_string_and_an_integer(*_):
    features = {"town": "string_categorical", "rooms": "integer_categorical"}
    rows = Dataset.from_tensor_slices({name: TABLE[name] for name in features})
    return rows.batch(5).map(adapted(keras.utils.FeatureSpace(features), rows))


@pipeline
def feature_space_with_crosses(*_):
    features = {"age": "float_discretized", "rooms": "integer_hashed", "town": "string_categorical"}
    space = keras.utils.FeatureSpace(features, crosses=[("age", "town")], output_mode="dict")
    space.adapt(table().map(lambda x, _: x))
    return table().shuffle(9).map(lambda x, y: (space(x), y), AUTOTUNE).batch(5)


@pipeline
def lookups_there_and_back(*_):
    towns = layers.StringLookup(vocabulary=WORDS[:3])
    names = layers.StringLookup(vocabulary=WORDS[:3], invert=True)
    rooms = layers.IntegerLookup(vocabulary=[3, 1], output_mode="one_hot")
    return table().batch(5).map(lambda x, _: (names(towns(x["town"])), rooms(x["rooms"])))


@pipeline
def hashed_and_crossed(*_):
    hashing, crossing = layers.Hashing(8, salt=3), layers.HashedCrossing(5)
    encoding = layers.CategoryEncoding(8, "one_hot")

    def encode(x, _):
        return encoding(hashing(x["town"])), crossing((x["town"], x["rooms"]))

    return table().batch(5).map(encode)


@pipeline
def normalized_and_discretized(*_):
    normal = adapted(layers.Normalization(axis=None), TABLE["age"])
    bins = layers.Discretization([10.0, 30.0])
    return table().batch(5).map(lambda x, y: (normal(x["age"]), bins(x["age"]), y))


@pipeline
def normalized_with_statistics_of_a_shuffled_sample(*_):
    ages = table().map(lambda x, _: x["age"])
    normal = adapted(layers.Normalization(axis=None), ages.shuffle(COUNT).batch(5).take(2))
    return ages.shuffle(COUNT).batch(5).map(normal)


@pipeline
def weights_by_class_and_a_missing_input(*_):
    return table().map(lambda x, y: ((x["age"], None), y, tf.gather([1.0, 4.0], y))).batch(5)


# Images and sound


@pipeline
def resized_and_rescaled(*_):
    steps = keras.Sequential([layers.Resizing(4, 4), layers.CenterCrop(2, 2), layers.Rescaling(2)])
    return images().map(lambda x, y: (steps(x[None])[0], y)).batch(5)


@pipeline
def augmented_by_layers(*_):
    steps = layers.Pipeline([layers.RandomFlip(), layers.RandomRotation(0.2)])
    return images().shuffle(9).batch(5).map(lambda x, y: (steps(x), y)).prefetch(AUTOTUNE)


@pipeline
def augmented_by_image_ops(*_):
    def augment(x, y):
        return tf.image.random_brightness(tf.image.random_crop(x, [2, 2, 3]), 0.5), y

    return images().map(augment).batch(5)


@pipeline
def augmented_with_a_counter_for_seeds(*_):
    seeds = Dataset.zip(Dataset.counter(), Dataset.counter(7))

    def augment(pair, seed):
        return tf.image.stateless_random_crop(pair[0], [2, 2, 3], tf.stack(seed)), pair[1]

    return Dataset.zip(images().shuffle(9), seeds).map(augment, AUTOTUNE).batch(5)


@pipeline
def augmented_with_a_generator_of_seeds(*_):
    seeds = tf.random.Generator.from_seed(5)
    flip = tf.image.stateless_random_flip_up_down
    return images().map(lambda x, y: (flip(x, seeds.make_seeds(1)[:, 0]), y)).batch(5)


@pipeline
def augmented_by_scipy(*_):
    def rotate(x):
        return scipy.ndimage.rotate(x, np.random.uniform(-30, 30), reshape=False)

    return images().map(lambda x, y: (tf.py_function(rotate, [x], tf.float32), y)).batch(5)


@pipeline
def mixed_up(*_):
    def mix(first, second):
        share = tf.random.uniform([tf.shape(first[0])[0], 1, 1, 1])
        return share * first[0] + (1 - share) * second[0]

    return Dataset.zip(images().shuffle(9).batch(5), images().shuffle(9).batch(5)).map(mix)


@pipeline
def spectrograms(*_):
    waves = Dataset.from_tensor_slices(IMAGES.reshape(COUNT, -1)[:, :32])
    return waves.map(lambda x: tf.signal.stft(x, 16, 8)).batch(5)


# Sequences


@pipeline
def windows_with_a_label(*_):
    windows = Dataset.range(COUNT).window(4, shift=1, drop_remainder=True)
    return windows.flat_map(lambda w: w.batch(4)).map(lambda w: (w[:-1], w[-1])).shuffle(9).batch(5)


@pipeline
def windows_of_a_table(*_):
    windows = table().window(3, 2, drop_remainder=True)
    return windows.flat_map(lambda x, y: Dataset.zip(x["town"].batch(3), y.batch(3))).batch(4)


@pipeline
def timeseries(*_):
    return keras.utils.timeseries_dataset_from_array(
        TABLE["age"], LABELS, 3, sampling_rate=2, batch_size=5, shuffle=True
    )


@pipeline
def timeseries_that_is_too_long_to_copy_for_each_row(*_):
    series = np.arange(8_000_000, dtype="float32").reshape(-1, 8)
    windows = keras.utils.timeseries_dataset_from_array(series, None, 2, 300, batch_size=1024)
    return windows.take(2)


@pipeline
def batches_and_their_successors(*_):
    batches = Dataset.range(COUNT).batch(4, drop_remainder=True)
    return Dataset.zip(batches, batches.skip(1).map(lambda x: x * 2))


@pipeline
def buckets_by_length(*_):
    return sequences().bucket_by_sequence_length(lambda x: tf.shape(x)[0], [3, 6], [5, 3, 2])


@pipeline
def groups_by_key(*_):
    return numbers().group_by_window(lambda x: x % 3, lambda _, group: group.batch(3), 3)


@pipeline
def running_sums(*_):
    return numbers().scan(np.int64(0), lambda total, x: (total + x, total)).batch(5)


@pipeline
def packed_into_rows_of_one_length(*_):
    return sequences().unbatch().batch(6, drop_remainder=True).batch(4)


@pipeline
def padded_with_a_value(*_):
    pairs = sequences().map(lambda x: {"ids": x, "text": tf.as_string(x)})
    return pairs.padded_batch(4, padding_values={"ids": np.int64(-1), "text": "?"})


# Ragged and sparse


@pipeline
def ragged_in_two_dimensions(*_):
    words = tf.strings.bytes_split(tf.strings.split(LINES))
    return Dataset.from_tensor_slices((words, LABELS)).shuffle(9).batch(5)


@pipeline
def sparse_rows_made_dense(*_):
    rows = Dataset.from_tensor_slices(tf.sparse.from_dense(np.eye(COUNT, 6, dtype="float32")))
    return rows.shuffle(9).map(lambda x: (x * 2, tf.sparse.to_dense(x))).batch(5)


@pipeline
def batched_as_sparse(*_):
    return sequences().sparse_batch(4, [7])


@pipeline
def ragged_from_a_map(*_):
    return sequences().map(lambda x: tf.RaggedTensor.from_tensor(x[None])).batch(5)


# Sampling


@pipeline
def classes_sampled_equally(*_):
    classes = [table().filter(lambda _, y, k=k: y == k).repeat() for k in (0, 1)]
    return Dataset.sample_from_datasets(classes, [0.5, 0.5]).batch(5).take(5)


@pipeline
def sampled_until_one_ends(*_):
    parts = [Dataset.range(9), Dataset.range(100, 140)]
    return Dataset.sample_from_datasets(parts, stop_on_empty_dataset=True).batch(2)


@pipeline
def chosen_by_a_shuffled_index(*_):
    parts = [Dataset.range(k, 99, 3) for k in range(3)]
    return Dataset.choose_from_datasets(parts, numbers().map(lambda x: x % 3)).batch(5)


@pipeline
def resampled_by_rejection(*_):
    pairs = table().repeat(2).map(lambda x, y: (x["age"], tf.cast(y, tf.int32)))
    kept = pairs.rejection_resample(lambda _, y: y, [0.5, 0.5], [0.75, 0.25])
    return kept.map(lambda _, pair: pair).batch(3)


@pipeline
def thinned_at_random(*_):
    kept = Dataset.range(40).filter(lambda _: tf.random.uniform([]) < 0.5)
    return kept.map(tf.as_string).batch(2)


@pipeline
def random_numbers_beside_the_rows(*_):
    return Dataset.zip(lines(), Dataset.random(rerandomize_each_iteration=True)).batch(5)


@pipeline
def split_for_validation(*_):
    return keras.utils.split_dataset(images(), 0.7, shuffle=True, seed=1)[0].batch(4)


# Generators and the rest


@pipeline
def generator_with_arguments(*_):
    def count(stop):
        yield from ((i, np.arange(i % 4)) for i in range(stop))

    specs = tf.TensorSpec([], tf.int32), tf.TensorSpec([None], tf.int64)
    counted = Dataset.from_generator(count, args=[COUNT], output_signature=specs)
    return counted.shuffle(9).padded_batch(5)


@pipeline
def generator_without_shapes(*_):
    pairs = Dataset.from_generator(lambda: zip(IMAGES, LINES, strict=True), (tf.float32, tf.string))
    return pairs.map(lambda x, text: (2 * x, text)).batch(5)


@pipeline
def generator_of_ragged_batches(*_):
    def batches():
        yield from (tf.strings.split(LINES[i : i + 5]) for i in range(0, COUNT, 5))

    spec = tf.RaggedTensorSpec([None, None], tf.string)
    return Dataset.from_generator(batches, output_signature=spec).prefetch(2)


@pipeline
def generator_for_each_file(root, _):
    def read(name):
        with open(name, "rb") as file:
            yield from file

    def opened(name):
        return Dataset.from_generator(
            read, args=[name], output_signature=tf.TensorSpec([], "string")
        )

    return Dataset.list_files(str(root / "*.txt")).flat_map(opened).batch(5)


@pipeline
def numbered_and_unique(*_):
    distinct = numbers().map(lambda x: x % 13).unique().enumerate(1)
    return distinct.take_while(lambda i, _: i < 12).batch(4)


@pipeline
def batched_again(*_):
    return numbers().batch(8, num_parallel_calls=AUTOTUNE).map(lambda x: x * x).rebatch([3, 5])


@pipeline
def listed_elements(*_):
    return tf.data.experimental.from_list(list(enumerate(LINES))).shuffle(9).batch(5)


@pipeline
def one_batch_repeated(*_):
    return Dataset.from_tensors((IMAGES[:5], LABELS[:5] > 0)).repeat(3)


@pipeline
def with_options_and_a_known_length(*_):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    options.experimental_optimization.map_fusion = True
    kept = numbers().filter(lambda x: x < 12).apply(tf.data.experimental.assert_cardinality(12))
    return kept.map(tf.as_string).map(tf.strings.length).batch(5).with_options(options)


@pipeline
def bad_rows_ignored(*_):
    texts = Dataset.from_tensor_slices([str(i) if i % 4 else "?" for i in range(COUNT)])
    return texts.shuffle(9).map(tf.strings.to_number).ignore_errors().batch(5)


@pipeline
def prefetched_to_a_device(*_):
    return numbers().batch(5).apply(tf.data.experimental.prefetch_to_device("/cpu:0"))
