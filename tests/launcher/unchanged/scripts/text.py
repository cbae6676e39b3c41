"""A recurrent classifier of strings, with a vocabulary from `adapt` and early stopping."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
words = np.array(["red", "green", "blue", "cat", "dog", "fish"])
texts = [" ".join(np.random.choice(words, np.random.randint(1, 6))) for _ in range(48)]
data = tf.data.Dataset.from_tensor_slices((texts, [float("cat" in x) for x in texts]))
encode = layers.TextVectorization(output_sequence_length=5)
encode.adapt(texts)
data = data.batch(16).map(lambda text, label: (encode(text), label)).cache()
model = keras.Sequential(
    [layers.Embedding(8, 4, mask_zero=True), layers.GRU(4), layers.Dense(1, "sigmoid")]
)
model.compile("adagrad", "binary_crossentropy", metrics=["auc"])
stop = keras.callbacks.EarlyStopping(min_delta=1, restore_best_weights=True)
history = model.fit(data.skip(1), validation_data=data.take(1), epochs=5, callbacks=[stop])
print("result:", *history.history["loss"], *model.predict(encode(texts[:3]))[:, 0])
