"""Fine-tunes a small BERT of KerasHub's on strings, saves it as a preset, and loads that."""

import keras
import keras_hub

keras.utils.set_random_seed(0)
words = ["good", "bad", "film", "very", "a"]
vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
texts = [f"a {'very ' * (i % 3)}{words[i % 2]} film" for i in range(24)]
tokenizer = keras_hub.tokenizers.BertTokenizer(vocabulary)
classifier = keras_hub.models.BertTextClassifier(
    keras_hub.models.BertBackbone(len(vocabulary), 1, 2, 16, 32, max_sequence_length=8),
    num_classes=2,
    preprocessor=keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8),
)
classifier.compile(keras.optimizers.SGD(0.1), jit_compile=False)
history = classifier.fit(texts, [i % 2 for i in range(24)], batch_size=8, epochs=2)
classifier.save_to_preset("tuned")
loaded = keras_hub.models.TextClassifier.from_preset("tuned")
print("result:", *history.history["loss"], *loaded.predict(texts[:4]).ravel())
