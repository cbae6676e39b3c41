"""Files that earlier versions wrote, after two steps of Adam(0.1) from ones, on `gradient(step)`.

Only rows 0 and 2 of the sparse and the sharded key were pushed.
"""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.kvstore.test_store import dense, gradient, rows_of
from tf_crossdev import kvstore

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("file", ["states.npz", "checkpoint"])
@pytest.mark.parametrize("folder", ["kvstore_format_1", "kvstore_format_1_sharded"])
def test_training_goes_on_from_them_and_the_same_is_written_again(folder, file, tmp_path):
    variable, adam = tf.Variable(tf.ones([4, 2])), keras.optimizers.Adam(0.1)
    for step in range(2):
        adam.apply([tf.constant(gradient(step))], [variable])
    first = variable.numpy() if file == "states.npz" else np.zeros([4, 2], "float32")
    store, by_row = kvstore.create(), ["sparse", "sharded"][: 1 + ("sharded" in folder)]
    store.init(["dense", "sparse"], [first, rows_of(first)])
    if "sharded" in by_row:
        store.init("sharded", first, sharded=True)
    store.set_optimizer(keras.optimizers.Adam(0.1))
    if file == "checkpoint":
        tf.train.Checkpoint(store=store).read(STORED / folder / file).assert_consumed()
    else:
        store.load_optimizer_states(STORED / folder / file)

    store.save_optimizer_states(tmp_path / "states.npz")
    np.testing.assert_equal(*(dict(np.load(x / "states.npz")) for x in (tmp_path, STORED / folder)))
    written = tf.train.Checkpoint(store=store).write(tmp_path / "checkpoint")
    paths = written, str(STORED / folder / "checkpoint")
    np.testing.assert_equal(*([name for name, _ in tf.train.list_variables(x)] for x in paths))

    for pushed in map(gradient, (2, 3)):
        adam.apply([tf.constant(pushed)], [variable])
        np.testing.assert_allclose(store.pushpull("dense", pushed), variable, rtol=1e-5)
        for key in by_row:
            found = dense(store.pushpull(key, rows_of(pushed, [0, 2])))
            np.testing.assert_allclose(found[::2], variable[::2], rtol=1e-5)
