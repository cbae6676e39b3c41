"""Folders of examples, large enough that reading them outweighs all else that a process reads."""

import wave

import numpy as np
import tensorflow as tf

COUNT, SIDE = 40, 96


def pixels(i):
    return np.random.default_rng(i).integers(0, 256, (SIDE, SIDE, 3), np.uint8)


def write_all(root):
    for i in range(COUNT):
        folders = {kind: root / kind / f"class{i % 2}" for kind in ("images", "texts", "sounds")}
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        (folders["images"] / f"{i}.png").write_bytes(tf.io.encode_png(pixels(i)).numpy())
        (folders["texts"] / f"{i}.txt").write_text(" ".join(map(str, pixels(i)[:20].ravel())))
        with wave.open(str(folders["sounds"] / f"{i}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(pixels(i).tobytes()[: 20_000 + 64 * (i % 5)])
    for name, numbers in {"a": range(22), "b": range(22, 25), "c": range(25, COUNT)}.items():
        write_records(root / f"{name}.tfrecord", map(example, numbers))


def example(i):
    features = {
        "png": {"bytes_list": {"value": [tf.io.encode_png(pixels(i)).numpy()]}},
        "label": {"int64_list": {"value": [i % 2]}},
    }
    features = {name: tf.train.Feature(**one) for name, one in features.items()}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_records(path, records, options=None):
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for record in records:
            writer.write(record)


def images_in(root):
    return [str(root / "images" / f"class{i % 2}" / f"{i}.png") for i in range(COUNT)]


def decode(png):
    return tf.image.resize(tf.io.decode_png(png, 3), [2, 2]) / 255


def load(name, label):
    return decode(tf.io.read_file(name)), label


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])
