"""The example, under a real Jupyter kernel."""

import re
import threading
from pathlib import Path

import nbclient
import nbformat
import psutil

from tests.workers import wait_for

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"

SLEEP = """
import os, pathlib, sys, time

del sys.modules["keras"]  # So that these workers do not import it.

def sleep():
    pathlib.Path(f"pid{os.getpid()}").touch()
    time.sleep(600)

tf_crossdev.launch(sleep, 2)
"""
AFTERWARDS = """
from tests.keras.parity import assert_close

keras.utils.set_random_seed(0)
alone = build()
alone.fit(x[:1500], y[:1500], batch_size=64, epochs=EPOCHS, shuffle=False, verbose=0)
assert type(model.layers[0]) is Scaled and "fit" not in vars(model)
assert_close(model.get_weights(), alone.get_weights(), atol=1e-4)
assert int(model.optimizer.iterations) == int(alone.optimizer.iterations)

@keras.saving.register_keras_serializable("mine")
class Positive(keras.layers.Layer):
    def call(self, x):
        if x < 0:  # AutoGraph must find this cell's source.
            x = -x
        return x

def again(given):
    name = keras.saving.get_registered_name(keras.saving.get_registered_object("mine>Positive"))
    return name, tf.function(Positive().call)(tf.constant(-2.0)).numpy(), given.get_weights()

((name, two, weights),) = tf_crossdev.launch(again, 1, args=(model,))
assert (name, two) == ("mine>Positive", 2)
assert_close(weights, model.get_weights())
"""


def test_the_example_trains_and_an_interrupt_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOK.parents[1]))
    notebook = nbformat.read(NOTEBOOK, 4)
    interrupted = nbformat.v4.new_code_cell(SLEEP, metadata={"tags": ["raises-exception"]})
    notebook.cells += [nbformat.v4.new_code_cell(AFTERWARDS), interrupted]
    notebook.cells += [nbformat.v4.new_code_cell("import psutil; psutil.Process().children()")]
    client = nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    )
    workers = []

    def interrupt():
        wait_for(lambda: len(list(tmp_path.glob("pid*"))) == 2, 400)
        workers.extend(psutil.Process(int(path.name[3:])) for path in tmp_path.glob("pid*"))
        workers[0].parent().send_signal(2)

    threading.Thread(target=interrupt, daemon=True).start()
    client.execute()
    text = "".join(x.get("text", "") for cell in notebook.cells for x in cell.get("outputs", ()))
    assert text.count("Epoch 1/") == 1 and "[0] Epoch 1/" in text
    assert float(re.search(r"test accuracy: ([\d.]+)%", text)[1]) > 85
    assert "AutoGraph" not in text
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "[]"
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
