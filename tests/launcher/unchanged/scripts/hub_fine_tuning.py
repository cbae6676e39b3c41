"""Fine-tunes a small BERT of KerasHub's, saves it as a preset, and loads that."""

import keras
import keras_hub
import numpy as np

keras.utils.set_random_seed(0)
ids = np.random.randint(1, 10, (24, 8)) * (np.arange(8) < np.random.randint(3, 9, (24, 1)))
texts = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": ids > 0}
backbone = keras_hub.models.BertBackbone(10, 1, 2, 16, 32, max_sequence_length=8)
classifier = keras_hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=None)
classifier.compile(keras.optimizers.SGD(0.1), jit_compile=False)
history = classifier.fit(texts, ids[:, 0] % 2, batch_size=8, epochs=2)
classifier.save_to_preset("tuned")
loaded = keras_hub.models.TextClassifier.from_preset("tuned", preprocessor=None)
print("result:", *history.history["loss"], *loaded.predict(texts)[:4].ravel())
