"""What people use around Keras."""

import contextlib
import io

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import workers
from tests.keras.parity import assert_equals_one_process, data, network, trained
from tests.strategy.saving import watching


def test_messages_and_progress_bars_show_once():
    def work(strategy):
        keras.config.enable_interactive_logging()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            keras.layers.TextVectorization().adapt(["a b", "c"])
            with strategy.scope():
                model = network()
                model.compile(keras.optimizers.SGD(1e-9), "mse")
            callbacks = [
                keras.callbacks.ReduceLROnPlateau("loss", patience=1, verbose=1),
                keras.callbacks.EarlyStopping("loss", 1, patience=2, verbose=1),
            ]
            trained(model, *data(6), epochs=5, callbacks=callbacks)
        return output.getvalue()

    chief, other = workers.run_strategy(work, 2)
    assert "reducing learning rate" in chief and "early stopping" in chief
    assert other == ""


def test_a_worker_that_is_gone_while_another_waits_for_a_batch_is_not_blamed_on_the_data():
    def work(strategy):
        batches = iter(strategy.experimental_distribute_dataset(tf.data.Dataset.range(8).batch(2)))
        return workers.error_of(next, batches) if strategy.is_chief else None

    (kind, message), _ = workers.run_strategy(work, 2)
    assert kind == "WorkerLostError" and "has exited" in message and "equally long" not in message


def test_the_deprecated_iterators_are_refused_by_name():
    def work(strategy):
        return workers.error_of(strategy.make_input_fn_iterator, lambda _: None)

    ((kind, message),) = workers.run_strategy(work, 1)
    assert kind == "NotImplementedError" and "distribute_datasets_from_function" in message


@pytest.mark.integrations
def test_keras_tuner_finds_what_one_process_finds(tmp_path):
    def script(scope):
        import keras_tuner

        def build(choices):
            keras.utils.set_random_seed(0)
            model = network(keras.layers.Dense(choices.Int("units", 2, 9)))
            model.compile(keras.optimizers.SGD(choices.Float("rate", 0.01, 0.3)), "mse")
            return model

        strategy = getattr(scope, "__self__", None)
        folder = tmp_path / str(strategy is None)
        tuner = keras_tuner.RandomSearch(
            build, "val_loss", 3, seed=1, distribution_strategy=strategy, directory=folder
        )
        if strategy:
            strategy.barrier()
        options = {"epochs": 2, "shuffle": False, "verbose": 0}
        tuner.search(*data(11), validation_data=data(5, seed=1), batch_size=4, **options)
        trials = [(x.hyperparameters.values, x.score) for x in tuner.oracle.get_best_trials(3)]
        return trials, tuner.get_best_models()[0].get_weights()

    assert len(assert_equals_one_process(script, (2, 1))[0]) == 3


@pytest.mark.keras_hub
def test_a_text_classifier_of_keras_hub():
    def script(scope):
        import keras_hub

        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]
        texts = [
            "very good film",
            "bad",
            "good",
            "very very bad film",
            "film",
            "bad film",
            "so good",
        ]
        with scope():
            tokenizer = keras_hub.models.BertTokenizer(words)
            preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 8)
            backbone = keras_hub.models.BertBackbone(len(words), 1, 2, 8, 16, max_sequence_length=8)
            model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
            model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
        history = model.fit(texts, np.arange(7) % 2, batch_size=3, epochs=2, verbose=0).history
        return history, model.get_weights(), model.predict(texts, verbose=0)

    assert_equals_one_process(script, (2, 1))


@pytest.mark.keras_hub
def test_all_workers_save_one_whole_preset_of_keras_hub(tmp_path):
    def work(strategy):
        import keras_hub

        models, texts = keras_hub.models, ["good film", "bad"]
        with strategy.scope():
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
            preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(words), 8)
            backbone = models.BertBackbone(len(words), 1, 2, 8, 16, max_sequence_length=8)
            model = models.BertTextClassifier(backbone, 2, preprocessor)
        found = []
        for folder, gigabytes in [("whole", 10), ("in shards", 1e-6)] * 2:
            for weight in model.trainable_weights:
                weight.assign(weight * 2)
            with watching.commits() as commits:
                model.save_to_preset(tmp_path / folder, gigabytes)
            loaded = models.TextClassifier.from_preset(str(tmp_path / folder))
            expected, outputs = (x(x.preprocessor(texts)).numpy() for x in (model, loaded))
            assert expected.any()
            np.testing.assert_allclose(outputs, expected, rtol=1e-5)
            found.append(len(commits))
            strategy.barrier()
        return found

    assert np.sum(workers.run_strategy(work, 2), 0).tolist() == [1] * 4
