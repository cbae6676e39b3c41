"""Plugs our ops into TensorFlow's own MirroredStrategy, for a custom loop and for Keras.

python examples/mirrored_strategy.py            # four devices of this process
python examples/mirrored_strategy.py --cluster  # two workers' devices, driven from here
"""

import keras
import tensorflow as tf
from absl import app, flags
from sklearn.datasets import load_digits

import tf_crossdev

CLUSTER = flags.DEFINE_bool("cluster", False, "Replicate over an in-process cluster.")
EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the data, of each kind.", lower_bound=1)

BATCH_SIZE = 64


def on_local_devices() -> tf.distribute.Strategy:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    # With merge_rows=False, Keras's optimizers see sparse gradients as they would in one process.
    ops = tf_crossdev.AllReduce("ring", merge_rows=False)
    return tf.distribute.MirroredStrategy([f"/cpu:{i}" for i in range(4)], ops)


def on_a_cluster() -> tf.distribute.Strategy:
    # Ops that wait for another worker can use up TensorFlow's default of one thread a core.
    tf.config.threading.set_inter_op_parallelism_threads(16)
    spec = tf_crossdev.testing.create_in_process_cluster(2, devices_per_worker=2)
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(spec))
    tasks = ["/job:worker/task:0", "/job:worker/task:1"]
    devices = [f"{task}/device:CPU:{i}" for task in tasks for i in range(2)]
    ops = tf_crossdev.MultiWorkerAllReduce(tasks, merge_rows=False)
    with tf.Graph().as_default():  # It refuses remote devices only when it is made eagerly.
        return tf.distribute.MirroredStrategy(devices, ops)


def main(_: list[str]) -> None:
    strategy = on_a_cluster() if CLUSTER.value else on_local_devices()
    images, labels = load_digits(return_X_y=True)
    examples = tf.data.Dataset.from_tensor_slices((images.astype("float32") / 16, labels))
    training = examples.skip(360).batch(BATCH_SIZE, drop_remainder=True)
    with strategy.scope():
        model = keras.Sequential([keras.Input([64]), keras.layers.Dense(10, "softmax")])
        model.compile(
            keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        optimizer = keras.optimizers.SGD(0.5)

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x))
            loss = tf.reduce_sum(losses) / BATCH_SIZE
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step = tf.function(lambda batch: strategy.run(replica_step, batch), autograph=False)
    for batch in strategy.experimental_distribute_dataset(training.repeat(EPOCHS.value)):
        step(batch)
    model.fit(training, epochs=EPOCHS.value, shuffle=False, verbose=2)
    print(f"test accuracy: {model.evaluate(examples.take(360).batch(360), verbose=0)[1]:.1%}")


if __name__ == "__main__":
    app.run(main)
